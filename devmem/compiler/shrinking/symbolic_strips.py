"""The strips of a launch whose sizes vary, with the bytes that they touch as linear functions."""

from __future__ import annotations

from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from devmem.compiler.shrinking.strips import Progress, Strips, main_axes
from devmem.launch.launch import Launch
from devmem.launch.size_map import range_of
from devmem.memory.slot import Slot
from devmem_shaders.analysis import Box
from devmem_shaders.intervals import Interval
from devmem_shaders.ir import Memory, Node
from devmem_shaders.linear_bounds import Bounds, Line, LinearBounds, wrapped_arguments
from devmem_shaders.sizes import (
    ceil_divide,
    example,
    highest,
    lowest,
    smaller,
    standalone,
    varies,
)
from devmem_shaders.types import i32

_GROWTHS = (1 << 16, 64, 4)
"""How far a kernel's words may grow beyond their examples before bands are planned again."""
_MOST_WIDENINGS = 2
_MOST_SEARCHED = 512


class Reach(NamedTuple):
    """As `Progress`. Neither line falls, so both also hold before and after the launch's strips."""

    ahead: Line
    behind: Line


class SymbolicStrips:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.limits: list[tuple[int, int]] = []
        """Pairs of sizes. The reaches are right while no first one exceeds its second."""
        self._axis = next(iter(main_axes(launch.example)), 0)
        bounds, footprints = self._analysed()
        self.limits += bounds.limits
        self.count = standalone(bounds.strips)
        self.accesses: dict[Slot, Reach] = {}
        self.writes: dict[Slot, Reach] = {}
        module, touched = launch.build.module, []
        for x, buffer, slot in zip(launch.operands, module.buffers, launch.slots, strict=True):
            low, high = footprints.get(buffer) or Bounds.between(0, -1)
            ends = low.plus(Line(0, x.offset)), high.plus(Line(0, x.offset + 1))
            touched.append((slot, Bounds(*(end.times(x.dtype.itemsize) for end in ends))))
        for slot in dict.fromkeys(x for x in launch.slots if x.role != "constant"):
            every = [ends for x, ends in touched if x is slot]
            self.accesses[slot] = self._reach(bounds.hull(every), slot)
            if slot in launch.written:
                own = [ends for x, ends in compress(touched, module.writes) if x is slot]
                only = len(own) == len(every)
                self.writes[slot] = (
                    self.accesses[slot] if only else self._reach(bounds.hull(own), slot)
                )

    def box(self, start: int, stop: int) -> Box:
        """Of these strips, which may lie beyond the last."""
        box, axis = [*self.launch.box], self.launch.box[self._axis]
        ends = (smaller(axis.start + strip * self._width, axis.stop) for strip in (start, stop))
        box[self._axis] = range_of(*ends)
        return box

    def _analysed(self) -> tuple[LinearBounds, dict[Memory, Bounds]]:
        """Strips widen until they pass through the kernel's divisions, as an image's rows do."""
        launch, module = self.launch, self.launch.build.module
        box = [(axis.start, axis.stop) for axis in launch.box]
        known = self._intervals()
        buffers = {*compress(module.buffers, (x.role != "constant" for x in launch.slots))}
        self._width = 1
        for widenings in range(_MOST_WIDENINGS + 1):
            bounds = LinearBounds(
                module.analysis, known, box, launch.words, self._axis, self._width
            )
            footprints, wider = bounds.footprints(buffers), bounds.wider
            last = wider is None or example(wider) >= example(bounds.strips)
            if last or widenings == _MOST_WIDENINGS:
                break
            self._width *= wider or 1
        return bounds, footprints

    def _intervals(self) -> dict[Node, Interval]:
        """Of the kernel's integers, while its words grow as far as they can without harm."""
        launch, analysis = self.launch, self.launch.build.module.analysis
        words = [n if k in analysis.index_words else 0 for k, n in enumerate(launch.words)]
        numbers = [*words, *(axis.stop for axis in launch.box)]

        @cache
        def known(growth: int) -> dict[Node, Interval]:
            ends = [_interval(n, growth) for n in numbers]
            positions = [(0, max(high - 1, 0)) for _, high in ends[len(words) :]]
            return analysis.index_intervals(positions, ends[: len(words)])

        fewest = wrapped_arguments(known(_GROWTHS[-1]))
        growth = next(x for x in _GROWTHS if wrapped_arguments(known(x)) <= fewest)
        for n in filter(varies, numbers):
            low, high = _interval(n, growth)
            self.limits += (low, n), (n, high)
        return known(growth)

    def _reach(self, touched: Bounds, slot: Slot) -> Reach:
        low, high = touched
        low = Line(low.slope // low.divisor, low.offset // low.divisor)
        high = Line(ceil_divide(high.slope, high.divisor), ceil_divide(high.offset, high.divisor))
        if example(low.slope) <= 0:
            low = Line(0, low.offset if low.is_flat else 0)
        if example(high.slope) <= 0:
            high = Line(0, slot.nbytes)
        self.limits += [(1, x.slope) for x in (low, high) if not x.is_flat]
        behind = Line(high.slope, high.offset - high.slope)
        return Reach(*(Line(*map(standalone, line)) for line in (low, behind)))


def _interval(n: int, growth: int) -> tuple[int, int]:
    if not varies(n):
        return example(n), example(n)
    most = min(growth * max(abs(example(n)), 1), i32.highest)
    return int(max(lowest(n), -most if example(n) < 0 else 0)), int(min(highest(n), most))


class ExampleStrips(Strips):
    """The same at the examples, for the search."""

    def __init__(self, symbolic: SymbolicStrips, plain: Launch) -> None:
        self.launch, self.symbolic = plain, symbolic
        total = max(example(symbolic.count), 1)
        self.starts = [*range(0, total, ceil_divide(total, _MOST_SEARCHED)), total]
        """Where each of these strips starts, in the symbolic ones."""
        self.count = len(self.starts) - 1
        slots = dict(zip(symbolic.launch.slots, plain.slots, strict=True))
        self.accesses = {
            slots[x]: self._progress(r, slots[x]) for x, r in symbolic.accesses.items()
        }
        self.writes = {
            slots[x]: self.accesses[slots[x]]
            if reach is symbolic.accesses[x]
            else self._progress(reach, slots[x])
            for x, reach in symbolic.writes.items()
        }

    def _progress(self, reach: Reach, slot: Slot) -> Progress:
        starts = np.array(self.starts)
        ahead, behind = (x.example.slope * starts + x.example.offset for x in reach)
        return Progress.of(np.clip([[ahead[:-1], behind[1:]]], 0, slot.nbytes))
