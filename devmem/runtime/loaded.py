"""An executable on a device, with its kernels loaded and its constants in place."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from devmem.memory.lease import Lease
from devmem.memory.region import Region
from devmem.memory.slot import Slot
from devmem.runtime.arithmetic import Evaluator, Values, picker
from devmem.runtime.constants import Store, prepare
from devmem.runtime.dispatches import run_now
from devmem.runtime.executable import Executable, Result, Step
from devmem.runtime.instance import Instance
from devmem.runtime.kernels import load
from devmem.runtime.matching import Pattern
from devmem.runtime.pools import Managers, Pools
from devmem.runtime.report import flags_on_host
from devmem.runtime.table import Table
from devmem.runtime.trees import map_tensors

if TYPE_CHECKING:
    from devmem.memory.device import Device

Guard = Callable[[Step, Mapping[Slot, Region]], None]
"""Checks a step's accesses, and then runs it."""


class LoadedExecutable:
    """What the instances for all its sizes share."""

    def __init__(
        self,
        device: Device,
        executable: Executable,
        store: Store,
        managers: Managers | None = None,
        guard: Guard | None = None,
    ) -> None:
        """An executable with a plan needs `managers`."""
        self.device, self.executable, self.guard = device, executable, guard
        self._managers = managers
        self.pattern = Pattern(executable.signatures)
        self._evaluate = Evaluator(arithmetic := executable.arithmetic)
        self._required = picker([place for place, _ in arithmetic.conditions + arithmetic.limits])
        self._largest_pools: Pools | None = None
        self._table: list[Table | None] = []
        self.kernels = load(device, (step.kernel for step in executable.steps))
        self.results: list[Result] = []
        map_tensors(self.results.append, executable.results)
        self.flat = type(executable.results) is tuple and executable.results == (*self.results,)
        self.flags = executable.slots("flag")
        self.checks = [slot.check for slot in self.flags if slot.check]
        self.owned = [x.slot for x in self.results if x.slot.role != "input"]
        """The slots that each run allocates. The flags come last."""
        self.owned += [] if executable.plan else executable.slots("temporary")
        self.owned += filter(None, [executable.flags])
        self.given = {slot: k for k, slot in enumerate((*self.owned, *executable.inputs))}
        """The slots whose memory each run is given, and their order."""
        self.holders = [self.given[x.slot] for x in self.results]
        """For each result, the number of its memory among those."""
        self.kinds = {(x.shape, x.dtype): None for x in self.results}
        """The results' distinct shapes and dtypes: the layers of a cache all have one."""
        numbers = {kind: k for k, kind in enumerate(self.kinds)}
        self.result_kinds = [numbers[x.shape, x.dtype] for x in self.results]
        self.single = isinstance(executable.results, Result)
        self.synchronous = device.connection.call(self._new_stand_in) is not None
        """Whether a run has finished when the driver's call returns."""
        self.appended = [k for k, x in enumerate(self.results) if x.slot.role == "input"]
        """The results that are a state's own memory, which nothing else shares."""
        states = {self.results[k].slot for k in self.appended}
        self.changed = [
            k for k in executable.changed_inputs() if executable.inputs[k] not in states
        ]
        self.streamer = managers.streamer if managers else None
        self.stepwise = bool(guard or self.streamer)
        """Whether the host has work to do between the steps."""
        # An array may be a view of a tensor that the run writes, and guards follow only copies.
        self.stand_ins = self._make_stand_ins(not (self.changed or self.stepwise))
        self.host_flags: Lease | None = None
        self.flag_bytes: bytearray | None = None
        """Flags that all runs share, and check before they give up the lock. That is quicker."""
        if executable.flags and self.synchronous and flags_on_host(device):
            self.host_flags, self.flag_bytes = self._stand_in(), bytearray(executable.flags.nbytes)
            lent = self.host_flags.span.block.handle, np.frombuffer(self.flag_bytes, np.uint8)
            device.connection.call(device.connection.driver.lend, *lent)
        self.allocated = self.owned[:-1] if self.host_flags else self.owned
        self.constants: dict[Slot, Region] = {}
        if self.streamer:
            self.streamer.add(executable)
        else:
            self.constants = prepare(device, executable, store, guard or partial(run_now, device))
        for region in self.constants.values():
            region.address()  # which keeps it there

    @property
    def executables(self) -> list[Executable]:
        return [self.executable]

    def instance(self, symbols: Sequence[int] = ()) -> Instance | None:
        """None if the executable does not serve these sizes."""
        values = self._evaluate(symbols)
        if values is None or not all(self._required(values)):
            return None
        plan, pools = self.executable.plan, None if self.streamer else self._largest_pools
        if plan and self._managers and not (pools and pools.have_room(plan, values)):
            pools = self._largest_pools = Pools.of(plan, self._managers, values)
        return self.instance_in(pools, values)

    def instance_in(self, pools: Pools | None, values: Values = ()) -> Instance:
        return (self.streamer.instance if self.streamer else Instance)(self, pools, values)

    def refusal(self, symbols: Sequence[int]) -> str:
        return self._evaluate.refusal(symbols)

    def table(self) -> Table | None:
        """The caller holds the connection's lock."""
        if not self._table:
            self._table.append(Table.of(self))
        return self._table[0]

    def _new_stand_in(self) -> Any:
        return self.device.connection.driver.stand_in()

    def _make_stand_ins(self, wanted: bool) -> list[Lease | None]:
        """For the inputs, by their number among what a run is given."""
        inputs = {*self.executable.inputs} if wanted and self.synchronous else ()
        return [self._stand_in() if slot in inputs else None for slot in self.given]

    def _stand_in(self) -> Lease:
        handle = self.device.connection.call(self._new_stand_in)
        return Lease.of_foreign(handle, self.device.limits.max_allocation)
