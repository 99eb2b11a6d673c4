"""Compiles executables as shapes need them: for ranges ahead, and for others when they arrive."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from traceback import format_exc
from typing import TYPE_CHECKING, Any, NamedTuple

from devmem.compiler.configuration import FixedConfiguration, FixedVariant
from devmem.compiler.diagnosis import conflicting_axes, new_symbols
from devmem.compiler.family import Family
from devmem.compiler.fixed_function import REFUSALS, FixedFunction
from devmem.compiler.flow_compiler import FlowCompiler
from devmem.compiler.lowering import Lowering
from devmem.compiler.ranges import Outcome, cover, pins_of, ranges_of
from devmem.compiler.shrinking import fit
from devmem.compiler.staging import TracedRoutine
from devmem.compiler.tracing import Graph
from devmem.errors import (
    Error,
    InvalidState,
    LimitExceeded,
    OutOfDeviceMemory,
    OutOfRange,
    ShapeError,
)
from devmem.hal.locks import Lock
from devmem.launch.generalising import (
    UNBOUNDED,
    UNRELATED_TO_SIZES,
    Bounds,
    Generalised,
    History,
    generalised,
)
from devmem.launch.schedule import Schedule
from devmem.memory.device import Device
from devmem.runtime.executable import Executable
from devmem.runtime.flow import Routine
from devmem.runtime.flow_runner import FlowInstance, Hints
from devmem.runtime.inputs import InputData, Signatures
from devmem.runtime.instance import Instance
from devmem.runtime.matching import flattened
from devmem.runtime.pools import Managers
from devmem.runtime.program import BuiltProgram, Configuration, signatures_of
from devmem.runtime.variants import Variant
from devmem.spec import Spec
from devmem_shaders.symbols import Symbols

if TYPE_CHECKING:
    from devmem.runtime.saved.content import Content

_log = logging.getLogger("devmem")


class _Failure(NamedTuple):
    """An exception as text, since its frames would keep the program and its weights alive."""

    kind: type[Exception]
    summary: str
    traceback: str
    internal: bool
    """Whether it was unforeseen, and came after the function had returned."""


class _Attempt(NamedTuple):
    """At compiling with symbols."""

    general: Generalised
    family: Family | None = None
    failure: _Failure | None = None


class CompilingProgram(BuiltProgram):
    """It tries symbolic sizes for the axes that have varied, and otherwise takes plain ones."""

    _function: FixedFunction
    _lowering: Lowering

    def __init__(self, inputs: Mapping[str, Spec], managers: Managers) -> None:
        super().__init__(inputs, managers)
        self._ranges = ranges_of([*inputs.values()])
        self._history = History()
        self._most_input_bytes = -1
        """Of the plain shapes that have run."""
        self._lock = Lock(before=self.device.connection.building)
        self._initial_shape_error: Error | None = None
        self._cut_ahead: Signatures | None = None
        """Shapes of its ranges that got an executable of their own, in place of a symbolic one."""

    @property
    def _free(self) -> Bounds:
        """The axes that become symbols as soon as any size changes."""
        return dict.fromkeys(self.size_names, UNBOUNDED)

    def _compile_examples(self, examples: Sequence[Spec], tentative: bool) -> None:
        signatures = signatures_of(examples)
        try:
            if self._ranges:
                signatures = cover(examples, self._compile_ahead)
            if self._routine and self._routine[1].flows:
                self._routine[0].expected(self._routine[1])  # which builds it
            self._current = self._existing(signatures) or self._fixed(self._traced(signatures))
        except (ShapeError, OutOfRange, LimitExceeded, OutOfDeviceMemory) as error:
            if not tentative:
                self._explain(error, signatures)
                raise
            self._initial_shape_error = copy(error)  # without the frames, which hold the graph
            return
        self._configurations.entry(*signatures).append(self._current)
        if not tentative:
            self._history.note(signatures)

    def executables(self) -> list[Executable]:
        """All that it has compiled, built now if they have not run yet."""
        unused = not (self.variants or self._routine)
        if unused and isinstance(self._current, FixedConfiguration):
            self._keep(self._current)
            self._lowering.used()
        return super().executables()

    def content(self, *, ahead: bool = True) -> Content:
        if ahead and self._cut_ahead:
            raise LimitExceeded(
                "A saved program could not serve its ranges. A memory limit, a limit of the device "
                f"or guards have each shape planned apart, as {self._described(self._cut_ahead)}. "
                "Give narrower ranges or a higher limit, or run plain shapes and save those."
            )
        return super().content(ahead=ahead)

    def _latest(self) -> Configuration:
        if self._current is None:
            raise InvalidState(
                "The sizes are not known yet. Call the program, or give `shapes=`. "
                f"A guess at them failed: {self._initial_shape_error}"
            ) from self._initial_shape_error
        return self._current

    def _configure(self, signatures: Signatures) -> Configuration:
        return self._lock.call(self._compile, signatures)

    def _compile(self, signatures: Signatures) -> Configuration:
        if found := self._existing(signatures):  # another thread was first
            return found
        reason, shapes = self.variants.refusal(signatures), self._described(signatures)
        level = logging.WARNING if self._ranges else logging.INFO
        _log.log(level, "Compiling during a call with %s, since %s.", shapes, reason)
        failure = None
        if varying := self._history.varying(signatures):
            general, family, failure = self._generalise(signatures, {**varying, **self._free})
            if family and (instance := family.instance(general.symbols.examples)):
                self.variants.add(_variant(family, instance))
                self._history.note(signatures)
                return Configuration(signatures, instance)
            if self._routine and (found := self._existing(signatures)):
                return found
        try:
            fixed = self._fixed(self._traced(signatures))
        except ShapeError as error:
            self._explain(error, signatures)
            raise
        if failure:
            level = logging.WARNING if failure.internal else level
            _log.log(level, "Only plain sizes work. Symbolic ones gave:\n%s", failure.traceback)
        return fixed

    def _generalise(self, signatures: Signatures, bounds: Bounds) -> _Attempt:
        """Plain sizes may still work after an error, and otherwise give a plainer message."""
        symbols, graph = new_symbols(self.device), None
        general = generalised(signatures, bounds, symbols, [*self.inputs])
        if not symbols.given:
            return _Attempt(general)
        try:
            graph = self._traced(general.signatures, symbols)
            if not graph.transfers:
                return _Attempt(general, Family(graph, general.template, self._lowering))
            self._add_flow(graph, general.template)
        except UNRELATED_TO_SIZES:
            raise
        except Exception as error:
            internal = graph is not None and not isinstance(error, Error)
            return _Attempt(
                general, None, _Failure(type(error), repr(error), format_exc(), internal)
            )
        return _Attempt(general)

    def _compile_ahead(self, signatures: Signatures) -> Outcome:
        bounds = {axis: (sizes[0], sizes[-1]) for axis, sizes in self._ranges.items()}
        general, family, failure = self._generalise(signatures, bounds)
        symbols = general.symbols
        if family and (instance := family.instance(symbols.examples)):
            self.variants.add(_variant(family, instance), kept=True)
            family.plan_corners()
            if family.varies and not family.executables:
                self._cut_ahead = self._cut_ahead or signatures
            return Outcome(general, symbols.conditions)
        if symbols.given and not (family or failure):  # it has become a flow
            return Outcome(general, symbols.conditions)
        pins = pins_of(symbols, f" (symbolic sizes gave {failure.summary})" if failure else "")
        try:
            graph = self._traced(signatures)
        except LimitExceeded:
            raise
        except REFUSALS as error:
            if failure and failure.kind is type(error):  # so other sizes are refused alike
                return Outcome(general, symbols.unshown or symbols.conditions, refused=True)
            return Outcome(general, pins, refused=True)
        if isinstance(fixed := self._fixed(graph), FixedConfiguration):
            self.variants.add(FixedVariant(fixed.built()), kept=True)
        return Outcome(general, pins)

    def _explain(self, error: Error, signatures: Signatures) -> None:
        """Add the inputs and axes that a `ShapeError` is about."""
        if type(error) is ShapeError:
            axes = conflicting_axes(self._function, self.device, [*self.inputs], signatures)
            if axes not in str(error):
                error.args = (f"{error} {axes}",)

    def _traced(self, signatures: Signatures, symbols: Symbols | None = None) -> Graph:
        return self._function.trace(self.device, signatures, symbols)

    def _fixed(self, graph: Graph) -> Configuration:
        """Smaller inputs use the pools and weights that there are. Larger ones may get more."""
        signatures = (*graph.signatures,)
        if graph.transfers:
            runner, routine = self._add_flow(graph, signatures)
            return Configuration(signatures, runner.bound(routine, signatures))
        nbytes = sum(Spec(shape, dtype).nbytes for shape, dtype, _ in signatures)
        smaller = nbytes <= self._most_input_bytes
        keep_pools = smaller or self._managers.frozen
        choices = self._lowering.choices if smaller or self._ranges else {}
        schedule = self._fit(graph, choices, keep_pools)
        return FixedConfiguration(schedule, self._lowering, keep_pools=keep_pools)

    def _flows(self) -> tuple[FlowCompiler, Routine]:
        if self._routine is None:
            trace = partial(_trace_flow, self._function, self.device, self._free, [*self.inputs])
            self._routine = (
                FlowCompiler(self._lowering, trace, [*self.inputs], bool(self._ranges)),
                TracedRoutine([], None, self._history),
            )
        runner, routine = self._routine
        assert isinstance(runner, FlowCompiler)
        return runner, routine

    def _add_flow(self, graph: Graph, template: Signatures) -> tuple[FlowCompiler, Routine]:
        runner, routine = self._flows()
        if not graph.failure:
            routine.flows.append(runner.staged(graph, template))
        return runner, routine

    def _schedules(self) -> list[Schedule]:
        if isinstance(flow := self._latest().instance, FlowInstance):
            return self._lock.call(self._flows()[0].schedules, flow.usage)
        return [self._plain_schedule(self._latest())]

    def _plain_schedule(self, latest: Configuration) -> Schedule:
        if isinstance(latest, FixedConfiguration):
            return latest.schedule or self._lock.call(
                self._schedule, latest.signatures, latest.choices, latest.keep_pools
            )
        for variant in self.variants:
            symbols = variant.pattern.symbols(flattened(latest.signatures))
            if isinstance(variant, Family) and symbols is not None and not variant.refusal(symbols):
                return self._lock.call(variant.schedule, symbols)
        return self._lock.call(self._schedule, latest.signatures, self._lowering.choices, False)

    def _first_run(self, found: Configuration, sources: list[InputData]) -> Any:
        results = super()._first_run(found, sources)
        if isinstance(found, FixedConfiguration):
            self._keep(found)
        self._lowering.used()
        return results

    def configuration(self, signatures: Signatures) -> Configuration:
        found = super().configuration(signatures)
        self._lowering.used()
        return found

    def _keep(self, fixed: FixedConfiguration) -> None:
        self.variants.add(FixedVariant(fixed.built()))
        self._history.note(fixed.signatures)
        if fixed.input_bytes > self._most_input_bytes:
            self._most_input_bytes, self._lowering.choices = fixed.input_bytes, fixed.choices

    def _schedule(self, signatures: Signatures, choices: Any, keep_pools: bool) -> Schedule:
        return self._fit(self._traced(signatures), choices, keep_pools)

    def _fit(self, graph: Graph, choices: Any, keep_pools: bool) -> Schedule:
        bound, limit = self._lowering.optimise(graph), self._lowering.limit
        graph.choices = choices
        return fit(graph.schedule, self._managers, limit, bound=bound, keep_pools=keep_pools)


def _variant(family: Family, instance: Instance) -> Variant:
    return family if family.varies else FixedVariant(instance)


def _trace_flow(
    function: FixedFunction,
    device: Device,
    free: Bounds,
    names: Sequence[str],
    signatures: Signatures,
    varying: Bounds,
    hints: Hints,
) -> tuple[Graph, Signatures]:
    symbols = new_symbols(device)
    general = generalised(signatures, {**varying, **free} if varying else {}, symbols, names)
    return function.trace(device, general.signatures, symbols, hints), general.template
