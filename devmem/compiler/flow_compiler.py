"""Traces routines and plans their segments, when a run first needs them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from devmem.compiler.configuration import FixedVariant
from devmem.compiler.family import Family
from devmem.compiler.lowering import Lowering
from devmem.compiler.staging import TracedFlow, TracedRoutine, TracedSegment, staged
from devmem.errors import LimitTooSmall
from devmem.hal.locks import Lock
from devmem.launch.generalising import Bounds
from devmem.launch.schedule import Schedule
from devmem.launch.size_map import moved_to
from devmem.runtime.arithmetic import Computed, Evaluator, value_of
from devmem.runtime.flow import Branch, Flow, Loop, Routine, Segment, Stage
from devmem.runtime.flow_runner import FlowRunner, Hints, Miss, Used, sizes_signature
from devmem.runtime.inputs import Signatures
from devmem.runtime.variants import Variants
from devmem_shaders.sizes import example, varies

_log = logging.getLogger("devmem")
_MOST_FLOWS = 64
TraceProgram = Callable[[Signatures, Bounds, Hints], TracedFlow]


class FlowCompiler(FlowRunner):
    def __init__(self, lowering: Lowering, trace_program: TraceProgram) -> None:
        super().__init__(lowering.store, lowering.managers)
        self._lowering, self._trace_program = lowering, trace_program
        self._lock = Lock(before=self.device.connection.building)

    def trace(self, routine: Routine, signatures: Signatures, miss: Miss) -> Flow:
        assert isinstance(routine, TracedRoutine)
        _log.info("Compiling during a call, since %s.", miss.reason)
        return self._lock.call(self._trace, routine, signatures, miss.hints)

    def _trace(self, routine: TracedRoutine, signatures: Signatures, hints: Hints) -> Flow:
        varying = routine.history.varying(signatures)
        if (subroutine := routine.subroutine) is None:
            return self._trace_program(signatures[:-1], varying, hints)
        subroutine.free |= varying
        general, graph = subroutine.trace(self.device, signatures, hints)
        return staged(graph, general.template, routine.outer_bytes)

    def ran(self) -> None:
        self._lowering.used()

    def finish(self, flow: Flow) -> None:
        if isinstance(flow, TracedFlow) and flow.failure:
            raise flow.failure

    def succeeded(self, routine: Routine, flow: Flow, signatures: Signatures) -> None:
        assert isinstance(routine, TracedRoutine)
        if routine.flows[:1] != [flow] or routine.history.is_empty:
            routine.history.note(signatures)
            super().succeeded(routine, flow, signatures)
            del routine.flows[_MOST_FLOWS:]

    def plan(self, segment: Segment, symbols: Sequence[int], variants: Variants) -> Any:
        assert isinstance(segment, TracedSegment)
        if variants:
            _log.info(
                "Compiling during a call, since %s.", variants.refusal(sizes_signature(symbols))
            )
        return self._lock.call(self._plan, segment, symbols, variants)

    def _plan(self, segment: TracedSegment, values: Sequence[int], variants: Variants) -> Any:
        """The limit leaves room for the registers to grow, if it can."""
        limit, template = (
            self._lowering.limit,
            sizes_signature([*map(Computed, range(len(values)))]),
        )
        for slack in (2, 1):
            family, spare = self._family(segment, values, template, slack)
            try:
                instance = family.instance(values)
            except LimitTooSmall as error:
                if slack == 1 or limit is None:
                    raise LimitTooSmall(limit or 0, error.smallest + spare) from None
            else:
                break
        assert instance is not None
        variants.add(family if family.varies else FixedVariant(instance, sizes_signature(values)))
        return instance

    def _family(
        self, segment: TracedSegment, values: Sequence[int], template: Signatures, slack: int
    ) -> tuple[Family, int]:
        symbols = segment.graph.symbols.part(segment.symbols, values)
        lowering, spare = replace(self._lowering, choices=segment.choices), 0
        if lowering.limit is not None:
            reserved = moved_to(symbols)(segment.reserved)
            spare = example(reserved) * (slack if varies(reserved) else 1)
            _ = reserved <= spare  # which records it
            if spare > lowering.limit and slack == 1:
                raise LimitTooSmall(lowering.limit, spare)
            lowering.limit = max(lowering.limit - spare, 0)
        family = Family(segment.graph.mapped(moved_to(symbols), symbols), template, lowering)
        segment.choices = lowering.choices
        return family, spare

    def expected(self, routine: Routine) -> dict[Segment, Used]:
        """Every segment, built for the sizes with which it was traced."""
        if not routine.flows:
            return super().expected(routine)
        used = {}
        for flow, stage in _stages(routine):
            if (segment := stage.segment) and isinstance(flow, TracedFlow):
                values = Evaluator(stage.arithmetic)(flow.examples) or ()
                own = tuple(flow.examples[k] for k in segment.symbols)
                sizes = (value_of(n, values) for n in (stage.carried_bytes, stage.result_bytes))
                used[segment] = Used(self.instance(segment, own), own, *sizes)
        return used

    def schedules(self, used: dict[Segment, Used]) -> list[Schedule]:
        found = []
        for segment, (_, values, _, _) in used.items():
            assert isinstance(segment, TracedSegment)
            template = sizes_signature([*map(Computed, range(len(values)))])
            found.append(self._family(segment, values, template, 1)[0].schedule(values))
        return found

    def built(self, routine: Routine, ahead: bool = True) -> Routine:
        """As plain data, and perhaps with all that can be built `ahead` of a run."""
        if routine.flows and ahead:
            self.expected(routine)
        return Routine([*map(self._built_flow, routine.flows)])

    def _built_flow(self, flow: Flow) -> Flow:
        stages = []
        for stage in flow.stages:
            if segment := stage.segment:
                executables = [x for each in self.variants(segment)[0] for x in each.executables]
                segment = Segment(executables, segment.symbols, segment.inputs, segment.outputs)
            transfers = tuple(
                x._replace(routines=tuple(self.built(each, False) for each in x.routines))
                if isinstance(x, Branch | Loop)
                else x
                for x in stage.transfers
            )
            stages.append(stage._replace(segment=segment, transfers=transfers))
        return Flow(flow.signatures, tuple(stages), flow.results, flow.changed)


def _stages(routine: Routine) -> Iterator[tuple[Flow, Stage]]:
    for flow in routine.flows:
        for stage in flow.stages:
            yield flow, stage
            for transfer in stage.transfers:
                for inner in transfer.routines if isinstance(transfer, Branch | Loop) else ():
                    yield from _stages(inner)
