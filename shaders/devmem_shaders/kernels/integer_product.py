"""What products of integers need beyond `product.py`: padding that is not 0, words of weights,
and sums term by term.

    x        (groups, batch, height, width, depth)
    out      (groups, batch, height, width, filters)
"""

from collections.abc import Iterator

import devmem_shaders as kl
from devmem_shaders.kernels.extents import divides, extents, is_one, remaining
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.product import Tile
from devmem_shaders.kernels.window import Window


def recentred(value: kl.Value, element: kl.Type) -> kl.Value:
    """From u8 to i8 by subtracting 128, or back by adding it."""
    return value if value.type.scalar == element else (value.cast(kl.u8) ^ 0x80).cast(element)


@kl.Kernel
def stage_input(
    staged: kl.Buffer, x: kl.Buffer, zero: kl.Buffer, window: Window, lanes: int, span: kl.Index
) -> None:
    """Copy x into a frame of its zero point. Each position covers `span` pixels of a row."""
    group, image, y, part, chunk = kl.position()
    _, _, height, width, depth = x.shape
    channel, source_y = chunk * lanes, y - window.y.before
    row_inside = (source_y >= 0) & (source_y < height)
    padding = zero[0]
    for column in kl.loop(part * span, kl.minimum(part * span + span, staged.shape[3])):
        source_x = column - window.x.before
        value = kl.variable(padding, x.dtype.with_lanes(lanes))
        with kl.when(row_inside & (source_x >= 0) & (source_x < width)):
            place = (
                group,
                image,
                kl.clamp(source_y, 0, height - 1),
                kl.clamp(source_x, 0, width - 1),
            )
            value.set(x.load((*place, channel), lanes, count=_left(depth, channel, lanes)))
        count = _left(staged.shape[4], channel, lanes)
        staged.store(
            (group, image, y, column, channel), recentred(value, staged.dtype), count=count
        )


def _left(extent: kl.Index, start: kl.Value, lanes: int) -> kl.Index | None:
    return extent if isinstance(extent, int) and extent < lanes else remaining(extent, start, lanes)


@kl.Kernel
def pack_bytes(packed: kl.Buffer, filters: kl.Buffer, lanes: int) -> None:
    """Panels of words, each of which holds one filter's weights for four channels, as i8.

    `filters` is (groups, window height, window width, depth, filters), and `packed` is (groups,
    panels, taps, words, panel width).
    """
    group, panel, tap, word, part = kl.position()
    _, _, width, depth, total = filters.shape
    first = panel * packed.shape[4] + part * lanes
    value = kl.constant(0, kl.i32.with_lanes(lanes))
    for k in range(4):
        place = group, tap // width, tap % width, kl.minimum(4 * word + k, depth - 1), first
        weights = recentred(filters.load(place, lanes, count=total - first), kl.i8)
        value |= kl.select(4 * word + k < depth, weights.cast(kl.u8).cast(kl.i32), 0) << 8 * k
    packed.store((group, panel, tap, word, part * lanes), value)


class _Pixels:
    """A tile's output pixels, numbered through the whole batch. The last tile repeats the last."""

    def __init__(self, tile: kl.Value, count: int, out: kl.Buffer, window: Window) -> None:
        _, batch, height, width, _ = out.shape
        first, total = tile * count, batch * height * width
        self.own = [divides(count, total) or first + k < total for k in range(count)]
        self._window = window

        def place(number: kl.Value) -> tuple[kl.Index, kl.Index, kl.Value]:
            if is_one(batch * height):
                return 0, 0, number
            return number // (height * width), number // width % height, number % width

        if divides(count, width):  # in one row, where addresses share a base
            image, row, column = place(first)
            self.places = [(image, row, column + k) for k in range(count)]
        else:
            self.places = [place(kl.minimum(first + k, total - 1)) for k in range(count)]

    def taps(self, unrolled: int) -> Iterator[tuple[kl.Index, list[tuple[kl.Index, ...]]]]:
        """Each tap's number, and the place in the input that it reads for each pixel."""
        down, across = self._window
        for y in kl.loop(down.size) if down.size > 1 else [0]:
            for x in kl.loop(across.size) if across.size > unrolled else range(across.size):
                top, left = y * down.dilation, x * across.dilation
                yield y * across.size + x, [
                    (image, row * down.stride + top, column * across.stride + left)
                    for image, row, column in self.places
                ]  # fmt: skip


@kl.Kernel
def product_of_terms(
    out: Output,
    x: kl.Buffer,
    filters: kl.Buffer,
    window: Window,
    tile: Tile,
    shift: int,
    accumulator: kl.Type,
) -> None:
    """One channel at a time, each product rounded by `shift` bits.

    `x` is padded already. It has a last axis along the filters, so that depthwise filters each
    read their own channel. `filters` is (groups, taps, depth, filters).
    """
    group, number, part = kl.position()
    pixels = _Pixels(number, tile.pixels, out.buffer, window)
    at, lanes = part * tile.lanes, tile.lanes
    count = remaining(filters.shape[-1], at, lanes)
    sums = [kl.variable(0, accumulator.with_lanes(lanes)) for _ in range(tile.pixels)]
    depth = extents(filters)[2]
    for tap, sources in pixels.taps(unrolled=5 if depth == 1 else 1):
        for channel in kl.loop(depth) if depth != 1 else [0]:
            weights = filters.load((group, tap, channel, at), lanes, count=count).cast(kl.i32)
            for total, source in zip(sums, sources, strict=True):
                place = group, *source, channel, at
                values = x.load(place, lanes, count=count) if x.strides[-1] else x[place]
                term = values.cast(kl.i32) * weights
                total += (term + (1 << shift - 1) >> shift if shift else term).cast(accumulator)
    for own, place, total in zip(pixels.own, pixels.places, sums, strict=True):
        with kl.when(own):
            out.store((group, *place, at), total.get(), count)
