"""The caching allocator: best fit inside the driver's blocks, within a budget near peak use.

A freed span is reusable at once: on one queue its next user runs behind its last, and `Queues`
orders the others. When nothing fits and a new block would exceed the budget, idle blocks go back
to the driver first, and then the tenants of sparse blocks move into tight ones. So an address
holds only while the connection's lock is held and nothing is allocated, unless its span is pinned.
"""

from __future__ import annotations

import gc
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from devmem.driver import Bytes, Image
from devmem.errors import AllocationTooLarge, InvalidArgument, OutOfDeviceMemory, Unsupported
from devmem.memory.heap import Heap
from devmem.memory.lease import Lease
from devmem.memory.spans import Span
from devmem.memory.statistics import Holder, Stats, holders_of, shortage
from devmem_shaders.sizes import round_up

if TYPE_CHECKING:
    from devmem.device import Device

_LARGEST_ALIGNMENT = 1 << 21
_SMALLEST_BLOCK = 1 << 18
_BUDGET = 1.125
"""Reserved bytes, relative to peak use."""
_PATIENCE = 16
_CONCESSION = 1.02
"""Work that keeps exceeding the budget without a new peak raises it, so that it settles."""


class Observer(Protocol):
    def allocated(self, span: Span) -> None: ...

    def freed(self, span: Span) -> None: ...

    def moved(self, span: Span) -> None: ...


class CachingAllocator:
    def __init__(self, device: Device) -> None:
        limits = device.limits
        self.granule = max(64, limits.binding_alignment)
        """Every size and offset is a multiple of this."""
        self.largest = limits.max_allocation // self.granule * self.granule
        self.observers: list[Observer] = []
        self._device = device
        self._connection = device.connection
        self._heap = Heap(device.connection, self.granule, limits.memory, self._moved)
        self._returned: deque[Span] = deque()
        self._requested = self._in_use = self._peak = 0
        self._strained_at = self._strains = 0
        """The peak at which the budget was last exceeded, and how often it was at that peak."""

    def lease(self, nbytes: int, name: str) -> Lease:
        """`allocate` for ordinary bytes and a caller who holds the connection's lock.

        A loop asks again for what it has just freed. That needs no search, and changes no peak.
        """
        returned = self._returned
        if returned and not (returned[0].pinned or self.observers):
            span = returned.pop()
            if span.requested == nbytes:
                span.holder = name
                return Lease(span, returned)
            returned.append(span)
        return self._allocate(nbytes, 1, name, cached=True, image=None)

    def allocate(
        self,
        nbytes: int,
        alignment: int,
        name: str,
        *,
        cached: bool = True,
        image: Image | None = None,
    ) -> Lease:
        """Unless `cached`, the bytes get a block of their own: an `image`, or freed with them."""
        with self._connection:
            return self._allocate(nbytes, alignment, name, cached, image)

    def _allocate(
        self, nbytes: int, alignment: int, name: str, cached: bool, image: Image | None
    ) -> Lease:
        granule = self.granule
        size = (nbytes + granule - 1) & -granule or granule
        ordinary = alignment <= granule and cached
        span = self._take_back(size if ordinary else 0) if self._returned else None
        if span is None:
            alignment = max(alignment, granule)
            span = self._reuse(size, alignment, cached, image)
            span = span or self._grow(size, alignment, name, cached, image)
        span.holder, span.requested, span.pinned = name, nbytes, not ordinary
        self._requested += nbytes
        self._in_use += size
        if self._in_use > self._peak:
            self._peak = self._in_use
        lease = Lease(span, self._returned)
        for observer in self.observers:
            observer.allocated(span)
        return lease

    def wrap(self, memory: Bytes) -> Lease:
        """A caller's memory. It is never pooled or freed, and no statistic counts it."""
        device, address = self._device, memory.ctypes.data
        multiple = device.limits.import_alignment
        if multiple is None:
            raise Unsupported(f"{device.id} cannot import host memory. Copy it with `tensor`.")
        if not memory.size or memory.size % multiple or address % multiple:
            raise InvalidArgument(
                f"{device.id} imports memory whose address and size are positive multiples of "
                f"{multiple:,}, not {memory.size:,} bytes at {address:#x}."
            )
        self._require_one_block(memory.size, "imported memory")
        with self._connection as driver:
            self._take_back()
            return self.wrap_block(driver.import_memory(memory), memory.size, memory)

    def wrap_block(self, handle: Any, nbytes: int, host: Bytes | None = None) -> Lease:
        """A block that the driver has made of a caller's memory."""
        with self._connection:
            span = self._heap.wrap(handle, nbytes, host).first
            span.holder, span.requested, span.pinned = "imported memory", nbytes, True
            for observer in self.observers:
                observer.allocated(span)
            return Lease(span, self._returned)

    def padded(self, nbytes: int) -> int:
        """What a request takes."""
        return round_up(max(nbytes, 1), self.granule)

    def collect(self) -> None:
        """Take in what has been freed, as every allocation does."""
        if self._returned and self._connection.usable:
            with self._connection:
                self._take_back()

    @property
    def limit(self) -> int:
        return self._heap.limit

    def set_limit(self, limit: int) -> None:
        with self._connection:
            self._take_back()
            self._shed(limit, self._heap.limit)
            if self._heap.reserved > limit:
                raise InvalidArgument(
                    f"{self._device.id} cannot keep to a limit of {limit:,} bytes: it needs "
                    f"{self._heap.reserved:,} for what is allocated now."
                )
            self._heap.limit = limit

    def stats(self) -> Stats:
        with self._connection:
            self._take_back()
            heap = self._heap
            return Stats(
                requested=self._requested,
                in_use=self._in_use,
                reserved=heap.reserved,
                peak=self._peak,
                peak_reserved=heap.peak,
                largest_free=heap.free.largest,
                limit=heap.limit,
                driver_allocations=heap.driver_allocations,
            )

    def live(self) -> list[Span]:
        with self._connection:
            self._take_back()
            return [x for block in self._heap.blocks if not block.imported for x in block.tenants()]

    def holders(self) -> list[Holder]:
        with self._connection:
            return holders_of(self.live())

    def reset_peaks(self) -> None:
        with self._connection:
            self._take_back()
            self._peak, self._heap.peak = self._in_use, self._heap.reserved

    def trim(self) -> None:
        with self._connection:
            self._take_back()
            self._heap.drop_idle(0)

    def close(self) -> None:
        """Blocks under a host view stay, and go with the driver."""
        with self._connection:
            self._take_back()
            viewed = {view.lease.span.block for view in self._connection.views}
            self._heap.release([block for block in self._heap.blocks if block not in viewed])

    def _take_back(self, wanted: int = 0) -> Span | None:
        """Free the returned spans, but for one of the `wanted` size, which is given as it is."""
        kept, finished = None, []
        while self._returned:
            span = self._returned.popleft()
            if span.pinned:
                if span.tickets:
                    self._reclaim(span)
                span.epochs = self._device.queues.now()
                if not (span.block.cached or span.block.image):
                    finished.append(span.block)
                if span.block.imported:
                    continue
            self._requested -= span.requested
            self._in_use -= span.size
            for observer in self.observers:
                observer.freed(span)
            if span.size == wanted and kept is None and not span.pinned:
                kept = span
            elif span.block.cached:
                self._heap.free.give_back(span)
            elif span.block.image:
                self._heap.keep_image(span.block.image, span)
        if finished:
            for block in finished:
                block.first.holder = None  # if the driver fails now, a later trim finds it idle
            if kept:
                self._heap.free.give_back(kept)
            self._heap.release(finished)
            return None
        return kept

    def _reclaim(self, span: Span) -> None:
        """Queue 0 waits for the span's borrowers, and its epochs make the others wait for that."""
        with self._connection as driver:
            exchange: Any = driver.exchange()
            for ticket in span.tickets:
                exchange.reclaim(0, ticket)
        span.tickets = ()

    def _reuse(self, size: int, alignment: int, cached: bool, image: Image | None) -> Span | None:
        if cached:
            return self._heap.free.take(size, alignment)
        return self._heap.take_image(image) if image else None

    def _grow(
        self, size: int, alignment: int, name: str, cached: bool, image: Image | None
    ) -> Span:
        self._require_one_block(size, name)
        heap = self._heap
        shared = max(_SMALLEST_BLOCK, heap.reserved // 32 & -self.granule)
        wanted = min(shared, self.largest) if cached and size < shared // 2 else size
        if size <= heap.limit:
            self._keep_to_budget(size, wanted)
        with suppress(OutOfDeviceMemory):
            return self._new_span(size, wanted, alignment, cached, image)
        gc.collect()  # reference cycles may hold tensors
        self._device.eager.clear()
        self._take_back()
        if span := self._reuse(size, alignment, cached, image):
            return span
        self._shed(0, heap.limit)
        try:
            return self._new_span(size, size, alignment, cached, image)
        except OutOfDeviceMemory as error:
            message = shortage(self._device.id, size, name, self.stats(), self.holders())
            raise OutOfDeviceMemory(message) from error

    def _keep_to_budget(self, size: int, wanted: int) -> None:
        peak = max(self._peak, self._in_use + size)
        if peak != self._strained_at:
            self._strained_at, self._strains = peak, 0
        concession = _CONCESSION ** max(self._strains - _PATIENCE, 0)
        budget = int(max(peak * _BUDGET, peak + _SMALLEST_BLOCK) * concession)
        budget = min(budget, self._heap.limit)
        if self._heap.reserved + wanted > budget:
            self._strains += budget < self._heap.limit
            self._shed(budget - wanted, max(budget, self._heap.reserved + wanted))

    def _shed(self, target: int, ceiling: int) -> None:
        self._heap.drop_idle(target)
        self._heap.compact(target, ceiling)

    def _new_span(
        self, size: int, block_size: int, alignment: int, cached: bool, image: Image | None
    ) -> Span:
        span = self._heap.grow(block_size, alignment, cached=cached, image=image).first
        if block_size > size:
            self._heap.free.add(span.split(size))
        return span

    def _moved(self, span: Span) -> None:
        for observer in self.observers:
            observer.moved(span)

    def _require_one_block(self, size: int, name: str) -> None:
        if size > self.largest:
            raise AllocationTooLarge(
                f"Cannot allocate {size:,} bytes for {name}: {self._device.id} allows "
                f"{self.largest:,} bytes in one allocation."
            )


def checked_alignment(alignment: int) -> int:
    if not isinstance(alignment, int | np.integer) or not (
        0 < alignment <= _LARGEST_ALIGNMENT and alignment & (alignment - 1) == 0
    ):
        raise InvalidArgument(
            f"An alignment is a power of two up to {_LARGEST_ALIGNMENT:,}, not {alignment!r}."
        )
    return int(alignment)
