"""Kernels that read their source at computed places: padding, gathering and resampling."""

from collections.abc import Sequence
from typing import NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.elementwise import Sweep
from devmem_shaders.kernels.formula import Source

Place = tuple[kl.Index, ...]


def _fetch(
    x: kl.Buffer, indices: Sequence[kl.Value], place: Place, lanes: int, count: kl.Index | None
) -> kl.Value:
    """x at (*indices, *place). Each index is a scalar, or has a value for each lane."""
    if all(index.lanes == 1 for index in indices):
        return x.load((*indices, *place), lanes, count=count)
    *outer, column = place
    columns = kl.minimum(column + kl.lane_numbers(lanes), x.shape[-1] - 1)
    return x.gather((*indices, *outer, columns))


def _look_up(table: kl.Buffer, place: Place, lanes: int, count: kl.Index | None) -> kl.Value:
    """A scalar if the table is the same along the last axis."""
    step = table.strides[-1]
    return (
        table[place]
        if isinstance(step, int) and step == 0
        else table.load(place, lanes, count=count)
    )


@kl.Kernel
def gather(
    out: kl.Buffer,
    x: kl.Buffer,
    indices: kl.Buffer,
    sweep: Sweep,
    extent: kl.Int,
    first: kl.Int,
    adds: bool,
) -> None:
    """out[p] = x[indices[p] - first, p], or 0 if x does not reach that far.

    `x` may be a part of an axis of this `extent`. With `adds`, out is kept in place of the 0.
    """
    for place, count in sweep.vectors(out):
        index = kl.saturate(_look_up(indices, place, sweep.lanes, count), kl.i32)
        wanted = kl.select(index < 0, index + extent, index) - first
        index = kl.clamp(wanted, 0, x.shape[0] - 1)
        otherwise = out.load(place, sweep.lanes, count=count) if adds else 0
        value = _fetch(x, [index], place, sweep.lanes, count)
        out.store(place, kl.select(index == wanted, value, otherwise), count=count)


@kl.Kernel
def resample(
    out: kl.Buffer, x: kl.Buffer, tables: tuple[kl.Buffer, ...], taps: tuple[int, ...], sweep: Sweep
) -> None:
    """Weighted sums along x's leading axes, which have a table each. The rest are out's axes.

    Row 0 of a table holds the first index, and the others the bits of each tap's weight. A single
    tap has no weight.
    """

    def blend(indices: list[kl.Value], place: Place, count: kl.Index | None) -> kl.Value:
        axis = len(indices)
        if axis == len(tables):
            return _fetch(x, indices, place, sweep.lanes, count)
        first = _look_up(tables[axis], (0, *place), sweep.lanes, count)

        def sample(tap: kl.Index) -> kl.Value:
            return blend([*indices, kl.clamp(first + tap, 0, x.shape[axis] - 1)], place, count)

        if taps[axis] == 1:
            return sample(0)
        total = kl.variable(0.0, kl.f32.with_lanes(sweep.lanes))
        for tap in range(taps[axis]) if taps[axis] <= 4 else kl.loop(taps[axis]):
            weight = _look_up(tables[axis], (1 + tap, *place), sweep.lanes, count)
            total.set(kl.fma(sample(tap), weight.bitcast(kl.f32), total))
        return total.get()

    for place, count in sweep.vectors(out):
        out.store(place, blend([], place, count), count=count)


class Margin(NamedTuple):
    """The padding of one axis."""

    before: int
    mode: str
    """"none" for an axis without padding."""
    repeats: bool
    """Whether it is so wide that it needs more than one copy of the axis."""

    def source(self, at: kl.Value, extent: kl.Index) -> kl.Value:
        if self.mode == "none":
            return at
        at = at - self.before
        if self.mode == "reflect":
            period = kl.maximum(2 * extent - 2, 1)
            at = at % period if self.repeats else abs(at)
            at = kl.minimum(at, period - at)
        elif self.mode == "wrap" and self.repeats:
            at = at % extent
        elif self.mode == "wrap":
            at = kl.select(at < 0, at + extent, kl.select(at < extent, at, at - extent))
        return kl.clamp(at, 0, extent - 1)


@kl.Kernel
def pad(
    out: kl.Buffer, x: kl.Buffer, margins: tuple[Margin, ...], filler: Source, sweep: Sweep
) -> None:
    lanes, last, width = sweep.lanes, margins[-1], x.shape[-1]

    def filled(value: kl.Value, margin: Margin, at: kl.Value, source: kl.Value) -> kl.Value:
        if margin.mode != "constant":
            return value
        return kl.select(source == at - margin.before, value, filler.load((), lanes))

    for place, count in sweep.vectors(out):
        *outer, column = (kl.convert(at, kl.i32) for at in place)
        row = [*map(Margin.source, margins, outer, x.shape)]
        value, start = kl.variable(0, x.value_type.with_lanes(lanes)), column - last.before
        if last.mode == "none":
            value.set(x.load((*row, start), lanes, count=count))
        else:
            inside = (start >= 0) & (start + lanes <= width)
            with kl.when(inside):
                value.set(x.load((*row, start), lanes))
            with kl.when(~inside):
                columns = column + kl.lane_numbers(lanes)
                sources = last.source(columns, width)
                value.set(filled(x.gather((*row, sources)), last, columns, sources))
        for margin, at, source in zip(margins, outer, row, strict=False):
            value.set(filled(value.get(), margin, at, source))
        out.store(place, value, count=count)
