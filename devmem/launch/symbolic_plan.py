"""Plans a pool for sizes that vary: it keeps which temporary lies below which."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from devmem.launch.numbering import Numbering
from devmem.memory.planning import Buffer
from devmem.memory.slot import Slot
from devmem.runtime.executable import Place, PoolPlan
from devmem.runtime.pools import Managers
from devmem_shaders.sizes import larger, round_up


def plan_in_order(
    lifetimes: dict[Slot, range],
    managers: Managers,
    numbering: Numbering,
    typical: Callable[[int], int],
) -> PoolPlan:
    """The order is the planner's at `typical` sizes. Its offsets are right at all sizes."""
    allocator = managers.transitions.device.allocator
    places: dict[Slot, Place] = {}
    sizes: list[tuple[int, ...]] = []
    alignments = []
    for manager in dict.fromkeys([managers.transitions, managers.scratch]):
        slots = [slot for slot in lifetimes if managers.of(slot) is manager]
        planned = (min(allocator.padded(typical(x.nbytes)), allocator.largest) for x in slots)
        buffers = [
            Buffer(lifetimes[slot].start, lifetimes[slot].stop, nbytes, allocator.granule)
            for slot, nbytes in zip(slots, planned, strict=True)
        ]
        layout, first, heights = manager.place(buffers), sum(map(len, sizes)), []
        ordered = sorted(zip(layout.places, slots, strict=True), key=lambda pair: pair[0])
        for region in range(len(layout.sizes)):
            members = {slot: lifetimes[slot] for (k, _), slot in ordered if k == region}
            offsets, height = _stacked(members, numbering, allocator.granule)
            places |= {slot: Place(first + region, offset) for slot, offset in offsets.items()}
            numbering.limit(height, allocator.largest, "the pool fits one allocation")
            heights.append(height)
        sizes.append(tuple(heights))
        alignments.append(layout.alignments)
    return PoolPlan(lifetimes, places, tuple(sizes), tuple(alignments))


def _stacked(
    lifetimes: dict[Slot, range], numbering: Numbering, granule: int
) -> tuple[dict[Slot, Any], Any]:
    """Each lies on the earlier ones that are alive with it. Also gives the height of all."""
    skyline: dict[int, Any] = {}
    offsets = {}

    def highest(ends: Any) -> Any:
        return reduce(lambda a, b: numbering.apply("max", a, b), dict.fromkeys(ends) or [0])

    for slot, steps in lifetimes.items():
        offsets[slot] = highest(skyline[step] for step in steps if step in skyline)
        padded = round_up(larger(slot.nbytes, 1), granule)
        end = numbering.apply("+", offsets[slot], numbering.number(padded))
        skyline.update(dict.fromkeys(steps, end))
    return offsets, highest(skyline.values())
