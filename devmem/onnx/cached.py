"""Programs that run what the cache had, and leave all else to a compiler that they make for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from devmem.hal.locks import Lock
from devmem.memory.manager import MemoryManager
from devmem.onnx.cache import Entry
from devmem.onnx.interface import Input, Interface
from devmem.onnx.program import ModelProgram
from devmem.runtime.constants import FilingStore
from devmem.runtime.inputs import InputData, Signatures
from devmem.runtime.pools import Managers
from devmem.runtime.program import BuiltProgram, Configuration, with_total_limit
from devmem.runtime.report import MemoryReport
from devmem.runtime.saved.content import Content
from devmem.spec import Spec

if TYPE_CHECKING:
    from devmem.compiler.measuring.profile import Profile
    from devmem.compiler.program import Program
    from devmem.compiler.tracing import Graph
    from devmem.launch.schedule import Schedule
    from devmem.runtime.state import StatePlan


class _Once:
    """Makes a compiler when it is first called."""

    def __init__(self, make: Callable[[], Program]) -> None:
        self.made: Program | None = None
        self._make, self._lock = make, Lock()

    def __call__(self) -> Program:
        return self.made or self._lock.call(self._made)

    def _made(self) -> Program:
        self.made = self.made or self._make()
        return self.made


class CachedProgram(BuiltProgram):
    def __init__(
        self, content: Content, managers: Managers, store: FilingStore, make: Callable[[], Program]
    ) -> None:
        super().__init__(content.inputs, managers, store)
        self._content, self._compiler = content, _Once(make)
        self.size_names = content.size_names
        for executable in content.executables:
            self.add(executable)
        if content.routine:
            from devmem.onnx.cached_flows import CachedRunner

            self._routine = CachedRunner(store, managers, self._compiler), content.routine
        for key, plan in content.state_plans.items():
            sibling = partial(_for_state, self._compiler, dict(key))
            program = CachedProgram(plan.program, managers, store, sibling)
            self.state_plans[key] = plan._replace(program=program)

    def compiler(self) -> Program:
        """It shares this program's weights and pool."""
        return self._compiler()

    def content(self, *, ahead: bool = True) -> Content:
        if ahead and self._routine:  # a run has built only the branches that it took
            self._at_latest_shapes()._latest()
        elif ahead and self._content.signatures is not None:
            self._latest()  # the examples may not have run yet
        if not (compiler := self._compiler.made):
            return self._content
        return compiler.content(ahead=ahead).joined(self._content)

    @property
    def memory(self) -> MemoryReport:
        return (self._current is None and self._content.memory) or self._latest().memory

    def profile(self, /, *inputs: Any, repeats: int = 5, **named: Any) -> Profile:
        compiler = self._at_latest_shapes()
        profile = compiler.profile(*inputs, repeats=repeats, **named)
        self._current = compiler._current
        return profile

    def schedule(self) -> Schedule:
        return self._at_latest_shapes().schedule()

    def trace(self, *examples: Spec) -> Graph:
        return self.compiler().trace(*examples)

    def _at_latest_shapes(self) -> Program:
        compiler = self.compiler()
        if self._current:
            compiler._current = compiler.configuration(self._current.signatures)
        return compiler

    def _configure(self, signatures: Signatures) -> Configuration:
        return self.compiler().configuration(signatures)

    def _first_run(self, found: Configuration, sources: list[InputData]) -> Any:
        return self.compiler()._first_run(found, sources)

    def _inline(self, inputs: Sequence[Any]) -> Any:
        return self.compiler()._inline(inputs)

    def _plan_state(self, mapping: Mapping[str, str | int]) -> StatePlan:
        return self.compiler().state_plan(mapping)

    def _latest(self) -> Configuration:
        first = self._content.signatures
        known = self._current or (first is not None and self._existing(first))
        return known or self.compiler()._latest()


class CachedModel(CachedProgram, ModelProgram):
    def __init__(
        self,
        content: Content,
        entry: Entry,
        manager: MemoryManager,
        shapes: Mapping[str, Sequence[int | range]],
        options: dict[str, Any],
    ) -> None:
        store, attributes = FilingStore(), content.attributes
        managers = with_total_limit(Managers(manager, manager), options["total_limit"])
        make = partial(_compiled, entry, manager, shapes, (content, store, managers), options)
        super().__init__(content, managers, store, make)
        self.declared = {name: Input(*each) for name, each in attributes["declared"].items()}
        self.outputs = attributes["outputs"]
        self.interface = Interface.of(attributes["interface"])

    def __reduce__(self) -> tuple[Any, ...]:
        return self.compiler().__reduce__()


def _compiled(entry: Entry, manager: Any, shapes: Any, cached: Any, options: Any) -> Program:
    from devmem.onnx.compiling import CompiledModel, runnable

    model = runnable(entry, entry.constants)
    return CompiledModel(model, manager, shapes, entry, cached, **options)


def _for_state(stateless: _Once, mapping: Mapping[str, str | int]) -> Any:
    return stateless().state_plan(mapping).program
