"""A loaded executable at one set of sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

from numpy import frombuffer, ndarray

from devmem.hal.connection import AnyDriver
from devmem.hal.driver import Dispatch
from devmem.memory.faults import FLAG_BYTES, require_clean
from devmem.memory.lease import Lease
from devmem.memory.region import Backing, Region
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor, dense_tensor
from devmem.runtime.arithmetic import Values, value_of
from devmem.runtime.dispatches import dispatches_of
from devmem.runtime.executable import Executable, Result, Step
from devmem.runtime.growth import with_room
from devmem.runtime.inputs import InputData
from devmem.runtime.overlap import require_unshared
from devmem.runtime.pools import Pools
from devmem.runtime.recordings import Places, Recordings
from devmem.runtime.report import MemoryReport, memory_map, memory_report
from devmem.runtime.submissions import submissions_of
from devmem.runtime.trees import map_leaves
from devmem.spec import dense_form

if TYPE_CHECKING:
    from devmem.memory.map import MemoryMap
    from devmem.runtime.loaded import LoadedExecutable

_MOST_UNDISCARDED = 16


class Instance:
    def __init__(
        self, loaded: LoadedExecutable, pools: Pools | None = None, values: Values = ()
    ) -> None:
        """Without `pools`, each run allocates its own temporaries."""
        self.device, self.loaded, self.values = loaded.device, loaded, values
        forms = [dense_form(tuple([value_of(n, values) for n in x]), y) for x, y in loaded.kinds]
        self.forms = [*map(forms.__getitem__, loaded.result_kinds)]
        self._owned = [(value_of(slot.nbytes, values), slot.name) for slot in loaded.allocated]
        self._pools = pools
        self.pooled = pools if pools and pools.needed else None
        self._ready: dict[Places, Any] = {}
        # Made when first needed. A cached property would slow down every attribute of a warm call.
        self._plain_steps: Sequence[Step] | None = None
        self._recordings: Recordings | None = None
        # Recording a step takes about as long as one run from the table.
        self._runs_from_table = len(loaded.executable.steps) if values else 0

    @property
    def executables(self) -> Sequence[Executable]:
        return self.loaded.executables

    @property
    def memory(self) -> MemoryReport:
        executable, results = self.loaded.executable, [x.slot for x in self.loaded.results]
        assert executable.plan
        return memory_report(self.device, executable, executable.plan, results, self.values)

    def memory_map(self, title: str) -> MemoryMap:
        executable = self.loaded.executable
        assert executable.plan
        labels = [step.operator for step in executable.steps[bool(executable.flags) :]]
        return memory_map(self.device, executable.plan, labels, title, self.values)

    def run(self, inputs: list[InputData], pools: Sequence[Region] = (), bare: bool = False) -> Any:
        """Queue one run and give its results. `pools` are those that the caller has acquired.

        A `bare` run gives a list of their memory, which `forms` describes, and makes no tensors.
        """
        device, loaded = self.device, self.loaded
        # A list is freed from its end, so the next run is given the same spans again.
        given: list[Any] = []
        for nbytes, name in self._owned:
            given.append(device.allocator.lease(nbytes, name))
        lent = []
        if loaded.host_flags:
            given.append(loaded.host_flags)
        for x in inputs:
            if type(x) is not ndarray:
                given.append(x)
            elif (stand_in := loaded.stand_ins[len(given)]) and x.size and x.flags.c_contiguous:
                lent.append((stand_in.span.block.handle, x))  # the device reads it where it lies
                given.append(stand_in)
            else:
                given.append(device.tensor(x).region)
        if loaded.appended:
            self._make_room(given)
        if loaded.stepwise:
            device.connection.call(require_unshared, loaded, self.values, given)
            self._run_stepwise(given, pools)
        elif not device.connection.call(self._queue, given, pools, lent):
            device.connection.collect(backlog=_MOST_UNDISCARDED)
        if (loaded.flags and not loaded.host_flags) or device.faults.runs:
            self._pass_faults_on(given)
        if loaded.changed:
            self._publish(inputs)
        if loaded.single:
            return dense_tensor(device, self.forms[0], given[loaded.holders[0]])
        memories = map(given.__getitem__, loaded.holders)
        if bare:
            return [*memories]
        results = map(dense_tensor, repeat(device), self.forms, memories)
        return tuple(results) if loaded.flat else self._tree_of(results)

    def _tree_of(self, results: Iterator[Tensor]) -> Any:
        return map_leaves(
            lambda x: next(results) if type(x) is Result else value_of(x, self.values),
            self.loaded.executable.results,
        )

    def regions(self, given: Sequence[Backing], pools: Sequence[Region]) -> dict[Slot, Region]:
        """Every slot's region, given the memory of those that a run allocates and of the inputs."""
        loaded, plan = self.loaded, self.loaded.executable.plan

        def region(slot: Slot, memory: Backing, offset: int = 0) -> Region:
            start, nbytes = value_of(offset, self.values), value_of(slot.nbytes, self.values)
            return Region(self.device, memory, start, nbytes)

        regions = {slot: region(slot, x) for slot, x in zip(loaded.given, given, strict=True)}
        for number, flag in enumerate(loaded.flags):
            regions[flag] = region(flag, given[len(loaded.owned) - 1], number * FLAG_BYTES)
        if self._pools and self._pools.regions:  # guards follow their lifetimes
            regions |= self._pools.regions
        elif plan:
            regions |= {slot: region(slot, pools[k], at) for slot, (k, at) in plan.places.items()}
        return loaded.constants | regions

    def dispatches(self, regions: Mapping[Slot, Region]) -> list[Dispatch]:
        """They hold while the connection's lock is held."""
        addresses = {slot: region.place() for slot, region in regions.items()}
        return dispatches_of(self._steps(), self.loaded.kernels, addresses, self.device.limits)

    def _steps(self) -> Sequence[Step]:
        steps = self.loaded.executable.steps
        if self._plain_steps is None:
            self._plain_steps = [step.at(self.values) for step in steps] if self.values else steps
        return self._plain_steps

    def _queue(self, given: list[Any], pools: Sequence[Region], lent: list[Any]) -> bool:
        """Return True if a recording was ready. The caller holds the connection's lock."""
        device = self.device
        driver = device.connection.driver
        for stand_in, array in lent:
            driver.lend(stand_in, array)
        moving = [*given, *pools] if pools else given
        parts: list[Any] = []
        for memory in moving:
            if type(memory) is Lease:  # this saves a call
                parts.append(memory.span.block)
                parts.append(memory.span.offset)
            else:
                parts += memory.place()
        places = tuple(parts)
        queue = device.queues.claim(moving) if device.queues.several else 0
        recording = self._ready.get(places)
        if recording is not None:
            driver.replay(queue, recording)
        else:
            require_unshared(self.loaded, self.values, given)
            if not self._launch_table(driver, queue, places):
                self._launch_dispatches(driver, queue, places, partial(self.regions, given, pools))
        if (flags := self.loaded.flag_bytes) is not None and any(flags):
            require_clean(self.loaded.checks, frombuffer(flags, "u1"))
        return recording is not None

    def _launch_dispatches(
        self,
        driver: AnyDriver,
        queue: int,
        places: Places,
        regions: Callable[[], dict[Slot, Region]],
    ) -> None:
        device = self.device
        if self._recordings is None:
            # On a GPU, one eager launch is as quick unrecorded.
            record = self._pools is not None or device.target.serial
            submissions = submissions_of(self._steps(), device.limits)
            self._recordings = Recordings(
                device.connection, submissions, self._ready, record=record
            )
        done = self._recordings.repeat(driver, queue, places)
        if not done and (dispatches := self.dispatches(regions())):
            self._recordings.add(driver, queue, places, dispatches)

    def _launch_table(self, driver: AnyDriver, queue: int, places: Places) -> bool:
        passing = self._runs_from_table or (self._recordings and self._recordings.passes(places))
        if not passing or (table := self.loaded.table()) is None:
            return False
        self._runs_from_table -= bool(self._runs_from_table)
        table.launch(driver, queue, self.values, places)
        return True

    def _make_room(self, given: list[Any]) -> None:
        holders, forms = self.loaded.holders, self.forms
        for k in self.loaded.appended:
            memory = given[holders[k]]
            if type(memory) is Lease:  # from a bare run
                if memory.span.requested >= forms[k].nbytes:
                    continue
                memory = Region(self.device, memory, 0, memory.span.requested)
            given[holders[k]] = with_room(memory, forms[k].nbytes, "a state")

    def _run_stepwise(self, given: list[Backing], pools: Sequence[Region]) -> None:
        guard = self.loaded.guard
        assert guard
        regions = self.regions(given, pools)
        for step in self.loaded.executable.steps:
            guard(step, regions)

    def _pass_faults_on(self, given: list[Backing]) -> None:
        """Raise this run's fault now if that takes no wait. Else it follows what the run wrote."""
        faults, loaded, own, first_input = self.device.faults, self.loaded, None, len(self._owned)
        if loaded.flags:
            flags = Region(self.device, given[first_input - 1], 0, self._owned[-1][0])
            if loaded.synchronous:
                require_clean(loaded.checks, flags.read_finished())
            else:
                own = faults.start(loaded.checks, flags)
        if faults.runs:
            inputs = given[first_input:]
            written = [*(given[k] for k in loaded.holders), *(inputs[k] for k in loaded.changed)]
            faults.spread(inputs, written, own)

    def _publish(self, inputs: list[InputData]) -> None:
        for number in self.loaded.changed:
            if isinstance(changed := inputs[number], Region):
                changed.publish()
