"""`compile`: trace a function, fuse it, plan one pool, and replay it on each call."""

from __future__ import annotations

import inspect
import logging
from abc import ABC
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from traceback import format_exc
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import DTypeLike

from devmem.compiler.configuration import FixedConfiguration, FixedVariant
from devmem.compiler.diagnosis import conflicting_axes, new_symbols
from devmem.compiler.family import Family
from devmem.compiler.fixed_function import REFUSALS, FixedFunction
from devmem.compiler.flow_compiler import FlowCompiler
from devmem.compiler.lowering import Lowering
from devmem.compiler.measuring.timing import Times, time_launches
from devmem.compiler.pickling import Portable
from devmem.compiler.ranges import Outcome, cover, pins_of, ranges_of
from devmem.compiler.shrinking import fit
from devmem.compiler.staging import TracedRoutine
from devmem.compiler.state import WithState, traced_plan, with_state
from devmem.compiler.tracing import Graph
from devmem.errors import (
    DtypeError,
    Error,
    InvalidArgument,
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
from devmem.memory.manager import MemoryManager
from devmem.memory.tensor import Tensor
from devmem.runtime.executable import Executable
from devmem.runtime.flow import Routine
from devmem.runtime.flow_runner import FlowInstance, Hints
from devmem.runtime.inputs import InputData, Signatures, gather, on_device
from devmem.runtime.matching import flattened
from devmem.runtime.pools import Managers
from devmem.runtime.program import BuiltProgram, Configuration, signatures_of
from devmem.runtime.registry import manager_for
from devmem.runtime.state import SizeNames, StatePlan
from devmem.spec import Spec, checked_precision, host_array, whole_number
from devmem_shaders.symbols import Symbols

if TYPE_CHECKING:
    from devmem.compiler.measuring.profile import Profile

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


class Program(BuiltProgram, Portable, ABC):
    """Call it with arrays or tensors. Sizes that change become symbols, so few shapes compile.

    Arrays, tensors and numbers that the function uses besides its arguments keep the values that
    they had when it was compiled. A result is never overwritten by a later run.
    """

    def __init__(
        self,
        function: FixedFunction,
        examples: Sequence[Spec],
        manager: MemoryManager,
        names: Sequence[str] = (),
        *,
        memory_limit: int | None = None,
        scratch_manager: MemoryManager | None = None,
        precision: DTypeLike = "float32",
        tune: bool = False,
        tentative: bool = False,
        size_names: SizeNames | None = None,
        stateless: Program | None = None,
    ) -> None:
        """`tentative` examples are guesses: if their shapes do not fit, the first call decides.

        The axes of `size_names` all become symbols as soon as any size changes. A program that is
        compiled for a state shares the weights of the `stateless` one, and starts with symbols.
        """
        inputs = dict(zip(names or map(str, range(len(examples))), examples, strict=True))
        scratch = manager_for(manager.device, scratch_manager or manager)
        super().__init__(inputs, Managers(manager, scratch))
        limit = None if memory_limit is None else whole_number(memory_limit, "memory_limit")
        precision = checked_precision(precision)
        self._lowering = Lowering(self._managers, self._store, limit, precision, tune)
        if stateless:
            self._store, self._lowering = stateless._store, stateless._lowering
        self._function = function
        self.remake = partial(
            Program,
            function,
            examples,
            names=names,
            memory_limit=memory_limit,
            precision=precision,
            tune=tune,
            tentative=tentative,
            size_names=size_names,
        )
        self._ranges = ranges_of(examples)
        self.size_names = {**self.size_names, **(size_names or {})}
        self._free = dict.fromkeys(self.size_names, UNBOUNDED)
        self._history = History(self._free if stateless else {})
        self._most_input_bytes = -1
        """Of the plain shapes that have run."""
        self._lock = Lock(before=self.device.connection.building)
        self._initial_shape_error: str | None = None
        if self._ranges or not stateless:
            self._compile_examples(examples, tentative)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """A model from the cache is one too, though it makes its compiler only when it needs it."""
        deferred = issubclass(other, BuiltProgram) and hasattr(other, "compiler")
        return (cls is Program and deferred) or NotImplemented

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
            self._initial_shape_error = str(error)
            return
        self._configurations.entry(*signatures).append(self._current)
        if not tentative:
            self._history.note(signatures)

    def executables(self) -> list[Executable]:
        """All that it has compiled, built now if they have not run yet."""
        if not (self.variants or self._routine) and isinstance(
            latest := self._current, FixedConfiguration
        ):
            self._keep(latest)
            self._lowering.used()
        return super().executables()

    def profile(self, /, *inputs: Any, repeats: int = 5, **named: Any) -> Profile:
        """Time each launch, on these inputs or else on zeros of the same shapes as `memory`."""
        from devmem.compiler.measuring.profile import Profile

        repeats, sources = whole_number(repeats, "repeats"), None
        if inputs or named:
            signatures, sources = gather(self.device, self._arrange(inputs, named))
            self._current = self.configuration(signatures)
        if isinstance(flow := self._latest().instance, FlowInstance) and sources is not None:
            flow.run(sources)  # for its sizes. Its segments are then timed on zeros
            sources = None
        schedules = self._schedules()
        parts = [time_launches(x, self._managers, self._store, sources, repeats) for x in schedules]
        launches = {launch: x for part in parts for launch, x in part.launches.items()}
        shapes = {name: x for schedule in schedules for name, x in schedule.shapes.items()}
        return Profile.of(self.device, Times(launches, sum(x.whole for x in parts)), shapes)

    def schedule(self) -> Schedule:
        """The launches for the same shapes as `memory`. After a run they are made again."""
        first, *others = self._schedules()
        return replace(first, launches=[x for each in (first, *others) for x in each.launches])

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

    def trace(self, *examples: Spec) -> Graph:
        """The operator calls and the results for such inputs. Nothing is built or planned."""
        signatures = signatures_of(examples)
        self._check(signatures)
        return self._traced(signatures)

    def _latest(self) -> Configuration:
        if self._current is None:
            raise InvalidState(
                "The sizes are not known yet. Call the program, or give `shapes=`. "
                f"A guess at them failed: {self._initial_shape_error}"
            )
        return self._current

    def _inline(self, inputs: Sequence[Any]) -> Any:
        """Inside another program, it becomes part of that one."""
        return self._function.inline(self.device, [on_device(self.device, x) for x in inputs])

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
            general, family, failure = self._generalise(signatures, varying | self._free)
            if family and (instance := family.instance(general.symbols.examples)):
                self.variants.add(family if family.varies else FixedVariant(instance))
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
            self.variants.add(family if family.varies else FixedVariant(instance), kept=True)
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
                FlowCompiler(self._lowering, trace),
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

    def _plan_state(self, mapping: Mapping[str, str | int]) -> StatePlan:
        known = self._current.signatures if self._current else signatures_of(self.inputs.values())
        inputs = dict(zip(self.inputs, known, strict=True))
        arguments = self._traced, inputs, mapping, self.outputs, self.size_names
        plan = self._lock.call(traced_plan, *arguments)
        examples, size_names = with_state([*self.inputs.values()], self.size_names, plan.feeds)
        program = Program(
            FixedFunction(WithState(self._function, plan.feeds)),
            examples,
            self.manager,
            [*self.inputs],
            scratch_manager=self._managers.scratch,
            size_names=size_names,
            stateless=self,
        )
        return plan._replace(program=program)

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


def compile(
    function: Callable[..., Any],
    *examples: Any,
    device: Device | str | None = None,
    manager: MemoryManager | None = None,
    memory_limit: int | None = None,
    scratch_manager: MemoryManager | None = None,
    retain_weights: bool = False,
    precision: DTypeLike = "float32",
    tune: bool = False,
) -> Program:
    """Compile `function` for inputs like `examples`: arrays, tensors or `Spec`s.

    `memory_limit` caps the pool, in bytes. Operators then run in bands of rows as far as needed.
    `precision="float16"` stores a network's weights and activations as halves, where that is safe.
    With a `scratch_manager`, operators' scratch goes there, and `manager` holds only what they hand
    to each other. Other shapes reuse the weights as first read, with or without `retain_weights`.
    `tune` times operators' other algorithms and tiles, once for each device and set of shapes.
    """
    tensors = [example for example in examples if isinstance(example, Tensor)]
    manager = manager_for(device or (tensors[0].device if tensors else None), manager)
    names = _input_names(function, len(examples))
    return Program(
        FixedFunction(function),
        [*map(_spec_of, examples)],
        manager,
        names,
        memory_limit=memory_limit,
        scratch_manager=scratch_manager,
        precision=precision,
        tune=tune,
    )


def _spec_of(example: Any) -> Spec:
    if isinstance(example, tuple) and all(isinstance(item, int | range) for item in example):
        raise DtypeError(f"Give the shape {example} as `devmem.Spec({example}, dtype)`.")
    if isinstance(example, Spec):
        return example
    shaped = example if isinstance(example, Tensor) else host_array(example)
    return Spec(shaped.shape, shaped.dtype)


def _input_names(function: Callable[..., Any], count: int) -> list[str]:
    """Those of the function's parameters, unless it takes any number of inputs."""
    try:
        names = [*inspect.signature(function, follow_wrapped=False).bind(*range(count)).arguments]
    except ValueError:  # some built-ins do not tell theirs
        return []
    except TypeError as error:
        raise InvalidArgument(
            f"compile needs a function, and an example for each of its inputs: {error}."
        ) from None
    return names if len(names) == count else []
