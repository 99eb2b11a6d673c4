"""One trace with symbolic sizes, and the executables that are made of it."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, product
from math import inf
from operator import ge
from typing import Any

from devmem.compiler.configuration import FixedConfiguration
from devmem.compiler.lowering import Lowering, symbolic_schedule
from devmem.compiler.shrinking import fit
from devmem.compiler.shrinking.symbolic_bands import in_bands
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
_TYPICAL_COUNT = 256
_SHARES_OF_LIMIT = (0.6, 0.95, 1.0)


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
        self._planned_at: dict[LoadedExecutable, list[int]] = {}
        """Each executable, with the sizes that it was planned for."""
        self.varies = bool(sizes_in(self._schedule))
        """Whether any size is left that conditions have not pinned."""
        # Guards check launches, which have to be plain.
        self._too_large: list[float] = [inf if self.varies and not self._device.guarded else 0]
        """Sizes from these on get plain schedules."""
        self._lock = Lock(before=self._device.connection.building)

    @property
    def executables(self) -> list[Executable]:
        return [loaded.executable for loaded in self._planned_at]

    def instance(self, symbols: Sequence[int]) -> Instance | None:
        if found := self._within_limits(symbols):
            return found
        return None if self.refusal(symbols) else self._lock.call(self._make, symbols)

    def plan_corners(self) -> None:
        """Under a limit, the extreme shapes of ranges may need other bands than the first did."""
        symbols = self._graph.symbols
        if self._lowering.limit is None or not self._planned_at or not symbols.are_bounded:
            return
        ends = [
            (int(x.high), int(x.low)) for x in map(symbols.variables.__getitem__, symbols.given)
        ]
        for corner in islice(product(*ends), _MOST_EXECUTABLES):
            if not self.refusal(corner) and not self._within_limits(corner):
                self._lock.call(self._plan, corner)

    def refusal(self, symbols: Sequence[int]) -> str:
        return self._evaluate.refusal(symbols)

    def schedule(self, symbols: Sequence[int]) -> Schedule:
        """The launches that these sizes run, with plain numbers."""
        if not (found := self._within_limits(symbols)):
            return self._fitted(symbols)
        planned, schedule = self._in_bands(self._planned_at[found.loaded])
        assert schedule is not None
        return moved_to(planned.with_examples(symbols))(schedule).resolved(example)

    def _within_limits(self, symbols: Sequence[int]) -> Instance | None:
        managers = self._lowering.managers
        for loaded in [*self._planned_at]:
            found = loaded.instance(symbols)
            if found and (not managers.streamer or managers.streamer.fits(found)):
                frozen = managers.frozen and found.pooled
                if not frozen or frozen.grown_bytes <= managers.built_bytes:
                    return found
        return None

    def _make(self, values: Sequence[int]) -> Instance:
        if found := self._within_limits(values):
            return found
        if not all(map(ge, values, self._too_large)) and len(self._planned_at) < _MOST_EXECUTABLES:
            for planned in dict.fromkeys([self._typical(values), (*values,)]):
                self._plan(planned)
                if found := self._within_limits(values):
                    if self._lowering.limit is None:
                        self._schedule = None  # it holds the kernels' source trees
                    return found
            self._too_large = [*values]
        return FixedConfiguration(self._fitted(values), self._lowering).built()

    def _typical(self, values: Sequence[int]) -> tuple[int, ...]:
        """The first size from data is often a small guess, for which bands would not pay."""
        symbols = self._graph.symbols
        pairs = zip(map(symbols.variables.__getitem__, symbols.given), values, strict=True)
        larger = [max(n, _TYPICAL_COUNT) if x.stage and x.high == inf else n for x, n in pairs]
        return (*(larger if self._lowering.limit is None and not self.refusal(larger) else values),)

    def _plan(self, values: Sequence[int]) -> None:
        """Add an executable that serves these sizes, if there is one."""
        (symbols, schedule), lowering = self._in_bands(values), self._lowering
        if schedule is None:
            return
        arguments = symbols, self._template, lowering.managers, lowering.limit
        if executable := symbolic_executable(self._device, schedule, *arguments):
            loaded = LoadedExecutable(self._device, executable, lowering.store, lowering.managers)
            self._planned_at[loaded] = [*values]

    def _in_bands(self, values: Sequence[int]) -> tuple[Symbols, Schedule | None]:
        """A pool stays well below the limit if that is cheap, so that larger inputs fit too."""
        symbols, schedule = self._lowered(values)
        limit, bounded = self._lowering.limit, symbols.are_bounded
        shares = () if limit is None else _SHARES_OF_LIMIT[bounded:]
        limits = [int(share * (limit or 0)) for share in shares]
        return symbols, in_bands(schedule, self._lowering.managers, limits)

    def _lowered(self, values: Sequence[int]) -> tuple[Symbols, Schedule]:
        """The symbolic schedule, with these values as its examples."""
        known = self._graph.symbols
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
