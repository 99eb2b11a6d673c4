"""Kernels that turn indices into the numbers of rows, and write rows at those numbers."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import devmem_shaders as kl
from devmem_shaders.kernels.elementwise import Sweep
from devmem_shaders.kernels.flags import IndexCheck

Combine: TypeAlias = Callable[[kl.Value, kl.Value], kl.Value]


@kl.Kernel
def number_rows(
    out: kl.Buffer,
    indices: kl.Buffer,
    check: IndexCheck,
    extents: tuple[kl.Index, ...],
    steps: tuple[kl.Index, ...],
    slopes: tuple[kl.Index, ...],
    sweep: Sweep,
) -> None:
    """out[p] = sum(indices[k, p] * steps[k]) + sum(p * slopes), or -1 if an index is outside."""
    lanes = sweep.lanes
    for place, count in sweep.vectors(out):
        row = kl.lane_numbers(lanes) * slopes[-1]
        for at, slope in zip(place, slopes, strict=True):
            row += at * slope
        inside = kl.constant(True, kl.boolean)
        for k, (extent, step) in enumerate(zip(extents, steps, strict=True)):
            index = check.position(indices.load((k, *place), lanes, count=count), extent)
            row, inside = row + index * step, inside & (index >= 0) & (index < extent)
        out.store(place, kl.select(inside, row, -1), count=count)


@kl.Kernel
def scatter_rows(
    out: kl.Buffer,
    updates: kl.Buffer,
    rows: kl.Buffer,
    combine: Combine | None,
    sweep: Sweep,
    first: kl.Int,
    share: kl.Int,
) -> None:
    """Each position takes `share` updates in turn. No other may have one for the same rows.

    `out` holds the rows from `first` on.
    """
    start = kl.position()[0] * share
    for number in kl.loop(start, start + share):
        row = rows[number] - first
        with kl.when((row >= 0) & (row < out.shape[0])):
            for (_, column), count in sweep.vectors(updates):
                value = updates.load((number, column), sweep.lanes, count=count)
                if combine:
                    value = combine(out.load((row, column), sweep.lanes, count=count), value)
                out.store((row, column), value, count=count)


class Sorted(NamedTuple):
    """Updates in the order of their rows, so that those for one row form a run."""

    rows: kl.Buffer
    numbers: kl.Buffer

    def is_for(self, place: kl.Value, row: kl.Value) -> kl.Value:
        inside = kl.clamp(place, 0, self.rows.shape[0] - 1)
        return (place == inside) & (self.rows[inside] == row)


@kl.Kernel
def scatter_runs(
    out: kl.Buffer,
    updates: kl.Buffer,
    order: Sorted,
    combine: Combine | None,
    sweep: Sweep,
    first: kl.Int,
    skip: kl.Int,
    steps: kl.Int,
) -> None:
    """The first position of a run takes `steps` of its updates in turn, after `skip` of them.

    Without `combine`, the last position stores its own.
    """
    place = kl.position()[0]
    wanted = order.rows[place]
    row = wanted - first
    acts = ~order.is_for(place + (-1 if combine else 1), wanted) & order.is_for(
        place + skip, wanted
    )
    with kl.when(acts & (row >= 0) & (row < out.shape[0])):
        for (_, column), count in sweep.vectors(updates):
            if combine is None:
                value = updates.load((order.numbers[place], column), sweep.lanes, count=count)
                out.store((row, column), value, count=count)
                continue
            total = kl.variable(out.load((row, column), sweep.lanes, count=count))
            for step in kl.loop(steps):
                at = place + skip + step
                kl.break_if(~order.is_for(at, wanted))
                value = updates.load((order.numbers[at], column), sweep.lanes, count=count)
                total.set(combine(total.get(), value))
            out.store((row, column), total.get(), count=count)
