"""A program for one set of input shapes: its schedule, its place in the pool, its recordings."""

from __future__ import annotations

import threading
from typing import Any

from devmem.driver import Dispatch
from devmem.graph.constants import Store
from devmem.graph.dispatches import dispatches_of
from devmem.graph.executable import Executable
from devmem.graph.pooling import Managers, Temporaries
from devmem.graph.recordings import Recordings
from devmem.graph.report import memory_report
from devmem.graph.schedule import Schedule
from devmem.region import Region
from devmem.tensor import Tensor


class Configuration:
    def __init__(self, schedule: Schedule, managers: Managers, store: Store) -> None:
        self.schedule = schedule
        self.temporaries = Temporaries(schedule.launches, managers)
        self._device = device = managers.transitions.device
        self.memory = memory_report(device, schedule, self.temporaries)
        self.temporaries.register()
        self._store = store
        self._executable: Executable | None = None
        self._preparing = threading.Lock()
        self._recordings = Recordings(device.connection)

    def run(self, inputs: list[Tensor]) -> Any:
        executable = self._executable or self._prepare()
        outputs = executable.allocate(executable.outputs)
        if executable.steps:
            acquired, pooled = [], []
            try:
                for group in self.temporaries.groups:
                    pooled += group.acquire(briefly=True).regions
                    acquired.append(group)
                self._replay(executable, [tensor.region for tensor in inputs] + outputs, pooled)
            finally:
                for group in acquired:
                    group.release()
        return executable.results(outputs)

    def _replay(self, executable: Executable, given: list[Region], pooled: list[Region]) -> None:
        def bound() -> tuple[list[Any], list[Region]]:
            managed = self.temporaries.regions
            slots = [*self.schedule.inputs, *executable.outputs, *managed]
            return slots, [*given, *managed.values()]

        def dispatches() -> list[Dispatch]:
            return dispatches_of(executable.steps, executable.addresses(*bound()))

        if self._device.guarded:
            executable.run_guarded(*bound())
            return
        regions = given + pooled
        with self._device.connection as driver:
            key = tuple([region.place() for region in regions])
            recording = self._recordings.get(driver, key, dispatches)
            driver.replay(self._device.queues.claim(regions), recording)

    def _prepare(self) -> Executable:
        with self._preparing:
            if self._executable is None:
                self._executable = Executable(self._device, self.schedule, self._store)
            return self._executable
