"""A memory manager: a lifetime manager, and the pools that its groups take turns in."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, zip_longest
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from devmem.errors import InvalidArgument, InvalidState, OutOfDeviceMemory
from devmem.hal.forks import call_in_children
from devmem.hal.locks import Lock
from devmem.hal.scopes import ended
from devmem.memory.group import Loan, MemoryGroup
from devmem.memory.lifetimes import LIFETIME_MANAGERS, Layout
from devmem.memory.region import Region
from devmem.spec import whole_number

if TYPE_CHECKING:
    from devmem.memory.device import Device
    from devmem.memory.planning import Buffer

_MOST_PRECEDENTS = 8
_MOST_FITTING = 256
_numbers = count()
_RETRY_SECONDS = 0.02
"""A loan that an exception has ended wakes nobody. Nor does Ctrl-C, on Windows."""


@dataclass(eq=False)
class Pool:
    regions: list[Region]


class MemoryManager:
    """`lifetimes` is "offset" or "blob". `pools` runs can use its groups at the same time."""

    def __init__(self, device: Device, lifetimes: str = "offset", pools: int = 1) -> None:
        if lifetimes not in LIFETIME_MANAGERS:
            raise InvalidArgument(f"lifetimes must be 'offset' or 'blob', not {lifetimes!r}.")
        if whole_number(pools, "pools") < 1:
            raise InvalidArgument("A manager needs at least one pool.")
        self.device = device
        self.number = next(_numbers)
        """Orders managers by age, which is the same in every process."""
        self.frozen = False
        self._place = LIFETIME_MANAGERS[lifetimes]
        self._groups: set[weakref.ref[MemoryGroup]] = set()
        self._pools = [Pool([]) for _ in range(pools)]
        self._loans: dict[Pool, Loan] = {}
        """Each pool's latest loan. A pool is idle as soon as that ends."""
        self._built = _cover([])
        self._fitting: set[tuple[tuple[int, ...], ...]] = set()
        """Sizes and alignments that the pools are known to have room for."""
        self._precedents: deque[Layout] = deque(maxlen=_MOST_PRECEDENTS)
        self._lock = Lock(before=device.connection)
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._paused_until = 0.0
        """No loan starts before this time, while a thread waits to rebuild the pools."""
        call_in_children(self)

    def __enter__(self) -> MemoryManager:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def group(self) -> MemoryGroup:
        group = MemoryGroup(self)
        self.register(group)
        return group

    def register(self, group: MemoryGroup) -> None:
        """Count a group in `populate`, for as long as it lives."""
        self._groups.add(weakref.ref(group, self._groups.discard))

    @property
    def pool_bytes(self) -> int:
        """The size of one pool, once it is populated for every group."""
        return self.pool_bytes_with(self._layouts())

    def pool_bytes_with(self, layouts: Iterable[Layout]) -> int:
        """The size of one pool, if it grew from what it is now for these layouts alone."""
        return sum(_cover([self._built, *layouts]).sizes)

    def populate(self) -> None:
        """Allocate the pools now, for all groups. Otherwise an acquire does it, for its own."""
        layouts = self._layouts()
        self._retry(lambda: self._grow(layouts), None)

    def freeze(self) -> None:
        """Populate, and from now on refuse groups that do not fit."""
        self.populate()
        self.frozen = True

    def close(self) -> None:
        """Free the pools. A later acquire populates them again."""

        def empty() -> bool:
            if idle := self._all_idle("close the manager"):
                self.frozen = False
                self._build(_cover([]))
            return idle

        self._retry(empty, None)
        self.device.allocator.collect()

    def place(self, buffers: Sequence[Buffer]) -> Layout:
        """Plan afresh, or keep earlier mappings if only they fit the pools as they are."""
        layout = self._place(buffers, self.device.allocator.largest)
        if not self._fits(layout):
            for earlier in list(self._precedents):
                if self._fits(earlier) and _holds(earlier.buffers, buffers):
                    return replace(earlier, buffers=tuple(buffers))
        return replace(layout, buffers=tuple(buffers))

    def has_room(self, layout: Layout) -> bool:
        """Whether the pools have held it since they were last built."""
        return (layout.sizes, layout.alignments) in self._fitting

    def lend(self, layout: Layout, loan: Loan, timeout: float | None) -> None:
        """Give the loan a pool that has room for the layout."""
        if not self._lock.call(self._lend, layout, loan):
            self._retry(lambda: self._lend(layout, loan), timeout)

    def wake_a_waiter(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def after_fork(self) -> None:
        self._wakeups = SimpleQueue()
        for loan in self._loans.values():
            if loan.thread != threading.get_ident():
                loan.scope = ended

    def _layouts(self) -> list[Layout]:
        groups = [reference() for reference in list(self._groups)]
        return [group.layout for group in groups if group]

    def _fits(self, layout: Layout) -> bool:
        return _cover([self._built, layout]) == self._built

    def _busy(self) -> list[Loan]:
        return [loan for loan in list(self._loans.values()) if loan.scope()]

    def _retry(self, attempt: Callable[[], bool], timeout: float | None) -> None:
        """Each attempt has the lock, and no wait has."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._lock.call(attempt):
            own = [loan for loan in self._busy() if loan.thread == threading.get_ident()]
            if timeout is None and (len(own) == len(self._pools) or any(x.brief for x in own)):
                raise InvalidState(
                    "This thread holds a pool that it needs, so it would wait forever. "
                    "Release its group first, or give the manager more pools."
                )
            self.device.connection.require_usable()
            if (left := deadline - time.monotonic()) <= 0:
                raise InvalidState(f"All {len(self._pools)} pools stayed busy for {timeout} s.")
            with suppress(Empty):
                self._wakeups.get(timeout=min(left, _RETRY_SECONDS))

    def _lend(self, layout: Layout, loan: Loan) -> bool:
        for pool in self._pools:
            if pool not in self._loans or not self._loans[pool].scope():
                if (layout.sizes, layout.alignments) not in self._fitting:
                    if not self._grow([layout]):
                        return False
                elif self._paused_until and time.monotonic() < self._paused_until:
                    return False
                loan.pool, self._loans[pool] = pool, loan
                return True
        return False

    def _all_idle(self, action: str) -> bool:
        """Programs are worth waiting for. A caller's own acquire may last forever."""
        busy = self._busy()
        if not all(loan.brief for loan in busy):
            raise InvalidState(f"Cannot {action} while a pool is in use.")
        self._paused_until = time.monotonic() + 2 * _RETRY_SECONDS if busy else 0.0
        return not busy

    def _grow(self, layouts: list[Layout]) -> bool:
        """False if it has to wait for programs."""
        if growing := [layout for layout in layouts if not self._fits(layout)]:
            if self.frozen:
                raise InvalidState(
                    f"The manager is frozen at {sum(self._built.sizes):,} bytes a pool, "
                    f"but {self.pool_bytes_with(layouts):,} are needed."
                )
            if not self._all_idle("grow the pools"):
                return False
            self._rebuild(growing)
        if len(self._fitting) > _MOST_FITTING:
            self._fitting.clear()
        self._fitting.update((layout.sizes, layout.alignments) for layout in layouts)
        return True

    def _rebuild(self, growing: list[Layout]) -> None:
        before = self._built
        try:
            self._build(_cover([before, *growing]))
        except OutOfDeviceMemory:
            with suppress(OutOfDeviceMemory):  # then the next acquire tries again
                self._build(before)
            raise
        self._precedents.extend(growing)

    def _build(self, needed: Layout) -> None:
        """The old pools go first, so that the device never holds both."""
        device, allocate = self.device, self.device.allocator.allocate
        self._fitting.clear()
        self._built = _cover([])
        try:
            self._empty_pools()
            for pool in self._pools:
                pool.regions = [
                    Region(device, allocate(size, alignment, "a pool", cached=False), 0, size)
                    for size, alignment in zip(needed.sizes, needed.alignments, strict=True)
                ]
        except BaseException:
            self._empty_pools()
            raise
        self._built = needed

    def _empty_pools(self) -> None:
        for pool in self._pools:
            pool.regions = []


def _cover(layouts: list[Layout]) -> Layout:
    """Groups take turns, so a pool needs their maximum and not their sum."""

    def largest(rows: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
        return tuple(map(max, zip_longest(*rows, fillvalue=0)))

    return Layout(largest(x.sizes for x in layouts), largest(x.alignments for x in layouts), ())


def _holds(slots: Sequence[Buffer], buffers: Sequence[Buffer]) -> bool:
    """Whether the lifetimes are the same, and each buffer fits its counterpart's place."""
    return len(slots) == len(buffers) and all(
        (a.lower, a.upper) == (b.lower, b.upper) and a.size >= b.size and a.alignment >= b.alignment
        for a, b in zip(slots, buffers, strict=True)
    )
