"""A program as far as it is built: it picks an executable for each call's shapes, and runs it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from devmem.errors import DtypeError, InvalidArgument, InvalidState, ShapeError
from devmem.lru import Lru
from devmem.memory.context import active
from devmem.runtime.constants import Store
from devmem.runtime.deferred import DeferredExecutable, Loader
from devmem.runtime.executable import Executable
from devmem.runtime.inputs import InputData, Signatures, described, gather
from devmem.runtime.instance import Instance
from devmem.runtime.pools import Managers
from devmem.runtime.report import MemoryReport
from devmem.runtime.variants import Bare, Runnable, Variants, call
from devmem.spec import Spec, whole_number

if TYPE_CHECKING:
    from devmem.memory.map import MemoryMap
    from devmem.runtime.flow import Routine
    from devmem.runtime.flow_runner import FlowRunner
    from devmem.runtime.saved.content import Content
    from devmem.runtime.state import SizeNames, Stateful, StatePlan

_MOST_CONFIGURATIONS = 16
_MOST_VARIANTS = 32


class Configuration:
    """A program for one set of input shapes."""

    def __init__(self, signatures: Signatures, instance: Runnable | None) -> None:
        self.signatures = signatures
        self.instance = instance
        """Only a subclass may lack one, until its first run."""

    def built(self) -> Runnable:
        assert self.instance is not None
        return self.instance

    @property
    def memory(self) -> MemoryReport:
        return self.built().memory

    def memory_map(self, title: str) -> MemoryMap:
        return self.built().memory_map(title)


class BuiltProgram:
    """Call it with arrays or tensors. All shapes share its weights and its pool."""

    outputs: Sequence[str] = ()
    """The names of its results, if they have any besides their keys or places."""

    def __init__(
        self, inputs: Mapping[str, Spec], managers: Managers, store: Store | None = None
    ) -> None:
        self.manager = managers.transitions
        self.device = self.manager.device
        self.inputs = dict(inputs)
        """The name of each input, and the example or the ranges that it was compiled for."""
        self._kinds = [(len(x.shape), x.dtype) for x in inputs.values()]
        self.variants = Variants(_MOST_VARIANTS)
        self.size_names: SizeNames = {
            (k, axis): repr(sizes)
            for k, x in enumerate(inputs.values())
            for axis, sizes in x.ranges
        }
        self.state_plans: dict[tuple[tuple[str, str | int], ...], StatePlan] = {}
        """By the mapping that `stateful` was given."""
        self._routine: tuple[FlowRunner, Routine] | None = None
        """For the shapes at which it reads, branches or loops."""
        self._managers = managers
        self._store: Store = weakref.WeakValueDictionary() if store is None else store
        self._loader = Loader(managers, self._store)
        self._configurations: Lru[Configuration] = Lru(_MOST_CONFIGURATIONS)
        self._current: Configuration | None = None

    def add(self, executable: Executable) -> None:
        """Keep an executable of this function. It is loaded for the first shapes that match."""
        self.variants.add(DeferredExecutable(executable, self._loader), kept=True)

    def add_routine(self, routine: Routine) -> None:
        from devmem.runtime.flow_runner import FlowRunner

        self._routine = FlowRunner(self._store, self._managers), routine

    def executables(self) -> list[Executable]:
        return [executable for variant in self.variants for executable in variant.executables]

    def stateful(self, feeds: Mapping[str, str | int]) -> Stateful:
        """A new state, in which each of these inputs is fed by that output of the call before.

        A `*` matches any text. Outputs go by their names, keys or places.
        """
        from devmem.runtime.state import Stateful

        return Stateful(self, feeds)

    def state_plan(self, feeds: Mapping[str, str | int]) -> StatePlan:
        targets = feeds.values() if isinstance(feeds, Mapping) else ()
        if not targets or not all(isinstance(x, str | int) for x in targets):
            raise InvalidArgument(f"stateful needs a dict from inputs to outputs, not {feeds!r}.")
        if (key := tuple(feeds.items())) not in self.state_plans:
            self.state_plans.setdefault(key, self._plan_state(feeds))  # a thread may be first
        return self.state_plans[key]

    def _plan_state(self, mapping: Mapping[str, str | int]) -> StatePlan:
        """With the executables that there are, which copy a state that grows."""
        from devmem.runtime.state import plan_state

        signatures = self._latest().signatures
        results = self(*(np.zeros(shape, dtype) for shape, dtype, _ in signatures))
        inputs = dict(zip(self.inputs, signatures, strict=True))
        plan = plan_state(mapping, inputs, results, self.outputs, self.size_names)
        return plan._replace(feeds=tuple(x._replace(outermost=0) for x in plan.feeds))

    def attributes(self) -> dict[str, Any]:
        """Plain data that a saved copy keeps as its attributes."""
        return {}

    def content(self, *, ahead: bool = True) -> Content:
        """What it has built. With `ahead`, it first builds what it has only planned."""
        from devmem.runtime.saved.content import Content

        executables = self.executables() if ahead else BuiltProgram.executables(self)
        if ahead and self._current:  # sizes beyond a symbolic executable's limits have their own
            known = {*map(id, executables)}
            executables += [x for x in self._current.built().executables if id(x) not in known]
        routine = self._routine and self._routine[0].built(self._routine[1], ahead)
        plans = {}
        for key, plan in [*self.state_plans.items()]:
            if plan.program and (content := plan.program.content(ahead=ahead)).served():
                plans[key] = plan._replace(program=content)
        size_names = dict(self.size_names)
        return Content(self.inputs, size_names, executables, routine, plans, self.attributes())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that it has compiled into one file, for `devmem.load`."""
        from devmem.runtime.saved.writing import save

        content = self.content()._replace(attributes=self.attributes())
        signatures = self._latest().signatures
        memory = None if self._managers.streamer else self.memory  # a file has no total_limit
        save(path, self.device, content._replace(signatures=signatures, memory=memory))

    @property
    def memory(self) -> MemoryReport:
        """For the shapes of the latest call, or of the examples. Knowing it allocates nothing."""
        return self._latest().memory

    def memory_map(self, title: str | None = None) -> MemoryMap:
        """Where and when each temporary lies in the pool, for the same shapes as `memory`."""
        return self._latest().memory_map(title or f"Pool on {self.device.id}")

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != len(self.inputs):
            inputs = self._arrange(inputs, named)
        if active():
            return self._inline(inputs)
        signatures, sources = gather(self.device, inputs)
        found = self._current
        if found is None or found.signatures != signatures:  # quicker than a lookup
            known = self._configurations.entry(*signatures)
            found = known[0] if known else self.configuration(signatures)
        if (instance := found.instance) is None:
            results = self._first_run(found, sources)
        elif instance.pooled:
            results = instance.pooled.holding(instance.run, sources)
        else:
            results = instance.run(sources)
        self._current = found
        return results

    def run_bare(self, signatures: Signatures, sources: Any) -> Bare | None:
        """A call that makes no tensors. None if these shapes need an ordinary one."""
        instance = (found := self.configuration(signatures)).instance
        if not isinstance(instance, Instance) or not instance.loaded.flat:
            return None
        run, pools = partial(instance.run, bare=True), instance.pooled
        memories = pools.holding(run, sources) if pools else run(sources)
        self._current = found
        return instance.forms, memories

    def configuration(self, signatures: Signatures) -> Configuration:
        known = self._configurations.entry(*signatures)
        if not known:
            self._check(signatures)
            known.append(self._existing(signatures) or self._configure(signatures))
        return known[0]

    def _existing(self, signatures: Signatures) -> Configuration | None:
        instance = self.variants.find(signatures)
        if not instance and self._routine:
            instance = self._routine[0].bound(self._routine[1], signatures)
        return Configuration(signatures, instance) if instance else None

    def _configure(self, signatures: Signatures) -> Configuration:
        """For shapes that no executable serves."""
        raise ShapeError(
            f"The program was not built for {self._described(signatures)}: "
            f"{self.variants.refusal(signatures)}. Build it with ranges that cover these shapes."
        )

    def _first_run(self, found: Configuration, sources: list[InputData]) -> Any:
        return call(found.built(), sources)

    def _inline(self, inputs: Sequence[Any]) -> Any:
        raise InvalidState("A program that is already built cannot become part of another.")

    def _latest(self) -> Configuration:
        return self._current or self.configuration(signatures_of(self.inputs.values()))

    def _described(self, signatures: Signatures) -> str:
        return described(self.inputs, signatures)

    def _arrange(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        names = list(self.inputs)
        if len(inputs) > len(names) or named.keys() != set(names[len(inputs) :]):
            raise InvalidArgument(
                f"The program takes {len(names)} inputs ({', '.join(names)}), but got "
                f"{len(inputs)} by position and {sorted(named) or 'none'} by name."
            )
        return (*inputs, *(named[name] for name in names[len(inputs) :]))

    def _check(self, signatures: Signatures) -> None:
        if [(len(shape), dtype) for shape, dtype, _ in signatures] == self._kinds:
            return
        for (name, example), (shape, dtype, _) in zip(self.inputs.items(), signatures, strict=True):
            if dtype != example.dtype:
                raise DtypeError(f"Input {name} must be {example.dtype}, not {dtype}.")
            if len(shape) != len(example.shape):
                raise ShapeError(f"Input {name} needs the rank of {example.shape}, not {shape}.")


def with_total_limit(managers: Managers, total_limit: int | None) -> Managers:
    if total_limit is None:
        return managers
    from devmem.runtime.streaming.streamer import Streamer

    limit = whole_number(total_limit, "total_limit")
    return managers._replace(streamer=Streamer(managers.transitions.device, limit))


def signatures_of(examples: Any) -> Signatures:
    """Inputs are taken to be aligned, as all are but views at odd offsets of a region."""
    return tuple((x.shape, x.dtype, True) for x in examples)
