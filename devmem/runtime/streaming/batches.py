"""Runs an executable in batches of steps, and reads each batch's weights just before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from devmem.memory.faults import require_clean
from devmem.memory.region import Backing, Region
from devmem.memory.slot import Slot
from devmem.memory.weight_file import WeightFile
from devmem.runtime.arithmetic import Values
from devmem.runtime.constants import allocate_together, contents, upload
from devmem.runtime.dispatches import dispatches_of
from devmem.runtime.executable import Step
from devmem.runtime.inputs import InputData
from devmem.runtime.instance import Instance
from devmem.runtime.pools import Pools
from devmem.runtime.recordings import Recordings
from devmem.runtime.report import MemoryReport
from devmem.runtime.streaming.plan import Batch, WeightPlan, in_window
from devmem.runtime.submissions import submissions_of

if TYPE_CHECKING:
    from devmem.runtime.loaded import LoadedExecutable

WINDOW = Slot(0, "temporary", "window of weights")
"""Steps name it in place of the constants that stream."""


class _Read(NamedTuple):
    file: WeightFile
    offset: int
    place: slice
    """In the window."""


class _Ready(NamedTuple):
    """A batch at one set of sizes."""

    reads: list[_Read]
    steps: list[Step]
    recordings: Recordings


class Batches:
    def __init__(self, instance: Instance, plan: WeightPlan, regions: list[Region]) -> None:
        """`regions` hold the resident weights, and then the window."""
        self._device = instance.device
        self._regions = dict(zip([*plan.resident, WINDOW], regions, strict=True))
        self._batches = [self._ready(batch, instance) for batch in plan.batches]

    def run(self, instance: Instance, given: list[Backing], pools: Sequence[Region]) -> None:
        device, window = self._device, self._regions[WINDOW]
        host = window.host_view() if window.nbytes and window.mapped else None
        for batch in self._batches:
            if host is not None:
                device.synchronize()
            for file, offset, place in batch.reads:
                if host is None:
                    part = window.subregion(place.start, place.stop - place.start)
                    upload(part, file.pieces(offset, part.nbytes))
                else:
                    file.read_into(offset, host[place])
            if not device.connection.call(self._queue, instance, batch, given, pools):
                device.connection.collect()

    def _queue(
        self, instance: Instance, batch: _Ready, given: list[Backing], pools: Sequence[Region]
    ) -> bool:
        """Return True if the batch has run at these addresses before."""
        device, moving = self._device, [*given, *pools]
        places = tuple([number for memory in moving for number in memory.place()])
        queues = device.queues
        queue = queues.claim([*moving, *self._regions.values()]) if queues.several else 0
        launch = device.connection.driver, queue, places
        if batch.recordings.repeat(*launch):
            return True
        slots = {slot for step in batch.steps for slot in step.slots}
        regions = instance.regions(given, pools) | self._regions
        addresses = {slot: regions[slot].place() for slot in slots}
        kernels = instance.loaded.kernels
        if dispatches := dispatches_of(batch.steps, kernels, addresses, device.limits):
            batch.recordings.add(*launch, dispatches)
        return False

    def _ready(self, batch: Batch, instance: Instance) -> _Ready:
        device, steps, reads = self._device, [], []
        for number, panel, pieces in batch.turns:
            step = instance.loaded.executable.steps[number]
            step = step if panel is None else replace(step, parts=step.panels[panel].parts)
            step = step.at(instance.values)
            shifts = {x.slot: batch.places[x] - x.start for x in pieces}
            steps.append(in_window(step, step.parts, shifts, WINDOW))
        for (slot, start, stop), at in batch.places.items():
            assert slot.stored
            place = slice(at, at + stop - start)
            reads.append(_Read(slot.stored.file, slot.stored.offset + start, place))
        submissions = submissions_of(steps, device.limits)
        return _Ready(reads, steps, Recordings(device.connection, submissions, {}, record=True))


class StreamedInstance(Instance):
    """It takes its pools itself, after the weights of other shapes have made room for them."""

    def __init__(self, loaded: LoadedExecutable, pools: Pools | None, values: Values) -> None:
        super().__init__(loaded, pools, values)
        assert loaded.streamer
        self._streamer = loaded.streamer
        self._own_pools, self.pooled = self.pooled, None
        self.beside = 0
        """The bytes of tensors that wait for later segments of its program."""
        self._running: Batches | None = None

    @property
    def whole_memory(self) -> MemoryReport:
        """With all its weights on the device."""
        own = super().memory
        return replace(
            own, io_bytes=own.io_bytes + self.beside, total_bytes=own.total_bytes + self.beside
        )

    @property
    def memory(self) -> MemoryReport:
        weights, executable = self._streamer.weights(self.loaded), self.loaded.executable
        return self._streamer.report(self.whole_memory, weights, executable.preparation)

    def shrink_pools(self, most: int) -> None:
        """Free the pools if larger shapes have left them above this size."""
        if self._pools and self._pools.grown_bytes > most and not self._pools.managers.frozen:
            for manager in self._pools.managers.distinct:
                manager.close()

    def run(self, inputs: list[InputData], pools: Sequence[Region] = (), bare: bool = False) -> Any:
        plain, own = partial(super().run, bare=bare), self._own_pools

        def run(batches: Batches) -> Any:
            try:
                self._running = batches
                return own.holding(plain, inputs) if own else plain(inputs)
            finally:
                self._running = None

        return self._streamer.call(self, run)

    def _run_stepwise(self, given: list[Backing], pools: Sequence[Region]) -> None:
        if not (guard := self.loaded.guard):
            assert self._running
            self._running.run(self, given, pools)
            if (flags := self.loaded.flag_bytes) is not None:
                require_clean(self.loaded.checks, np.frombuffer(flags, np.uint8))
            return
        regions = self.regions(given, pools)
        for step in self.loaded.executable.steps:  # guards check whole launches, beside the limit
            constants = [slot for slot in dict.fromkeys(step.slots) if slot.role == "constant"]
            own = allocate_together(self.device, constants)
            for slot, region in own.items():
                upload(region, contents(slot))
            guard(step, regions | own)
