"""Hands the lifetimes of a schedule's temporaries to a memory group."""

from collections import defaultdict
from collections.abc import Sequence

from devmem.graph.launch import Launch, Slot, lifetimes
from devmem.memory.group import MemoryGroup
from devmem.tensor import Tensor


def manage_temporaries(launches: Sequence[Launch], group: MemoryGroup) -> dict[Slot, Tensor]:
    starting, ending = defaultdict(list), defaultdict(list)
    for slot, steps in lifetimes(launches).items():
        starting[steps[0]].append(slot)
        ending[steps[-1]].append(slot)
    managed = {}
    for step in range(len(launches)):
        for slot in starting[step]:
            # As words, so that the limit on a tensor's elements is not one on its bytes.
            managed[slot] = group.manage(-(-slot.nbytes // 8), "uint64", name=slot.name)
        for slot in ending[step]:
            group.end(managed[slot])
    return managed
