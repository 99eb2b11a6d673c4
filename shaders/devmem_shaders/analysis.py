"""What a launch will do, found before it runs by interval arithmetic on the traced kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from devmem_shaders.ir import ACCESSES, Function, Memory, Node, ancestors

Interval = tuple[int, int]
"""The lowest and the highest value."""
Box = Sequence[range]
"""A part of the grid: one range for each axis."""


class Effort(NamedTuple):
    """Upper bounds for one invocation."""

    iterations: int
    statements: int


class Analysis:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._loop_inputs = self._inputs_of([n for n in function.nodes() if n.op == "loop"])

    def effort(self, box: Box, words: Sequence[int]) -> Effort:
        known = self._evaluate(self._loop_inputs, box, words)

        def count(block: list[Node]) -> Effort:
            iterations, statements = 0, len(block)
            for node in block:
                if node.body is not None:
                    inner, trips = count(node.body), 1
                    if node.op == "loop":
                        first, last = known[node]
                        trips = (last - first) // node.attr + 1
                        iterations += trips + 1  # drivers count the pass that leaves, too
                    iterations += trips * inner.iterations
                    statements += trips * inner.statements
                elif node.type.bits == 64 and node.op in ("floordiv", "mod"):
                    iterations += 65 * node.type.lanes  # emulated bit by bit
            return Effort(iterations, statements)

        return count(self._function.body)

    def footprint(self, box: Box, words: Sequence[int]) -> dict[Memory, Interval]:
        """The elements of each buffer that these invocations can touch."""
        known = self._evaluate(self._index_inputs, box, words)
        reach: dict[Memory, Interval] = {}
        for node in self._accesses:
            first, last = known[node.args[0]]
            last += (node.args[1] if node.op == "store" else node).type.lanes - 1
            low, high = reach.get(node.attr, (first, last))
            reach[node.attr] = min(low, first), max(high, last)
        return reach

    @cached_property
    def _accesses(self) -> list[Node]:
        return [n for n in self._function.nodes() if n.op in ACCESSES and n.attr.space == "buffer"]

    @cached_property
    def _index_inputs(self) -> list[Node]:
        return self._inputs_of([node.args[0] for node in self._accesses])

    def _inputs_of(self, roots: list[Node]) -> list[Node]:
        needed = ancestors(roots)
        constants = [node for node in needed if node.op == "constant"]
        return constants + [node for node in self._function.nodes() if node in needed]

    def _evaluate(self, nodes: list[Node], box: Box, words: Sequence[int]) -> dict[Node, Interval]:
        known: dict[Node, Interval] = {}
        for node in nodes:
            anything = (0, 1) if node.type.kind == "b" else (node.type.lowest, node.type.highest)
            interval: Interval | None
            if node.op == "position":
                interval = box[node.attr][0], box[node.attr][-1]
            elif node.op == "parameter":
                interval = words[node.attr], words[node.attr]
            elif node.op == "member":
                interval = 0, (self._function.group_size or 1) - 1
            elif any(value.type.kind == "f" for value in (node, *node.args)):
                interval = None
            else:
                interval = _interval(node, *[known[arg] for arg in node.args])
            wraps = interval is None or interval[0] < anything[0] or interval[1] > anything[1]
            known[node] = anything if interval is None or wraps else interval
        return known


def _interval(node: Node, *args: Interval) -> Interval | None:
    match node.op, args:
        case "constant", _:
            return int(node.attr), int(node.attr)
        case "cast", [same]:
            return same
        case "neg", [(low, high)]:
            return -high, -low
        case "not", [(low, high)] if node.type.kind == "b":
            return 1 - high, 1 - low
        case "select", [(surely, possibly), chosen, other]:
            return chosen if surely else _hull(*chosen, *other) if possibly else other
        case "shuffle", _:
            return _hull(*(bound for arg in args for bound in arg))
        case _, [left, right]:
            return _binary(node, *left, *right)
    return None


def _binary(node: Node, a: int, b: int, c: int, d: int) -> Interval | None:
    """The interval of [a, b] combined with [c, d]."""
    match node.op:
        case "loop":
            return a, max(a, d - 1 - ((d - 1 - a) % node.attr if a == b else 0))
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            return _hull(a * c, a * d, b * c, b * d)
        case "min":
            return min(a, c), min(b, d)
        case "max":
            return max(a, c), max(b, d)
        case "floordiv" if c > 0:
            return _hull(a // c, a // d, b // c, b // d)
        case "mod" if c > 0:
            return (a % c, b % c) if c == d and a // c == b // c else (0, d - 1)
        case "shr" if c >= 0:
            return _hull(a >> c, a >> d, b >> c, b >> d)
        case "shl" if 0 <= c <= d < 64:
            return _hull(a << c, a << d, b << c, b << d)
        case "lt":
            return int(b < c), int(a < d)
        case "le":
            return int(b <= c), int(a <= d)
        case "or" if node.type.kind == "b":
            return a | c, b | d
        case "and" if node.type.kind == "b":
            return a & c, b & d
        case "and" if c == d and c < 0 and -c & ~c == 0:  # rounding down to a power of two
            return a & c, b & c
        case "and" if c >= 0:
            return 0, d
    return None


def _hull(*bounds: int) -> Interval:
    return min(bounds), max(bounds)
