"""Kernels that visit a window's taps one by one, over any number of axes."""

import math
from collections.abc import Sequence
from itertools import product

import devmem_shaders as kl
from devmem_shaders.kernels.elementwise import Sweep
from devmem_shaders.kernels.flags import flag_bad_index
from devmem_shaders.kernels.window import Slide

_FAR = 2.0**29
"""Coordinates are limited to this, so that their differences fit i32."""


def _under(tap: kl.Index, at: Sequence[kl.Value], slides: Sequence[Slide]) -> list[kl.Value]:
    """The place that a tap reads for an output. Taps are numbered with the last axis fastest."""
    place = []
    for axis, (position, slide) in enumerate(zip(at, slides, strict=True)):
        offset = tap // math.prod(later.size for later in slides[axis + 1 :]) % slide.size
        place.append(position * slide.stride + offset * slide.dilation - slide.before)
    return place


def _clamped(
    place: Sequence[kl.Value], extents: Sequence[kl.Index]
) -> tuple[list[kl.Value], kl.Value]:
    """The nearest place within these extents, and whether it is the same one."""
    nearest = [kl.clamp(at, 0, extent - 1) for at, extent in zip(place, extents, strict=True)]
    inside = kl.constant(True, kl.boolean)
    for at, moved in zip(place, nearest, strict=True):
        inside &= at == moved
    return nearest, inside


@kl.Kernel
def add_overlaps(out: kl.Buffer, x: kl.Buffer, slide: Slide, axis: int, sweep: Sweep) -> None:
    """Each element of out sums the taps that fall on it.

    x is (taps, positions, ...), where the other axes are out's without `axis`.
    """
    lanes, positions = sweep.lanes, x.shape[1]
    for place, count in sweep.vectors(out):
        others, at = (*place[:axis], *place[axis + 1 :]), place[axis] + slide.before
        total = kl.variable(0, x.value_type.with_lanes(lanes))
        for back in kl.loop(kl.minimum(kl.ceil_divide(slide.span, slide.stride), positions)):
            position = kl.minimum(at // slide.stride, positions - 1) - back
            offset = at - position * slide.stride
            with kl.when((position >= 0) & (offset < slide.span) & (offset % slide.dilation == 0)):
                tap = kl.clamp(offset // slide.dilation, 0, slide.size - 1)
                total += x.load((tap, kl.maximum(position, 0), *others), lanes, count=count)
        out.store(place, total.get(), count=count)


@kl.Kernel
def sample_taps(
    out: kl.Buffer,
    x: kl.Buffer,
    offsets: kl.Buffer,
    mask: kl.Buffer | None,
    slides: tuple[Slide, ...],
    lanes: int,
) -> None:
    """Interpolate x (batch, *extents, groups, channels) linearly at each displaced tap.

    `out` is (batch, *outputs, taps, groups, channels), and `mask` the same with one channel.
    `offsets` has a displacement for each axis in their place.
    """
    position = image, *at, tap, group = kl.position()
    corners, shares = [], []
    for axis, centre in enumerate(_under(tap, at, slides)):
        offset = kl.clamp(offsets[(*position, axis)], -_FAR, _FAR)
        corners.append(centre + kl.floor(offset).cast(kl.i32))
        shares.append(offset - kl.floor(offset))
    scale = kl.constant(1, kl.f32) if mask is None else mask[(*position, 0)]
    sources = []
    for steps in product((0, 1), repeat=len(slides)):
        place = [corner + step for corner, step in zip(corners, steps, strict=True)]
        weights = [s if step else 1.0 - s for s, step in zip(shares, steps, strict=True)]
        sources.append((*_clamped(place, x.shape[1:-2]), math.prod(weights, start=scale)))
    for channel in kl.loop(0, x.shape[-1], lanes):
        count, total = x.shape[-1] - channel, kl.constant(0, kl.f32.with_lanes(lanes))
        for place, inside, weight in sources:
            value = x.load((image, *place, group, channel), lanes, count=count)
            total = kl.fma(kl.select(inside, value, 0.0), weight, total)
        out.store((*position, channel), total, count=count)


@kl.Kernel
def locate_maxima(
    out: kl.Buffer, x: kl.Buffer, maxima: kl.Buffer, slides: tuple[Slide, ...], transposed: bool
) -> None:
    """The index, in x flattened, of each window's first element that equals its maximum, or -1.

    With `transposed`, the first spatial axis counts fastest.
    """
    position = image, channel, *at = kl.position()
    wanted, found = maxima[position], kl.variable(-1)
    for tap in kl.loop(math.prod(slide.size for slide in slides)):
        place, inside = _clamped(_under(tap, at, slides), x.shape[2:])
        value = x[(image, channel, *place)]
        equal = (value == wanted) | kl.isnan(value) if value.type.kind == "f" else value == wanted
        index = image * x.shape[1] + channel
        for axis in range(len(slides))[:: -1 if transposed else 1]:
            index = index * x.shape[2 + axis] + place[axis]
        found.set(kl.select(inside & equal & (found < 0), index, found))
    out[position] = found.cast(out.dtype)


@kl.Kernel
def pool_regions(
    out: kl.Buffer,
    x: kl.Buffer,
    regions: kl.Buffer,
    flag: kl.Buffer,
    scale: kl.Float,
    rows: kl.Int,
    lanes: int,
) -> None:
    """The maximum of each bin, within one part of so many rows of x, which is channels-last.

    `out` is (parts, regions, bins down, bins across, channels).
    """
    part, region, *bins, block = kl.position()
    wanted = regions[region, 0].cast(kl.i32)
    image = kl.clamp(wanted, 0, x.shape[0] - 1)
    flag_bad_index(flag, wanted, kl.select(wanted < 0, 0, x.shape[0]))
    spans = []
    for axis, number in enumerate(bins):
        start, end = (_nearest(regions[region, k - axis] * scale) for k in (2, 4))
        # In f32, like other runtimes, whose roundings decide which pixels a bin has.
        size = kl.maximum(end - start + 1, 1).cast(kl.f32)
        size /= kl.convert(out.shape[2 + axis], kl.i32).cast(kl.f32)
        ends = kl.floor(number.cast(kl.f32) * size), kl.ceil((number + 1).cast(kl.f32) * size)
        spans.append([kl.clamp(start + at.cast(kl.i32), 0, x.shape[1 + axis]) for at in ends])
    (top, bottom), (left, right) = spans
    first, count = block * lanes, x.shape[3] - block * lanes
    empty = (bottom <= top) | (right <= left)
    largest = kl.variable(kl.select(empty, 0.0, -math.inf), kl.f32.with_lanes(lanes))
    for y in kl.loop(kl.maximum(top, part * rows), kl.minimum(bottom, part * rows + rows)):
        for column in kl.loop(left, right):
            value = x.load((image, y, column, first), lanes, count=count)
            largest.set(kl.maximum(largest, value))
    out.store((part, region, *bins, first), largest.get(), count=count)


def _nearest(x: kl.Value) -> kl.Value:
    """Ties go away from zero."""
    whole = kl.floor(abs(x))
    rounded = kl.select(abs(x) - whole >= 0.5, whole + 1.0, whole)
    return kl.copysign(kl.minimum(rounded, _FAR), x).cast(kl.i32)
