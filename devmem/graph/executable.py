"""A schedule with its kernels built and its constants in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from devmem.graph.constants import Store, prepare
from devmem.graph.dispatches import Address, steps_of
from devmem.graph.guarded import launch_guarded
from devmem.graph.schedule import Schedule, Slot, slot_of
from devmem.graph.trees import map_tensors, tensors_in
from devmem.region import Region
from devmem.tensor import Tensor

if TYPE_CHECKING:
    from devmem.device import Device


class Executable:
    def __init__(self, device: Device, schedule: Schedule, store: Store) -> None:
        self.device = device
        self.schedule = schedule
        self.steps = steps_of(schedule.launches)
        self.outputs = [slot_of(tensor) for tensor in tensors_in(schedule.results)]
        self._constants = prepare(device, schedule, store)
        self._addresses = {slot: region.address() for slot, region in self._constants.items()}

    def allocate(self, slots: list[Slot]) -> list[Region]:
        device, allocate = self.device, self.device.allocator.allocate
        return [Region(device, allocate(x.nbytes, 1, x.name), 0, x.nbytes) for x in slots]

    def addresses(self, slots: Sequence[Slot], regions: Sequence[Region]) -> dict[Slot, Address]:
        """The constants' addresses, with those of the other slots, which hold under the lock."""
        pairs = zip(slots, regions, strict=True)
        return self._addresses | {slot: region.place() for slot, region in pairs}

    def run_guarded(self, slots: Sequence[Slot], regions: Sequence[Region]) -> None:
        bound = self._constants | dict(zip(slots, regions, strict=True))
        for launch in self.schedule.launches:
            launch_guarded(launch, bound)

    def results(self, outputs: list[Region]) -> Any:
        regions = iter(outputs)

        def place(result: Tensor) -> Tensor:
            return Tensor(self.device, result.shape, result.dtype, next(regions), result.strides)

        return map_tensors(place, self.schedule.results)
