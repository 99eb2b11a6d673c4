"""Traces routines and plans their segments, when a run first needs them."""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from math import inf
from typing import Any

from devmem.compiler.configuration import FixedVariant
from devmem.compiler.family import Family
from devmem.compiler.lowering import Lowering
from devmem.compiler.staging import TracedFlow, TracedRoutine, TracedSegment, staged, written_inputs
from devmem.compiler.tracing import Graph
from devmem.errors import LimitTooSmall
from devmem.hal.locks import Lock
from devmem.launch.generalising import Bounds
from devmem.launch.schedule import Schedule
from devmem.launch.size_map import moved_to
from devmem.runtime.arithmetic import Computed, Evaluator, Values, value_of
from devmem.runtime.flow import Branch, Flow, Loop, Routine, Segment, Stage, sizes_signature
from devmem.runtime.flow_memory import Usage, Used
from devmem.runtime.flow_runner import FlowRunner, Hints, Miss
from devmem.runtime.inputs import Signatures, described

_log = logging.getLogger("devmem")
_COMPILING = "Compiling%s during a call with %s, since %s."
TraceProgram = Callable[[Signatures, Bounds, Hints], tuple[Graph, Signatures]]


class FlowCompiler(FlowRunner):
    def __init__(
        self, lowering: Lowering, trace_program: TraceProgram, names: Sequence[str], ranges: bool
    ) -> None:
        """`names` are those of the program's inputs. With `ranges`, it should not trace again."""
        super().__init__(lowering.store, lowering.managers)
        self._lowering, self._trace_program = lowering, trace_program
        self._names, self._level = names, logging.WARNING if ranges else logging.INFO
        self._has_run = False
        self._lock = Lock(before=self.device.connection.building)
        self.budget.limit = inf if lowering.limit is None else lowering.limit

    def trace(self, routine: Routine, signatures: Signatures, miss: Miss) -> Flow:
        assert isinstance(routine, TracedRoutine)
        names = map("operand {}".format, count()) if routine.subroutine else self._names
        what = " a branch or a loop's body" if routine.subroutine else ""
        shapes = described(names, signatures[:-1])
        _log.log(self._level, _COMPILING, what, shapes, miss.described())
        return self._lock.call(self._trace, routine, signatures, miss.hints)

    def _trace(self, routine: TracedRoutine, signatures: Signatures, hints: Hints) -> Flow:
        varying = routine.history.varying(signatures)
        if (subroutine := routine.subroutine) is None:
            graph, template = self._trace_program(signatures[:-1], varying, hints)
            return self.staged(graph, template)
        subroutine.free |= varying
        general, graph = subroutine.trace(self.device, signatures, hints)
        flow = staged(graph, general.template, self._lowering.limit, inner=True)
        writes = subroutine.first and written_inputs(subroutine.first[1])
        flow.unexpected = not (subroutine.fits(graph) and {*flow.changed} <= {*(writes or ())})
        return flow

    def staged(self, graph: Graph, template: Signatures) -> TracedFlow:
        """For a trace of the program's own function."""
        return staged(graph, template + sizes_signature(()), self._lowering.limit)

    def ran(self) -> None:
        self._has_run = True
        self._lowering.used()

    def succeeded(self, routine: Routine, flow: Flow, signatures: Signatures) -> None:
        assert isinstance(routine, TracedRoutine) and isinstance(flow, TracedFlow)
        if flow.failure:
            raise flow.failure
        routine.history.note(signatures)
        super().succeeded(routine, flow, signatures)

    def plan(self, segment: Segment, symbols: Sequence[int], room: float) -> Any:
        assert isinstance(segment, TracedSegment)
        return self._lock.call(self._plan, segment, symbols, room)

    def _plan(self, segment: TracedSegment, values: Sequence[int], room: float) -> Any:
        variants, signature, wanted = self.loaded(segment).variants, sizes_signature(values), room
        if found := variants.find(signature, room):  # another thread was first
            return found
        reason = variants.refusal(signature) if variants else "no earlier run has reached it"
        if variants and variants.find(signature):
            reason = "the run holds more than before"
            wanted = 2 * room - self.budget.limit  # so that it may hold twice as much
        if variants or self._has_run:
            _log.info(_COMPILING, " a segment", f"the sizes {reprlib.repr([*values])}", reason)
        try:
            instance = (family := self._family(segment, values, max(wanted, 0))).instance(values)
        except LimitTooSmall as error:
            if error.smallest > room:
                raise
            instance = (family := self._family(segment, values, error.smallest)).instance(values)
        assert instance is not None
        variants.add(family if family.varies else FixedVariant(instance, signature))
        return instance

    def _family(self, segment: TracedSegment, values: Sequence[int], room: float) -> Family:
        symbols = segment.graph.symbols.part(segment.symbols, values)
        limit = None if room == inf else int(room)
        lowering = replace(self._lowering, choices=segment.choices, limit=limit)
        template = sizes_signature([*map(Computed, range(len(values)))])
        family = Family(segment.graph.mapped(moved_to(symbols), symbols), template, lowering)
        segment.choices = lowering.choices
        return family

    def expected(self, routine: Routine) -> Usage:
        """Every segment, built for the sizes with which it was traced."""
        if not routine.flows:
            return super().expected(routine)
        usage, stages = Usage(self.budget), [*_stages(routine)]
        self.budget.reserve = max(self.budget.reserve, *(held for _, _, held, _ in stages))
        for flow, stage, held, values in stages:
            if segment := stage.segment:
                self.admit(segment, self.loaded(segment), flow.examples, usage, held)
            usage.hold(held)
            if stage is routine.flows[0].stages[-1]:
                usage.result_bytes = value_of(flow.result_bytes, values)
        return usage

    def schedules(self, usage: Usage) -> list[Schedule]:
        used: dict[Any, Used] = usage.segments
        return [self._family(k, x.symbols, x.room).schedule(x.symbols) for k, x in used.items()]

    def built(self, routine: Routine, ahead: bool = True) -> Routine:
        """As plain data, and perhaps with all that can be built `ahead` of a run."""
        if routine.flows and ahead:
            self.expected(routine)
        return Routine([*map(self._built_flow, routine.flows)])

    def _built_flow(self, flow: Flow) -> Flow:
        stages = []
        for stage in flow.stages:
            if segment := stage.segment:
                executables = [
                    x for each in self.loaded(segment).variants for x in each.executables
                ]
                segment = Segment(executables, segment.symbols, segment.inputs, segment.outputs)
            transfers = tuple(
                x._replace(routines=tuple(self.built(each, False) for each in x.routines))
                if isinstance(x, Branch | Loop)
                else x
                for x in stage.transfers
            )
            stages.append(stage._replace(segment=segment, transfers=transfers))
        others = flow.results, flow.changed, flow.result_bytes, flow.limit, flow.unexpected
        return Flow(flow.signatures, tuple(stages), *others)


def _stages(routine: Routine, outer: int = 0) -> Iterator[tuple[TracedFlow, Stage, int, Values]]:
    """Each with what a run holds there, and its values, at the sizes of the traces."""
    for flow in routine.flows:
        assert isinstance(flow, TracedFlow)
        for stage in flow.stages:
            values = Evaluator(stage.arithmetic)(flow.examples) or ()
            yield flow, stage, (held := outer + value_of(stage.carried_bytes, values)), values
            for transfer in stage.transfers:
                for inner in transfer.routines if isinstance(transfer, Branch | Loop) else ():
                    yield from _stages(inner, held)
