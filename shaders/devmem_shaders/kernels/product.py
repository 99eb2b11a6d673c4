"""Convolutions and matrix products in register tiles. A matrix product has a window of one tap.

All kernels of this family take

    x        (groups, batch, height, width, depth), with any strides
    packed   (groups, panels, 1 + taps * depth, panel width): the bias, then the weights
    out      (splits, groups, batch, height, width, filters)

Each split sums its own part of the depth, and `sum_splits` adds them up. If x is of bytes, each
row of `packed` holds words with the weights of four channels. Any extent may be a run-time value,
except for the panels' width. A tap that lies over padding adds nothing, whatever its weight.
On a serial target, weights of u16 are bf16: the upper halves of floats.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import add, or_
from typing import Any, NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.extents import divides, extents, is_one, remaining
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.window import Window

CACHE_LINE = 64
_MOST_TAPS_SUMMED_TWICE = 1024
"""Two sums over a larger window could exceed a loop budget."""


class Tile(NamedTuple):
    """What one invocation computes: `pixels` by `vectors * lanes` filters."""

    pixels: int
    vectors: int
    lanes: int

    @property
    def filters(self) -> int:
        return self.vectors * self.lanes


class Weights(NamedTuple):
    packed: kl.Buffer
    has_bias_row: bool = True


def weights_at(packed: kl.Buffer, start: kl.Value, tile: Tile) -> list[kl.Value]:
    """On a serial target: the row of a panel at this offset."""
    row = [packed.load(start + k * tile.lanes, tile.lanes) for k in range(tile.vectors)]
    if packed.dtype == kl.u16:
        return [(bits.cast(kl.u32) << 16).bitcast(kl.f32) for bits in row]
    return row


def depth_range(split: kl.Value, splits: kl.Index, depth: kl.Index) -> tuple[kl.Index, kl.Index]:
    if is_one(splits):
        return 0, depth
    share = split_depth(depth, splits)
    return split * share, kl.minimum(split * share + share, depth)


def split_depth(depth: Any, splits: Any) -> Any:
    return kl.ceil_divide(depth, 16 * splits) * 16


class Packing:
    """How the rows of `packed` pair with the channels of x."""

    def __init__(self, x: kl.Buffer, weights: Weights) -> None:
        self.word = 4 if x.dtype.is_integer else 1
        """The channels that go with each row."""
        self.multiply_add = kl.dot if x.dtype.is_integer else kl.fma
        self._parts = kl.target().lanes_per_dot if x.dtype.is_integer else 1
        self.depth = x.shape[-1] // self.word
        """The rows of each tap."""
        self._bias_rows = int(weights.has_bias_row)

    def first_row(self, tap: kl.Index) -> kl.Index:
        return self._bias_rows + tap * self.depth

    def start(self, row_zero: list[kl.Value], split: kl.Value, splits: kl.Index) -> list[kl.Value]:
        """What sums start from: the biases, if there are any, in the first split."""
        biased = self._bias_rows > 0 and (is_one(splits) or split == 0)
        if self._parts == 2:  # bytes have no biases
            return [kl.constant(0, vector.type.with_lanes(2 * vector.lanes)) for vector in row_zero]
        return [kl.select(biased, vector, 0) for vector in row_zero]

    def finish(self, total: kl.Value) -> kl.Value:
        return total[0::2] + total[1::2] if self._parts == 2 else total


@kl.Kernel
def pack_filters(packed: kl.Buffer, filters: kl.Buffer, bias: kl.Buffer | None, lanes: int) -> None:
    """`filters` is (groups, window height, window width, depth, filters)."""
    group, panel, row, part, *_ = *kl.position(), 0
    _, height, width, depth, total = filters.shape
    first = panel * packed.shape[3] + part * lanes
    value = kl.variable(0, packed.value_type.with_lanes(lanes))
    with kl.when(row > 0):
        term = kl.maximum(row - 1, 0)  # which shows the analysis that it is not negative
        tap = 0 if is_one(height * width) else term // depth
        place = group, tap // width, tap % width, term - tap * depth, first
        value.set(filters.load(place, lanes, count=total - first))
    if bias is not None:
        with kl.when(row == 0):
            value.set(bias.load((group, first), lanes, count=total - first))
    packed.store((group, panel, row, part * lanes), value)


class Pixel:
    """An output pixel, numbered through the whole batch, and the input under its window."""

    def __init__(self, number: kl.Value, out: kl.Buffer, x: kl.Buffer, window: Window) -> None:
        _, _, batch, height, width, _ = out.shape
        self.exists = number < batch * height * width
        number = kl.minimum(number, batch * height * width - 1)
        self.place: tuple[kl.Index, ...] = 0, 0, number
        if not is_one(batch * height):
            self.place = number // (height * width), number // width % height, number % width
        self._x, self._window = x, window

    def under(self, tap: kl.Index) -> tuple[tuple[kl.Index, ...], kl.Value | bool]:
        """The place that a tap reads, moved into the input, and whether it was there already."""
        image, *position = self.place
        offsets = tap // self._window.x.size, tap % self._window.x.size
        place = [image]
        inside: kl.Value | bool = True
        axes = zip(position, offsets, self._window, self._x.shape[2:4], strict=True)
        for at, offset, slide, extent in axes:
            wanted = kl.convert(at, kl.i32) * slide.stride + offset * slide.dilation - slide.before
            place.append(kl.clamp(wanted, 0, extent - 1) if slide.is_padded else wanted)
            if slide.is_padded:
                inside = (place[-1] == wanted) & inside
        return tuple(place), inside


def any_nan(sums: Sequence[Sequence[kl.Variable]]) -> kl.Value:
    """Zeros stand in for padding, and a weight that is not finite makes NaN of them."""
    return kl.fold_lanes(or_, kl.isnan(reduce(add, [x.get() for row in sums for x in row])))


def sum_without_padding(
    sums: Sequence[Sequence[kl.Variable]],
    start: Sequence[kl.Value],
    pixels: Sequence[Pixel],
    x: kl.Buffer,
    group: kl.Index,
    terms: Iterable[tuple[kl.Value, kl.Value]],
    weights: Callable[[kl.Value], Sequence[kl.Value]],
) -> None:
    """Start the sums again, slowly. `terms` loops over taps and channels."""
    for totals in sums:
        for total, first in zip(totals, start, strict=True):
            total.set(first)
    lanes = 4 if divides(4, x.shape[-1]) else 1  # one scalar access would make shaders bind scalars
    for tap, channel in terms:
        row = weights(tap * x.shape[-1] + channel)
        for pixel, totals in zip(pixels, sums, strict=True):
            place, inside = pixel.under(tap)
            value = kl.permute(x.load((group, *place, channel & -lanes), lanes), channel)
            for total, weight in zip(totals, row, strict=True):
                total.set(kl.select(inside, kl.fma(value, weight, total), total))


@kl.Kernel
def product_in_registers(
    out: Output, x: kl.Buffer, weights: Weights, window: Window, tile: Tile, step: int
) -> None:
    """For invocations in lockstep that share nothing. It reads `step` rows at a time."""
    split, group, down, across = kl.position()
    splits, *_, filters = out.buffer.shape
    packing, packed = Packing(x, weights), weights.packed
    word, panel_width = packing.word, extents(packed)[-1]
    first_filter, channels = across * tile.filters, depth_range(split, splits, packing.depth)
    pixels = [Pixel(down * tile.pixels + k, out.buffer, x, window) for k in range(tile.pixels)]

    def row(number: kl.Index) -> list[kl.Value]:
        panel, at = first_filter // panel_width, first_filter % panel_width & -tile.lanes
        places = [(group, panel, number, at + k * tile.lanes) for k in range(tile.vectors)]
        return [packed.load(place, tile.lanes) for place in places]

    def sum_with_zeros() -> None:
        for tap in kl.loop(window.taps) if window.taps > 1 else [0]:
            sources = [pixel.under(tap) for pixel in pixels]
            for channel in kl.loop(*channels, step):
                rows = [row(packing.first_row(tap) + channel + k) for k in range(step)]
                for vectors, (place, inside) in zip(sums, sources, strict=True):
                    values = x.load((group, *place, channel * word), step * word)
                    values = kl.select(inside, values, 0)
                    for k, total in enumerate(vectors):
                        partial = total.get()
                        for lane, each in zip(range(0, values.lanes, word), rows, strict=True):
                            factor = values[lane : lane + word]
                            partial = packing.multiply_add(factor, each[k], partial)
                        total.set(partial)

    def terms() -> Iterator[tuple[kl.Value, kl.Value]]:
        for tap in kl.loop(window.taps):
            for channel in kl.loop(*channels):
                yield tap, channel

    bias = packing.start(row(0), split, splits)
    sums = [[kl.variable(vector) for vector in bias] for _ in pixels]
    may_be_spoilt = window.is_padded and not x.dtype.is_integer
    tries_zeros = not may_be_spoilt or window.taps <= _MOST_TAPS_SUMMED_TWICE
    if tries_zeros:
        sum_with_zeros()
    if may_be_spoilt:
        with kl.when(not tries_zeros or any_nan(sums), rare=True):
            start = packing.start(row(0), split, splits)
            sum_without_padding(sums, start, pixels, x, group, terms(), lambda k: row(1 + k))
    for pixel, vectors in zip(pixels, sums, strict=True):
        with kl.when(pixel.exists):
            for k, total in enumerate(vectors):
                at = first_filter + k * tile.lanes
                count = remaining(filters, at, tile.filters)
                out.store((split, group, *pixel.place, at), packing.finish(total.get()), count)


@kl.Kernel
def sum_splits(out: Output, partial: kl.Buffer, lanes: int) -> None:
    group, image, y, x, part = kl.position()
    splits, *_, filters = partial.shape
    place, count = (group, image, y, x, part * lanes), remaining(filters, part * lanes, lanes)
    total = kl.variable(0.0, kl.f32.with_lanes(lanes))
    for split in kl.loop(splits):
        total += partial.load((split, *place), lanes, count=count)
    out.store((0, *place), total.get(), count)
