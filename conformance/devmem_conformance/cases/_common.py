"""Random data, and a driver without the core in front of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike, NDArray

from devmem import Device, MemoryManager
from devmem.vendor import Bytes, Driver, DriverError

Array: TypeAlias = NDArray[Any]


def noise(rng: Generator, size: int) -> Bytes:
    return rng.integers(0, 256, size, np.uint8)


def sample(rng: Generator, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Array:
    """Normal floats, or integers from the type's whole range."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape, np.float32), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    limits = np.iinfo(dtype.name)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def poisoned(manager: MemoryManager) -> Iterator[int]:
    """Fill the manager's pool with one byte after another, and yield each."""
    manager.populate()
    poisoner = manager.group()
    for poison in (0x00, 0xFF, 0x7F, 0x01):
        for region in poisoner.acquire().regions:
            region.write(np.full(region.nbytes, poison, np.uint8))
        poisoner.release()
        yield poison


class BareDriver:
    """A driver of its own. It is called as the core would, and left as the contract demands."""

    def __init__(self, device: Device) -> None:
        self.driver: Driver[Any, Any, Any] = device.plugin.open(device.adapter)
        self._queues = range(device.limits.queues)
        self._blocks: list[Any] = []

    def allocate(self, nbytes: int, alignment: int = 64) -> Any:
        self._blocks.append(self.driver.allocate(nbytes, alignment))
        return self._blocks[-1]

    def upload(self, data: Array) -> Any:
        block = self.allocate(data.nbytes)
        self.driver.write(0, block, 0, data.reshape(-1).view(np.uint8))
        return block

    def download(self, block: Any, size: int, *, offset: int = 0, queue: int = 0) -> Bytes:
        out = np.full(size, 0xEE, np.uint8)
        self.driver.read(queue, block, offset, out)
        return out

    def finish(self) -> None:
        for queue in self._queues:
            self.driver.wait(self.driver.signal(queue))

    def close(self) -> None:
        with suppress(DriverError):  # which would hide the case's own error
            self.finish()
        for block in self._blocks:
            self.driver.free(block)
        self.driver.close()


@contextmanager
def bare_driver(device: Device) -> Iterator[BareDriver]:
    bare = BareDriver(device)
    try:
        yield bare
    finally:
        bare.close()


def aligned_part(owner: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """`size` bytes at a multiple of `size`, which `owner` has if it is twice as long."""
    return owner[-owner.ctypes.data % size :][:size]


def importable_page() -> tuple[Array, Array]:
    """An owner, and a part of it that any device with imports can share."""
    size = 1 << 16
    owner = np.zeros(2 * size, np.uint8)
    return owner, aligned_part(owner, size)
