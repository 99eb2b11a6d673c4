"""Cuts a graph with reads, branches and loops into the stages of a flow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from devmem.compiler.control import Calling, Reading, Subroutine
from devmem.compiler.crossings import stack_crossings
from devmem.compiler.passes.mutation import with_aliases
from devmem.compiler.tracing import Graph, Node
from devmem.errors import Unsupported
from devmem.launch.generalising import History
from devmem.launch.launch import slot_of
from devmem.launch.numbering import Numbering
from devmem.launch.size_map import SizeMap, sizes_in
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.ops.general.views import reshape
from devmem.runtime.flow import (
    LIST,
    Branch,
    Call,
    Flow,
    ListStep,
    Loop,
    Output,
    Read,
    Register,
    Routine,
    Segment,
    Stage,
)
from devmem.runtime.inputs import Signatures
from devmem.runtime.trees import map_tensors, tensors_in
from devmem_shaders.sizes import larger, round_up


@dataclass(eq=False)
class TracedSegment(Segment):
    graph: Graph
    choices: dict[Any, Any] = field(default_factory=dict)


@dataclass(eq=False)
class TracedFlow(Flow):
    examples: list[int]
    failure: Exception | None
    """What a run raises if it meets all conditions."""


@dataclass(eq=False)
class TracedRoutine(Routine):
    subroutine: Subroutine | None
    """None for a program's own function."""
    history: History = field(default_factory=History)


def staged(
    graph: Graph, template: Signatures, limit: int | None, *, inner: bool = False
) -> TracedFlow:
    """An `inner` one is a branch or a loop's body."""
    return _Stager(graph, limit, inner).flow(template)


class _Stager:
    def __init__(self, graph: Graph, limit: int | None, inner: bool) -> None:
        self._graph, self._symbols, self._limit, self._inner = graph, graph.symbols, limit, inner
        self._symbols.recording = False
        self._written = _written(graph)
        self._views = {
            slot_of(n.results): n
            for n in graph.nodes
            if n.operator is reshape and slot_of(n.results) in self._written
        }
        """Each segment makes these again, since a copy would not see what kernels write."""
        if not graph.device.guarded:  # they would report copies of what was never written
            stack_crossings(graph, _varying(graph, self._written) - self._written)
        self._varying = _varying(graph, self._written)
        self._last = max((node.stage + node.transfers for node in graph.nodes), default=0)
        self._registers = {slot_of(x): k for k, x in enumerate(graph.inputs)}
        self._held: dict[int, tuple[Tensor, int, int]] = {}
        """What each further register holds, and its first and last stages."""
        self._last_use: dict[Slot, int] = {}
        self._crossing: set[Slot] = set()
        self._made = {slot_of(x): n.stage + n.transfers for n in graph.nodes for x in n.outputs}
        for node in graph.nodes:
            for x in node.inputs:
                self._note_use(x, node.stage, in_register=node.transfers)
        for x in tensors_in(graph.results):
            self._note_use(x, self._last + 1, in_register=True)
        self._copies: dict[tuple[Slot, int], int] = {}
        """The registers of constants and views, for each stage that needs them in one."""

    def _note_use(self, x: Tensor, stage: int, *, in_register: bool) -> None:
        if view := self._views.get(slot := slot_of(x)):
            return self._note_use(view.inputs[0], stage, in_register=False)
        self._last_use[slot] = max(self._last_use.get(slot, 0), stage)
        if in_register or self._made.get(slot) != stage:
            self._crossing.add(slot)
        return None

    def flow(self, template: Signatures) -> TracedFlow:
        graph, last = self._graph, self._last
        segments = [self._segment(stage) for stage in range(last + 1)]
        tree = tensors_in(graph.results) if self._inner else graph.results
        results = map_tensors(lambda x: Register(self._holder(x, last + 1)), tree)
        returned = {self._holder(x, last + 1) for x in tensors_in(tree) if not self._inner}
        spans = {k: self._last_use.get(slot_of(x), 0) for k, x in enumerate(graph.inputs)}
        spans |= {k: end for k, (_, _, end) in self._held.items()}
        stages = []
        for stage, segment in enumerate(segments):
            numbering = Numbering(self._symbols, self._symbols.given)
            calls = [n for n in graph.nodes if n.transfers and n.stage == stage]
            transfers = tuple(self._transfer(n, numbering) for n in calls)
            dead = tuple(k for k, end in spans.items() if end == stage)
            alive = {k for k, (_, start, end) in self._held.items() if start <= stage <= end}
            carried = numbering.number(self._bytes(self._held[k][0] for k in alive - returned))
            if stage == last:
                result_bytes = self._bytes([] if self._inner else tensors_in(graph.results))
                results, result_bytes = SizeMap(numbering.number)((results, result_bytes))
            conditions = (x for x in self._symbols.conditions if self._symbols.stage(x[0]) == stage)
            stages.append(
                Stage(numbering.arithmetic(conditions), segment, transfers, dead, carried)
            )
        fields = (
            template,
            tuple(stages),
            results,
            written_inputs(graph),
            result_bytes,
            self._limit,
            False,
        )
        return TracedFlow(*fields, self._symbols.examples, graph.failure)

    def _new_register(self, x: Tensor, first: int, last: int) -> int:
        number = len(self._graph.inputs) + len(self._held)
        self._held[number] = x, first, last
        return number

    def _keep(self, x: Tensor, stage: int) -> int:
        last = max(self._last_use.get(slot_of(x), 0), stage)
        return self._registers.setdefault(slot_of(x), self._new_register(x, stage, last))

    def _holder(self, x: Tensor, stage: int) -> int:
        key = slot_of(x), stage
        return self._copies[key] if key in self._copies else self._registers[slot_of(x)]

    def _is_made_again(self, x: Tensor) -> bool:
        return slot_of(x) in self._views or slot_of(x) not in self._varying

    def _segment(self, stage: int) -> TracedSegment | None:
        """It computes the constants that it needs itself."""
        graph = self._graph
        here = [node for node in graph.nodes if node.stage == stage]
        calls = [n for n in here if n.transfers]
        own = {n for n in here if not n.transfers and not any(map(self._is_made_again, n.outputs))}
        leaving = (x for n in here if n in own for x in n.outputs if slot_of(x) in self._crossing)
        outputs = [(self._keep(x, stage), x) for x in leaving]
        passed = [(x, stage) for n in calls for x in n.inputs if self._is_made_again(x)]
        for x in tensors_in(graph.results) if stage == self._last else ():
            if self._is_made_again(x) or (not self._inner and self._is_input(x)):
                passed.append((x, stage + 1))
        for x, use in passed:
            if (slot_of(x), use) not in self._copies:
                self._copies[slot_of(x), use] = self._new_register(x, stage, use)
                outputs.append((self._copies[slot_of(x), use], x))
        for x in (x for n in calls for x in n.outputs):
            self._keep(x, stage + 1)
        if any(slot_of(x) in self._views for n in calls for x in _changed_by(n)):
            raise Unsupported(
                "A branch or a loop's body writes to a reshaped tensor from outside it. "
                "Reshape the tensor inside."
            )
        needed, nodes = {slot_of(x): x for _, x in outputs}, []
        for node in reversed(graph.nodes):
            wanted = [x for x in node.outputs if slot_of(x) in needed]
            if (node in own and (wanted or not node.outputs)) or any(
                map(self._is_made_again, wanted)
            ):
                nodes.append(node)
                needed |= {slot_of(x): x for x in node.inputs}
        if not nodes and not outputs:
            return None
        made = {slot_of(x) for node in nodes for x in node.outputs}
        inputs = [x for slot, x in needed.items() if slot not in made and slot in self._varying]
        part = graph.part(nodes[::-1], inputs, tuple(x for _, x in outputs))
        used = self._symbols.symbols_of(
            *(n.polynomial for n in sizes_in((nodes, inputs, part.results)))
        )
        symbols = tuple(k for k, number in enumerate(self._symbols.given) if number in used)
        registers = tuple(self._registers[slot_of(x)] for x in inputs), tuple(k for k, _ in outputs)
        return TracedSegment([], symbols, *registers, part)

    def _is_input(self, x: Tensor) -> bool:
        return slot_of(x) not in self._made

    def _transfer(self, node: Node, numbering: Numbering) -> Read | Call:
        what: Reading | Calling = node.arguments["what"]
        operands = tuple(self._holder(x, node.stage) for x in node.inputs)
        if isinstance(what, Reading):
            return Read(operands[0], tuple(what.symbols))
        outputs = tuple(
            Output(self._registers[slot_of(x)], x.dtype, tuple(symbols))
            for x, symbols in zip(node.outputs, what.symbols, strict=True)
        )
        numbers = SizeMap(numbering.number)
        common = operands, numbers(tuple(node.arguments["sizes"])), outputs, what.number
        if what.operation:
            return ListStep(what.operation, *common)
        single_trips = what.carried is not None and self._limit is not None  # need less memory
        routines = tuple(map(self._routine, what.subroutines[: 1 if single_trips else None]))
        selector = numbers(node.arguments["selector"])
        if what.carried is None:
            return Branch(routines, selector, *common)
        rows = numbers(tuple(map(tuple, node.arguments["rows"])))
        return Loop(routines, selector, *common, what.carried, what.scanned, what.stops, rows)

    def _routine(self, subroutine: Subroutine) -> TracedRoutine:
        flows: list[Flow] = []
        if subroutine.first:
            general, graph = subroutine.first
            flows.append(staged(graph, general.template, self._limit, inner=True))
        return TracedRoutine(flows, subroutine)

    def _bytes(self, tensors: Iterable[Tensor]) -> int:
        """Lists count their own."""
        granule = self._graph.device.allocator.granule
        return sum(round_up(larger(x.nbytes, 1), granule) for x in tensors if x.dtype != LIST)


def written_inputs(graph: Graph) -> tuple[int, ...]:
    written = _written(graph)
    return tuple(k for k, x in enumerate(graph.inputs) if slot_of(x) in written)


def _written(graph: Graph) -> set[Slot]:
    """The values that kernels may change, and those that may share their memory."""
    written = with_aliases(graph, {slot_of(x) for node in graph.nodes for x in _changed_by(node)})
    for node in reversed(graph.nodes) if written else ():
        if node.transfers and not written.isdisjoint(map(slot_of, node.outputs)):
            written = with_aliases(graph, written.union(map(slot_of, node.inputs)))
    return written


def _varying(graph: Graph, written: set[Slot]) -> set[Slot]:
    """The values that may differ between runs."""
    found = {*map(slot_of, graph.inputs), *(x for x in written if x.data is None)}
    for node in graph.nodes:
        outputs = [*map(slot_of, node.outputs)]
        if not found.isdisjoint(map(slot_of, node.inputs)) or any(x.varies for x in outputs):
            found.update(outputs)
    return found


def _changed_by(node: Node) -> list[Tensor]:
    if not node.transfers:
        return [] if node.outputs else node.inputs
    if not isinstance(what := node.arguments["what"], Calling):
        return []
    changed = {k for x in what.subroutines if x.first for k in written_inputs(x.first[1])}
    carried = range(what.carried or 0)
    if not changed.isdisjoint(carried):  # they may change places between trips
        changed.update(carried)
    rows = range(len(carried), len(carried) + what.scanned)  # which are copies
    return [node.inputs[k] for k in changed.difference(rows)]
