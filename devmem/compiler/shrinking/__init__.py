"""Passes that change what is alive at once, so that a pool can go below a planner's bound."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice, pairwise
from math import inf
from operator import itemgetter
from typing import NamedTuple

from devmem.compiler.shrinking.in_place import write_in_place
from devmem.compiler.shrinking.order import order_for_memory
from devmem.compiler.shrinking.search import SMALL_POOL, Analyses, BandSearch, Choice
from devmem.compiler.shrinking.total import fit_total
from devmem.errors import LimitTooSmall
from devmem.launch.launch import temporary_bytes
from devmem.launch.schedule import Request, Schedule
from devmem.runtime.pools import Managers, Pools

_LARGE_SCRATCH = 4 << 20
"""Only scratch below this size may lift a pool above the bound, as a GPU's split sums do."""
_HALVING_SLOWDOWN = 0.07
"""The estimated slowdown that half the bound may cost unasked. It measures 1 to 2%."""
_FINE_STEP = 0.97
_MOST_PLANS = 4
_ROOMS = (4, 2, 1, 1 / 2, 1 / 4, 0)
"""An operator's room for scratch, in multiples of the limit. Above 1, bands must divide it."""
_MOST_TRIALS = 10
"""Searches that may be spent on giving scratch back to some operators."""
_LEAST_GAIN = 0.01

_Lower = Callable[[float, frozenset[Request]], Schedule]
_Measure = Callable[[Schedule], int]
"""The bytes of a schedule's pools."""


def fit(
    lower: _Lower,
    managers: Managers,
    limit: int | None,
    *,
    bound: int,
    keep_pools: bool,
) -> Schedule:
    """The schedule with as small a pool as costs no speed, or the fastest within `limit`.

    `lower` gives the program's schedule for a given room for each operator's scratch, and the
    exceptions to it. `bound` is what the graph as written holds at once. With `keep_pools`, a
    schedule that fits the pools as they are comes first.
    """
    device, built = managers.transitions.device, managers.built_bytes

    def measure(schedule: Schedule, *, grown: bool = False) -> int:
        if any(slot.nbytes > device.allocator.largest for slot in schedule.lifetimes()):
            return max(temporary_bytes(schedule.launches))
        pools = Pools(schedule.lifetimes(), managers)
        return pools.grown_bytes if grown else pools.pool_bytes

    @cache
    def within(limit: int | None) -> Schedule:
        if keep_pools and built and (limit is None or built <= limit):
            with suppress(LimitTooSmall):
                return _fit(lower, partial(measure, grown=True), built, bound)
        return _fit(lower, measure, limit, bound)

    streamer = managers.streamer
    return fit_total(within, managers, limit, streamer.limit) if streamer else within(limit)


def _fit(lower: _Lower, measure: _Measure, limit: int | None, bound: int) -> Schedule:
    fastest = _Variant(lower, measure)
    schedule = fastest.apply(fastest.free)
    much_scratch = schedule.most_scratch > max(bound, _LARGE_SCRATCH)
    if much_scratch and (limit is None or limit > bound) and measure(schedule) > bound:
        with suppress(LimitTooSmall):
            return _fastest_within(bound, fastest)
    if limit is not None and measure(schedule) > limit:
        return _fastest_within(limit, fastest)
    halved = fastest.halved(bound)
    return halved.schedule if halved and halved.pool_bytes < measure(schedule) else schedule


def _fastest_within(limit: int, fastest: _Variant) -> Schedule:
    best: _Option | None = None
    for variant in _with_less_scratch(fastest.for_bands(limit), limit):
        budget = best.microseconds - variant.microseconds if best else inf
        if option := variant.within(limit, budget):
            best = option
        elif best:
            break
    if best:
        return _with_scratch_given_back(best, limit).schedule
    smallest = min((each.smallest() for each in dict.fromkeys([fastest, variant])), key=_size)
    if smallest.pool_bytes > limit:
        raise LimitTooSmall(limit, smallest.pool_bytes)
    return smallest.schedule


def _with_less_scratch(variant: _Variant, limit: int) -> Iterator[_Variant]:
    """Yield schedules with less and less scratch."""
    yield variant
    for room in _ROOMS:
        if scratch := variant.schedule.most_scratch:
            variant = variant.with_room(min(0.95 * scratch, room * limit))
            yield variant


def _with_scratch_given_back(best: _Option, limit: int) -> _Option:
    """Try requests of about one size together, such as those of one stage, then their halves."""
    by_size = groupby(sorted(best.schedule.refused, key=itemgetter(1)), lambda x: x[1].bit_length())
    pending, trials = deque([*requests] for _, requests in by_size), 0
    while pending and trials < _MOST_TRIALS:
        if not (requests := [x for x in pending.popleft() if x in best.schedule.refused]):
            continue
        variant = best.variant.granting(requests)
        if best.variant.microseconds - variant.microseconds < _LEAST_GAIN * best.microseconds:
            continue
        trials += 1
        if option := variant.within(limit, best.microseconds - variant.microseconds):
            best = option
        elif half := len(requests) // 2:
            pending += requests[half:], requests[:half]
    return best


class _Option(NamedTuple):
    variant: _Variant
    schedule: Schedule
    pool_bytes: int
    microseconds: float


def _size(option: _Option) -> int:
    return option.pool_bytes


class _Variant:
    """One choice of algorithms, and the ways to run it in bands."""

    def __init__(
        self,
        lower: _Lower,
        measure: _Measure,
        room: float = inf,
        granted: frozenset[Request] = frozenset(),
        analyses: Analyses | None = None,
    ) -> None:
        self._lower, self._measure, self._room, self._granted = lower, measure, room, granted
        schedule = lower(room, granted)
        launches = write_in_place(order_for_memory(schedule.launches))
        self.schedule = replace(schedule, launches=launches)
        self._analyses = analyses or Analyses()
        self._search = BandSearch(launches, self._analyses)

    def with_room(self, room: float) -> _Variant:
        return _Variant(self._lower, self._measure, room, self._granted, self._analyses)

    def for_bands(self, limit: int) -> _Variant:
        """With the form for bands in each operator that exceeds the limit, and in the next one."""
        pairs = pairwise([("", 0), *self.schedule.for_bands])
        requests = [own for before, own in pairs if max(before[1], own[1]) > limit]
        return self.granting(requests) if requests else self

    def granting(self, requests: list[Request]) -> _Variant:
        granted = self._granted.union(requests)
        return _Variant(self._lower, self._measure, self._room, granted, self._analyses)

    @property
    def microseconds(self) -> float:
        return self._search.microseconds

    @property
    def free(self) -> Choice:
        return self._search.free

    def halved(self, bound: int) -> _Option | None:
        """Where free bands stay well above half the bound, operators' forms for bands may not."""
        half = max(bound // 2, SMALL_POOL)
        if self._search.peak_of(self.free) * _FINE_STEP <= half:
            return None
        variant, most = self.for_bands(half), (1 + _HALVING_SLOWDOWN) * self.microseconds
        return None if variant is self else variant.within(half, most - variant.microseconds)

    def within(self, limit: int, budget: float = inf) -> _Option | None:
        """A plan has gaps, so a peak below the limit may not be enough."""
        choices = islice(self._search.descend(limit, _FINE_STEP, 0, budget), _MOST_PLANS)
        options = map(self._option, choices)
        return next((option for option in options if option.pool_bytes <= limit), None)

    def smallest(self) -> _Option:
        """The smallest pool found. It does not depend on the limit, so an error can quote it."""
        *_, coarse = self._search.descend(self._search.peak)
        *_, fine = coarse, *self._search.descend(int(self._search.peak_of(coarse) * 0.93), 0.93)
        return min(map(self._option, dict.fromkeys([coarse, fine, self.free])), key=_size)

    def apply(self, choice: Choice) -> Schedule:
        return replace(self.schedule, launches=self._search.apply(choice))

    def _option(self, choice: Choice) -> _Option:
        schedule = self.apply(choice)
        time = self._search.microseconds + choice.microseconds
        return _Option(self, schedule, self._measure(schedule), time)
