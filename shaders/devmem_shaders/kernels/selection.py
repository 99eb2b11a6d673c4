"""Finds the elements that are not zero: first how many each span holds, and then where they are."""

import operator
from typing import NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.sorting import key_of

_BLOCK = 16
"""Vectors whose finds are collected before they are written."""
_CACHE_BITS = 11
_CACHED = 1 << _CACHE_BITS
_GOLDEN = -0x61C8864680B583EB
"""2**64 over the golden ratio. The top bits of a product with it spread neighbours evenly."""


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
def drop_repeats(firsts: kl.Buffer, numbers: kl.Buffer, total: kl.Buffer, x: kl.Buffer) -> None:
    """List the elements that a cache of recent values does not hold, and number each by that list.

    One invocation does it all. The list has the first occurrence of each value, and maybe others.
    """
    keys, entries = kl.private_array(kl.i64, _CACHED), kl.private_array(kl.i32, _CACHED)
    for slot in kl.loop(_CACHED):
        keys[slot], entries[slot] = 0, -1
    count = kl.variable(0)
    for at in kl.loop(x.shape[0]):
        key = key_of(x[at]).cast(kl.i64)
        slot = (key * _GOLDEN >> 64 - _CACHE_BITS).cast(kl.i32) & _CACHED - 1
        with kl.when((keys[slot] != key) | (entries[slot] < 0)):
            keys[slot], entries[slot], firsts[count.get()] = key, count, at
            count += 1
        numbers[at] = entries[slot]
    total[0] = count
