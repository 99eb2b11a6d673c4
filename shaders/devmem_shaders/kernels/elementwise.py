"""The kernels behind every elementwise operator, copy and transposition."""

from collections.abc import Iterator
from typing import NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.formula import Output


class Sweep(NamedTuple):
    """How a grid covers a tensor: each position takes `span` elements of the last axis."""

    lanes: int
    span: int

    def first(self, out: kl.Buffer) -> tuple[kl.Index, ...]:
        """The place of this position's first element. A grid one axis short takes whole rows."""
        position: tuple[kl.Index, ...] = kl.position()
        if len(position) < len(out.shape):
            return *position, 0
        return *position[:-1], position[-1] * self.span

    def vectors(self, out: kl.Buffer) -> Iterator[tuple[tuple[kl.Index, ...], kl.Index | None]]:
        """The place and the count of each vector."""
        (*outer, start), width = self.first(out), out.shape[-1]
        if self.span == self.lanes:
            yield (*outer, start), width - start
            return
        length = kl.minimum(self.span, width - start)
        whole = length & -self.lanes
        for column in kl.loop(0, whole, self.lanes):
            yield (*outer, start + column), None
        with kl.when(whole < length):
            yield (*outer, start + whole), length - whole


@kl.Kernel
def elementwise(out: Output, sweep: Sweep) -> None:
    for place, count in sweep.vectors(out.buffer):
        out.store(place, kl.constant(0, kl.i32.with_lanes(sweep.lanes)), count)


@kl.Kernel
def indices(out: Output, sweep: Sweep) -> None:
    """The result is each element's index along the last axis."""
    for place, count in sweep.vectors(out.buffer):
        out.store(place, place[-1] + kl.lane_numbers(sweep.lanes), count)


@kl.Kernel
def elementwise_in_tiles(
    out: Output, swapped: tuple[kl.Buffer, ...], rows: int, lanes: int, ragged: bool, pixels: bool
) -> None:
    """Transpose each tile of `swapped` in registers, in place of out's operands that are None.

    With `pixels`, they are dense and have `rows` channels, so that a tile is one run of memory.
    """
    *outer, down, across = kl.position()
    height, width = out.buffer.shape[-2:]
    top, left = down * rows, across * lanes
    columns = [kl.minimum(left + k, width - 1) if ragged else left + k for k in range(lanes)]
    counts = (height - top, width - left) if ragged else (None, None)

    def rows_of(x: kl.Buffer) -> list[kl.Value]:
        if not pixels:
            return transposed([x.load((*outer, k, top), rows, count=counts[0]) for k in columns])
        start, length = x.offset((*outer, left, 0)), (width - left) * rows
        places = range(0, rows * lanes, lanes)
        run = [x.load(start + k, lanes, count=length - k if ragged else None) for k in places]
        return [kl.shuffle(run, range(row, rows * lanes, rows)) for row in range(rows)]

    tiles = [rows_of(x) for x in swapped]
    for row in range(rows):
        vectors = (tile[row] for tile in tiles)
        operands = tuple(next(vectors) if each is None else each for each in out.operands)
        with kl.when(top + row < height if ragged else True):
            nothing = kl.constant(0, kl.i32.with_lanes(lanes))
            out._replace(operands=operands).store((*outer, top + row, left), nothing, counts[1])


def transposed(columns: list[kl.Value]) -> list[kl.Value]:
    """Each round of taking even lanes, then odd ones, rotates the bits of an element's number."""
    rows, lanes, vectors = columns[0].lanes, len(columns), columns
    while vectors[0].lanes < lanes:
        vectors = [kl.join(vectors[k : k + 2]) for k in range(0, len(vectors), 2)]
    width = vectors[0].lanes
    for _ in range(rows.bit_length() - 1):
        vectors = [
            kl.shuffle(vectors[k : k + 2], range(odd, 2 * width, 2))
            for odd in (0, 1)
            for k in range(0, len(vectors), 2)
        ]
    return [vector[k : k + lanes] for vector in vectors for k in range(0, width, lanes)]
