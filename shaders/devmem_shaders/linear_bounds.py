"""The interval analysis for symbolic sizes: bounds that are linear in the number of a strip.

A strip is a run of positions along one axis of the grid, with all positions of the other axes.
Where several bounds are right, the examples choose one, which is then right at every size.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from math import gcd
from typing import NamedTuple

from devmem_shaders.analysis import Analysis
from devmem_shaders.intervals import Interval, is_exact
from devmem_shaders.ir import Memory, Node
from devmem_shaders.sizes import (
    at_most,
    ceil_divide,
    example,
    is_multiple,
    larger,
    same,
    varies,
    without_constant,
)
from devmem_shaders.types import i32


class Line(NamedTuple):
    slope: int
    offset: int

    def at(self, strip: int) -> int:
        return self.slope * strip + self.offset

    def plus(self, other: Line) -> Line:
        return Line(self.slope + other.slope, self.offset + other.offset)

    def times(self, factor: int) -> Line:
        return Line(self.slope * factor, self.offset * factor)

    @property
    def is_flat(self) -> bool:
        return same(self.slope, 0)

    @property
    def example(self) -> Line:
        return Line(example(self.slope), example(self.offset))


class Bounds(NamedTuple):
    low: Line
    high: Line

    @classmethod
    def between(cls, low: int, high: int) -> Bounds:
        return cls(Line(0, low), Line(0, high))

    def negated(self) -> Bounds:
        return Bounds(self.high.times(-1), self.low.times(-1))

    @property
    def is_point(self) -> bool:
        return self.low.is_flat and same(self.low, self.high)


class LinearBounds:
    """They hold while each of the kernel's integers stays within its interval in `known`."""

    def __init__(
        self,
        known: dict[Node, Interval],
        box: Sequence[tuple[int, int]],
        words: Sequence[int],
        axis: int,
        width: int,
    ) -> None:
        """`box` has each axis's start and stop. A strip has `width` positions."""
        self._known, self._box, self._words = known, box, words
        self._axis, self._width = axis, width
        self.strips = ceil_divide(box[axis][1] - box[axis][0], width)
        self.wider: int | None = None
        """A factor by which wider strips would pass through a division."""
        self._found: dict[Node, Bounds] = {}

    def footprints(self, analysis: Analysis, buffers: set[Memory]) -> dict[Memory, Bounds]:
        """The first and last element that a strip can touch, for each buffer that it may."""
        accesses = [
            (access, offsets)
            for access, offsets in analysis.accesses.items()
            if access.memory in buffers and all(self._known[x][1] for x in access.conditions)
        ]
        for node in analysis.inputs_of([access.base for access, _ in accesses]):
            self._found[node] = self._bounds(node)
        each: dict[Memory, list[Bounds]] = {}
        for access, (first, last) in accesses:
            low, high = self._found[access.base]
            if not self._fits_i32(low, high):  # so the index may have wrapped around
                low, high = Bounds.between(i32.lowest, i32.highest)
            ends = low.plus(Line(0, first)), high.plus(Line(0, last + access.lanes - 1))
            each.setdefault(access.memory, []).append(Bounds(*ends))
        return {memory: self.hull(found) for memory, found in each.items()}

    def hull(self, bounds: Sequence[Bounds]) -> Bounds:
        low = self._above(x.low.times(-1) for x in bounds).times(-1)
        return Bounds(low, self._above(x.high for x in bounds))

    def _fits_i32(self, *lines: Line) -> bool:
        ends = (x.example.at(strip) for x in lines for strip in (0, example(self.strips) - 1))
        return all(i32.lowest <= end <= i32.highest for end in ends)

    def _plain(self, node: Node) -> Bounds:
        return Bounds.between(*map(int, self._known[node]))

    def _bounds(self, node: Node) -> Bounds:
        low, high = self._known[node]
        if low == high or node.is_data or node.type.bits < 32 or not is_exact(node):
            return self._plain(node)
        return self._linear(node) or self._piecewise(node) or self._plain(node)

    def _linear(self, node: Node) -> Bounds | None:
        """These are right modulo 2**32, also where a step wraps around."""
        args = [self._found[x] for x in node.args]
        match node.op:
            case "position":
                start, stop = self._box[node.attr]
                if node.attr != self._axis:
                    return Bounds.between(start, stop - 1)
                return Bounds(Line(self._width, start), Line(self._width, start + self._width - 1))
            case "parameter" if node.type == i32:
                return Bounds.between(self._words[node.attr], self._words[node.attr])
            case "cast" if node.args[0].type.scalar == node.type.scalar:
                return args[0]
            case "add" | "sub":
                a, b = args[0], args[1] if node.op == "add" else args[1].negated()
                return Bounds(a.low.plus(b.low), a.high.plus(b.high))
            case "neg":
                return args[0].negated()
            case "mul":
                return self._product(*node.args) or self._product(*node.args[::-1])
            case "shl" if args[1].is_point and not varies(shift := args[1].low.offset):
                return Bounds(*(x.times(1 << shift) for x in args[0])) if 0 <= shift < 31 else None
        return None

    def _product(self, value: Node, factor: Node) -> Bounds | None:
        x, by, (least, most) = self._found[value], self._found[factor], self._known[factor]
        if by.is_point and (least >= 0 or most <= 0):
            scaled = Bounds(*(line.times(by.low.offset) for line in x))
            return scaled if least >= 0 else Bounds(scaled.high, scaled.low)
        if least >= 0 and self._known[value][0] >= 0 and by.high.is_flat and not x.is_point:
            x, by = self._unwrapped(value), self._unwrapped(factor)
            return Bounds(x.low.times(int(least)), x.high.times(by.high.offset))
        return None

    def _unwrapped(self, node: Node) -> Bounds:
        may_wrap = self._known[node] == (node.type.lowest, node.type.highest)
        return self._plain(node) if may_wrap else self._found[node]

    def _piecewise(self, node: Node) -> Bounds | None:
        args = [*map(self._unwrapped, node.args)]
        found = None
        match node.op, args:
            case "cast", [x] if self._known[node] == self._known[node.args[0]]:
                return x
            case "loop", [start, stop]:
                found = Bounds(start.low, stop.high.plus(Line(0, -1)))
            case "max", [a, b]:
                found = self._maximum(a, b)
            case "min", [a, b]:
                found = self._maximum(a.negated(), b.negated()).negated()
            case "select", [_, *choices]:
                surely, possibly = self._known[node.args[0]]
                found = self.hull(choices[:1] if surely else choices[not possibly :])
            case "shuffle", _:
                found = self.hull(args)
            case (("floordiv" | "mod" | "shr" | "and"), [a, b]):
                found = self._rounded(node, a, b)
        if found is None:
            return None
        plain = self._plain(node)
        high = min(found.high, plain.high, key=self._midway)
        return Bounds(max(found.low, plain.low, key=self._midway), high)

    def _maximum(self, a: Bounds, b: Bounds) -> Bounds:
        return Bounds(max(a.low, b.low, key=self._midway), self._above([a.high, b.high]))

    def _rounded(self, node: Node, a: Bounds, b: Bounds) -> Bounds | None:
        least, most = map(int, self._known[node.args[1]])
        if node.op == "shr":
            return self._quotient(a, 1 << least) if 0 <= least == most < 31 else None
        if node.op == "and":
            rounds_down = least == most < 0 and -least & ~least == 0
            return Bounds(a.low.plus(Line(0, least + 1)), a.high) if rounds_down else None
        if least < 1:
            return None
        if node.op == "mod":
            return Bounds(Line(0, 0), b.high.plus(Line(0, -1)))
        if b.is_point:
            return self._quotient(a, b.low.offset)
        return Bounds(Line(0, 0), a.high) if self._known[node.args[0]][0] >= 0 else None

    def _quotient(self, a: Bounds, divisor: int) -> Bounds | None:
        for slope, _ in a:
            if not same(slope, 0) and not is_multiple(slope, divisor):
                common = 1 if varies(slope) or varies(divisor) else gcd(slope, divisor)
                self.wider = divisor // common if self.wider is None else self.wider
                return None
        return Bounds(*(Line(x.slope // divisor, x.offset // divisor) for x in a))

    def _midway(self, line: Line) -> int:
        return line.example.at(example(self.strips) // 2)

    def _above(self, lines: Iterable[Line]) -> Line:
        """A line that none of them exceeds at any strip. Most differ only by a constant."""
        highest: dict[object, Line] = {}
        for line in sorted(lines, key=self._midway, reverse=True):
            form = without_constant(line.slope), example(line.slope), without_constant(line.offset)
            highest.setdefault(form, line)
        return reduce(self._raised, highest.values())

    def _raised(self, line: Line, other: Line) -> Line:
        steeper, excess = other.slope - line.slope, other.offset - line.offset
        if not at_most(steeper, 0):
            excess += larger(steeper, 0) * (self.strips - 1)
        return Line(line.slope, line.offset + larger(excess, 0))
