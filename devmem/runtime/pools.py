"""Hands the lifetimes of an executable's temporaries to memory groups."""

from __future__ import annotations

from collections.abc import Callable
from operator import lt
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from devmem.memory.group import MemoryGroup
from devmem.memory.lifetimes import Layout
from devmem.memory.manager import MemoryManager
from devmem.memory.region import Region
from devmem.memory.slot import Slot
from devmem.runtime.arithmetic import Values, value_of
from devmem.runtime.executable import Place, PoolPlan

if TYPE_CHECKING:
    from devmem.runtime.streaming.streamer import Streamer

T = TypeVar("T")
R = TypeVar("R")


class Managers(NamedTuple):
    """Where a program's temporaries go. Usually both kinds share one manager, and one plan."""

    transitions: MemoryManager
    """For what one operator hands to another."""
    scratch: MemoryManager
    streamer: Streamer | None = None
    """Under a `total_limit`, it holds the weights."""

    @property
    def distinct(self) -> list[MemoryManager]:
        """In an order that all programs agree on, so that acquiring both cannot deadlock."""
        return sorted({self.transitions, self.scratch}, key=lambda manager: manager.number)

    def of(self, slot: Slot) -> MemoryManager:
        return self.transitions if slot.transition else self.scratch

    @property
    def frozen(self) -> bool:
        return self.transitions.frozen or self.scratch.frozen

    @property
    def built_bytes(self) -> int:
        return sum(manager.pool_bytes_with([]) for manager in self.distinct)


class Pools:
    """A group for each manager. The managers learn of them only through `register`."""

    def __init__(self, lifetimes: dict[Slot, range], managers: Managers) -> None:
        self.lifetimes, self.managers = lifetimes, managers
        groups = {
            x: MemoryGroup(x) for x in dict.fromkeys([managers.transitions, managers.scratch])
        }
        self.groups = list(groups.values())
        self.regions: dict[Slot, Region] = {}
        self.members: dict[MemoryGroup, list[Slot]] = {group: [] for group in self.groups}
        events = [(steps[0], False, slot) for slot, steps in lifetimes.items()]
        events += [(steps[-1], True, slot) for slot, steps in lifetimes.items()]
        for _, ends, slot in sorted(events, key=lambda event: event[:2]):
            group = groups[managers.of(slot)]
            if ends:
                group.end(self.regions[slot])
            else:
                self.regions[slot] = group.manage_bytes(slot.nbytes, name=slot.name)
                self.members[group].append(slot)
        self.needed = [groups[x] for x in managers.distinct if self.members[groups[x]]]

    @classmethod
    def of(cls, plan: PoolPlan, managers: Managers, values: Values = ()) -> Pools:
        """Room for what was planned. It has no `regions`: the plan says where temporaries lie."""
        pools = cls({}, managers)
        sizes, alignments = plan.sizes, plan.alignments
        if len(sizes) != len(pools.groups):
            sizes, alignments = (sum(sizes, ()),), (sum(alignments, ()),)
        for group, own, aligned in zip(pools.groups, sizes, alignments, strict=False):
            group.layout = Layout(tuple([value_of(size, values) for size in own]), aligned, ())
            if own:
                pools.needed.append(group)
                group.manager.register(group)
        pools.needed.sort(key=lambda group: group.manager.number)
        return pools

    def have_room(self, plan: PoolPlan, values: Values) -> bool:
        """Whether they are allocated, and are also enough for their plan at these values."""
        needed = iter([value_of(size, values) for sizes in plan.sizes for size in sizes])
        for group in self.groups:
            if any(map(lt, (layout := group.layout).sizes, needed)):
                return False
            if layout.sizes and not group.manager.has_room(layout):
                return False
        return True

    @property
    def plan(self) -> PoolPlan:
        places, layouts, first = {}, [group.layout for group in self.groups], 0
        for slots, layout in zip(self.members.values(), layouts, strict=True):
            for slot, (region, offset) in zip(slots, layout.places, strict=True):
                places[slot] = Place(first + region, offset)
            first += len(layout.sizes)
        sizes, alignments = (x.sizes for x in layouts), (x.alignments for x in layouts)
        return PoolPlan(self.lifetimes, places, (*sizes,), (*alignments,))

    @property
    def pool_bytes(self) -> int:
        return sum(sum(group.layout.sizes) for group in self.groups)

    @property
    def grown_bytes(self) -> int:
        """What the managers' pools would take with room for these too."""
        return sum(group.manager.pool_bytes_with([group.layout]) for group in self.groups)

    def register(self) -> None:
        for group in self.groups:
            group.manager.register(group)

    def holding(self, work: Callable[[T, list[Region]], R], inputs: T) -> R:
        """Call `work` with the plan's regions, while the temporaries are bound to them."""
        running = [True]
        pools: list[Region] = []
        try:
            for group in self.needed:
                pool = group.borrow(running.__len__, None, True)
                regions = pool.regions[: len(group.layout.sizes)]
                pools = regions + pools if group is self.groups[0] else pools + regions
            results = work(inputs, pools)
            running.clear()
        except BaseException:  # unlike `finally`, it also covers the line above
            running.clear()
            raise
        for group in self.needed:
            group.manager.wake_a_waiter()
        return results
