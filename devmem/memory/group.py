"""A memory group: temporaries that borrow their bytes from a pool while the group is acquired."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from devmem.errors import AllocationTooLarge, InvalidArgument, InvalidState
from devmem.memory.allocator import checked_alignment, round_up
from devmem.memory.lease import Lease
from devmem.memory.lifetimes import Layout
from devmem.memory.planning import Buffer
from devmem.region import Region
from devmem.spec import Spec
from devmem.tensor import Tensor

if TYPE_CHECKING:
    from devmem.memory.manager import MemoryManager, Pool


class _Loan(threading.local):
    """What this thread has acquired. Concurrent runs never share bindings."""

    pool: Pool | None = None
    places: tuple[tuple[int, int], ...] = ()


@dataclass(eq=False)
class _Lifetime:
    """A managed tensor's interval, and the backing of its region."""

    loan: _Loan
    number: int
    name: str
    size: int
    alignment: int
    lower: int
    upper: int | None = None

    def locate(self) -> tuple[Lease, int]:
        if self.loan.pool is None:
            raise InvalidState(f"{self.name} has no memory now. Use it inside `with group:`.")
        region, offset = self.loan.places[self.number]
        lease, start = self.loan.pool.regions[region].locate()
        return lease, start + offset


class MemoryGroup:
    def __init__(self, manager: MemoryManager) -> None:
        self._manager = manager
        self._lifetimes: dict[Region, _Lifetime] = {}
        self._clock = 0
        self._loan = _Loan()

    def manage(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        alignment: int = 1,
        name: str | None = None,
    ) -> Tensor:
        """Open the lifetime of a new tensor. It has memory only while the group is acquired."""
        if "layout" in vars(self):
            raise InvalidState("This group's configuration has ended. Make a new group.")
        spec, device = Spec(shape, dtype), self._manager.device
        number, granule = len(self._lifetimes), device.allocator.granule
        name = name or f"tensor {number} ({spec.dtype}{list(spec.shape)})"
        size = round_up(max(spec.nbytes, 1), granule)
        if size > device.allocator.largest:
            raise AllocationTooLarge(
                f"{name} needs {size:,} bytes, but {device.id} allows "
                f"{device.allocator.largest:,} bytes in one allocation."
            )
        alignment = max(checked_alignment(alignment), granule)
        lifetime = _Lifetime(self._loan, number, name, size, alignment, self._clock)
        region = Region(device, lifetime, 0, spec.nbytes)
        self._lifetimes[region] = lifetime
        return Tensor(device, spec.shape, spec.dtype, region)

    def end(self, tensor: Tensor) -> None:
        """End a lifetime: tensors managed from now on may reuse its bytes."""
        lifetime = self._lifetimes.get(tensor.region)
        if lifetime is None:
            raise InvalidArgument(f"{tensor} is not managed by this group.")
        if lifetime.upper is not None:
            raise InvalidState(f"The lifetime of {lifetime.name} has already ended.")
        lifetime.upper = self._clock = self._clock + 1

    @cached_property
    def layout(self) -> Layout:
        """Where each tensor sits in a pool. Asking for it ends the configuration."""
        buffers = []
        for lifetime in self._lifetimes.values():
            if lifetime.upper is None:
                raise InvalidState(f"The lifetime of {lifetime.name} never ends. Call `end` on it.")
            buffers.append(
                Buffer(lifetime.lower, lifetime.upper, lifetime.size, lifetime.alignment)
            )
        return self._manager.place(buffers, self._manager.device.allocator.largest)

    def acquire(self, timeout: float | None = None) -> Pool:
        """Take a pool and bind the tensors, for this thread. It blocks while all pools are busy."""
        loan = self._loan
        if loan.pool is not None:
            raise InvalidState("This thread has already acquired the group.")
        loan.places = self.layout.places
        loan.pool = self._manager.lend(self.layout, timeout)
        return loan.pool

    def release(self) -> None:
        pool, self._loan.pool = self._loan.pool, None
        if pool is None:
            raise InvalidState("This thread has not acquired the group.")
        self._manager.take_back(pool)

    def __enter__(self) -> MemoryGroup:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
