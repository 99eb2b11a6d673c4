"""A program for one set of input shapes: its schedule, its place in the pool, its recordings."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

from devmem.driver import Dispatch
from devmem.graph.constants import Store, constant_bytes
from devmem.graph.dispatches import dispatches_of
from devmem.graph.executable import Executable
from devmem.graph.pooling import manage_temporaries
from devmem.graph.recordings import Recordings
from devmem.graph.schedule import Schedule
from devmem.graph.trees import tensors_in
from devmem.memory.manager import MemoryManager
from devmem.tensor import Tensor


@dataclass(frozen=True)
class MemoryReport:
    """What one run needs, in bytes."""

    pool_bytes: int
    """Every temporary, scratch included, as planned."""
    unshared_bytes: int
    """The same temporaries, if each were whole and had memory of its own."""
    constant_bytes: int
    """Weights as packed, and tables."""
    total_bytes: int
    """The pool, the constants, the inputs and the results."""


class Configuration:
    def __init__(self, schedule: Schedule, manager: MemoryManager, store: Store) -> None:
        self.schedule = schedule
        self._device = device = manager.device
        self._store = store
        self._group = manager.group()
        self._temporaries = manage_temporaries(schedule.launches, self._group)
        self._executable: Executable | None = None
        self._preparing = threading.Lock()
        self._recordings = Recordings(device.connection)
        pool, constants = sum(self._group.layout.sizes), constant_bytes(device, schedule)
        given = sum(x.nbytes for x in (*schedule.inputs, *tensors_in(schedule.results)))
        unshared = schedule.unshared_bytes
        self.memory = MemoryReport(pool, unshared, constants, pool + constants + given)

    def run(self, inputs: list[Tensor]) -> Any:
        executable = self._executable or self._prepare()
        outputs = executable.allocate(executable.outputs)
        given = [tensor.region for tensor in inputs] + outputs

        def dispatches() -> list[Dispatch]:
            slots = [*self.schedule.inputs, *executable.outputs, *self._temporaries]
            regions = given + [tensor.region for tensor in self._temporaries.values()]
            return dispatches_of(executable.steps, executable.addresses(slots, regions))

        if executable.steps:
            pool = self._group.acquire()
            try:
                regions = given + pool.regions
                with self._device.connection as driver:
                    key = tuple([region.place() for region in regions])
                    recording = self._recordings.get(driver, key, dispatches)
                    driver.replay(self._device.queues.claim(regions), recording)
            finally:
                self._group.release()
        return executable.results(outputs)

    def _prepare(self) -> Executable:
        with self._preparing:
            if self._executable is None:
                self._executable = Executable(self._device, self.schedule, self._store)
            return self._executable
