"""Random sequences of operations do to a device what they do to NumPy arrays."""

from typing import NamedTuple

from numpy.random import Generator

from devmem import Device, Region
from devmem.vendor import Bytes
from devmem_conformance import case, check
from devmem_conformance.cases._common import noise

_STEPS = 400
_MOST_REGIONS = 12


class _Twin(NamedTuple):
    region: Region
    model: Bytes

    def part(self, offset: int, size: int) -> "_Twin":
        return _Twin(self.region.subregion(offset, size), self.model[offset : offset + size])


class _Machine:
    def __init__(self, device: Device, rng: Generator, largest: int) -> None:
        self._device = device
        self._rng = rng
        self._largest = largest
        self.twins: list[_Twin] = []

    def allocate(self) -> None:
        if len(self.twins) == _MOST_REGIONS:
            self.free()
        data = noise(self._rng, int(self._largest ** self._rng.random()))
        region = self._device.allocate(data.size, 1 << self._below(13))
        region.write(data)
        self.twins.append(_Twin(region, data))

    def free(self) -> None:
        self.twins.pop(self._below(len(self.twins))).region.free()

    def write(self) -> None:
        region, model = self._any_range()
        model[:] = noise(self._rng, model.size)
        region.write(model)

    def read(self) -> None:
        region, model = self._any_range()
        check.exact(region.read(), model, "a range that was read")

    def copy(self) -> None:
        ranges = self._any_range(), self._any_range()
        size = min(twin.model.size for twin in ranges)
        target, source = (twin.part(0, size) for twin in ranges)
        target.region.copy_from(source.region)
        target.model[:] = source.model.copy()

    def map(self) -> None:
        region, model = self._any_range()
        with region.map() as host:
            check.exact(host, model, "a range that was mapped")
            host[::3] = model[::3] = self._below(256)

    def trim(self) -> None:
        self._device.trim()

    def _below(self, stop: int) -> int:
        return int(self._rng.integers(stop))

    def _any_range(self) -> _Twin:
        twin = self.twins[self._below(len(self.twins))]
        offset = self._below(twin.model.size)
        return twin.part(offset, self._below(twin.model.size - offset + 1))


@case(quick=True, largest={"tiny": 100, "small": 10_000, "large": 3 << 20})
def memory_follows_the_model(device: Device, rng: Generator, largest: int) -> None:
    with device.reopen() as own:
        machine = _Machine(own, rng, largest)
        common = [machine.allocate, machine.write, machine.copy, machine.copy]
        actions = [*common * 3, machine.free, machine.read, machine.map, machine.trim]
        for step in range(_STEPS):
            action = actions[rng.integers(len(actions))] if machine.twins else machine.allocate
            try:
                action()
            except check.Mismatch as error:
                raise check.Mismatch(f"at step {step}: {error}") from error
        for region, model in machine.twins:
            check.exact(region.read(), model, "a region at the end")
            region.free()
        check.equal(own.stats().in_use, 0, "the bytes in use at the end")
