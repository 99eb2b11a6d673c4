"""Writes a result over an operand that its launch is the last to need."""

from devmem.launch.launch import Launch, lifetimes, with_slots_moved
from devmem.memory.slot import Slot
from devmem_shaders.sizes import same


def write_in_place(launches: list[Launch]) -> list[Launch]:
    spans = lifetimes(launches)
    seen: set[Slot] = set()
    successors: dict[Slot, Slot] = {}
    for step, launch in enumerate(launches):
        for result, operand in launch.overwrites:
            new, old = launch.slots[result], launch.slots[operand]
            dies = old in spans and spans[old][-1] == step and launch.slots.count(old) == 1
            fresh = new not in seen and new.role in ("temporary", "output")
            if dies and fresh and _same_bytes(launch, result, operand):
                successors[old] = new
                seen.add(new)
        seen.update(launch.slots)
    # A chain of overwrites uses its last slot, so one that ends in a result needs no pool.
    places: dict[Slot, tuple[Slot, int]] = {}
    for old, new in reversed(successors.items()):
        places[old] = places.get(new, (new, 0))
    return with_slots_moved(launches, places)


def _same_bytes(launch: Launch, *operands: int) -> bool:
    a, b = (
        (x.shape, x.strides, x.offset, x.dtype.itemsize, launch.slots[k].nbytes)
        for k in operands
        for x in [launch.operands[k]]
    )
    return same(a, b)
