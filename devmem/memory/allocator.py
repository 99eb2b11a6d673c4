"""The caching allocator: best fit inside the driver's blocks, with splitting and coalescing."""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from sortedcontainers import SortedList

from devmem.connection import Connection
from devmem.driver import Bytes, Limits
from devmem.errors import AllocationTooLarge, InvalidArgument, OutOfDeviceMemory

_SMALLEST_BLOCK = 1 << 20
_LARGEST_ALIGNMENT = 1 << 21


@dataclass(frozen=True)
class Stats:
    """Bytes, except for the count of `driver_allocations` since the device was opened."""

    in_use: int
    reserved: int
    peak: int
    """The most that was ever in use."""
    driver_allocations: int


@dataclass(eq=False)
class Block:
    """One allocation of the driver."""

    handle: Any
    nbytes: int
    alignment: int
    host: Bytes | None
    cached: bool
    """Whether it is kept for reuse when it falls idle."""


@dataclass(eq=False, slots=True)
class _Span:
    block: Block
    offset: int
    size: int
    previous: _Span | None = None
    next: _Span | None = None
    listing: tuple[int, int, _Span] | None = None
    """Its entry among the free spans."""


class Lease:
    """Holds a span until the last region or host view that uses it is gone."""

    __slots__ = ("__weakref__", "_returned", "_span", "block")

    def __init__(self, span: _Span, returned: deque[_Span]) -> None:
        self.block = span.block
        self._span = span
        self._returned = returned

    def __del__(self) -> None:
        # The collector can run this in the middle of an allocation, so it only leaves a note.
        self._returned.append(self._span)

    def locate(self) -> tuple[Lease, int]:
        return self, self._span.offset

    def host_view(self, offset: int, nbytes: int) -> Bytes:
        host: Any = self.block.host
        return np.asarray(_HostView(self, host[offset : offset + nbytes]))


class _HostView:
    """The base of a NumPy view, which keeps the lease alive."""

    def __init__(self, lease: Lease, memory: Bytes) -> None:
        self.lease = lease
        self.memory = memory
        self.__array_interface__ = memory.__array_interface__


class CachingAllocator:
    """A freed span is reusable at once, because its next user queues behind its last."""

    def __init__(self, name: str, connection: Connection, limits: Limits) -> None:
        self.granule = max(64, limits.binding_alignment)
        """Every size and offset is a multiple of this."""
        self.largest = limits.max_allocation // self.granule * self.granule
        self._name = name
        self._connection = connection
        self._free: SortedList = SortedList()
        self._returned: deque[_Span] = deque()
        self._blocks: set[Block] = set()
        self._order = itertools.count()
        self._in_use = self._peak = self._driver_allocations = 0

    def allocate(self, nbytes: int, alignment: int, name: str, *, cached: bool = True) -> Lease:
        """Unless `cached`, the bytes get a block of their own, which is freed with them."""
        alignment = max(checked_alignment(alignment), self.granule)
        size = round_up(max(nbytes, 1), self.granule)
        if size > self.largest:
            raise AllocationTooLarge(
                f"Cannot allocate {nbytes:,} bytes for {name}: {self._name} allows "
                f"{self.largest:,} bytes in one allocation."
            )
        with self._connection:
            self._take_back()
            span = self._reuse(size, alignment) if cached else None
            span = span or self._grow(size, alignment, name, cached)
            if span.size > size:
                self._list(self._split(span, size))
            self._in_use += size
            self._peak = max(self._peak, self._in_use)
            return Lease(span, self._returned)

    def stats(self) -> Stats:
        with self._connection:
            self._take_back()
            reserved = sum(block.nbytes for block in self._blocks)
            return Stats(self._in_use, reserved, self._peak, self._driver_allocations)

    def trim(self) -> None:
        with self._connection:
            self._take_back()
            idle = [span for size, _, span in self._free if size == span.block.nbytes]
            for span in idle:
                self._unlist(span)
            self._release([span.block for span in idle])

    def close(self) -> None:
        with self._connection:
            self._take_back()
            self._free.clear()
            self._release(list(self._blocks))

    def _reuse(self, size: int, alignment: int) -> _Span | None:
        for _, _, span in self._free.irange((size + alignment - self.granule,)):
            if span.block.alignment >= alignment:
                self._unlist(span)
                if padding := -span.offset % alignment:
                    head, span = span, self._split(span, padding)
                    self._list(head)
                return span  # type: ignore[no-any-return]
        return None

    def _grow(self, size: int, alignment: int, name: str, cached: bool) -> _Span:
        try:
            wanted = min(max(size, _SMALLEST_BLOCK), self.largest) if cached else size
            return self._new_block(wanted, alignment, cached)
        except OutOfDeviceMemory:
            self.trim()
        try:
            return self._new_block(size, alignment, cached)
        except OutOfDeviceMemory as error:
            raise OutOfDeviceMemory(
                f"Cannot allocate {size:,} bytes for {name}: {self._name} is out of memory, "
                f"with {self._in_use:,} bytes in use."
            ) from error

    def _new_block(self, nbytes: int, alignment: int, cached: bool) -> _Span:
        with self._connection as driver:
            handle = driver.allocate(nbytes, alignment)
            block = Block(handle, nbytes, alignment, driver.host_view(handle), cached)
        self._blocks.add(block)
        self._driver_allocations += 1
        return _Span(block, 0, nbytes)

    def _release(self, blocks: list[Block]) -> None:
        with self._connection as driver:
            self._connection.synchronize()
            for block in blocks:
                self._blocks.remove(block)
                driver.free(block.handle)
                block.handle = block.host = None

    def _take_back(self) -> None:
        while self._returned:
            span = self._returned.popleft()
            self._in_use -= span.size
            if not span.block.cached:
                self._release([span.block])
                continue
            if span.next and span.next.listing:
                self._unlist(span.next)
                _absorb(span, span.next)
            if span.previous and span.previous.listing:
                self._unlist(span.previous)
                span = _absorb(span.previous, span)
            self._list(span)

    def _split(self, span: _Span, size: int) -> _Span:
        rest = _Span(span.block, span.offset + size, span.size - size, span, span.next)
        if span.next:
            span.next.previous = rest
        span.size, span.next = size, rest
        return rest

    def _list(self, span: _Span) -> None:
        span.listing = span.size, next(self._order), span
        self._free.add(span.listing)

    def _unlist(self, span: _Span) -> None:
        self._free.remove(span.listing)
        span.listing = None


def _absorb(span: _Span, following: _Span) -> _Span:
    span.size, span.next = span.size + following.size, following.next
    if span.next:
        span.next.previous = span
    return span


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def checked_alignment(alignment: int) -> int:
    if not isinstance(alignment, int | np.integer) or not (
        0 < alignment <= _LARGEST_ALIGNMENT and alignment & (alignment - 1) == 0
    ):
        raise InvalidArgument(
            f"An alignment is a power of two up to {_LARGEST_ALIGNMENT:,}, not {alignment!r}."
        )
    return int(alignment)
