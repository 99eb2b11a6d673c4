"""Lists of detections, whose length only the device knows, and the jobs that order and thin them.

A list is an i32 matrix. Its first element is the count, and each later row has room for a record.
"""

from collections.abc import Sequence
from typing import NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.sorting import Record, float_of, key_of, packed, padding, unpacked
from devmem_shaders.kernels.suppression import Candidate

FIELDS = "x", "y", "width", "height", "model", "score"
X, Y, WIDTH, HEIGHT, MODEL, SCORE = range(len(FIELDS))
REACH = 2
"""Hits that are near each other lie at most this many cells apart."""
FARTHEST = (1 << 15) - 1
"""In half pixels. The sum of two such squares fits i32."""
_ORDER = MODEL, SCORE, Y, X, WIDTH, HEIGHT


@kl.Kernel
def clear(words: kl.Buffer, share: int) -> None:
    first = kl.index() * share
    for k in kl.loop(first, kl.minimum(first + share, words.shape[0])):
        words[k] = 0


def append(hits: kl.Buffer, record: Sequence[kl.Value]) -> None:
    _write(hits, hits.atomic_add((0, 0), 1), record)


class Ranking(NamedTuple):
    """The job that sorts a list in its place."""

    hits: kl.Buffer
    words: int = len(FIELDS) // 2

    def length(self, room: kl.Value) -> kl.Value:
        return kl.clamp(self.hits[0, 0], 0, room)

    @property
    def fields(self) -> kl.Buffer:
        """Transposed, so that vectors run along the hits."""
        x = self.hits
        return kl.Buffer(x.memory, x.dtype, x.shape[::-1], x.strides[::-1])

    def bound(self) -> Record:
        return padding(self.words)

    def read(self, line: kl.Value, column: kl.Value, lanes: int, count: kl.Value) -> Record:
        keys = [self.fields.load((k, 1 + column), lanes, count=count) for k in _ORDER]
        keys[1] = ~key_of(keys[1].bitcast(kl.f32))
        return [*map(packed, keys[::2], keys[1::2])]

    def write(self, line: kl.Value, column: kl.Value, record: Record, count: kl.Value) -> None:
        keys = [key for word in record for key in unpacked(word)]
        keys[1] = float_of(~keys[1]).bitcast(kl.i32)
        for field, key in zip(_ORDER, keys, strict=True):
            self.fields.store((field, 1 + column), key, count=count)


class Map(NamedTuple):
    """Where the kept hits' centres lie, in half pixels. A cell is too small to hold two."""

    cells: kl.Buffer
    """(model, row, column), with a margin of `REACH`: 0, or 1 + the centre's place in the cell."""
    side: kl.Value
    limit: kl.Value
    """The square of the least distance between two kept hits."""

    def near(self, dx: kl.Value, dy: kl.Value) -> kl.Value:
        dx, dy = (kl.minimum(abs(distance), FARTHEST) for distance in (dx, dy))
        return dx * dx + dy * dy < self.limit

    def blocks(self, shape: kl.Value, count: kl.Value) -> kl.Value:
        model, x, y = shape
        row, column, side = y // self.side, x // self.side, self.side
        taken = kl.constant(False, kl.boolean)
        for i in range(2 * REACH + 1):
            for j in range(2 * REACH + 1):
                place = self._cell((model, row + i, column + j)) - 1
                dx = (column + (j - REACH)) * side + (place & 0xFFFF) - x
                dy = (row + (i - REACH)) * side + (place >> 16) - y
                taken |= (place >= 0) & self.near(dx, dy)
        return taken

    def _cell(self, at: tuple[kl.Value, ...]) -> kl.Value:
        """Unlike a load, an atomic is sure to see what other members of a team have added."""
        return self.cells[at] if kl.target().serial else self.cells.atomic_max(at, 0)

    def add(self, shape: kl.Value, number: kl.Value) -> kl.Value:
        model, x, y = shape
        cell = model, y // self.side + REACH, x // self.side + REACH
        return self.cells.atomic_exchange(cell, (y % self.side << 16 | x % self.side) + 1)


class Thinning(NamedTuple):
    """The job that copies the sorted hits that are near no copied one."""

    hits: kl.Buffer
    out: kl.Buffer
    map: Map

    @property
    def shape_type(self) -> kl.Type:
        return kl.i32.with_lanes(3)

    def candidates(self, line: kl.Value, first: kl.Value) -> kl.Value:
        return kl.clamp(self.hits[0, 0], 0, self.hits.shape[0] - 1)

    def limit(self) -> kl.Value:
        return kl.constant(kl.i32.highest, kl.i32)

    def total(self, line: kl.Value) -> tuple[kl.Buffer, tuple[kl.Index, ...]]:
        return self.out, (0, 0)

    def kept(self, worker: kl.Value) -> Map:
        return self.map

    def read(self, line: kl.Value, place: kl.Value) -> Candidate:
        hit = [self.hits[place + 1, field] for field in range(len(FIELDS))]
        centre = kl.join([hit[MODEL], 2 * hit[X] + hit[WIDTH], 2 * hit[Y] + hit[HEIGHT]])
        return Candidate(centre, kl.constant(True, kl.boolean), lambda k: _write(self.out, k, hit))

    def conflict(self, a: kl.Value, b: kl.Value) -> kl.Value:
        return (a[0] == b[0]) & self.map.near(a[1] - b[1], a[2] - b[2])


def _write(hits: kl.Buffer, number: kl.Value, record: Sequence[kl.Value]) -> None:
    for field, value in enumerate(record):
        hits[number + 1, field] = value
