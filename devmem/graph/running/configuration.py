"""A program for one set of input shapes: its schedule, its place in the pool, its recordings."""

from __future__ import annotations

import threading
from typing import Any

from devmem.graph.running.constants import Store
from devmem.graph.running.executable import Executable
from devmem.graph.running.pooling import Managers, Temporaries
from devmem.graph.running.report import memory_report
from devmem.graph.schedule import Schedule
from devmem.interrupts import uninterrupted
from devmem.memory.group import MemoryGroup
from devmem.region import Region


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
        self._preparing = threading.Lock()
        self._groups = [group for group in self.temporaries.groups if group.layout.sizes]

    @property
    def prepared(self) -> bool:
        return self._executable is not None

    @uninterrupted
    def run(self, inputs: list[Region]) -> Any:
        executable = self._executable or self.prepare()
        if not self._groups:
            return executable.run(inputs)
        with self.acquired() as pools:
            return executable.run(inputs, pools)

    def acquired(self) -> _Acquired:
        return _Acquired(self._groups)

    def prepare(self) -> Executable:
        with self._preparing:
            if self._executable is None:
                pooled = self.temporaries.regions
                self._executable = Executable(self._device, self.schedule, self._store, pooled)
            return self._executable


class _Acquired:
    """Binds the temporaries for this thread, and gives the regions of their pools."""

    def __init__(self, groups: list[MemoryGroup]) -> None:
        self._groups = groups
        self._held: list[MemoryGroup] = []

    def __enter__(self) -> list[Region]:
        pools: list[Region] = []
        try:
            for group in self._groups:
                pools += group.acquire(briefly=True).regions
                self._held.append(group)
        except BaseException:
            self.__exit__()
            raise
        return pools

    def __exit__(self, *_: object) -> None:
        for group in self._held:
            group.release()
