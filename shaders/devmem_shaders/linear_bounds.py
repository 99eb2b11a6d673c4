"""The interval analysis for symbolic sizes: bounds that are linear in the number of a strip.

A strip is a run of positions along one axis of the grid, with all positions of the other axes.
Where several bounds are right, the examples choose one, which is then right at every size.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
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
    """The real number (slope * strip + offset) / divisor. A flat line is a whole number."""

    slope: int
    offset: int
    divisor: int = 1

    def at(self, strip: int) -> int:
        return (self.slope * strip + self.offset) // self.divisor

    def plus(self, other: Line) -> Line:
        a, b = self.over_divisor_of(other)
        return Line(a.slope + b.slope, a.offset + b.offset, a.divisor).reduced()

    def times(self, factor: int) -> Line:
        return Line(self.slope * factor, self.offset * factor, self.divisor).reduced()

    def reduced(self) -> Line:
        """What it bounds is whole, so an offset may be rounded down."""
        if same(self.divisor, 1) or not is_multiple(self.slope, self.divisor):
            return self
        return Line(self.slope // self.divisor, self.offset // self.divisor)

    def over_divisor_of(self, other: Line) -> tuple[Line, Line]:
        """Both, with a common divisor."""
        if same(self.divisor, other.divisor):
            return self, other
        a, b = self.divisor, other.divisor
        return Line(*(n * b for n in self)), Line(*(n * a for n in other))

    @property
    def is_flat(self) -> bool:
        return same(self.slope, 0)

    @property
    def example(self) -> Line:
        return Line(*map(example, self))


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


def wrapped_arguments(known: dict[Node, Interval]) -> int:
    """How often a comparison or a division meets an integer of which nothing is known."""
    piecewise = (node for node in known if node.op in ("min", "max", "floordiv", "mod", "shr"))
    return sum(_may_wrap(x, known) for node in piecewise for x in node.args)


def _may_wrap(node: Node, known: dict[Node, Interval]) -> bool:
    return known[node] == (node.type.lowest, node.type.highest)


class LinearBounds:
    """They hold while each of the kernel's integers stays within its interval in `known`."""

    def __init__(
        self,
        analysis: Analysis,
        known: dict[Node, Interval],
        box: Sequence[tuple[int, int]],
        words: Sequence[int],
        axis: int | None = None,
        width: int = 1,
    ) -> None:
        """`box` has each axis's start and stop. Without an `axis`, it is one strip."""
        self._analysis, self._known, self._box, self._words = analysis, known, box, words
        self._axis, self._width = axis, width
        self.strips = 1 if axis is None else ceil_divide(box[axis][1] - box[axis][0], width)
        self.wider: int | None = None
        """A factor by which wider strips would pass through a division exactly."""
        self.limits: list[tuple[int, int]] = []
        """Pairs of sizes. The bounds also need that no first one exceeds its second."""
        self._overall = None if axis is None else LinearBounds(analysis, known, box, words)
        self._found: dict[Node, Bounds] = {}

    def footprints(self, buffers: set[Memory]) -> dict[Memory, Bounds]:
        """The first and last element that a strip can touch, for each buffer that it may."""
        accesses = [
            (access, offsets)
            for access, offsets in self._analysis.accesses.items()
            if access.memory in buffers and all(self._known[x][1] for x in access.conditions)
        ]
        self._find([access.base for access, _ in accesses])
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

    def _find(self, nodes: list[Node]) -> None:
        for node in self._analysis.inputs_of(nodes):
            if node not in self._found:
                self._found[node] = self._bounds(node)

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
        return self._plain(node) if _may_wrap(node, self._known) else self._found[node]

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
        low = max(a.low, b.low, key=self._midway)
        if self._axis is None:
            low = Line(0, larger(a.low.offset, b.low.offset))
        return Bounds(low, self._above([a.high, b.high]))

    def _rounded(self, node: Node, a: Bounds, b: Bounds) -> Bounds | None:
        least, most = map(int, self._known[node.args[1]])
        if node.op == "shr":
            return self._quotient(a, 1 << least) if 0 <= least == most < 31 else None
        if node.op == "and":
            rounds_down = least == most < 0 and -least & ~least == 0
            return Bounds(a.low.plus(Line(0, least + 1)), a.high) if rounds_down else None
        if least < 1:
            return None
        if b.is_point and self._stays_below(node.args[0], b.low.offset):
            return a if node.op == "mod" else Bounds.between(0, 0)
        if node.op == "mod":
            return Bounds(Line(0, 0), b.high.plus(Line(0, -1)))
        if b.is_point:
            return self._quotient(a, b.low.offset)
        return Bounds(Line(0, 0), a.high) if self._known[node.args[0]][0] >= 0 else None

    def _stays_below(self, node: Node, divisor: int) -> bool:
        """As the number of a row does, in a batch of one image. It becomes a limit."""
        if self._overall is None or self._found[node].high.is_flat or self._known[node][0] < 0:
            return False
        self._overall._find([node])
        highest = self._overall._unwrapped(node).high.offset
        if below := example(highest) < example(divisor):
            self.limits.append((highest, divisor - 1))
        return below

    def _quotient(self, a: Bounds, divisor: int) -> Bounds:
        low, high = a
        if all(same(x.divisor, 1) and is_multiple(x.slope, divisor) for x in a):
            return Bounds(*(Line(x.slope // divisor, x.offset // divisor) for x in a))
        if same(low[::2], (1, 1)) and self.wider is None:
            self.wider = divisor
        low = low.plus(Line(0, 1 - divisor))
        return Bounds(*(x._replace(divisor=x.divisor * divisor).reduced() for x in (low, high)))

    def _midway(self, line: Line) -> int:
        return line.example.at(example(self.strips) // 2)

    def _above(self, lines: Iterable[Line]) -> Line:
        """A line that none of them exceeds at any strip. Most differ only by a constant."""
        highest: dict[object, Line] = {}
        for line in sorted(lines, key=lambda x: (self._midway(x), example(x.offset)), reverse=True):
            form = *map(without_constant, line), example(line.slope), example(line.divisor)
            highest.setdefault(form, line)
        return reduce(self._raised, highest.values())

    def _raised(self, line: Line, other: Line) -> Line:
        line, other = line.over_divisor_of(other)
        steeper, excess = other.slope - line.slope, other.offset - line.offset
        if not at_most(steeper, 0):
            excess += larger(steeper, 0) * (self.strips - 1)
        return line._replace(offset=line.offset + larger(excess, 0)).reduced()
