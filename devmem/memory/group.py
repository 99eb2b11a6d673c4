"""A memory group: temporaries that borrow their bytes from a pool while the group is acquired."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from devmem.errors import AllocationTooLarge, InvalidArgument, InvalidState
from devmem.hal.scopes import Scope, ended, endless, scope_of, scoped
from devmem.memory.allocator import checked_alignment
from devmem.memory.lease import Lease
from devmem.memory.lifetimes import Layout
from devmem.memory.region import Region
from devmem.memory.shadow import Shadow, with_origin
from devmem.memory.spans import Block
from devmem.memory.tensor import Tensor
from devmem.spec import Spec, whole_number

if TYPE_CHECKING:
    from devmem.memory.manager import MemoryManager, Pool


class Loan:
    """A thread's use of a pool. It lasts for as long as `scope` says."""

    __slots__ = ("brief", "guards", "places", "pool", "scope", "thread")
    pool: Pool

    def __init__(self, scope: Scope, places: tuple[tuple[int, int], ...], brief: bool) -> None:
        self.scope = scope
        self.places = places
        self.brief = brief
        """Whether it is a program's run, which ends in a moment."""
        self.thread = threading.get_ident()
        self.guards: tuple[dict[_Lifetime, Shadow], set[Shadow]] | None = None
        """Each tensor's shadow, and those that have contents."""


class _Binding(threading.local):
    """What this thread has acquired. Concurrent runs never share bindings."""

    loan = Loan(ended, (), True)


@dataclass(eq=False)
class _Lifetime:
    """A managed tensor's interval, and the backing of its region."""

    binding: _Binding
    number: int
    name: str
    size: int
    alignment: int
    lower: int
    upper: int | None = None

    def locate(self) -> tuple[Lease, int]:
        loan = self.binding.loan
        if not loan.scope():
            raise InvalidState(f"There is no memory now for {self.name}. Use it in `with group:`.")
        region, offset = loan.places[self.number]
        lease, start = loan.pool.regions[region].locate()
        return lease, start + offset

    def place(self) -> tuple[Block, int]:
        lease, offset = self.locate()
        return lease.span.block, offset

    def shadow(self) -> tuple[Shadow, int]:
        loan = self.binding.loan
        shadows, filled = loan.guards = loan.guards or ({}, set())
        if self not in shadows:
            shadow = shadows[self] = Shadow(self.name, self.size)
            shadow.lifetime, shadow.peers = range(self.lower, self.upper or 0), filled
        return shadows[self], 0


class MemoryGroup:
    def __init__(self, manager: MemoryManager) -> None:
        self.manager = manager
        self._lifetimes: dict[Region, _Lifetime] = {}
        self._clock = 0
        self._binding = _Binding()
        self._layout: Layout | None = None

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
        if self._layout is not None:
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
        number = len(self._lifetimes)
        lifetime = _Lifetime(self._binding, number, name, size, alignment, self._clock)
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

    @property
    def layout(self) -> Layout:
        """Where each tensor sits in a pool. Asking for it ends the configuration."""
        if self._layout is None:
            from devmem.memory.planning import Buffer

            buffers = []
            for x in self._lifetimes.values():
                if x.upper is None:
                    raise InvalidState(f"The lifetime of {x.name} never ends. Call `end` on it.")
                buffers.append(Buffer(x.lower, x.upper, x.size, x.alignment, name=x.name))
            self._layout = self.manager.place(buffers)
        return self._layout

    @layout.setter
    def layout(self, planned: Layout) -> None:
        self._layout = planned

    def acquire(self, timeout: float | None = None) -> Pool:
        """Take a pool and bind the tensors, for this thread. It blocks while all pools are busy."""
        return self.borrow(endless, timeout)

    def borrow(self, scope: Scope, timeout: float | None = None, brief: bool = False) -> Pool:
        """`acquire`, at most until `scope` ends.

        A manager that must grow waits for `brief` loans, and raises for others.
        """
        layout = self._layout or self.layout
        if self._binding.loan.scope():
            raise InvalidState("This thread has already acquired the group.")
        loan = Loan(scope, layout.places, brief)
        try:
            self.manager.lend(layout, loan, timeout)
            self._binding.loan = loan
            return loan.pool
        except BaseException:
            loan.scope = ended
            raise

    def release(self) -> None:
        loan = self._binding.loan
        if not loan.scope():
            raise InvalidState("This thread has not acquired the group.")
        loan.scope = ended
        self._binding.loan = _Binding.loan
        self.manager.wake_a_waiter()

    def __enter__(self) -> MemoryGroup:
        self.borrow(scope_of(self))
        return self

    @scoped
    def __exit__(self, *_: object) -> None:
        self.release()
