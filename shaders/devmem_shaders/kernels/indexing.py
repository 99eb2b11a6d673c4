"""Kernels that read their source at computed places: padding, gathering and resampling."""

from collections.abc import Callable, Sequence

import devmem_shaders as kl
from devmem_shaders.kernels.blends import Bounds
from devmem_shaders.kernels.borders import Padding, outside
from devmem_shaders.kernels.elementwise import Sweep
from devmem_shaders.kernels.flags import IndexCheck
from devmem_shaders.kernels.formula import Input

Place = tuple[kl.Index, ...]
Reader = Callable[[Place, kl.Index | None], kl.Value]
Decoder = Callable[[kl.Value], kl.Value]
_MOST_UNROLLED_TAPS = 4


def _fetch(
    x: kl.Buffer, indices: Sequence[kl.Value], place: Place, lanes: int, count: kl.Index | None
) -> kl.Value:
    """x at (*indices, *place). Each index is a scalar, or has a value for each lane."""
    if all(index.lanes == 1 for index in indices):
        return x.load((*indices, *place), lanes, count=count)
    *outer, column = place
    columns = kl.minimum(column + kl.lane_numbers(lanes), x.shape[-1] - 1)
    return x.gather((*indices, *outer, columns))


def _fetch_nearby(x: kl.Buffer, indices: Sequence[kl.Value], place: Place) -> kl.Value:
    """For a last index whose lanes rise, and all lie within one vector of a contiguous axis."""
    *others, last = indices
    start = kl.clamp(last[0], 0, x.shape[len(others)] - 1)
    offset = x.offset((*others, start, *place))
    return kl.permute(x.load(offset, last.lanes, count=x.shape[len(others)] - start), last - start)


def _reader(
    table: kl.Buffer, row: Place, first: Place, lanes: int, decode: Decoder = lambda value: value
) -> Reader:
    """Reads a row of a table. If it is the same along the last axis, that is one early load."""
    step = table.strides[-1]
    if isinstance(step, int) and step == 0:
        value = decode(table[(*row, *first)])
        return lambda place, count: value
    return lambda place, count: decode(table.load((*row, *place), lanes, count=count))


@kl.Kernel
def gather(
    out: kl.Buffer,
    x: kl.Buffer,
    indices: kl.Buffer,
    check: IndexCheck,
    sweep: Sweep,
    extent: kl.Int,
    first: kl.Int,
    adds: bool,
    filled: bool,
) -> None:
    """out[p] = x[indices[p] - first, p], or 0 if x does not reach that far.

    `x` may be a part of an axis of this `extent`. With `adds`, out is kept in place of the 0.
    Unless x is known to be `filled`, the axis may be empty.
    """

    def within_part(given: kl.Value) -> kl.Value:
        return check.position(given, extent) - first

    index_at = _reader(indices, (), sweep.first(out), sweep.lanes, within_part)
    for place, count in sweep.vectors(out):
        wanted = index_at(place, count)
        index = kl.clamp(wanted, 0, x.shape[0] - 1)
        otherwise = out.load(place, sweep.lanes, count=count) if adds else 0
        if filled:
            value = _fetch(x, [index], place, sweep.lanes, count)
        else:
            value = found = kl.variable(0, x.value_type.with_lanes(sweep.lanes))
            with kl.when(extent > 0):
                found.set(_fetch(x, [index], place, sweep.lanes, count))
        out.store(place, kl.select(index == wanted, value, otherwise), count=count)


@kl.Kernel
def resample(
    out: kl.Buffer,
    x: kl.Buffer,
    tables: tuple[kl.Buffer, ...],
    bounds: tuple[Bounds | None, ...],
    taps: tuple[kl.Index, ...],
    sweep: Sweep,
    nearby: bool,
) -> None:
    """Weighted sums along x's leading axes, which have a table each. The rest are out's axes.

    Row 0 of a table holds the first index, and the others the bits of each tap's weight. A single
    tap has no weight.
    """

    def reader(axis: int, row: kl.Index) -> Reader:
        return _reader(tables[axis], (row,), sweep.first(out), sweep.lanes)

    def first_index(axis: int) -> Reader:
        read, limits = reader(axis, 0), bounds[axis]
        moving = [
            k for k, step in enumerate(tables[axis].strides[1:]) if isinstance(step, int) and step
        ]
        if limits is None or not moving:
            return read
        if moving[0] == len(out.shape) - 1:
            lanes = kl.lane_numbers(sweep.lanes)
            return lambda place, count: limits.clamped(read(place, count), place[-1] + lanes)
        first = limits.clamped(read((), None), sweep.first(out)[moving[0]])
        return lambda place, count: first

    unrolled = [n if isinstance(n, int) and n <= _MOST_UNROLLED_TAPS else 0 for n in taps]
    early = [
        [first_index(axis), *(reader(axis, 1 + tap) for tap in range(count if count > 1 else 0))]
        for axis, count in enumerate(unrolled)
    ]

    def blend(indices: list[kl.Value], place: Place, count: kl.Index | None) -> kl.Value:
        axis = len(indices)
        if axis == len(tables):
            if nearby:
                return _fetch_nearby(x, indices, place)
            return _fetch(x, indices, place, sweep.lanes, count)
        first = early[axis][0](place, count)

        def sample(tap: kl.Index) -> kl.Value:
            return blend([*indices, kl.clamp(first + tap, 0, x.shape[axis] - 1)], place, count)

        if unrolled[axis] == 1:  # this index lies inside, and one clamp is enough for the analysis
            is_bounded = bounds[axis] is not None and first.lanes == 1 < sweep.lanes
            return blend([*indices, first], place, count) if is_bounded else sample(0)
        total = kl.variable(0.0, kl.f32.with_lanes(sweep.lanes))
        for tap in range(unrolled[axis]) or kl.loop(taps[axis]):
            weight = early[axis][1 + tap] if isinstance(tap, int) else reader(axis, 1 + tap)
            total.set(kl.fma(sample(tap), weight(place, count).bitcast(kl.f32), total))
        return total.get()

    for place, count in sweep.vectors(out):
        out.store(place, blend([], place, count), count=count)


@kl.Kernel
def pad(
    out: kl.Buffer, x: kl.Buffer, paddings: tuple[Padding, ...], filler: Input, sweep: Sweep
) -> None:
    lanes, last, width = sweep.lanes, paddings[-1], x.shape[-1]
    outer = [kl.convert(at, kl.i32) for at in sweep.first(out)[:-1]]
    row = [*map(Padding.locate, paddings, outer, x.shape)]
    filling, in_row = filler.load((), lanes), kl.convert(width, kl.i32) > 0
    for padding, at, extent in zip(paddings, outer, x.shape, strict=False):
        if padding.mode == "constant":
            in_row &= ~outside(at - padding.before, extent)

    def at_edge(column: kl.Value) -> kl.Value:
        columns = column + kl.lane_numbers(lanes)
        sources = last.locate(columns, width)
        if last.mode != "constant":
            return x.gather((*row, sources))
        if not isinstance(last.before, int):
            return kl.select(sources == columns - last.before, x.gather((*row, sources)), filling)
        # Only one vector straddles the left edge, so its lanes move by a known distance.
        start = kl.clamp(column - last.before, 0, width - 1)
        loaded = x.load((*row, start), lanes, count=width - start)
        moved = loaded[[max(lane - last.before % lanes, 0) for lane in range(lanes)]]
        loaded = kl.select(column < last.before, moved, loaded)
        return kl.select(sources == columns - last.before, loaded, filling)

    for place, count in sweep.vectors(out):
        column = kl.convert(place[-1], kl.i32)
        value, start = kl.variable(filling), column - last.before
        with kl.when(in_row):
            if last.mode == "none":
                value.set(x.load((*row, start), lanes, count=count))
            else:
                inside = (start >= 0) & (start + lanes <= width)
                with kl.when(inside):
                    value.set(x.load((*row, start), lanes))
                with kl.when(~inside):
                    value.set(at_edge(column))
        out.store(place, value.get(), count=count)
