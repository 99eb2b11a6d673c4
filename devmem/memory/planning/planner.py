"""`plan`: greedy placement in several orders."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from devmem.errors import Error, OutOfDeviceMemory
from devmem.memory.planning.buffer import Buffer


class CannotFit(OutOfDeviceMemory):
    """It is proved that no plan fits the capacity."""


class PlanNotFound(Error, TimeoutError):
    """Time ran out before a plan within the capacity was found; one may exist."""


@dataclass(frozen=True)
class Plan:
    """An offset for each buffer, in the order given."""

    buffers: tuple[Buffer, ...] = field(repr=False)
    offsets: tuple[int, ...] = field(repr=False)
    size: int
    lower_bound: int
    optimal: bool


def plan(
    buffers: Iterable[Buffer], *, capacity: int | None = None, time_limit: float = 1.0
) -> Plan:
    """Give each buffer an offset, so that buffers alive together share no byte."""
    given = tuple(buffers)
    if not given:
        return Plan((), (), 0, 0, True)
    spans = np.array([(buffer.lower, buffer.upper) for buffer in given])
    times, ranks = np.unique(spans, return_inverse=True)
    lower, upper = ranks.reshape(-1, 2).T
    sizes = np.array([buffer.size for buffer in given])
    change = np.zeros(len(times), np.int64)
    np.add.at(change, lower, sizes)
    np.add.at(change, upper, -sizes)
    bound = int(max(change.cumsum().max(), sizes.max()))
    order = np.argsort(-sizes, kind="stable").tolist()
    plans = []
    for _ in range(8):
        offsets = np.array([-1 if buffer.offset is None else buffer.offset for buffer in given])
        for index in order:
            if offsets[index] >= 0:
                continue
            met = (offsets >= 0) & (lower < upper[index]) & (upper > lower[index])
            offset, alignment = 0, given[index].alignment
            for start, size in sorted(zip(offsets[met].tolist(), sizes[met].tolist(), strict=True)):
                if offset + given[index].size <= start:
                    break
                offset = max(offset, -(-(start + size) // alignment) * alignment)
            offsets[index] = offset
        tops = offsets + sizes
        plans.append((int(tops.max()), tuple(offsets.tolist())))
        if tops.max() == bound:
            break
        order.sort(key=(tops <= bound).tolist().__getitem__)
    size, best = min(plans)
    if capacity is not None and size > capacity:
        failure = CannotFit if bound > capacity else PlanNotFound
        raise failure(f"No plan within {capacity:,} bytes: the best takes {size:,}.")
    return Plan(given, best, size, bound, size == bound)
