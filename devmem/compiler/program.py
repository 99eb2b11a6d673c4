"""`compile`: trace a function, fuse it, plan one pool, and replay it on each call."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from devmem.compiler.configuration import Configuration
from devmem.compiler.fixed_function import FixedFunction
from devmem.compiler.measuring.timing import time_launches
from devmem.compiler.measuring.tuning import tune
from devmem.compiler.passes.fusion import fuse
from devmem.compiler.passes.joins import continue_joins
from devmem.compiler.passes.mutation import isolate_kernel_operands
from devmem.compiler.passes.precision import set_precision
from devmem.compiler.pickling import Portable
from devmem.compiler.report import MemoryReport, memory_map
from devmem.compiler.shrinking import fit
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
from devmem.launch.eager import gather, on_device
from devmem.launch.schedule import Schedule
from devmem.lru import Lru
from devmem.memory.context import active, require_device
from devmem.memory.device import Device
from devmem.memory.manager import MemoryManager
from devmem.memory.map import MemoryMap
from devmem.memory.tensor import Tensor
from devmem.runtime import registry
from devmem.runtime.constants import Store
from devmem.runtime.instance import InputData
from devmem.runtime.pools import Managers
from devmem.spec import Signature, Spec, checked_precision, host_array, whole_number

if TYPE_CHECKING:
    from devmem.compiler.measuring.profile import Profile

_MOST_CONFIGURATIONS = 16


class Program(Portable):
    """Call it with arrays or tensors. Other shapes reconfigure it, and share its weights and pool.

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
    ) -> None:
        """`tentative` examples are guesses: if their shapes do not fit, the first call decides."""
        self.device = manager.device
        self.manager = manager
        self.inputs = dict(zip(names or map(str, range(len(examples))), examples, strict=True))
        """The name of each input, and the example that it was compiled for."""
        self._function = function
        self._managers = Managers(manager, manager_for(self.device, scratch_manager or manager))
        self._largest: Configuration | None = None
        """The one with the largest inputs, of those that have run."""
        self._limit = None if memory_limit is None else whole_number(memory_limit, "memory_limit")
        self._precision = checked_precision(precision)
        self._tune = tune
        self.remake = partial(
            Program,
            function,
            examples,
            names=names,
            memory_limit=memory_limit,
            precision=precision,
            tune=tune,
            tentative=tentative,
        )
        self._store: Store = weakref.WeakValueDictionary()
        self._configurations: Lru[Configuration] = Lru(_MOST_CONFIGURATIONS)
        self._lock = Lock(before=self.device.connection.building)
        self._current: Configuration | None = None
        self._initial_shape_error: Error | None = None
        try:
            self._current = self._configure(_signatures_of(examples))
        except (ShapeError, OutOfRange, LimitExceeded, OutOfDeviceMemory) as error:
            if not tentative:
                raise
            self._initial_shape_error = error

    @property
    def memory(self) -> MemoryReport:
        """For the shapes of the latest call, or of the examples. Knowing it allocates nothing."""
        return self._latest().memory

    def memory_map(self, title: str | None = None) -> MemoryMap:
        """Where and when each temporary lies in the pool, for the same shapes as `memory`."""
        latest = self._latest()
        return memory_map(latest.pools, latest.labels, title or f"Pool on {self.device.id}")

    def profile(self, /, *inputs: Any, repeats: int = 5, **named: Any) -> Profile:
        """Time each launch, on these inputs or else on zeros of the same shapes as `memory`."""
        from devmem.compiler.measuring.profile import Profile

        repeats, sources = whole_number(repeats, "repeats"), None
        if inputs or named:
            signatures, sources = gather(self.device, self._arrange(inputs, named))
            self._current = self._configure(signatures)
        times = time_launches(self.schedule(), self._managers, self._store, sources, repeats)
        return Profile.of(self.device, times)

    def schedule(self) -> Schedule:
        """The launches for the same shapes as `memory`. After a run they are made again."""
        latest = self._latest()
        return latest.schedule or self._lock.call(
            self._schedule, latest.signatures, latest.choices, latest.keep_pools
        )

    def trace(self, *examples: Spec) -> Graph:
        """The operator calls and the results for such inputs. Nothing is built or planned."""
        signatures = _signatures_of(examples)
        self._check(signatures)
        return self._function.trace(self.device, signatures)

    def _latest(self) -> Configuration:
        if self._current is None:
            raise InvalidState(
                "The sizes are not known yet. Call the program, or give `shapes=`. "
                f"A guess at them failed: {self._initial_shape_error}"
            ) from self._initial_shape_error
        return self._current

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != len(self.inputs):
            inputs = self._arrange(inputs, named)
        if active():  # inside another program, it becomes part of that one
            return self._function.inline(self.device, [on_device(self.device, x) for x in inputs])
        signatures, sources = gather(self.device, inputs)
        known = self._configurations.entry(*signatures)
        found = known[0] if known else self._configure(signatures)
        if (instance := found.instance) is None:
            results = self._first_run(found, sources)
        elif instance.pooled:
            results = instance.pooled.holding(instance.run, sources)
        else:
            results = instance.run(sources)
        self._current = found
        return results

    def _arrange(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        names = list(self.inputs)
        if len(inputs) > len(names) or named.keys() != set(names[len(inputs) :]):
            raise InvalidArgument(
                f"The program takes {len(names)} inputs ({', '.join(names)}), but got "
                f"{len(inputs)} by position and {sorted(named) or 'none'} by name."
            )
        return (*inputs, *(named[name] for name in names[len(inputs) :]))

    def _check(self, signatures: tuple[Signature, ...]) -> None:
        for (name, example), (shape, dtype, _) in zip(self.inputs.items(), signatures, strict=True):
            if dtype != example.dtype:
                raise DtypeError(f"Input {name} must be {example.dtype}, not {dtype}.")
            if len(shape) != len(example.shape):
                raise ShapeError(f"Input {name} needs the rank of {example.shape}, not {shape}.")

    def _configure(self, signatures: tuple[Signature, ...]) -> Configuration:
        """Smaller inputs use the pools and weights that there are. Larger ones may get more."""
        self._check(signatures)

        def configure() -> Configuration:
            found = self._configurations.entry(*signatures)
            if not found:
                nbytes = sum(Spec(shape, dtype).nbytes for shape, dtype, _ in signatures)
                largest = self._largest
                larger = largest if largest and nbytes <= largest.input_bytes else None
                keep_pools = larger is not None or self._managers.frozen
                schedule = self._schedule(signatures, larger.choices if larger else {}, keep_pools)
                found.append(
                    Configuration(
                        signatures, schedule, self._managers, self._store, keep_pools=keep_pools
                    )
                )
            return found[0]

        return self._lock.call(configure)

    def _first_run(self, found: Configuration, sources: list[InputData]) -> Any:
        results = found.first_run(sources)
        if self._largest is None or found.input_bytes > self._largest.input_bytes:
            self._largest = found
        return results

    def _schedule(
        self, signatures: tuple[Signature, ...], choices: dict[Hashable, Any], keep_pools: bool
    ) -> Schedule:
        graph = self._function.trace(self.device, signatures)
        bound = graph.peak_bytes()
        continue_joins(graph)
        fuse(graph)
        isolate_kernel_operands(graph)
        set_precision(graph, self._precision)
        if self._tune:
            tune(graph)
        graph.choices = choices
        return fit(graph.schedule, self._managers, self._limit, bound=bound, keep_pools=keep_pools)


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
    if isinstance(example, tuple) and all(isinstance(item, int) for item in example):
        raise DtypeError(f"Give the shape {example} as `devmem.Spec({example}, dtype)`.")
    shaped = example if isinstance(example, Tensor | Spec) else host_array(example)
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


def _signatures_of(examples: Sequence[Spec]) -> tuple[Signature, ...]:
    """Inputs are taken to be aligned, as all are but views at odd offsets of a region."""
    return tuple((x.shape, x.dtype, True) for x in examples)


def manager_for(device: Device | str | None, manager: MemoryManager | None) -> MemoryManager:
    if manager is None:
        return MemoryManager(registry.device(device))
    if not isinstance(manager, MemoryManager):
        raise DtypeError(f"Expected a MemoryManager, not {manager!r}.")
    if device is not None:
        require_device(manager.device, registry.device(device))
    return manager
