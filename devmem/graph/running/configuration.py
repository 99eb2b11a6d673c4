"""A program for one set of input shapes: its schedule, its place in the pool, its recordings."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from devmem.graph.running.constants import Store
from devmem.graph.running.executable import Executable, Source
from devmem.graph.running.pooling import Managers, Temporaries
from devmem.graph.running.report import memory_report
from devmem.graph.schedule import Schedule
from devmem.interrupts import uninterrupted
from devmem.memory.group import MemoryGroup
from devmem.region import Region

T = TypeVar("T")
R = TypeVar("R")


class Configuration:
    def __init__(self, schedule: Schedule, managers: Managers, store: Store) -> None:
        self.schedule = schedule
        self.input_bytes = sum(slot.nbytes for slot in schedule.inputs)
        self.temporaries = Temporaries(schedule.launches, managers)
        self._device = device = managers.transitions.device
        self.memory = memory_report(device, schedule, self.temporaries)
        self.temporaries.register()
        self._store = store
        self._executable: Executable | None = None
        self.unpooled: Executable | None = None
        """The executable, once there is one, if it can run without `with_pools`."""
        self._preparing = threading.Lock()
        self._groups = [group for group in self.temporaries.groups if group.layout.sizes]

    @property
    def prepared(self) -> bool:
        return self._executable is not None

    def run(self, inputs: list[Source]) -> Any:
        executable = self._executable or self.prepare()
        return self.with_pools(executable.run, inputs)

    @uninterrupted
    def with_pools(self, work: Callable[[T, list[Region]], R], inputs: T) -> R:
        """Call `work` with the regions of the pools, while the temporaries are bound to them."""
        held: list[MemoryGroup] = []
        pools: list[Region] = []
        try:
            for group in self._groups:
                pools += group.acquire(briefly=True).regions
                held.append(group)
            return work(inputs, pools)
        finally:
            for group in held:
                group.release()

    @uninterrupted
    def prepare(self) -> Executable:
        with self._preparing:
            if self._executable is None:
                pooled = self.temporaries.regions
                self._executable = Executable(self._device, self.schedule, self._store, pooled)
                self.unpooled = None if self._groups else self._executable
            return self._executable
