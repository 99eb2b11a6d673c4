"""A memory manager: a lifetime manager, and the pools that its groups take turns in."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING

from devmem.errors import InvalidArgument, InvalidState
from devmem.memory.group import MemoryGroup
from devmem.memory.lifetimes import LIFETIME_MANAGERS, Layout
from devmem.region import Region, whole_number

if TYPE_CHECKING:
    from devmem.device import Device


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
        self.place = LIFETIME_MANAGERS[lifetimes]
        self._count = pools
        self._groups: weakref.WeakSet[MemoryGroup] = weakref.WeakSet()
        self._built = _cover([])
        self._idle = [Pool([]) for _ in range(pools)]
        self._frozen = False
        self._changed = threading.Condition()

    def group(self) -> MemoryGroup:
        group = MemoryGroup(self)
        with self._changed:
            self._groups.add(group)
        return group

    @property
    def pool_bytes(self) -> int:
        """The size of one pool, once it is populated for every group."""
        return sum(self._needed().sizes)

    def populate(self) -> None:
        """Allocate the pools now, for all groups. Otherwise an acquire does it, for its own."""
        with self._changed:
            self._grow(self._needed())

    def freeze(self) -> None:
        """Populate, and from now on refuse groups that do not fit."""
        self.populate()
        self._frozen = True

    def close(self) -> None:
        """Free the pools. A later acquire populates them again."""
        with self._changed:
            self._require_idle("close the manager")
            self._built, self._idle = _cover([]), [Pool([]) for _ in range(self._count)]

    def lend(self, layout: Layout, timeout: float | None) -> Pool:
        with self._changed:
            if not self._idle and not self._changed.wait_for(lambda: self._idle, timeout):
                raise InvalidState(f"All {self._count} pools stayed busy for {timeout} s.")
            self._grow(layout)
            return self._idle.pop()

    def take_back(self, pool: Pool) -> None:
        with self._changed:
            self._idle.append(pool)
            self._changed.notify()

    def _needed(self) -> Layout:
        return _cover([self._built, *(group.layout for group in self._groups)])

    def _grow(self, layout: Layout) -> None:
        needed = _cover([self._built, layout])
        if needed == self._built:
            return
        if self._frozen:
            raise InvalidState(
                f"The manager is frozen at {sum(self._built.sizes):,} bytes a pool, "
                f"but {sum(needed.sizes):,} are needed."
            )
        self._require_idle("grow the pools")
        self._idle = [self._allocate(needed) for _ in range(self._count)]
        self._built = needed

    def _allocate(self, layout: Layout) -> Pool:
        allocate = self.device.allocator.allocate
        return Pool([
            Region(self.device, allocate(size, alignment, "a pool", cached=False), 0, size)
            for size, alignment in zip(layout.sizes, layout.alignments, strict=True)
        ])  # fmt: skip

    def _require_idle(self, action: str) -> None:
        if len(self._idle) < self._count:
            raise InvalidState(f"Cannot {action} while a pool is in use.")


def _cover(layouts: list[Layout]) -> Layout:
    """Groups take turns, so a pool needs their maximum and not their sum."""

    def largest(rows: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
        return tuple(map(max, zip_longest(*rows, fillvalue=0)))

    return Layout(largest(x.sizes for x in layouts), largest(x.alignments for x in layouts), ())
