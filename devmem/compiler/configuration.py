"""A program for one set of plain shapes: a schedule until its first run, and then an executable."""

from collections.abc import Sequence
from dataclasses import replace

from devmem.compiler.lowering import Lowering
from devmem.compiler.shrinking.total import streamed_report
from devmem.hal.locks import Lock
from devmem.launch.building import instantiate
from devmem.launch.launch import slot_of
from devmem.launch.schedule import Schedule
from devmem.memory.map import MemoryMap
from devmem.runtime.inputs import Signatures
from devmem.runtime.instance import Instance
from devmem.runtime.matching import Pattern
from devmem.runtime.pools import Pools
from devmem.runtime.program import Configuration
from devmem.runtime.report import MemoryReport, memory_map, memory_report
from devmem.runtime.trees import tensors_in


class FixedConfiguration(Configuration):
    def __init__(self, schedule: Schedule, lowering: Lowering, *, keep_pools: bool = False) -> None:
        super().__init__(tuple(schedule.signatures), None)
        self.keep_pools, self.choices = keep_pools, schedule.choices
        self.input_bytes = sum(slot.nbytes for slot in schedule.inputs)
        self.schedule: Schedule | None = schedule
        self._labels = [launch.operator for launch in schedule.launches]
        self._pools = Pools(schedule.lifetimes(), lowering.managers)
        self._device = lowering.managers.transitions.device
        results = [*map(slot_of, tensors_in(schedule.results))]
        self._memory = memory_report(self._device, schedule, self._pools.plan, results)
        if streamer := lowering.managers.streamer:
            self._memory = streamed_report(streamer, schedule, self._memory)
        self._pools.register()
        self._store = lowering.store
        self._built: Instance | None = None
        self._building = Lock(before=self._device.connection.building)

    @property
    def memory(self) -> MemoryReport:
        return self._memory

    def memory_map(self, title: str) -> MemoryMap:
        return memory_map(self._device, self._pools.plan, self._labels, title)

    def built(self) -> Instance:
        return self._building.call(self._instantiate)

    def _instantiate(self) -> Instance:
        if self._built is None:
            assert self.schedule is not None
            self._built, _ = instantiate(self._device, self.schedule, self._store, self._pools)
        self.instance, self.schedule = self._built, None
        return self._built


class FixedVariant:
    """Keeps an instance for when its shapes come again."""

    def __init__(self, instance: Instance, signatures: Signatures | None = None) -> None:
        """A segment goes by the `signatures` of its symbols, not by those of its inputs."""
        self._instance, executable = instance, instance.loaded.executable
        self.executables = [
            replace(executable, signatures=signatures) if signatures else executable
        ]
        self.pattern = Pattern(self.executables[0].signatures)

    def instance(self, symbols: Sequence[int]) -> Instance:
        return self._instance

    def refusal(self, symbols: Sequence[int]) -> str:
        return "its shapes are the same"
