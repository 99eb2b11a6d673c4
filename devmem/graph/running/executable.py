"""A schedule with its kernels built and its constants in place. Eager calls and programs run it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from devmem.driver import Dispatch
from devmem.errors import InvalidArgument
from devmem.graph.launch import Slot, slot_of
from devmem.graph.running.constants import Store, prepare
from devmem.graph.running.dispatches import dispatches_of, steps_of
from devmem.graph.running.guarded import launch_guarded
from devmem.graph.running.recordings import Recordings
from devmem.graph.schedule import Schedule
from devmem.graph.trees import map_tensors, tensors_in
from devmem.region import Region
from devmem.tensor import Tensor

if TYPE_CHECKING:
    from devmem.device import Device


class Executable:
    def __init__(
        self,
        device: Device,
        schedule: Schedule,
        store: Store,
        pooled: Mapping[Slot, Region] | None = None,
    ) -> None:
        """`pooled` has a program's temporaries. Without it, each run allocates its own."""
        self.device = device
        self.schedule = schedule
        self.steps = steps_of(schedule.launches)
        self.owned = [slot_of(tensor) for tensor in tensors_in(schedule.results)]
        """The slots that each run allocates."""
        if pooled is None:
            self.owned += schedule.slots("temporary")
        written = {slot for launch in schedule.launches for slot in launch.written}
        self._changed = [k for k, slot in enumerate(schedule.inputs) if slot in written]
        self._exclusive = [] if pooled is None else self._changed
        """A program orders and fuses its operators as if its inputs were distinct."""
        constants = prepare(device, schedule, store)
        for region in constants.values():
            region.address()  # which keeps it there
        self._lasting = {**constants, **(pooled or {})}
        # On a GPU, one eager launch is as quick unrecorded.
        worthwhile = pooled is not None or device.target.serial
        self._recordings = Recordings(device.connection, record=worthwhile)

    def run(self, inputs: list[Region], pools: Sequence[Region] = ()) -> Any:
        """Queue one run and give its results. `pools` are those that the caller has acquired."""
        device = self.device
        with device.connection as driver:
            for number in self._exclusive:
                _require_unshared(inputs, number)
            given = inputs.copy()
            for slot in self.owned:
                lease = device.allocator.allocate(slot.nbytes, 1, slot.name)
                given.append(Region(device, lease, 0, slot.nbytes))
            if device.guarded:
                regions = self.regions(given)
                for launch in self.schedule.launches:
                    launch_guarded(launch, regions)
            elif self.steps:
                moving = [*given, *pools] if pools else given
                key = tuple([region.place() for region in moving])
                queue = device.queues.claim(moving)
                if not self._recordings.repeat(driver, queue, key):
                    dispatches = self.dispatches(given)
                    self._recordings.add(key, dispatches)
                    driver.launch(queue, dispatches)
            for number in self._changed:
                inputs[number].publish()
        results = self.schedule.results
        if type(results) is Tensor:
            return Tensor(device, results.shape, results.dtype, given[len(inputs)], results.strides)
        return self._results(iter(given[len(inputs) :]))

    def _results(self, regions: Iterator[Region]) -> Any:
        return map_tensors(
            lambda x: Tensor(self.device, x.shape, x.dtype, next(regions), x.strides),
            self.schedule.results,
        )

    def regions(self, given: Sequence[Region]) -> dict[Slot, Region]:
        """Every slot's region, given those of the inputs and of what a run allocates."""
        return self._lasting | dict(zip(self.schedule.inputs + self.owned, given, strict=True))

    def dispatches(self, given: Sequence[Region]) -> list[Dispatch]:
        """They hold while the connection's lock is held."""
        places = {slot: region.place() for slot, region in self.regions(given).items()}
        return dispatches_of(self.steps, places)


def _require_unshared(inputs: list[Region], changed: int) -> None:
    block, start = inputs[changed].place()
    stop = start + inputs[changed].nbytes
    for number, other in enumerate(inputs):
        theirs, at = other.place()
        overlap = theirs is block and max(start, at) < min(stop, at + other.nbytes)
        if overlap and number != changed:
            raise InvalidArgument(
                f"The program writes to input {changed}, which shares memory with input {number}. "
                "Pass a copy as one of them."
            )
