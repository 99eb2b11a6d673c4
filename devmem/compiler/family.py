"""One trace with symbolic sizes, and the executables that are made of it."""

from collections.abc import Sequence
from contextlib import suppress
from math import inf
from operator import ge
from typing import Any

from devmem.compiler.configuration import FixedConfiguration
from devmem.compiler.lowering import Lowering, symbolic_schedule
from devmem.compiler.shrinking import fit
from devmem.compiler.tracing import Graph
from devmem.errors import LimitExceeded, LimitTooSmall
from devmem.hal.locks import Lock
from devmem.launch.building import symbolic_executable
from devmem.launch.grid_parts import parts_of
from devmem.launch.numbering import Numbering
from devmem.launch.schedule import Request, Schedule
from devmem.launch.size_map import SizeMap, moved_to, sizes_in
from devmem.runtime.arithmetic import Evaluator
from devmem.runtime.executable import Executable
from devmem.runtime.inputs import Signatures
from devmem.runtime.instance import Instance
from devmem.runtime.loaded import LoadedExecutable
from devmem.runtime.matching import Pattern
from devmem_shaders.sizes import example
from devmem_shaders.symbols import Symbols

_MOST_EXECUTABLES = 8


class Family:
    """Usually one executable serves all sizes that meet the trace's conditions.

    Beyond its limits another is planned, and at last a size is cut into parts and bands of its own.
    Neither traces the function, and both use the same kernels.
    """

    def __init__(self, graph: Graph, template: Signatures, lowering: Lowering) -> None:
        self.pattern = Pattern(template)
        self._graph, self._template, self._lowering = graph, template, lowering
        self._device, symbols = graph.device, graph.symbols
        lowering.optimise(graph)
        graph.choices = lowering.choices
        self._schedule: Schedule | None = symbolic_schedule(graph)
        lowering.choices = self._schedule.choices
        conditions = Numbering(symbols, symbols.given).arithmetic(symbols.conditions)
        self._evaluate = Evaluator(conditions)
        self._loaded: list[LoadedExecutable] = []
        self.varies = bool(sizes_in(self._schedule))
        """Whether any size is left that conditions have not pinned."""
        # Guards check launches, which have to be plain.
        self._too_large: list[float] = [inf if self.varies and not self._device.guarded else 0]
        """Sizes from these on get plain schedules."""
        self._lock = Lock(before=self._device.connection.building)

    @property
    def executables(self) -> list[Executable]:
        return [loaded.executable for loaded in self._loaded]

    def instance(self, symbols: Sequence[int]) -> Instance | None:
        if found := self._within_limits(symbols):
            return found
        return None if self.refusal(symbols) else self._lock.call(self._make, symbols)

    def refusal(self, symbols: Sequence[int]) -> str:
        return self._evaluate.refusal(symbols)

    def schedule(self, symbols: Sequence[int]) -> Schedule:
        """The launches that these sizes run, with plain numbers."""
        if self._within_limits(symbols):
            return self._lowered(symbols)[1].resolved(example)
        return self._fitted(symbols)

    def _within_limits(self, symbols: Sequence[int]) -> Instance | None:
        managers = self._lowering.managers
        for loaded in self._loaded:
            found = loaded.instance(symbols)
            if found and (not managers.streamer or managers.streamer.fits(found)):
                frozen = managers.frozen and found.pooled
                if not frozen or frozen.grown_bytes <= managers.built_bytes:
                    return found
        return None

    def _make(self, values: Sequence[int]) -> Instance:
        lowering, large = self._lowering, self._too_large
        if found := self._within_limits(values):
            return found
        if not all(map(ge, values, large)) and len(self._loaded) < _MOST_EXECUTABLES:
            symbols, schedule = self._lowered(values)
            arguments = symbols, self._template, lowering.managers, lowering.limit
            executable = symbolic_executable(self._device, schedule, *arguments)
            if not Evaluator(executable.arithmetic).refusal(values):
                managers = lowering.managers
                self._loaded += [
                    LoadedExecutable(self._device, executable, lowering.store, managers)
                ]
            if found := self._within_limits(values):
                if lowering.limit is None:
                    self._schedule = None  # it holds the kernels' source trees
                return found
            self._too_large = [*values]
        return FixedConfiguration(self._fitted(values), lowering).built()

    def _lowered(self, values: Sequence[int]) -> tuple[Symbols, Schedule]:
        """The symbolic schedule, with these values as its examples."""
        known = self._graph.symbols
        if self._schedule and known.examples == values:
            return known, self._schedule
        symbols = known.with_examples(values)
        if self._schedule:
            symbols.recording = False
            return symbols, moved_to(symbols)(self._schedule)
        schedule = symbolic_schedule(self._graph.mapped(moved_to(symbols), symbols))
        if symbols.conditions.keys() == known.conditions.keys():
            self._schedule = moved_to(known)(schedule)
        return symbols, schedule

    def _fitted(self, values: Sequence[int]) -> Schedule:
        symbols, lowering = self._graph.symbols.with_examples(values), self._lowering
        graph = self._graph.mapped(moved_to(symbols), symbols)

        plain = graph.mapped(SizeMap(example))

        def lower(room: float, granted: frozenset[Request]) -> Schedule:
            is_usual = room == inf and not granted
            schedule = self._lowered(values)[1] if is_usual else graph.schedule(room, granted)
            return schedule.resolved(example)

        options: Any = {"bound": plain.peak_bytes(), "keep_pools": lowering.managers.frozen}
        # Kernels that are built for one size may be cut more finely.
        with suppress(LimitTooSmall, LimitExceeded):
            schedule = fit(lower, lowering.managers, lowering.limit, **options)
            for launch in schedule.launches:
                parts_of(launch)
            return schedule
        return fit(plain.schedule, lowering.managers, lowering.limit, **options)
