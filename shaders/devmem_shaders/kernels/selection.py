"""Finds the elements that are not zero: first how many each span holds, and then where they are."""

import operator
from typing import NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.sorting import key_of

_BLOCK = 16
"""Vectors whose finds are collected before they are written."""


class Search(NamedTuple):
    x: kl.Buffer
    """A vector."""
    span: kl.Value
    lanes: int

    def range(self) -> tuple[kl.Value, kl.Value]:
        start = kl.minimum(kl.index() * self.span, self.x.shape[0])
        return start, kl.minimum(self.span, self.x.shape[0] - start)

    def found(self, at: kl.Value, count: kl.Value | None) -> kl.Value:
        x = self.x.load(at, self.lanes, count=count)
        if x.type.kind == "f":  # on the bits, since a driver may take a denormal number for 0
            return x.bitcast(kl.i32) << 1 != 0
        return x.cast(kl.boolean)


@kl.Kernel
def count_found(counts: kl.Buffer, search: Search) -> None:
    start, length = search.range()
    whole = length & -search.lanes
    total = kl.variable(search.found(start + whole, length - whole).cast(kl.i32))
    for at in kl.loop(0, whole, search.lanes):
        total += search.found(start + at, None).cast(kl.i32)
    counts[kl.index()] = kl.fold_lanes(operator.add, total.get())


@kl.Kernel
def list_found(
    out: kl.Buffer, totals: kl.Buffer, search: Search, extents: tuple[kl.Index, ...]
) -> None:
    """Write a column of indices for each find. `totals` has the finds up to each span's end.

    `extents` are those of all axes but the first.
    """
    part, lanes = kl.index(), search.lanes
    start, length = search.range()
    column = kl.variable(totals.load(kl.maximum(part - 1, 0), when=part > 0))
    size = _BLOCK * lanes
    finds = kl.private_array(kl.i32, size + lanes)
    for block in kl.loop(0, length, size):
        count = kl.variable(0)
        for at in kl.loop(block, kl.minimum(block + size, length), lanes):
            found = search.found(start + at, length - at)
            with kl.when(kl.fold_lanes(operator.or_, found)):
                for lane, step in enumerate(found.cast(kl.i32)):
                    finds[count.get()] = start + at + lane
                    count += step
        stop = kl.clamp(kl.minimum(count, out.shape[1] - column), 0, size)
        for at in kl.loop(0, stop, lanes):
            flat = finds.load(at, lanes, count=stop - at)
            for axis, index in enumerate(_unravelled(flat, extents)):
                out.store((axis, column + at), index.cast(out.dtype), count=stop - at)
        column += stop


def _unravelled(flat: kl.Value, extents: tuple[kl.Index, ...]) -> list[kl.Value]:
    indices: list[kl.Value] = []
    for extent in reversed(extents):
        outer = (flat.cast(kl.u32) // kl.convert(extent, kl.i32).cast(kl.u32)).cast(kl.i32)
        flat, indices = outer, [flat - outer * extent, *indices]
    return [flat, *indices]


@kl.Kernel
def mark_changes(out: kl.Buffer, x: kl.Buffer, order: kl.Buffer) -> None:
    """Whether each element of x[order] is the first, or sorts after the one before it."""
    at = kl.index()
    before, own = (key_of(x[order[k].cast(kl.i32)]) for k in (kl.maximum(at - 1, 0), at))
    out[at] = (at == 0) | (before != own)


@kl.Kernel
def measure_runs(out: kl.Buffer, starts: kl.Buffer, end: kl.Int) -> None:
    at, last = kl.index(), starts.shape[0] - 1
    stop = kl.select(at < last, starts[kl.minimum(at + 1, last)], end)
    out[at] = (stop - starts[at]).cast(out.dtype)
