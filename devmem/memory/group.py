"""A memory group: temporaries that borrow their bytes from a pool while the group is acquired."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from devmem.errors import AllocationTooLarge, InvalidArgument, InvalidState
from devmem.interrupts import uninterrupted
from devmem.memory.allocator import checked_alignment
from devmem.memory.lease import Lease
from devmem.memory.lifetimes import Layout
from devmem.memory.planning import Buffer
from devmem.memory.shadow import Shadow, with_origin
from devmem.memory.spans import Block
from devmem.region import Region
from devmem.spec import Spec, whole_number
from devmem.tensor import Tensor

if TYPE_CHECKING:
    from devmem.memory.manager import MemoryManager, Pool


class _Loan(threading.local):
    """What this thread has acquired. Concurrent runs never share bindings."""

    def __init__(self) -> None:
        self.pool: Pool | None = None
        self.places: tuple[tuple[int, int], ...] = ()
        self.shadows: dict[_Lifetime, Shadow] = {}
        self.filled: set[Shadow] = set()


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
            raise InvalidState(f"There is no memory now for {self.name}. Use it in `with group:`.")
        region, offset = self.loan.places[self.number]
        lease, start = self.loan.pool.regions[region].locate()
        return lease, start + offset

    def place(self) -> tuple[Block, int]:
        lease, offset = self.locate()
        return lease.span.block, offset

    def shadow(self) -> tuple[Shadow, int]:
        shadows = self.loan.shadows
        if self not in shadows:
            shadow = shadows[self] = Shadow(self.name, self.size)
            shadow.lifetime, shadow.peers = range(self.lower, self.upper or 0), self.loan.filled
        return shadows[self], 0


class MemoryGroup:
    def __init__(self, manager: MemoryManager) -> None:
        self.manager = manager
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
        given: object = shape
        if isinstance(given, Tensor):
            raise InvalidArgument(
                f"{given} already has its memory or its group. `manage` takes a shape, "
                "and makes a new tensor."
            )
        spec = Spec(shape, dtype)
        name = name or f"tensor {len(self._lifetimes)} ({spec.dtype}{list(spec.shape)})"
        region = self.manage_bytes(spec.nbytes, alignment=alignment, name=name)
        return Tensor(region.device, spec.shape, spec.dtype, region)

    def manage_bytes(self, nbytes: int, *, alignment: int = 1, name: str = "a region") -> Region:
        """Open the lifetime of a new region."""
        if "layout" in vars(self):
            raise InvalidState("This group's configuration has ended. Make a new group.")
        device, nbytes = self.manager.device, whole_number(nbytes, "A region's size")
        size = device.allocator.padded(nbytes)
        if size > device.allocator.largest:
            raise AllocationTooLarge(
                f"{name} needs {size:,} bytes, but {device.id} allows "
                f"{device.allocator.largest:,} bytes in one allocation."
            )
        name = with_origin(name) if device.guarded else name
        alignment = max(checked_alignment(alignment), device.allocator.granule)
        lifetime = _Lifetime(self._loan, len(self._lifetimes), name, size, alignment, self._clock)
        region = Region(device, lifetime, 0, nbytes)
        self._lifetimes[region] = lifetime
        return region

    def end(self, managed: Tensor | Region) -> None:
        """End a lifetime: tensors managed from now on may reuse its bytes."""
        lifetime = self._lifetimes.get(managed.region if isinstance(managed, Tensor) else managed)
        if lifetime is None:
            raise InvalidArgument(f"{managed} is not managed by this group.")
        if lifetime.upper is not None:
            raise InvalidState(f"The lifetime of {lifetime.name} has already ended.")
        lifetime.upper = self._clock = self._clock + 1

    @cached_property
    def layout(self) -> Layout:
        """Where each tensor sits in a pool. Asking for it ends the configuration."""
        buffers = []
        for x in self._lifetimes.values():
            if x.upper is None:
                raise InvalidState(f"The lifetime of {x.name} never ends. Call `end` on it.")
            buffers.append(Buffer(x.lower, x.upper, x.size, x.alignment, name=x.name))
        return self.manager.place(buffers)

    @uninterrupted
    def acquire(self, timeout: float | None = None, *, briefly: bool = False) -> Pool:
        """Take a pool and bind the tensors, for this thread. It blocks while all pools are busy.

        A manager that must grow waits for pools that are held `briefly`, and raises for others.
        """
        loan, layout = self._loan, self.layout
        if loan.pool is not None:
            raise InvalidState("This thread has already acquired the group.")
        loan.places = layout.places
        loan.pool = pool = self.manager.lend(
            layout, timeout, None if briefly else threading.get_ident()
        )
        return pool

    @uninterrupted
    def release(self) -> None:
        loan = self._loan
        pool, loan.pool = loan.pool, None
        if pool is None:
            raise InvalidState("This thread has not acquired the group.")
        if loan.shadows:
            loan.shadows, loan.filled = {}, set()
        self.manager.take_back(pool)

    @uninterrupted
    def __enter__(self) -> MemoryGroup:
        self.acquire()
        return self

    @uninterrupted
    def __exit__(self, *_: object) -> None:
        self.release()
