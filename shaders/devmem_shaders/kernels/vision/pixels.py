"""Conversions in which each pixel stands alone."""

from collections.abc import Callable
from typing import NamedTuple

import devmem_shaders as kl

_LUMA = 9798, 19235, 3735  # ITU-R BT.601 in units of 2**-15, rounded as OpenCV does


class Grey(NamedTuple):
    def __call__(self, colours: list[kl.Value]) -> list[kl.Value]:
        red, green, blue = (c.cast(kl.i32) * w for c, w in zip(colours, _LUMA, strict=True))
        return [(red + green + blue + (1 << 14) >> 15).cast(kl.u8)]


class Normalised(NamedTuple):
    gains: tuple[kl.Value, ...]
    offsets: tuple[kl.Value, ...]

    def __call__(self, colours: list[kl.Value]) -> list[kl.Value]:
        terms = zip(colours, self.gains, self.offsets, strict=True)
        return [kl.fma(c.cast(kl.i32).cast(kl.f32), gain, offset) for c, gain, offset in terms]


@kl.Kernel
def convert_pixels(
    image: kl.Buffer,
    planes: tuple[kl.Buffer, ...],
    channels: int,
    picks: tuple[int, ...],
    convert: Callable[[list[kl.Value]], list[kl.Value]],
    lanes: int,
    span: int,
) -> None:
    """Each position turns the channels `picks` of `span` pixels into a value for each plane."""
    y, part = kl.position()
    first = part * span
    width = planes[0].shape[1]
    end = kl.minimum(first + span, width)
    # A core takes channels apart faster from a whole register, so it reads a little ahead.
    read = 1 << (lanes * channels - 1).bit_length() if kl.target().serial else lanes * channels

    def visit(x: kl.Value, count: kl.Value | None) -> None:
        elements = None if count is None else count * channels
        pixels = image.load((y, x * channels), read, count=elements)
        values = convert([pixels[channel::channels][:lanes] for channel in picks])
        for plane, value in zip(planes, values, strict=True):
            plane.store((y, x), value, count=count)

    whole = kl.clamp(width - (-(-read // channels) - lanes) & -lanes, first, end)
    for x in kl.loop(first, whole, lanes):
        visit(x, None)
    for x in kl.loop(whole, end, lanes):
        visit(x, kl.minimum(width - x, lanes))
