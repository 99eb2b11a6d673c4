"""The caching allocator: best fit inside the driver's blocks, within a budget near peak use.

A freed span is reusable at once: on one queue its next user runs behind its last, and `Queues`
orders the others. When nothing fits and a new block would exceed the budget, idle blocks go back
to the driver first, and then the tenants of sparse blocks move into tight ones. So an address
holds only while the connection's lock is held and nothing is allocated, unless its span is pinned.

What counts is the heap's blocks and the claims on their spans, each changed in one step. Free
lists and totals follow from those, and are rebuilt after an exception has cut an edit short.
"""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, TypeVarTuple

import numpy as np

from devmem.errors import AllocationTooLarge, InvalidArgument, OutOfDeviceMemory, Unsupported
from devmem.hal.driver import Bytes, Image
from devmem.hal.exchange import Imported
from devmem.memory.heap import Heap
from devmem.memory.lease import Claim, Lease
from devmem.memory.spans import Name, Span
from devmem.memory.statistics import Holder, Stats, holders_of, shortage
from devmem_shaders.sizes import round_up

if TYPE_CHECKING:
    from devmem.memory.device import Device

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

_LARGEST_ALIGNMENT = 1 << 21
_SMALLEST_BLOCK = 1 << 18
_MOST_SEARCHED = 4
_BUDGET = 1.125
"""Reserved bytes, relative to peak use."""
_OVERRUNS_BEFORE_GROWTH = 16
_BUDGET_GROWTH = 1.02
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
        self.observers: tuple[Observer, ...] = ()
        self._device = device
        self._connection = device.connection
        self._heap = Heap(device.connection, self.granule, limits.memory, self._moved)
        self._claimed: dict[Span, None] = {}
        self._returned: deque[Claim] = deque()
        """Those whose leases are gone. The pinned ones come first."""
        self._note_return = self._returned.append
        self._editing = False
        self._requested = self._in_use = self._peak = 0
        self._overrun_at = self._overruns = 0
        """The peak at which the budget was last exceeded, and how often it was at that peak."""

    def lease(self, nbytes: int, name: Name) -> Lease:
        """A quicker `allocate` for ordinary bytes.

        A loop asks again for what it has just freed. Only the claim changes then, with no lock.
        """
        returned = self._returned
        old = returned[-1] if returned and not returned[0].span.pinned else None
        span = old.span if old is not None and not self.observers else None
        if span is not None and span.requested == nbytes and not span.pinned:
            lease = Lease(span)
            (new := Claim(lease.anchor, self._note_return)).span = span
            # One line without a call: no other thread, finaliser or exception can divide it.
            span.claim = new if span.claim is old and not self._editing else span.claim
            if span.claim is new and self._connection.refusal is None:
                span.holder = name
                _ = returned and returned[-1] is old and returned.pop()
                return lease
        elif span is not None and 1 < (count := len(returned)) <= _MOST_SEARCHED:
            while count := count - 1:  # a run frees in another order than it allocates
                returned.rotate()
                span = returned[-1].span if returned else span
                if span.requested == nbytes and not span.pinned:
                    return self.lease(nbytes, name)
        try:
            found = self._connection.call(self._take, nbytes, 1, name, True, None)
            return found or self._make_room(nbytes, 1, name, True, None)
        except OutOfDeviceMemory:
            pass
        return self._last_resort(nbytes, 1, name, True, None)

    def allocate(
        self,
        nbytes: int,
        alignment: int,
        name: Name,
        *,
        cached: bool = True,
        image: Image | None = None,
    ) -> Lease:
        """Unless `cached`, the bytes get a block of their own: an `image`, or freed with them."""
        request = nbytes, alignment, name, cached, image
        with suppress(OutOfDeviceMemory):
            return self._connection.call(self._take, *request) or self._make_room(*request)
        return self._last_resort(*request)

    def pin(self, lease: Lease) -> None:
        """Keep the bytes where they are. The caller holds the connection's lock."""
        if not (span := lease.span).pinned and span in self._claimed:
            (claim := Claim(lease.anchor, self._returned.appendleft)).span = span
            span.claim, span.pinned = claim, True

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
        self.collect()
        return self._edit(
            lambda: self._wrap(self._connection.driver.import_memory(memory), memory.size, memory)
        )

    def adopt(self, memory: Bytes, name: Name) -> Lease:
        """A file's mapped bytes, which the device can import. They count like an allocation."""

        def grow() -> Lease:
            heap, size = self._heap, memory.size
            self._shed(heap.limit - size, heap.limit)
            block = heap.grow(size, self.granule, cached=False, memory=memory)
            return self._lease_of(block.first, size, name, True)

        return self._edit_when_idle(grow)

    def wrap_import(self, import_array: Callable[[], Imported]) -> tuple[Imported, Lease]:
        """Another library's array. The function is called with the connection's lock held."""
        self.collect()  # earlier imports go back to their producers
        return self._edit(lambda: (found := import_array(), self._wrap(found.block, found.nbytes)))

    def padded(self, nbytes: int) -> int:
        """What a request takes."""
        return round_up(max(nbytes, 1), self.granule)

    def collect(self) -> None:
        """Take in what has been freed, as every allocation does. A finaliser may call this."""
        connection = self._connection
        due = self._returned or self._editing or self._heap.finished
        if due and connection.usable and not connection.reentered:
            self._edit(self._take_back)
            if self._heap.finished:
                self._edit_when_idle(lambda: None)

    @property
    def limit(self) -> int:
        return self._heap.limit

    def set_limit(self, limit: int) -> None:
        def shrink() -> None:
            self._shed(limit, self._heap.limit)
            if self._heap.reserved > limit:
                raise InvalidArgument(
                    f"{self._device.id} cannot keep to a limit of {limit:,} bytes: it needs "
                    f"{self._heap.reserved:,} for what is allocated now."
                )
            self._heap.limit = limit

        self._edit_when_idle(shrink)

    def stats(self) -> Stats:
        self._connection.require_usable()
        self.collect()
        heap = self._heap
        return Stats(
            largest_free=heap.free.largest,
            requested=self._requested,
            in_use=self._in_use,
            reserved=heap.reserved,
            peak=self._peak,
            peak_reserved=heap.peak,
            limit=heap.limit,
            driver_allocations=heap.driver_allocations,
        )

    def live(self) -> list[Span]:
        self._connection.require_usable()
        self.collect()
        return [span for span in list(self._claimed) if not span.block.imported]

    def holders(self) -> list[Holder]:
        return holders_of(self.live())

    def reset_peaks(self) -> None:
        self.collect()
        self._peak, self._heap.peak = self._in_use, self._heap.reserved

    def trim(self) -> None:
        """In the middle of another call, a finaliser leaves the cache as it is."""
        self._connection.require_usable()
        self.collect()
        if not self._connection.reentered and any(x.idle for x in list(self._heap.blocks)):
            self._edit_when_idle(self._heap.drop_idle, 0)

    def close(self) -> None:
        """Blocks under a host view stay, and go with the driver."""

        def release() -> None:
            viewed = {view.lease.span.block for view in self._connection.views}
            self._heap.release([block for block in self._heap.blocks if block not in viewed])
            self._claimed = {span: None for span in self._claimed if span.block in viewed}

        self._edit_when_idle(release)

    def _edit(self, work: Callable[[*Ts], R], *args: *Ts) -> R:
        def marked() -> R:
            self._begin_edit()
            result = work(*args)
            self._editing = False
            return result

        return self._connection.call(marked)

    def _edit_when_idle(self, work: Callable[[*Ts], R], *args: *Ts) -> R:
        """For work that gives blocks back. Waiting first keeps that wait outside the lock."""

        def tidy_and_work() -> R:
            self._take_back()
            self._heap.release(list(self._heap.finished))
            return work(*args)

        self._connection.synchronize()
        return self._edit(tidy_and_work)

    def _begin_edit(self) -> None:
        self._connection.require_usable()
        if self._editing:
            self._rebuild()
        self._editing = True

    def _rebuild(self) -> None:
        self._connection.finish()
        self._returned.clear()
        self._heap.rebuild(self._claimed, self._device.queues.now())
        counted = [span for span in self._claimed if not span.block.imported]
        self._requested = sum(span.requested for span in counted)
        self._in_use = sum(span.size for span in counted)
        self._returned.extendleft([x.claim for x in self._claimed if x.claim() is None])

    def _take(
        self, nbytes: int, alignment: int, name: Name, cached: bool, image: Image | None
    ) -> Lease | None:
        """None if blocks must go back to the driver first."""
        if self._editing or self._connection.refusal:  # else this saves a call
            self._begin_edit()
        self._editing = True
        granule, heap = self.granule, self._heap
        size = (nbytes + granule - 1) & -granule or granule
        ordinary = alignment <= granule and cached
        span = self._take_back(size if ordinary else 0) if self._returned else None
        if span is None and not heap.finished:
            alignment = alignment if alignment > granule else granule
            span = heap.free.take(size, alignment) if cached else heap.take_image(image)
            if span is None and size <= self.largest:
                wanted = self._block_size(size, cached)
                if heap.reserved + wanted <= self._budget(size):
                    span = self._new_span(size, wanted, alignment, cached, image)
        lease = self._lease_of(span, nbytes, name, not ordinary) if span else None
        self._editing = False
        return lease

    def _make_room(
        self,
        nbytes: int,
        alignment: int,
        name: Name,
        cached: bool,
        image: Image | None,
        *,
        shed_all: bool = False,
    ) -> Lease:
        size, pinned = self.padded(nbytes), alignment > self.granule or not cached
        alignment = max(alignment, self.granule)
        self._require_one_block(size, name)

        def take() -> Lease:
            span = self._heap.free.take(size, alignment) if cached else self._heap.take_image(image)
            if span is None:
                if shed_all:
                    self._shed(0, self._heap.limit)
                block_size = size if shed_all else self._keep_to_budget(size, cached)
                span = self._new_span(size, block_size, alignment, cached, image)
            return self._lease_of(span, nbytes, name, pinned)

        return self._edit_when_idle(take)

    def _last_resort(
        self, nbytes: int, alignment: int, name: Name, cached: bool, image: Image | None
    ) -> Lease:
        self._require_one_block(size := self.padded(nbytes), name)
        gc.collect()  # reference cycles may hold tensors
        self._device.eager.clear()
        try:
            return self._make_room(nbytes, alignment, name, cached, image, shed_all=True)
        except OutOfDeviceMemory as error:
            message = shortage(self._device.id, size, str(name), self.stats(), self.holders())
            raise OutOfDeviceMemory(message) from error

    def _wrap(self, handle: Any, nbytes: int, host: Bytes | None = None) -> Lease:
        span = self._heap.wrap(handle, nbytes, host).first
        return self._lease_of(span, nbytes, "imported memory", True)

    def _lease_of(self, span: Span, nbytes: int, name: Name, pinned: bool) -> Lease:
        span.holder, span.requested, span.pinned = name, nbytes, pinned
        if not span.block.imported:
            self._requested += nbytes
            self._in_use += span.size
            if self._in_use > self._peak:
                self._peak = self._in_use
        lease, note = Lease(span), self._returned.appendleft if pinned else self._note_return
        (claim := Claim(lease.anchor, note)).span = span
        span.claim, self._claimed[span] = claim, None
        for observer in self.observers:
            observer.allocated(span)
        return lease

    def _take_back(self, wanted: int = 0) -> Span | None:
        """Free the returned spans, but for one of the `wanted` size, which is given as it is."""
        kept = None
        while self._returned:
            claim = self._returned.popleft()
            span = claim.span
            if span.claim is not claim or span not in self._claimed:  # it was taken meanwhile
                continue
            if span.pinned:
                if span.tickets:
                    self._reclaim(span)
                span.epochs = self._device.queues.now()
            del self._claimed[span]
            span.claim = None
            if not span.block.imported:
                self._requested -= span.requested
                self._in_use -= span.size
                for observer in self.observers:
                    observer.freed(span)
            if span.size == wanted and kept is None and not (span.pinned or self._heap.finished):
                kept = span
            elif span.block.cached:
                self._heap.free.give_back(span)
            else:
                self._heap.give_back(span)
        return kept

    def _reclaim(self, span: Span) -> None:
        """Queue 0 waits for the span's borrowers, and its epochs make the others wait for that."""
        exchange: Any = self._connection.driver.exchange()
        for ticket in span.tickets:
            exchange.reclaim(0, ticket)
        span.tickets = ()

    def _block_size(self, size: int, cached: bool) -> int:
        shared = max(_SMALLEST_BLOCK, self._heap.reserved // 32 & -self.granule)
        return min(shared, self.largest) if cached and size < shared // 2 else size

    def _budget(self, size: int) -> int:
        peak = max(self._peak, self._in_use + size)
        if peak != self._overrun_at:
            self._overrun_at, self._overruns = peak, 0
        growth = _BUDGET_GROWTH ** max(self._overruns - _OVERRUNS_BEFORE_GROWTH, 0)
        return min(int(max(peak * _BUDGET, peak + _SMALLEST_BLOCK) * growth), self._heap.limit)

    def _keep_to_budget(self, size: int, cached: bool) -> int:
        """Make room for a new block, and give its size."""
        heap, wanted = self._heap, self._block_size(size, cached)
        if size <= heap.limit and heap.reserved + wanted > (budget := self._budget(size)):
            self._overruns += budget < heap.limit
            self._shed(budget - wanted, max(budget, heap.reserved + wanted))
        return wanted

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

    def _require_one_block(self, size: int, name: Name) -> None:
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
