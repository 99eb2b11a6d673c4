"""Kernels that read a feature map between its pixels, at places that come from data.

The map has the axes (images, *space, channels), in any order in memory.
"""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from operator import add, and_, mul
from typing import NamedTuple

import devmem_shaders as kl

_FARTHEST = 2.0**29
"""In pixels. Twice as much still fits i32."""
_CUBIC = -0.75
SPARE_SAMPLES = 8
"""With samples about a pixel apart, an axis of n pixels is reached by at most n and this many."""


class Sampling(NamedTuple):
    mode: str
    padding: str
    align_corners: bool


class _Tap(NamedTuple):
    pixel: kl.Value
    inside: kl.Value
    weight: kl.Value


def _weights(t: kl.Value, mode: str) -> list[kl.Value]:
    """For a place that lies `t` beyond a pixel."""
    if mode == "linear":
        return [1.0 - t, t]
    near = [kl.polynomial(d, [1, 0, -(_CUBIC + 3), _CUBIC + 2]) for d in (t, 1.0 - t)]
    return [_CUBIC * t * (1.0 - t) * (1.0 - t), *near, _CUBIC * t * t * (1.0 - t)]


def _taps(normalised: kl.Value, extent: kl.Value, sampling: Sampling) -> list[_Tap]:
    mode, padding, aligned = sampling
    size = extent.cast(kl.f32)
    shifted = normalised + 1.0
    at = shifted * 0.5 * (size - 1.0) if aligned else (shifted * size - 1.0) * 0.5
    at = kl.clamp(at, -_FARTHEST, _FARTHEST)
    whole = kl.round(at) if mode == "nearest" else kl.floor(at)
    weights = [kl.constant(1.0, at.type)] if mode == "nearest" else _weights(at - whole, mode)
    index = whole.cast(kl.i32) - int(mode == "cubic")
    period = kl.maximum(2 * extent - 2 * aligned, 1)
    index, taps = index % period if padding == "reflection" else index, []
    for weight in weights:
        found = (
            kl.minimum(index, period - (not aligned) - index) if padding == "reflection" else index
        )
        clamped = kl.clamp(found, 0, extent - 1)
        taps.append(_Tap(clamped, clamped == found, weight))
        index = (
            kl.select(index + 1 == period, 0, index + 1) if padding == "reflection" else index + 1
        )
    return taps


@kl.Kernel
def sample_grid(
    out: kl.Buffer,
    x: kl.Buffer,
    grid: kl.Buffer,
    sampling: Sampling,
    lanes: int,
    by_channel: bool,
    share: int,
) -> None:
    """A position takes `share` channels. Vectors run along them, or else along the points.

    `grid` is (images, axes from last to first, points). `out` ends with the axis of the vectors.
    """
    image, block, part = kl.position()
    width = 1 if by_channel else lanes
    point, rest = part * width, grid.shape[2] - part * width
    axes = [
        _taps(grid.load((image, k, point), width, count=rest), kl.convert(n, kl.i32), sampling)
        for k, n in enumerate(x.shape[-2:0:-1])
    ]
    corners = [
        ([tap.pixel for tap in taps], reduce(and_, [tap.inside for tap in taps]), taps)
        for taps in itertools.product(*reversed(axes))
    ]
    weights = [reduce(mul, [tap.weight for tap in taps]) for *_, taps in corners]
    stop = kl.minimum(block * share + share, x.shape[-1])
    for channel in kl.loop(block * share, stop, lanes // width):
        values = []
        for indices, inside, _ in corners:
            place = image, *indices, channel
            value = x.load(place, lanes, count=stop - channel) if by_channel else x.gather(place)
            if sampling.padding == "zeros":
                value = kl.select(inside, value, kl.constant(0, value.type))
            values.append(value)
        total = values[0] if sampling.mode == "nearest" else _weighted(values, weights)
        if by_channel:
            out.store((image, point, channel), total, count=stop - channel)
        else:
            out.store((image, channel, point), total, count=rest)


def _weighted(values: Sequence[kl.Value], weights: Sequence[kl.Value]) -> kl.Value:
    total: kl.Value = reduce(add, map(mul, values, weights))
    return total


@kl.Kernel
def fill_affine_grid(out: kl.Buffer, theta: kl.Buffer, align_corners: bool, lanes: int) -> None:
    """`out` is (images, *space, last axis * coordinates)."""
    image, *outer, part = kl.position()
    rank, column = len(outer) + 1, part * lanes
    places = [column + kl.lane_numbers(lanes), *reversed(outer)]
    extents = [out.shape[-1] // rank, *out.shape[-2:0:-1]]
    normalised = []
    for at, extent in zip(places, extents, strict=True):
        steps = kl.convert(kl.maximum(extent - align_corners, 1), kl.i32).cast(kl.f32)
        normalised.append((2 * at + (not align_corners)).cast(kl.f32) / steps - 1.0)
    rows = [[theta[image, row, k] for k in range(rank + 1)] for row in range(rank)]
    moved = [_weighted(normalised, row[:rank]) + row[rank] for row in rows]
    order = [k * lanes + lane for lane in range(lanes) for k in range(rank)]
    for start in range(0, rank * lanes, lanes):
        first = column * rank + start
        vector = kl.shuffle(moved, order[start : start + lanes])
        out.store((image, *outer, first), vector, count=out.shape[-1] - first)


class Pooling(NamedTuple):
    scale: kl.Value
    samples: int
    """Along each axis of a bin, or 0 for about one in each pixel."""
    half_pixel: bool
    takes_maximum: bool


class _Samples:
    """Those of one bin along one axis. Of `count`, only `length` from `first` on can be inside."""

    def __init__(
        self, ends: kl.Value, number: kl.Value, bins: kl.Index, extent: kl.Index, pooling: Pooling
    ) -> None:
        low, high = ends * pooling.scale - 0.5 * pooling.half_pixel
        size = high - low if pooling.half_pixel else kl.maximum(high - low, 1.0)
        size /= kl.convert(bins, kl.i32).cast(kl.f32)
        self._extent = kl.convert(extent, kl.i32)
        self._start = low + number.cast(kl.f32) * size
        self.count = self.length = kl.constant(pooling.samples, kl.i32)
        if not pooling.samples:
            self.count = kl.clamp(kl.ceil(size).cast(kl.i32), 0, int(_FARTHEST))
        self._size, self._first = size, kl.constant(0, kl.i32)
        if not pooling.samples:
            before = (-1.0 - self._start) * self.count.cast(kl.f32) / size - 2.0
            self._first = kl.clamp(before.cast(kl.i32), 0, self.count)
            self.length = kl.clamp(self.count - self._first, 0, self._extent + SPARE_SAMPLES)

    def taps(self, number: kl.Value) -> list[_Tap]:
        steps = (self._first + number).cast(kl.f32) + 0.5
        at = self._start + steps * self._size / self.count.cast(kl.f32)
        inside = (at >= -1.0) & (at <= self._extent.cast(kl.f32))
        last = self._extent - 1
        low = kl.clamp(at.cast(kl.i32), 0, last)
        t = kl.select((at > 0.0) & (low < last), at - low.cast(kl.f32), 0.0)
        return [_Tap(low, inside, 1.0 - t), _Tap(kl.minimum(low + 1, last), inside, t)]


def _channels(x: kl.Buffer, pixel: tuple[kl.Value, ...], first: kl.Value, lanes: int) -> kl.Value:
    if isinstance(x.strides[-1], int):
        return x.load((*pixel, first), lanes, count=x.shape[-1] - first)
    return x.gather((*pixel, kl.minimum(first + kl.lane_numbers(lanes), x.shape[-1] - 1)))


@kl.Kernel
def align_regions(
    out: kl.Buffer,
    x: kl.Buffer,
    regions: kl.Buffer,
    images: kl.Buffer,
    pooling: Pooling,
    lanes: int,
    first_image: kl.Int,
    skip: kl.Int,
    rows: kl.Int,
) -> None:
    """Pool `rows` rows of each bin's samples. With a `skip`, they join those that `out` has.

    `out` is (regions, rows of bins, columns of bins, channels).
    """
    region, block, down, across = kl.position()
    channel, count = block * lanes, x.shape[3] - block * lanes
    image, box = kl.maximum(images[region], 0) - first_image, regions.load((region, 0), 4)
    vertical = _Samples(box[1::2], down, out.shape[1], x.shape[1], pooling)
    horizontal = _Samples(box[::2], across, out.shape[2], x.shape[2], pooling)
    is_cut = (vertical.length < vertical.count) | (horizontal.length < horizontal.count)
    is_empty = (vertical.count == 0) | (horizontal.count == 0)
    start = kl.select(is_cut | is_empty, 0.0, -math.inf) if pooling.takes_maximum else 0.0
    total = kl.variable(start, kl.f32.with_lanes(lanes))
    combine = kl.maximum if pooling.takes_maximum else add
    with kl.when((image >= 0) & (image < x.shape[0]) & ((skip == 0) | (skip < vertical.length))):
        for row in kl.loop(skip, kl.minimum(skip + rows, vertical.length)):
            above = vertical.taps(row)
            for column in kl.loop(horizontal.length):
                beside = horizontal.taps(column)
                terms = [
                    _channels(x, (image, a.pixel, b.pixel), channel, lanes) * (a.weight * b.weight)
                    for a, b in itertools.product(above, beside)
                ]
                sample = kl.select(above[0].inside & beside[0].inside, reduce(combine, terms), 0.0)
                total.set(combine(total.get(), sample))
        if not pooling.takes_maximum:
            samples = vertical.count.cast(kl.f32) * horizontal.count.cast(kl.f32)
            total *= 1.0 / kl.maximum(samples, 1.0)
        place = region, down, across, channel
        with kl.when(skip > 0):
            total.set(combine(total.get(), out.load(place, lanes, count=count)))
        out.store(place, total.get(), count=count)
