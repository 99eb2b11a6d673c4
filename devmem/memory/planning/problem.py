"""Buffers as arrays, on the shortest time axis that keeps every overlap."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from devmem.memory.planning.buffer import Buffer
from devmem_shaders.cached import cached_property

Array: TypeAlias = NDArray[np.int64]

FREE = -1
"""In place of a fixed offset."""

MAX_BYTES = 2**61
"""The most that offsets can reach, so that a sum of a few stays within 64 bits."""


class Problem:
    """Buffers to place. Most methods need each of them to have a piece.

    A *piece* is a rectangle that a buffer takes: the whole buffer, unless it has gaps. A *section*
    is a stretch of time in which no piece starts after another has ended. Two pieces are alive
    together exactly if they share a section, so sections serve as the time axis.

    Attributes:
        size, alignment, fixed: One entry for each buffer.
        owner, lower, upper, start, stop: One entry for each piece, ordered by owner and time.
        times: Each piece's `lower` and `upper` as they were given, not as sections.
        cover: The sections of all pieces, added up.
    """

    def __init__(self, buffers: Array, pieces: Array) -> None:
        self._buffers, self._pieces = buffers, pieces
        self.size, self.alignment, self.fixed = np.ascontiguousarray(buffers.T)
        self.owner, lower, upper, self.start, self.stop = np.ascontiguousarray(pieces.T)
        self.times = lower, upper
        self.lower, self.upper = _sections(lower, upper)
        self.sections = int(self.upper.max(initial=0))
        self.cover = int((self.upper - self.lower).sum())
        self._first_piece = np.searchsorted(self.owner, np.arange(len(self) + 1))

    @classmethod
    def of(cls, buffers: Sequence[Buffer], fixed: Sequence[int | None]) -> "Problem":
        rows = [
            (buffer.size, buffer.alignment, FREE if offset is None else offset)
            for buffer, offset in zip(buffers, fixed, strict=True)
        ]
        pieces = [
            (owner, *piece) for owner, buffer in enumerate(buffers) for piece in buffer.pieces()
        ]
        return cls(
            np.array(rows, np.int64).reshape(-1, 3), np.array(pieces, np.int64).reshape(-1, 5)
        )

    def __len__(self) -> int:
        return len(self.size)

    def select(self, members: Array) -> "Problem":
        """The problem of these buffers alone."""
        first = self._first_piece[members]
        counts = self._first_piece[members + 1] - first
        owner = np.repeat(np.arange(len(members)), counts)
        pieces = self._pieces[np.arange(len(owner)) + (first + counts - counts.cumsum())[owner]]
        pieces[:, 0] = owner
        return Problem(self._buffers[members], pieces)

    def during(self, lower: int, upper: int, fixed: Array) -> tuple[Array, "Problem"]:
        """The buffers alive in the sections `[lower, upper)`, and their problem there alone.

        `fixed` replaces the fixed offsets.
        """
        alive = np.flatnonzero((self.lower < upper) & (lower < self.upper))
        members, owner = np.unique(self.owner[alive], return_inverse=True)
        clipped = np.clip([self.lower[alive], self.upper[alive]], lower, upper)
        pieces = np.column_stack([owner, *clipped, self.start[alive], self.stop[alive]])
        buffers = np.column_stack([self.size[members], self.alignment[members], fixed[members]])
        return members, Problem(buffers, pieces)

    @cached_property
    def lifetimes(self) -> tuple[Array, Array]:
        """Each buffer's first section, and the one after its last."""
        return self.lower[self._first_piece[:-1]], self.upper[self._first_piece[1:] - 1]

    @cached_property
    def plain(self) -> NDArray[np.bool_]:
        """Which buffers are one full rectangle that may go anywhere."""
        first = self._first_piece[:-1]
        whole = (self.stop - self.start)[first] == self.size
        return np.asarray(whole & (np.diff(self._first_piece) == 1) & (self.fixed == FREE))

    @cached_property
    def granule(self) -> int:
        """Every piece starts at a multiple of this in every plan."""
        return int(np.gcd.reduce(np.concatenate([self.alignment, self.start]))) or 1

    @cached_property
    def padded(self) -> Array:
        """Each piece's bytes, with the padding that no other piece can use."""
        extent = self.stop - self.start
        return np.asarray(extent + -extent % self.granule)

    def load(self, weights: Array) -> Array:
        """For each section, the sum of `weights` over its pieces."""
        change = np.zeros(self.sections + 1, np.int64)
        np.add.at(change, self.lower, weights)
        np.subtract.at(change, self.upper, weights)
        return change.cumsum()

    def aligned_bound(self) -> int:
        """A lower bound that counts the padding of all but the top piece in the fullest section."""
        load = self.load(self.padded)
        fullest = load.argmax()
        alive = (self.lower <= fullest) & (fullest < self.upper)
        padding = self.padded - (self.stop - self.start)
        return int(load[fullest] - padding[alive].max(initial=0))

    def pool_size(self, offsets: Array) -> int:
        return int((offsets + self.size).max(initial=0))

    def spanning(self) -> NDArray[np.bool_]:
        """Which buffers can go to the bottom of any plan without making it larger."""
        step = math.lcm(*sorted(set(self.alignment.tolist()))[:64])
        if step > MAX_BYTES or (step % self.alignment).any() or not self.plain.all():
            return np.zeros(len(self), np.bool_)
        return np.asarray((self.upper - self.lower == self.sections) & (self.size % step == 0))

    def independent_groups(self, members: Array) -> list[Array]:
        """Split `members` into groups, at each time when none of them is alive."""
        lower, upper = self.lifetimes
        members = members[np.argsort(lower[members], kind="stable")]
        reach = np.maximum.accumulate(upper[members])
        cuts = np.flatnonzero(lower[members][1:] >= reach[:-1]) + 1
        return np.split(members, cuts) if len(members) else []


def _sections(lower: Array, upper: Array) -> tuple[Array, Array]:
    count = len(lower)
    # Ends come first in a tie, because lifetimes are half-open.
    events = np.argsort(np.concatenate([upper, lower]), kind="stable")
    is_end = events < count
    section = np.zeros(2 * count, np.int64)
    section[events[1:]] = np.cumsum(is_end[1:] & ~is_end[:-1])
    return section[count:], section[:count]
