"""Merges buffers that together make a rectangle, which gives a smaller problem of the same bound.

A plan of the merged problem is one of the original. The reverse need not hold, so a failure
proves nothing.
"""

from collections import defaultdict
from collections.abc import Generator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from devmem.memory.planning.buffer import Buffer
from devmem.memory.planning.problem import Array, Problem
from devmem.memory.planning.search import Attempt, Infeasible

_MAX_ROUNDS = 64
_MAX_BUFFERS = 10_000
"""Merging is plain Python, and would overrun a time limit with more."""


class _Block(NamedTuple):
    lower: int
    upper: int
    size: int
    alignment: int
    members: list[tuple[int, int]]
    """Each buffer, and its offset in the block."""


class Merger:
    def __init__(self, problem: Problem) -> None:
        padded = problem.size + -problem.size % problem.alignment
        rows = np.column_stack([*problem.times, padded, problem.alignment]).tolist()
        blocks = [_Block._make([*row, [(k, 0)]]) for k, row in enumerate(rows)]
        for _ in range(_MAX_ROUNDS):
            count, blocks = len(blocks), _chained(_stacked(blocks))
            if len(blocks) == count:
                break
        self.problem = Problem.of([Buffer(*block[:4]) for block in blocks], [None] * len(blocks))
        places = [(k, at, shift) for at, x in enumerate(blocks) for k, shift in x.members]
        _, self._block, self._shift = np.array(sorted(places)).T

    @staticmethod
    def suits(problem: Problem) -> bool:
        return len(problem) <= _MAX_BUFFERS and bool(problem.plain.all())

    def expand(self, offsets: Array) -> Array:
        """A plan of the merged problem, as one of the original."""
        return np.asarray(offsets[self._block] + self._shift)

    def attempt(
        self, merged: Attempt, capacity: int, number: int
    ) -> Generator[int, None, Array | None]:
        """An attempt on the merged problem, as one on the original."""
        offsets = None
        with suppress(Infeasible):
            offsets = yield from merged(capacity, number)
        return None if offsets is None else self.expand(offsets)


def _stacked(blocks: list[_Block]) -> list[_Block]:
    """Those with the same lifetime go on top of each other."""
    stacks: dict[tuple[int, int, int], _Block] = {}
    for block in blocks:
        key = block.lower, block.upper, block.alignment
        if below := stacks.get(key):
            below.members.extend((k, below.size + shift) for k, shift in block.members)
            block = below._replace(size=below.size + block.size)
        stacks[key] = block
    return list(stacks.values())


def _chained(blocks: list[_Block]) -> list[_Block]:
    """One takes over from another of its size that ends as it starts, if neither has a rival."""
    starting, ending = defaultdict(list), defaultdict(list)
    for block in blocks:
        starting[block.lower, block.size, block.alignment].append(block)
        ending[block.upper, block.size, block.alignment].append(block)
    joints = {key for key, found in starting.items() if len(found) == len(ending[key]) == 1}
    chains = []
    for block in blocks:
        if (block.lower, block.size, block.alignment) not in joints:
            while (key := (block.upper, block.size, block.alignment)) in joints:
                [successor] = starting[key]
                block.members.extend(successor.members)
                block = block._replace(upper=successor.upper)
            chains.append(block)
    return chains
