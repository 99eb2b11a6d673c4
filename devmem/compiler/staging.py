"""Cuts a graph with reads, branches and loops into the stages of a flow."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from devmem.compiler.control import Calling, Reading, Subroutine
from devmem.compiler.tracing import Graph, Node
from devmem.launch.generalising import History
from devmem.launch.launch import slot_of
from devmem.launch.numbering import Numbering
from devmem.launch.size_map import SizeMap, sizes_in
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.runtime.flow import Branch, Flow, Loop, Output, Read, Register, Routine, Segment, Stage
from devmem.runtime.inputs import Signatures
from devmem.runtime.trees import map_tensors, tensors_in
from devmem_shaders.sizes import example, larger, round_up


@dataclass(eq=False)
class TracedSegment(Segment):
    graph: Graph
    reserved: int
    """The part of the memory limit that registers take."""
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
    outer_bytes: int = 0
    history: History = field(default_factory=History)


def staged(graph: Graph, template: Signatures, outer_bytes: int | None = None) -> TracedFlow:
    """`outer_bytes` is what the registers of its callers take, if it has any."""
    return _Stager(graph, outer_bytes).flow(template)


class _Stager:
    def __init__(self, graph: Graph, outer_bytes: int | None) -> None:
        self._graph, self._symbols, self._outer = graph, graph.symbols, outer_bytes
        self._symbols.recording = False
        self._written = {slot_of(x) for n in graph.nodes if _writes(n) for x in n.inputs}
        self._varying = {slot_of(x) for x in graph.inputs} | self._written
        for node in graph.nodes:
            if any(
                slot_of(x).varies or slot_of(x) in self._varying for x in node.inputs + node.outputs
            ):
                self._varying.update(map(slot_of, node.outputs))
        stages = [node.stage + node.transfers for node in graph.nodes]
        self._last = max(stages, default=0)
        self._registers = {slot_of(x): k for k, x in enumerate(graph.inputs)}
        self._held: dict[int, tuple[Tensor, int]] = {}
        """What each further register holds, and from which stage."""
        self._last_use = {slot_of(x): self._last + 1 for x in tensors_in(graph.results)}
        self._crossing = set(self._last_use)
        made = {slot_of(x): node.stage for node in graph.nodes for x in node.outputs}
        for node in graph.nodes:
            for slot in map(slot_of, node.inputs):
                self._last_use[slot] = max(self._last_use.get(slot, 0), node.stage)
                if node.transfers or made.get(slot) != node.stage:
                    self._crossing.add(slot)
        self._fresh = self._varying & made.keys()
        """Results among these need no copy."""

    def flow(self, template: Signatures) -> TracedFlow:
        graph, parts = self._graph, []
        copies: list[tuple[int, Tensor]] = []
        tree = graph.results if self._outer is None else tensors_in(graph.results)
        results = map_tensors(lambda x: self._result(x, copies), tree)
        for stage in range(self._last + 1):
            parts.append(self._part(stage, copies if stage == self._last else []))
            for node in graph.nodes:
                for x in node.outputs if node.transfers and node.stage == stage else ():
                    self._register(x, stage)
        returned = {slot_of(x) for x in tensors_in(graph.results)} if self._outer is None else set()
        carried = [self._carried(stage, returned) for stage in range(self._last + 1)]
        stages = []
        for stage, (nodes, inputs, outputs) in enumerate(parts):
            numbering = Numbering(self._symbols, self._symbols.given)
            known = (n if self._stage_of(n) <= stage else example(n) for n in carried)
            segment = self._segment(nodes, inputs, outputs, reduce(larger, known))
            calls = [n for n in graph.nodes if n.transfers and n.stage == stage]
            transfers = tuple(self._transfer(n, numbering, example(carried[stage])) for n in calls)
            dead = (k for slot, k in self._registers.items() if self._last_use.get(slot) == stage)
            finished = [x for k, x in outputs if slot_of(x) in returned]
            sizes = numbering.number(carried[stage]), numbering.number(self._bytes(finished))
            results = SizeMap(numbering.number)(results) if stage == self._last else results
            conditions = (x for x in self._symbols.conditions if self._symbols.stage(x[0]) == stage)
            stages.append(
                Stage(numbering.arithmetic(conditions), segment, transfers, tuple(dead), *sizes)
            )
        changed = tuple(k for k, x in enumerate(graph.inputs) if slot_of(x) in self._written)
        examples = self._symbols.examples
        return TracedFlow(template, tuple(stages), results, changed, examples, graph.failure)

    def _register(self, x: Tensor, stage: int, *, own: bool = False) -> int:
        """With `own`, it holds a copy that the value's other users do not see."""
        if own or slot_of(x) not in self._registers:
            number = len(self._graph.inputs) + len(self._held)
            self._held[number] = x, stage
            if own:
                return number
            self._registers[slot_of(x)] = number
        number = self._registers[slot_of(x)]
        if number in self._held:
            self._held[number] = x, min(stage, self._held[number][1])
        return number

    def _result(self, x: Tensor, copies: list[tuple[int, Tensor]]) -> Register:
        if slot_of(x) in self._fresh:
            self._fresh.remove(slot_of(x))
            return Register(self._register(x, self._last))
        copies.append((self._register(x, self._last, own=True), x))
        return Register(copies[-1][0])

    def _part(
        self, stage: int, copies: list[tuple[int, Tensor]]
    ) -> tuple[list[Node], list[Tensor], list[tuple[int, Tensor]]]:
        """A segment's nodes, inputs and outputs. It computes the constants that it needs itself."""
        here = [node for node in self._graph.nodes if node.stage == stage]
        own = {n for n in here if not n.transfers and (_writes(n) or self._varies(n.outputs))}
        leaving = [x for n in here if n in own for x in n.outputs if slot_of(x) in self._crossing]
        passed = (x for n in here if n.transfers for x in n.inputs if not self._varies([x]))
        leaving += {slot_of(x): x for x in passed if slot_of(x) not in self._registers}.values()
        outputs = [(self._register(x, stage), x) for x in leaving] + copies
        needed = {slot_of(x): x for _, x in outputs}
        nodes = []
        for node in reversed(self._graph.nodes):
            wanted = any(slot_of(x) in needed for x in node.outputs)
            if (node in own and (wanted or _writes(node))) or (
                wanted and not self._varies(node.outputs)
            ):
                nodes.append(node)
                needed |= {slot_of(x): x for x in node.inputs}
        made = {slot_of(x) for node in nodes for x in node.outputs}
        inputs = [x for slot, x in needed.items() if slot not in made and self._varies([x])]
        return nodes[::-1], inputs, outputs

    def _varies(self, tensors: list[Tensor]) -> bool:
        return any(slot_of(x) in self._varying and slot_of(x).data is None for x in tensors)

    def _segment(
        self,
        nodes: list[Node],
        inputs: list[Tensor],
        outputs: list[tuple[int, Tensor]],
        reserved: int,
    ) -> TracedSegment | None:
        if not nodes and not outputs:
            return None
        graph = self._graph.part(nodes, inputs, [x for _, x in outputs])
        sizes = sizes_in((nodes, inputs, graph.results, reserved))
        used = self._symbols.symbols_of(*(n.polynomial for n in sizes))
        symbols = tuple(k for k, number in enumerate(self._symbols.given) if number in used)
        registers = tuple(self._registers[slot_of(x)] for x in inputs), tuple(k for k, _ in outputs)
        return TracedSegment([], symbols, *registers, graph, reserved)

    def _transfer(self, node: Node, numbering: Numbering, outer: int) -> Read | Branch | Loop:
        what: Reading | Calling = node.arguments["what"]
        operands = tuple(self._registers[slot_of(x)] for x in node.inputs)
        if isinstance(what, Reading):
            return Read(operands[0], tuple(what.symbols))
        routines = tuple(_routine(each, outer) for each in what.subroutines)
        outputs = tuple(
            Output(self._registers[slot_of(x)], x.dtype, tuple(symbols))
            for x, symbols in zip(node.outputs, what.symbols, strict=True)
        )
        numbers = SizeMap(numbering.number)
        selector, sizes = numbers((node.arguments["selector"], tuple(node.arguments["sizes"])))
        if what.carried is None:
            return Branch(routines, selector, operands, sizes, outputs)
        rows = numbers(tuple(map(tuple, node.arguments["rows"])))
        shape = what.carried, what.scanned, what.stops
        return Loop(routines, selector, operands, sizes, outputs, *shape, rows)

    def _carried(self, stage: int, returned: set[Slot]) -> int:
        """A call's results count from the stage after it, when their sizes are known."""
        held = (
            x for x, first in self._held.values() if first <= stage and slot_of(x) not in returned
        )
        alive = [x for x in held if self._last_use.get(slot_of(x), 0) >= stage]
        known = [x for x in alive if self._stage_of(x.nbytes) <= stage]
        return self._bytes(known) + (self._outer or 0)

    def _bytes(self, tensors: list[Tensor]) -> int:
        granule = self._graph.device.allocator.granule
        return sum(round_up(larger(x.nbytes, 1), granule) for x in tensors)

    def _stage_of(self, size: int) -> int:
        return max((self._symbols.stage(n.polynomial) for n in sizes_in(size)), default=0)


def _writes(node: Node) -> bool:
    """Whether it may change its operands."""
    if not node.transfers:
        return not node.outputs
    subroutines = getattr(node.arguments["what"], "subroutines", ())
    return any(any(map(_writes, x.first[1].nodes)) for x in subroutines if x.first)


def _routine(subroutine: Subroutine, outer_bytes: int) -> TracedRoutine:
    flows: list[Flow] = []
    if subroutine.first:
        general, graph = subroutine.first
        flows.append(staged(graph, general.template, outer_bytes))
    return TracedRoutine(flows, subroutine, outer_bytes)
