"""Runs cached flows. A model never writes to its inputs, so a run can always start again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from devmem.runtime.constants import Store
from devmem.runtime.flow import Routine
from devmem.runtime.flow_runner import FlowInstance, FlowRunner, Miss
from devmem.runtime.inputs import InputData, Signatures
from devmem.runtime.pools import Managers
from devmem.runtime.program import BuiltProgram
from devmem.runtime.variants import Runnable, call


class _NotCached(Exception):
    pass


class CachedRunner(FlowRunner):
    def __init__(
        self, store: Store, managers: Managers, compiler: Callable[[], BuiltProgram]
    ) -> None:
        super().__init__(store, managers)
        self._compiler = compiler

    def trace(self, *_: Any, **__: Any) -> NoReturn:
        raise _NotCached

    plan = expected = trace

    def bound(self, routine: Routine, signatures: Signatures) -> Any:
        return _Instance(super().bound(routine, signatures), self._compiler, signatures)

    def _run_flow(self, *arguments: Any, **named: Any) -> Any:
        """Another process's flow may have the branch that this one lacks."""
        try:
            return super()._run_flow(*arguments, **named)
        except _NotCached:
            return Miss("it was not cached", {})


class _Instance:
    """From the first run that the cache does not serve, the compiler takes these shapes."""

    pooled = None
    executables = ()

    def __init__(
        self, cached: FlowInstance, compiler: Callable[[], BuiltProgram], signatures: Signatures
    ) -> None:
        self._present: Runnable = cached
        self._compiler, self._signatures = compiler, signatures

    def run(self, inputs: list[InputData], pools: Any = ()) -> Any:
        return self._use(lambda instance: call(instance, inputs))

    @property
    def memory(self) -> Any:
        return self._use(lambda instance: instance.memory)

    def memory_map(self, title: str) -> Any:
        return self._use(lambda instance: instance.memory_map(title))

    def _use(self, work: Callable[[Runnable], Any]) -> Any:
        try:
            return work(self._present)
        except _NotCached:
            pass
        self._present = self._compiler().configuration(self._signatures).built()
        return work(self._present)
