"""Cuts a launch's grid into strips in the order in which they pass through memory: rows, mostly.

Nothing here knows an operator. Halos, strides and borders all follow from the bytes that each
strip may touch, which the kernel's indices give.
"""

from copy import copy
from itertools import product
from math import prod
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from devmem.launch.launch import Launch
from devmem.memory.slot import Slot
from devmem_shaders.analysis import Box
from devmem_shaders.sizes import ceil_divide

_USUAL_STRIPS = 512
_MOST_STRIPS = 8192
_LARGE_STRIP = 128 << 10
"""Larger strips are cut finer than usual, since each launch of a chain lags by a whole strip."""
NEVER = 1 << 62


class Progress(NamedTuple):
    """How a launch's strips pass through one slot."""

    ahead: list[int]
    """[p]: the lowest byte that the strips from p on touch."""
    behind: list[int]
    """[p]: the end of the bytes that the strips before p touch."""

    @classmethod
    def of(cls, reach: NDArray[np.int64]) -> Self:
        starts, stops = reach[:, 0].min(axis=0), reach[:, 1].max(axis=0)
        ahead = np.minimum.accumulate(starts[::-1])[::-1].tolist()
        return cls([*ahead, NEVER], [0, *np.maximum.accumulate(stops).tolist()])


class Strips:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._pieces = _pieces(launch)
        boxes = [self._box(pieces) for pieces in product(*self._pieces.values())]
        self.count = len(boxes)
        self.accesses: dict[Slot, Progress] = {}
        self.writes: dict[Slot, Progress] = {}
        """A layer of a dense block reads further in the joined tensor than it writes."""
        reach, writes = launch.reach(boxes), np.array(launch.build.module.writes, bool)
        for slot in dict.fromkeys(launch.slots):
            if slot.role != "constant":
                own = np.array([other is slot for other in launch.slots])
                self.accesses[slot] = every = Progress.of(reach[own])
                if slot in launch.written:
                    only = writes[own].all()
                    self.writes[slot] = every if only else Progress.of(reach[own & writes])

    def of_like(self, launch: Launch) -> Self:
        """The strips of a launch that differs only in which slots it uses."""
        strips, slots = copy(self), dict(zip(self.launch.slots, launch.slots, strict=True))
        strips.launch = launch
        strips.accesses = {slots[slot]: progress for slot, progress in self.accesses.items()}
        strips.writes = {slots[slot]: progress for slot, progress in self.writes.items()}
        return strips

    def boxes(self, strips: range) -> list[Box]:
        """The few boxes that make up these strips."""
        axes = list(self._pieces.values())
        return [self._box(pieces) for pieces in _cover(strips, axes)]

    def _box(self, pieces: tuple[range, ...]) -> Box:
        chosen = dict(zip(self._pieces, pieces, strict=True))
        return [chosen.get(axis, whole) for axis, whole in enumerate(self.launch.box)]


def _main_operand(launch: Launch) -> int:
    slots, writes = launch.slots, launch.build.module.writes
    return max(
        range(len(slots)), key=lambda k: (slots[k].role == "temporary", writes[k], slots[k].nbytes)
    )


def main_axes(launch: Launch) -> list[int]:
    """The axes of the grid, from that along which the main operand advances most."""
    box, main = launch.box, _main_operand(launch)
    axes = [axis for axis, extent in enumerate(box) if len(extent) > 1]
    first = [extent[:1] for extent in box]
    ends = [[*first[:axis], box[axis][-1:], *first[axis + 1 :]] for axis in axes]
    origin, *reached = launch.reach([first, *ends])[main, 0].tolist()
    steps = {
        axis: (end - origin) // (len(box[axis]) - 1)
        for axis, end in zip(axes, reached, strict=True)
    }
    return sorted(axes, key=lambda axis: -steps[axis])


def _pieces(launch: Launch) -> dict[int, list[range]]:
    """The one or two main axes, each cut into pieces."""
    box, chosen, main = launch.box, main_axes(launch)[:2], launch.slots[_main_operand(launch)]
    if len(chosen) == 2 and not _second_axis_helps(launch, *chosen):
        chosen.pop()
    most = min(max(main.nbytes // _LARGE_STRIP, _USUAL_STRIPS), _MOST_STRIPS)
    pieces: dict[int, list[range]] = {}
    for axis in chosen:
        size = ceil_divide(len(box[axis]), most // prod(map(len, pieces.values())))
        pieces[axis] = [box[axis][at : at + size] for at in range(0, len(box[axis]), size)]
    return pieces


def _second_axis_helps(launch: Launch, *axes: int) -> bool:
    """Whether it shrinks every large temporary, as the rows within a batch's images do."""
    boxes = [
        [extent[:1] if axis in axes[:count] else extent for axis, extent in enumerate(launch.box)]
        for count in (1, 2)
    ]
    reach = launch.reach(boxes)[[slot.role == "temporary" for slot in launch.slots]]
    coarse, fine = (reach[:, 1] - reach[:, 0]).T
    large = 16 * coarse > coarse.max(initial=0)
    few = len(launch.box[axes[0]]) <= _USUAL_STRIPS // 4
    return bool(few and large.any() and (2 * fine <= coarse)[large].all())


def _cover(strips: range, axes: list[list[range]]) -> list[tuple[range, ...]]:
    def joined(pieces: list[range]) -> range:
        return range(pieces[0].start, pieces[-1].stop)

    if len(axes) < 2:
        return [tuple(joined(pieces[strips.start : strips.stop]) for pieces in axes)]
    outer, inner = axes
    parts: list[tuple[range, ...]] = []
    at = strips.start
    while at < strips.stop:
        row, column = divmod(at, len(inner))
        rows = 1 if column else max(1, (strips.stop - at) // len(inner))
        columns = inner[column : column + strips.stop - at]
        parts.append((joined(outer[row : row + rows]), joined(columns)))
        at += rows * len(columns)
    return parts
