"""Passes that change what is alive at once, so that a pool can be smaller than a planner's bound."""

from dataclasses import replace

from devmem.errors import OutOfDeviceMemory
from devmem.graph.launch import Launch, live_bytes
from devmem.graph.pooling import manage_temporaries
from devmem.graph.schedule import Schedule
from devmem.graph.shrinking.in_place import write_in_place
from devmem.graph.shrinking.order import order_for_memory
from devmem.graph.shrinking.search import BandSearch
from devmem.memory.group import MemoryGroup
from devmem.memory.manager import MemoryManager

_SMALL_POOL = 256 << 10
"""Below this, bands save too little to be worth finding unasked."""
_FREE_SLOWDOWN = 0.02
"""What bands may cost by the estimate. Their better use of caches wins at least this back."""
_STEP = 0.8


class LimitTooSmall(OutOfDeviceMemory):
    """No schedule fits `memory_limit`."""

    def __init__(self, limit: int, smallest: int) -> None:
        super().__init__(limit, smallest)
        self.limit, self.smallest = limit, smallest

    def __str__(self) -> str:
        return (
            f"The program does not fit a memory_limit of {self.limit:,} bytes. "
            f"The smallest limit that works is {self.smallest:,}."
        )


def fit(schedule: Schedule, manager: MemoryManager, limit: int | None) -> Schedule:
    """The schedule with as small a pool as costs no speed, or the fastest within `limit`."""
    launches = write_in_place(order_for_memory(schedule.launches))
    search = BandSearch(manager.device, launches)
    launches = _for_free(search)
    if limit is not None and _pool_bytes(launches, manager) > limit:
        launches = _within(limit, search, manager)
    return replace(schedule, launches=launches)


def _for_free(search: BandSearch) -> list[Launch]:
    best, budget = None, _FREE_SLOWDOWN * search.microseconds
    target = int(search.peak * _STEP)
    while target >= _SMALL_POOL and (found := search.cheapest(target, budget)):
        best, target = found, int(found.peak * _STEP)
    return search.launches if best is None else search.apply(best)


def _within(limit: int, search: BandSearch, manager: MemoryManager) -> list[Launch]:
    """Try ever lower peaks, since a plan has gaps. All limits try the same lowest ones."""
    smallest = _pool_bytes(search.launches, manager)
    if smallest <= limit:
        return search.launches
    for first in (limit, search.peak):
        target = first
        while found := search.cheapest(target):
            launches = search.apply(found)
            size = _pool_bytes(launches, manager)
            if size <= limit:
                return launches
            if first == search.peak:
                smallest = min(smallest, size)
            target = min(found.peak - 1, int(found.peak * (0.97 if first == limit else 0.9)))
    raise LimitTooSmall(limit, smallest)


def _pool_bytes(launches: list[Launch], manager: MemoryManager) -> int:
    """As this manager would place them."""
    if max(live_bytes(launches), default=0) > manager.device.limits.memory:
        return max(live_bytes(launches))
    group = MemoryGroup(manager)
    manage_temporaries(launches, group)
    return sum(group.layout.sizes)
