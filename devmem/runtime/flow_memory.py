"""The memory of a run: its segments take turns in the pool, and it holds what passes between."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf, prod
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

from devmem.errors import InvalidState, LimitTooSmall
from devmem.runtime.flow import Segment
from devmem.runtime.inputs import Signatures
from devmem.runtime.pools import Managers
from devmem.runtime.report import MemoryReport

if TYPE_CHECKING:
    from devmem.memory.device import Device
    from devmem.runtime.flow_paths import Recorder
    from devmem.runtime.lists import Items


class Used(NamedTuple):
    """A segment at one set of sizes."""

    instance: Any
    symbols: tuple[int, ...]
    pool_bytes: int
    room: float
    """What the limit left for its pool."""


class Budget:
    """Divides a program's limit between its pool and what its runs hold."""

    def __init__(self, managers: Managers) -> None:
        self._managers = managers
        self.limit = inf
        self.reserve = 0
        """The most that any run has held. Pools leave room for it, if they can."""
        self._pool_bytes = 0

    def admit(self, held: int, pool_bytes: int) -> None:
        """A pool that has grown too large to leave room is freed, and is built again smaller."""
        if held + pool_bytes > self.limit:
            raise LimitTooSmall(int(self.limit), held + pool_bytes)
        if held + self._pool_bytes > self.limit:
            for manager in () if self._managers.frozen else self._managers.distinct:
                with suppress(InvalidState):  # its owner uses it too
                    manager.close()
            self._pool_bytes = 0
        self.reserve, self._pool_bytes = max(self.reserve, held), max(self._pool_bytes, pool_bytes)


class Usage:
    """What one run has used so far."""

    most_held = result_bytes = trips = 0
    _lists: Sequence[ref[Items]] = ()

    def __init__(self, budget: Budget, recorder: Recorder | None = None) -> None:
        self._budget, self.recorder = budget, recorder
        self.segments: dict[Segment, Used] = {}
        """Each at the sizes at which its pool was largest."""

    def stop_recording(self) -> None:
        """The run does what a `Path` cannot repeat."""
        if self.recorder:
            self.recorder.stopped = True

    def count(self, items: Items) -> None:
        self._lists = [*(x for x in self._lists if x()), ref(items)]

    def listed_bytes(self) -> int:
        return sum([items.nbytes for x in self._lists if (items := x())])

    def hold(self, held: int, pool_bytes: int = 0) -> None:
        """Call it before those bytes are allocated. Those of lists are added."""
        if self._lists:
            held += self.listed_bytes()
        if self._budget.limit < inf:
            self._budget.admit(held, pool_bytes)
        if held > self.most_held:
            self.most_held = held

    def report(self, device: Device, signatures: Signatures) -> MemoryReport:
        padded, staging = device.allocator.padded, device.limits.staging
        instances = [x.instance for x in self.segments.values()]
        reports = [x.memory for x in instances]
        if any(x.loaded.streamer for x in instances):  # each counts what the others hold
            largest: MemoryReport = max(reports, key=lambda x: x.total_bytes)
            return replace(largest, first_run_bytes=max(x.first_run_bytes for x in reports))
        pool = max((x.pool_bytes for x in reports), default=0) + self.most_held
        pool = int(min(pool, self._budget.limit))
        constants = sum(padded(region.nbytes) for region in _constants(instances))
        io = sum(padded(prod(shape) * dtype.itemsize) for shape, dtype, _ in signatures)
        io += self.result_bytes
        total = pool + constants + io + staging
        packing = max((x.first_run_bytes - x.total_bytes for x in reports), default=0)
        unshared = sum(x.unshared_bytes for x in reports) + self.most_held
        return MemoryReport(pool, unshared, constants, io, staging, total, total + packing)


def _constants(instances: list[Any]) -> Iterable[Any]:
    return {id(x): x for each in instances for x in each.loaded.constants.values()}.values()
