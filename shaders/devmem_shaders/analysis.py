"""What a launch will do, found before it runs by interval arithmetic on the traced kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np

from devmem_shaders.cached import cached_property
from devmem_shaders.intervals import Interval, interval_of, is_exact, point_of, within
from devmem_shaders.ir import Function, Memory, Node, breaks_out, walk
from devmem_shaders.sizes import ceil_divide
from devmem_shaders.types import i32

Box = Sequence[range]
"""A part of the grid: one range for each axis."""
_UNKNOWN_TRIPS = 1 << 24
"""A loop that may run this often has bounds that come from data."""
_GUESSED_TRIPS = 8
_SAMPLES = 2048


class Work(NamedTuple):
    """Operations and accesses, with each lane of a vector counted."""

    arithmetic: float
    tensor_accesses: float
    group_accesses: float

    def seconds(self, speed: Work) -> float:
        """`speed` is the work of each kind that a device does in a second."""
        return sum(amount / rate for amount, rate in zip(self, speed, strict=True))


class Effort(NamedTuple):
    iterations: int
    """An upper bound on the passes through all loops of one invocation."""
    statements: int
    """An estimate of the work of one invocation."""


class _Access(NamedTuple):
    memory: Memory
    base: Node
    conditions: tuple[Node, ...]
    """The conditions of the branches around it."""
    lanes: int
    bounds: tuple[Node, ...]
    """(stop, start), if it takes `stop - start` lanes and `start` is a term of its index."""


class Analysis:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._nodes = function.nodes()
        self._loop_inputs = self.inputs_of([node for node in self._nodes if node.op == "loop"])
        self._control_inputs = self.inputs_of([node for node in self._nodes if node.body])
        self._is_exact = cache(is_exact)

    def effort(self, box: Box, words: Sequence[int]) -> Effort:
        trips = partial(_trips, known=self._typical(box, words))
        work = _total(self._function.body, trips, _statements, 1)
        return Effort(self.iterations(box, words), work)

    def iterations(self, box: Box, words: Sequence[int | Interval]) -> int:
        """An upper bound on the passes through all loops of one invocation."""
        anywhere = [(axis[0], axis[-1]) for axis in box]
        return _iterations(self._function.body, self._evaluate(self._loop_inputs, anywhere, words))

    @cached_property
    def control_words(self) -> set[int]:
        """The run-time arguments that its loops and branches depend on."""
        return {node.attr for node in self._control_inputs if node.op == "parameter"}

    def operations(self, box: Box, words: Sequence[int]) -> int:
        """The mean of an invocation's arithmetic on floats, and its products of bytes."""
        return self._mean(box, words, _operations, 0)

    def statements(self, box: Box, words: Sequence[int]) -> int:
        """As in `effort`, but of branches that exclude each other, only one counts."""
        return self._mean(box, words, _statements, 1)

    def _mean(self, box: Box, words: Sequence[int], cost: Any, per_trip: int) -> int:
        """Positions and passes of loops are sampled, since each may take other branches."""
        random = np.random.default_rng(0)

        def shares() -> Any:
            return (random.permutation(_SAMPLES) + 0.5) / _SAMPLES

        positions = [(axis[0] + np.floor(shares() * len(axis)),) * 2 for axis in box]
        known = self._evaluate(self._control_inputs, positions, words, shares)
        trips = partial(_sampled_trips, known, self._typical(box, words))
        return round(float(np.mean(_total(self._function.body, trips, cost, per_trip))))

    def work(self, box: Box, words: Sequence[int]) -> Work:
        """An estimate for one position, with all its members and every branch that it may take."""
        known = self._evaluate(self._control_inputs, [(x[0], x[-1]) for x in box], words)
        totals: Counter[str] = Counter()
        _add_work(totals, self._function.body, known, self._function.group_size or 1)
        return Work(totals["private"], totals["buffer"], totals["group"])

    @cached_property
    def usual_buffers(self) -> set[Memory]:
        """The buffers that are accessed outside rare branches."""
        return set(_usual_buffers(self._function.body))

    def _typical(self, box: Box, words: Sequence[int]) -> dict[Node, Interval]:
        middle = [(axis[len(axis) // 2],) * 2 for axis in box]
        return self._evaluate(self._control_inputs, middle, words)

    def footprints(self, boxes: Sequence[Box], words: Sequence[int]) -> dict[Memory, Interval]:
        """For each buffer, arrays of the first and last element that each box can touch.

        They are inf and -inf for a box that touches nothing.
        """
        corners = np.array([[(axis[0], axis[-1]) for axis in box] for box in boxes], float)
        positions = [(axis[0], axis[1]) for axis in corners.transpose(1, 2, 0)]
        known = self.index_intervals(positions, words)
        nothing = np.full(len(boxes), np.inf), np.full(len(boxes), -np.inf)
        reach: dict[Memory, Interval] = {}
        for (memory, base, conditions, lanes, bounds), (first, last) in self.accesses.items():
            (low, high), (lowest, highest) = known[base], reach.get(memory, nothing)
            if bounds:  # the vector with the highest index has the fewest lanes
                lanes = np.clip(known[bounds[0]][1] - known[bounds[1]][1], 1, lanes)
            high = high + lanes - 1
            possible = reduce(np.minimum, [known[condition][1] for condition in conditions], 1)
            if not np.all(possible):
                low, high = np.where(possible, low, np.inf), np.where(possible, high, -np.inf)
            reach[memory] = np.minimum(lowest, low + first), np.maximum(highest, high + last)
        return reach

    def index_intervals(
        self, positions: Sequence[Interval], words: Sequence[int | Interval]
    ) -> dict[Node, Interval]:
        """For all that the indices and their conditions are computed from."""
        return self._evaluate(self._index_inputs, positions, words)

    @cached_property
    def index_words(self) -> set[int]:
        """The run-time arguments among those."""
        return {node.attr for node in self._index_inputs if node.op == "parameter"}

    def certain_accesses(
        self, position: Sequence[int], words: Sequence[int]
    ) -> Iterator[tuple[Memory, int]]:
        """Elements that the invocation at this position is sure to touch. Sizes may vary."""
        unguarded = [
            node for node in self._function.body if node.touches_tensor and not node.has_count
        ]
        inputs = self.inputs_of([node.args[0] for node in unguarded])
        known: dict[Node, int | None] = {}
        for node in inputs:
            given = {"position": position, "parameter": words}.get(node.op)
            args = [] if node.is_data or not self._is_exact(node) else [known[x] for x in node.args]
            known[node] = point_of(node, args) if given is None else given[node.attr]
        for node in unguarded:
            if (element := known[node.args[0]]) is not None:
                yield node.attr, element
                yield node.attr, element + node.data_type.lanes - 1

    @cached_property
    def rereads(self) -> bool:
        """Whether an invocation may read one tensor after it has written another."""
        written: set[Memory] = set()
        for node in self._nodes:
            passes = walk(node.body or []) if node.op == "loop" else [node]
            written |= {x.attr for x in passes if x.touches_tensor and x.operation.writes}
            if node.touches_tensor and node.op != "store" and written - {node.attr}:
                return True
        return False

    @cached_property
    def accesses(self) -> dict[_Access, tuple[int, int]]:
        """For each base index, the range of constant offsets. Most accesses share a base."""
        offsets: dict[_Access, tuple[int, int]] = {}

        def visit(block: list[Node], conditions: tuple[Node, ...]) -> None:
            for node in block:
                if node.body:
                    visit(node.body, (*conditions, *node.args) if node.op == "if" else conditions)
                elif node.touches_tensor:
                    base, offset = node.args[0], 0
                    if base.adds_constant:
                        base, offset = base.args[0], base.args[1].attr
                    count = node.args[-1]
                    shrinks = node.has_count and count.op == "sub" and _sums(base, count.args[1])
                    extent = node.data_type.lanes, count.args if shrinks else ()
                    access = _Access(node.attr, base, conditions, *extent)
                    low, high = offsets.get(access, (offset, offset))
                    offsets[access] = min(low, offset), max(high, offset)

        visit(self._function.body, ())
        return offsets

    @cached_property
    def _index_inputs(self) -> list[Node]:
        roots = ((x.base, *x.conditions, *x.bounds) for x in self.accesses)
        return self.inputs_of([node for nodes in roots for node in nodes])

    def inputs_of(self, roots: list[Node]) -> list[Node]:
        """What `roots` are computed from, in order. The search stops at loads and variables."""
        needed, pending = set(), list(roots)
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += () if node.is_data else node.args
        constants = [node for node in needed if node.op == "constant"]
        return constants + [node for node in self._nodes if node in needed]

    def _evaluate(
        self,
        nodes: list[Node],
        positions: Sequence[Interval],
        words: Sequence[int | Interval],
        shares: Callable[[], Any] | None = None,
    ) -> dict[Node, Interval]:
        """With `shares`, a loop takes only the passes that lie so far into it."""
        known: dict[Node, Interval] = {}
        for node in nodes:
            interval: Interval | None = None
            if node.op == "position":
                interval = positions[node.attr]
            elif node.op == "parameter":
                word = words[node.attr]
                interval = word if isinstance(word, tuple) else (word, word)
            elif node.op == "member":
                interval = 0, (self._function.group_size or 1) - 1
            elif not node.is_data and self._is_exact(node):
                interval = interval_of(node, *[known[arg] for arg in node.args])
            if shares and interval and node.op == "loop":
                passes = (interval[1] - interval[0]) // node.attr + 1
                interval = (interval[0] + np.floor(shares() * passes) * node.attr,) * 2
            known[node] = within(node.type, interval)
        return known


class _Distances:
    """Bounds `stop - start` more tightly than their intervals do, when one follows the other."""

    def __init__(self, known: dict[Node, Interval]) -> None:
        self._known = known
        self._found: dict[tuple[Node, Node], float] = {}

    def __call__(self, start: Node, stop: Node) -> float:
        if (start, stop) not in self._found:
            self._found[start, stop] = 0 if start is stop else min(self._bounds(start, stop))
        return self._found[start, stop]

    def _bounds(self, start: Node, stop: Node) -> Iterator[float]:
        known = self._known
        yield known[stop][1] - known[start][0]
        if known[start][0] == known[start][1]:
            return
        if stop.op == "min":
            yield from (self(start, end) for end in stop.args)
        elif start.op == "max":
            yield from (self(beginning, stop) for beginning in start.args)
        for base, step in self._terms(stop):
            yield self(start, base) + known[step][1]
        for base, step in self._terms(start):
            yield self(base, stop) - known[step][0]

    def _terms(self, node: Node) -> list[tuple[Node, ...]]:
        """A sum's two terms, in both orders, unless it may wrap."""
        if node.op != "add" or self._known[node] == (node.type.lowest, node.type.highest):
            return []
        return [node.args, node.args[::-1]]


def _sums(total: Node, term: Node) -> bool:
    """Whether `total` is `term`, or a sum that includes it."""
    return total is term or (total.op == "add" and any(_sums(x, term) for x in total.args))


def _trips(node: Node, known: dict[Node, Interval]) -> int:
    if node.op == "if":
        return int(known[node.args[0]][1])
    return max(ceil_divide(int(_Distances(known)(*node.args)), int(node.attr)), 1)


def _sampled_trips(known: dict[Node, Interval], typical: dict[Node, Interval], node: Node) -> Any:
    if node.op == "if":
        return known[node.args[0]][1]
    (first, latest), (earliest, stop) = (known[arg] for arg in node.args)
    trips = np.maximum(np.ceil((stop - first) / node.attr), 0)
    return np.where((first == latest) & (earliest == stop), trips, _trips(node, typical))


def _iterations(block: list[Node], known: dict[Node, Interval]) -> int:
    """Invocations in lockstep share a budget, so every branch counts."""
    total = 0
    for node in block:
        if node.op == "loop":  # drivers count the pass that leaves, too
            total += 1 + _trips(node, known) * (1 + _iterations(node.body or [], known))
        elif node.body:
            total += _iterations(node.body, known)
        elif node.type.bits == 64 and node.op in ("floordiv", "mod"):
            total += 65 * node.type.lanes  # emulated bit by bit
    return total


def _is_rare(node: Node) -> bool:
    return node.op == "if" and bool(node.attr)


def _usual_buffers(block: list[Node]) -> Iterator[Memory]:
    for node in filterfalse(_is_rare, block):
        yield from [node.attr] if node.touches_tensor else _usual_buffers(node.body or [])


def _total(
    block: list[Node], trips_of: Callable[[Node], Any], cost: Callable[[Node], int], per_trip: int
) -> Any:
    total = 0
    for node in filterfalse(_is_rare, block):
        if node.body:
            trips = trips_of(node)
            if node.op == "loop" and breaks_out(node):  # its bound is for the worst case
                trips = trips - (trips > 2) * (trips - 2)
            total += trips * (per_trip + _total(node.body, trips_of, cost, per_trip))
        else:
            total += cost(node)
    return total


def _add_work(
    totals: Counter[str], block: list[Node], known: dict[Node, Interval], times: int
) -> None:
    """`totals` is by the space that is accessed. Arithmetic counts as private."""
    for node in block:
        if node.body:
            trips = _trips(node, known)
            if node.op == "loop" and (breaks_out(node) or trips >= _UNKNOWN_TRIPS):
                trips = min(trips, _GUESSED_TRIPS)
            _add_work(totals, node.body, known, times * trips)
        else:
            space = node.attr.space if node.operation.accesses else "private"
            totals[space] += times * _statements(node) * node.data_type.lanes


def _statements(node: Node) -> int:
    """Variables, shuffles and scalar index arithmetic mostly vanish in compilation."""
    is_index = node.op in ("add", "mul") and node.type == i32
    return not is_index and node.op not in ("get", "set", "shuffle")


def _operations(node: Node) -> int:
    counted = node.type.kind == "f" or node.op == "dot"
    return node.operation.cost * node.type.lanes if counted else 0
