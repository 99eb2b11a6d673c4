"""`compile`: trace a function, fuse it, plan one pool, and replay it on each call."""

from __future__ import annotations

import inspect
from abc import ABC
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from devmem.compiler.fixed_function import FixedFunction
from devmem.compiler.lowering import Lowering
from devmem.compiler.measuring.timing import Times, time_launches
from devmem.compiler.on_demand import CompilingProgram
from devmem.compiler.pickling import Portable
from devmem.compiler.state import WithState, traced_plan, with_state
from devmem.compiler.tracing import Graph
from devmem.errors import DtypeError, InvalidArgument
from devmem.launch.generalising import History
from devmem.launch.schedule import Schedule
from devmem.memory.device import Device
from devmem.memory.manager import MemoryManager
from devmem.memory.tensor import Tensor
from devmem.runtime.flow_runner import FlowInstance
from devmem.runtime.inputs import gather, on_device
from devmem.runtime.pools import Managers
from devmem.runtime.program import BuiltProgram, signatures_of, with_total_limit
from devmem.runtime.registry import manager_for
from devmem.runtime.state import SizeNames, StatePlan
from devmem.spec import Spec, checked_precision, host_array, whole_number

if TYPE_CHECKING:
    from devmem.compiler.measuring.profile import Profile


class Program(CompilingProgram, Portable, ABC):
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
        total_limit: int | None = None,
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
        managers = with_total_limit(Managers(manager, scratch), total_limit)
        super().__init__(inputs, stateless._managers if stateless else managers)
        limit = None if memory_limit is None else whole_number(memory_limit, "memory_limit")
        precision = checked_precision(precision)
        self._lowering = Lowering(self._managers, self._store, limit, precision, tune)
        self._function = function
        self.size_names = {**self.size_names, **(size_names or {})}
        if stateless:
            self._store, self._lowering = stateless._store, stateless._lowering
            self._history = History(self._free)
        self.remake = partial(
            Program,
            function,
            examples,
            names=names,
            memory_limit=memory_limit,
            total_limit=total_limit,
            precision=precision,
            tune=tune,
            tentative=tentative,
            size_names=size_names,
        )
        if self._ranges or not stateless:
            self._compile_examples(examples, tentative)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """A model from the cache is one too, though it makes its compiler only when it needs it."""
        deferred = issubclass(other, BuiltProgram) and hasattr(other, "compiler")
        return (cls is Program and deferred) or NotImplemented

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
        schedules, managers = self._schedules(), self._managers._replace(streamer=None)
        parts = [time_launches(x, managers, self._store, sources, repeats) for x in schedules]
        launches = {launch: x for part in parts for launch, x in part.launches.items()}
        shapes = {name: x for schedule in schedules for name, x in schedule.shapes.items()}
        return Profile.of(self.device, Times(launches, sum(x.whole for x in parts)), shapes)

    def schedule(self) -> Schedule:
        """The launches for the same shapes as `memory`. After a run they are made again."""
        first, *others = self._schedules()
        return replace(first, launches=[x for each in (first, *others) for x in each.launches])

    def trace(self, *examples: Spec) -> Graph:
        """The operator calls and the results for such inputs. Nothing is built or planned."""
        signatures = signatures_of(examples)
        self._check(signatures)
        return self._traced(signatures)

    def _inline(self, inputs: Sequence[Any]) -> Any:
        """Inside another program, it becomes part of that one."""
        return self._function.inline(self.device, [on_device(self.device, x) for x in inputs])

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


def compile(
    function: Callable[..., Any],
    *examples: Any,
    device: Device | str | None = None,
    manager: MemoryManager | None = None,
    memory_limit: int | None = None,
    total_limit: int | None = None,
    scratch_manager: MemoryManager | None = None,
    retain_weights: bool = False,
    precision: DTypeLike = "float32",
    tune: bool = False,
) -> Program:
    """Compile `function` for inputs like `examples`: arrays, tensors or `Spec`s.

    `memory_limit` caps the pool, in bytes. Operators then run in bands of rows as far as needed.
    `total_limit` caps all that it holds on the device. Weights that do not fit stream from a file.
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
        total_limit=total_limit,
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
