"""Passes that change what is alive at once, so that a pool can go below a planner's bound."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from devmem.device import Device
from devmem.errors import LimitTooSmall
from devmem.graph.launch import live_bytes
from devmem.graph.pooling import Managers, Temporaries
from devmem.graph.schedule import Schedule
from devmem.graph.shrinking.in_place import write_in_place
from devmem.graph.shrinking.order import order_for_memory
from devmem.graph.shrinking.search import BandSearch, Choice

_SMALL_POOL = 256 << 10
"""Below this, bands save too little to be worth finding unasked."""
_FREE_SLOWDOWN = 0.02
"""What bands may cost by the estimate. Their better use of caches wins at least this back."""
_STEP = 0.85
_FINE_STEP = 0.98

_Measure = Callable[[Schedule], int]
"""The bytes of a schedule's pools."""


def fit(
    lower: Callable[[int], Schedule], managers: Managers, limit: int | None, *, keep_pools: bool
) -> Schedule:
    """The schedule with as small a pool as costs no speed, or the fastest within `limit`.

    `lower` gives the program's schedule at a level of thrift. With `keep_pools`, one that fits
    the pools as they are comes first.
    """
    device, built = managers.transitions.device, managers.built_bytes

    def measure(schedule: Schedule, *, grown: bool = False) -> int:
        if any(slot.nbytes > device.allocator.largest for slot in schedule.lifetimes()):
            return max(live_bytes(schedule.launches))
        temporaries = Temporaries(schedule.launches, managers)
        return temporaries.grown_bytes if grown else temporaries.pool_bytes

    if keep_pools and built and (limit is None or built <= limit):
        with suppress(LimitTooSmall):
            return _fit(lower, device, partial(measure, grown=True), built)
    return _fit(lower, device, measure, limit)


def _fit(
    lower: Callable[[int], Schedule], device: Device, measure: _Measure, limit: int | None
) -> Schedule:
    fastest = _Variant(lower(0), device, measure)
    schedule = fastest.for_free()
    if limit is None or measure(schedule) <= limit:
        return schedule
    variants = [fastest]
    for thrift in (1, 2):
        leaner = lower(thrift)
        if leaner.unshared_bytes != variants[-1].schedule.unshared_bytes:
            variants.append(_Variant(leaner, device, measure))
    fitting = [
        next((x for x in variant.descend(limit, _FINE_STEP) if x.pool_bytes <= limit), None)
        for variant in variants
    ]
    if any(fitting):
        return min(filter(None, fitting), key=lambda option: option.microseconds).schedule
    # This descent is the same for every limit, so the figure in the error is one that works.
    options = (x for variant in variants for x in variant.descend(variant.search.peak, _STEP))
    smallest = min(options, key=lambda option: option.pool_bytes)
    if smallest.pool_bytes > limit:
        raise LimitTooSmall(limit, smallest.pool_bytes)
    return smallest.schedule


class _Option(NamedTuple):
    schedule: Schedule
    pool_bytes: int
    microseconds: float


class _Variant:
    """One choice of algorithms, and the ways to run it in bands."""

    def __init__(self, schedule: Schedule, device: Device, measure: _Measure) -> None:
        launches = write_in_place(order_for_memory(schedule.launches))
        self.schedule = replace(schedule, launches=launches)
        self.search = BandSearch(device, launches)
        self._measure = measure

    def for_free(self) -> Schedule:
        best, peak = None, self.search.peak
        while peak * _STEP >= _SMALL_POOL:
            budget = _FREE_SLOWDOWN * self.search.microseconds
            found = self.search.cheapest(int(peak * _STEP), budget)
            if found is None:
                break
            best, peak = found, found.peak
        return self.schedule if best is None else self._apply(best)

    def descend(self, target: int, step: float) -> Iterator[_Option]:
        """Options with ever lower peaks. A plan has gaps, so a pool may exceed its peak."""
        while target >= 0 and (found := self.search.cheapest(target)):
            schedule = self._apply(found)
            time = self.search.microseconds + found.microseconds
            yield _Option(schedule, self._measure(schedule), time)
            target = min(found.peak - 1, int(found.peak * step))

    def _apply(self, choice: Choice) -> Schedule:
        return replace(self.schedule, launches=self.search.apply(choice))
