"""Keeps a program within its `total_limit`: it decides what the device holds for each call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from devmem.errors import LimitTooSmall
from devmem.hal.locks import Lock
from devmem.memory.region import Region
from devmem.memory.weight_file import Stored
from devmem.runtime.arithmetic import Values
from devmem.runtime.constants import allocate_together, contents, upload
from devmem.runtime.executable import Executable
from devmem.runtime.instance import Instance
from devmem.runtime.report import MemoryReport
from devmem.runtime.streaming.batches import WINDOW, Batches, StreamedInstance
from devmem.runtime.streaming.packing import pack, packing_total
from devmem.runtime.streaming.plan import UsesWeights, WeightPlan, Weights, least_total

if TYPE_CHECKING:
    from devmem.memory.device import Device
    from devmem.runtime.loaded import LoadedExecutable
    from devmem.runtime.pools import Pools

_ROOM_BITS = 5
"""The room is rounded down to so many digits, so that similar sizes keep the same weights."""


class Streamer:
    """It holds the weights for the latest shapes only, and runs one call at a time."""

    def __init__(self, device: Device, limit: int) -> None:
        self.device, self.limit = device, limit
        self._lock = Lock(before=device.connection.building)
        self._packed: dict[Hashable, Stored] = {}
        self._weights: WeakKeyDictionary[LoadedExecutable, Weights] = WeakKeyDictionary()
        self._held: tuple[Hashable, list[Region]] = None, []
        """What the resident weights and the window are, and their regions."""
        self._latest: tuple[ref[Instance], int, Batches] | None = None

    def add(self, executable: Executable) -> None:
        """Pack its weights into a file, unless they lie in one."""

        def alone() -> None:
            if not all(slot.stored for slot in executable.slots("constant")):
                self._release()
                pack(self.device, executable, self._packed)

        self._lock.call(alone)

    def instance(self, loaded: LoadedExecutable, pools: Pools | None, values: Values) -> Instance:
        return StreamedInstance(loaded, pools, values)

    def weights(self, loaded: LoadedExecutable) -> Weights:
        if (weights := self._weights.get(loaded)) is None:
            weights = self._weights[loaded] = Weights(self.device, loaded.executable.steps)
        return weights

    def report(
        self, whole: MemoryReport, weights: Weights, preparation: Sequence[UsesWeights]
    ) -> MemoryReport:
        """`whole` is with all weights on the device."""
        constants = self._plan(whole, weights).nbytes
        total = whole.total_bytes - whole.constant_bytes + constants
        first = max(total, packing_total(self.device, whole, preparation))
        return replace(whole, constant_bytes=constants, total_bytes=total, first_run_bytes=first)

    def fits(self, instance: Instance) -> bool:
        return self.smallest_limit(instance) <= self.limit

    def smallest_limit(self, instance: Instance) -> int:
        assert isinstance(instance, StreamedInstance)
        whole, loaded = instance.whole_memory, instance.loaded
        packing = packing_total(self.device, whole, loaded.executable.preparation)
        return max(least_total(whole, self.weights(loaded)), packing)

    def call(self, instance: StreamedInstance, run: Callable[[Batches], Any]) -> Any:
        """Make room for the instance before `run` allocates anything."""
        return self._lock.call(lambda: run(self._batches(instance)))

    def _plan(self, whole: MemoryReport, weights: Weights) -> WeightPlan:
        if (spare := self.limit - least_total(whole, weights)) < 0:
            raise LimitTooSmall(self.limit, self.limit - spare, "total_limit")
        if weights.least_bytes + spare < whole.constant_bytes:
            spare &= -1 << max(spare.bit_length() - _ROOM_BITS, 0)
        return weights.plan(weights.least_bytes + spare)

    def _release(self) -> None:
        self._latest, self._held = None, (None, [])
        self.device.allocator.collect()

    def _batches(self, instance: StreamedInstance) -> Batches:
        if self._latest and (self._latest[0](), self._latest[1]) == (instance, instance.beside):
            return self._latest[2]
        self._latest, whole = None, instance.whole_memory
        plan = self._plan(whole, self.weights(instance.loaded))
        others = whole.total_bytes - whole.constant_bytes - whole.pool_bytes
        instance.shrink_pools(self.limit - others - plan.nbytes)
        batches = Batches(instance, plan, self._hold(plan))
        self._latest = ref(instance), instance.beside, batches
        return batches

    def _hold(self, plan: WeightPlan) -> list[Region]:
        places = tuple(
            (x.stored.file, x.stored.offset, x.nbytes) for x in plan.resident if x.stored
        )
        if self._held[0] != (wanted := (places, plan.window_bytes)):
            self._release()
            window = replace(WINDOW, nbytes=plan.window_bytes)
            regions = allocate_together(self.device, [*plan.resident, window])
            for slot, region in regions.items():
                upload(region, contents(slot))
                region.address()  # which keeps it there
            self._held = wanted, [*regions.values()]
        return self._held[1]
