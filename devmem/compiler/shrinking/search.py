"""Chooses which launches run in bands, and in how many, to stay below a peak at the least cost.

It is a shortest path from the first launch to the last, whose edges are banded segments. Finding
a segment's peak takes a simulation, so an edge waits in the queue under a guess at its cost. It is
simulated only when nothing looks cheaper, and a single band from its middle fits.
"""

from __future__ import annotations

import heapq
import weakref
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from functools import cache
from itertools import accumulate, count
from math import inf
from typing import NamedTuple

from devmem.compiler.shrinking import estimates
from devmem.compiler.shrinking.bands import Segment, Share, launches_of, peak_bytes
from devmem.compiler.shrinking.strips import Strips
from devmem.launch.launch import Launch, lifetimes, live_bytes, temporary_bytes
from devmem_shaders.cached import cached_property

SMALL_POOL = 256 << 10
"""Below this, bands save too little to be worth finding unasked."""
_FREE_SLOWDOWN = 0.022
"""The estimated slowdown that bands may cause unasked. Better use of caches makes up for it."""
_STEP = 0.85
_BAND_COUNTS = (2, 3, 4, 5, 7, 10, 14, 20, 28, 40, 56, 80, 128, 180, 270, 512, 1080, 2160)
_MOST_CUTS = 8
_LONGEST_SEGMENT = 1024
_MOST_FITTING = 16
"""A segment reaches at most this far into launches that fit without bands."""
_GUESSED_BANDS = 8
"""About how many bands the guesses at one segment simulate."""
_MOST_SHARES = 40_000
"""How many shares a search may simulate, besides some per launch. It bounds compile time."""


class Banding(NamedTuple):
    launches: range
    bands: int
    peak: int
    microseconds: float


class Choice(NamedTuple):
    bandings: tuple[Banding, ...] = ()
    microseconds: float = 0.0
    """What it adds to a run, by the estimate."""

    @property
    def covered(self) -> int:
        return self.bandings[-1].launches.stop if self.bandings else 0


class _Edge(NamedTuple):
    before: Choice
    launches: range
    bands: int
    failed_at: float = inf
    """The peak of the last attempt at this segment, with fewer bands."""


class _SearchBudget:
    """Cached work is charged too, so that earlier searches cannot change this one's result."""

    def __init__(self, shares: int) -> None:
        self.shares = shares
        self._charged: set[Hashable] = set()

    def charge(self, subject: Hashable, shares: int) -> None:
        if subject not in self._charged:
            self._charged.add(subject)
            self.shares -= shares


class Analyses:
    """Analyses each kind of launch once. Layers repeat, and one program's schedules share most."""

    def __init__(self) -> None:
        self._first: dict[Hashable, Launch] = {}
        self._strips = cache(Strips)
        self._duration, self._overhead = cache(estimates.duration), cache(estimates.overhead)

    def strips(self, launch: Launch) -> Strips:
        return self._strips(self._first_like(launch)).of_like(launch)

    def duration(self, launch: Launch) -> float:
        return self._duration(self._first_like(launch))

    def overhead(self, launch: Launch) -> float:
        return self._overhead(self._first_like(launch))

    def _first_like(self, launch: Launch) -> Launch:
        slots = ((launch.slots.index(slot), slot.role, slot.nbytes) for slot in launch.slots)
        layouts = ((x.shape, x.strides, x.offset, x.dtype) for x in launch.operands)
        key = id(launch.build), *map(tuple, (launch.box, launch.words, slots, layouts))
        return self._first.setdefault(key, launch)


class BandSearch:
    def __init__(self, launches: list[Launch], analyses: Analyses | None = None) -> None:
        self.launches = launches
        self._analyses = analyses = analyses or Analyses()
        self._spans = lifetimes(launches)
        self._live = temporary_bytes(launches)
        self.peak = max(self._live, default=0)
        between = ((x.start + 1, x.stop, slot.nbytes) for slot, x in self._spans.items())
        self._crossing = live_bytes(between, len(launches) + 1)
        """[k]: the bytes that are alive between launch k - 1 and launch k."""
        self.strips = cache(lambda k: analyses.strips(launches[k]))
        # Bound methods would make a cycle, which keeps kernels and weights until a collection.
        this: BandSearch = weakref.proxy(self)
        self._outer_bytes = cache(lambda span: this._count_outer_bytes(span))
        self._segment = cache(lambda span: this._make_segment(span))
        self._rough_peak = cache(lambda span, bands: this._guess_peak(span, bands))
        self._banding = cache(lambda span, bands: this._simulate(span, bands))

    @cached_property
    def microseconds(self) -> float:
        """An estimate of one run without bands."""
        return sum(map(self._analyses.duration, self.launches))

    @cached_property
    def _overheads(self) -> dict[Launch, float]:
        return {launch: self._analyses.overhead(launch) for launch in self.launches}

    def cheapest(self, target: int, budget: float = inf) -> Choice | None:
        """Bandings that cover every launch that is above the target."""
        above = [k for k, live in enumerate(self._live) if live > target]
        overheads = list(self._overheads.values())
        summed = list(accumulate(overheads, initial=0.0))
        least = [x * (live // (target + 1)) for x, live in zip(overheads, self._live, strict=True)]
        least_remaining = list(accumulate(reversed(least), initial=0.0))[::-1]
        queue: list[tuple[float, int, Choice | _Edge]] = [(least_remaining[0], 0, Choice())]
        order, settled = count(1), set[int]()
        effort = _SearchBudget(_MOST_SHARES + 100 * len(self.launches))

        def push(edge: _Edge) -> None:
            span = edge.launches
            guess = (edge.bands - 1) * (summed[span.stop] - summed[span.start])
            cost = edge.before.microseconds + guess + least_remaining[span.stop]
            heapq.heappush(queue, (cost, next(order), edge))

        while queue and queue[0][0] <= budget and effort.shares > 0:
            item = heapq.heappop(queue)[2]
            if isinstance(item, Choice):
                following = bisect_left(above, item.covered)
                if following == len(above):
                    return item
                if item.covered not in settled:
                    settled.add(item.covered)
                    for span in self._candidates(item.covered, above[following], target):
                        push(_Edge(item, span, self._first_count(span, target)))
            elif item.launches.stop not in settled:
                outcome = self._attempt(item, target, effort)
                if isinstance(outcome, Choice):
                    cost = outcome.microseconds + least_remaining[outcome.covered]
                    heapq.heappush(queue, (cost, next(order), outcome))
                elif outcome:
                    push(outcome)
        return None

    def descend(
        self, target: int, step: float = _STEP, floor: int = 0, budget: float = inf
    ) -> Iterator[Choice]:
        """Choices with ever lower peaks."""
        while target >= floor and (found := self.cheapest(target, budget)) is not None:
            yield found
            peak = self.peak_of(found)
            target = min(peak - 1, int(peak * step))

    @cached_property
    def free(self) -> Choice:
        """The choice with the lowest peak that costs no speed."""
        if self.peak * _STEP < SMALL_POOL:
            return Choice()
        *_, best = self.descend(self.peak, _STEP, SMALL_POOL, _FREE_SLOWDOWN * self.microseconds)
        return best

    def peak_of(self, choice: Choice) -> int:
        live = list(self._live)
        for span, _, peak, _ in choice.bandings:
            live[span.start : span.stop] = [peak] * len(span)
        return max(live, default=0)

    def apply(self, choice: Choice) -> list[Launch]:
        launches = list(self.launches)
        for banding in reversed(choice.bandings):
            span = banding.launches
            launches[span.start : span.stop] = launches_of(self.shares(banding))
        return launches

    def shares(self, banding: Banding) -> list[Share]:
        return [*self._segment(banding.launches).shares(banding.bands)]

    def _attempt(self, edge: _Edge, target: int, effort: _SearchBudget) -> Choice | _Edge | None:
        """The longer choice if the edge fits, else the edge with more bands if those might."""
        before, span, bands, failed_at = edge
        effort.charge(span, _GUESSED_BANDS * len(span))
        if self._rough_peak(span, _BAND_COUNTS[-1]) > target:
            return None
        if self._rough_peak(span, bands) <= target:
            banding = self._banding(span, bands)
            effort.charge(banding, min(bands, 64) * len(span))
            if banding.peak <= target:
                spent = before.microseconds + banding.microseconds
                return Choice((*before.bandings, banding), spent)
            # Rounding to whole strips makes the peak fall in steps, so few bands prove little.
            if bands == _BAND_COUNTS[-1] or (bands >= 14 and banding.peak >= failed_at):
                return None
            failed_at = banding.peak
        return _Edge(before, span, self._count_from(span, bands + 1), failed_at)

    def _candidates(self, done: int, first: int, target: int) -> Iterator[range]:
        """Segments around a launch, between cuts that few bytes cross."""
        starts = self._cuts(range(first, done - 1, -1), target)
        for stop in self._cuts(range(first + 1, len(self.launches) + 1), target):
            for start in starts:
                if self._outer_bytes(range(start, stop)) < target:
                    yield range(start, stop)

    def _cuts(self, places: range, target: int) -> list[int]:
        """Keep a further cut if fewer bytes cross it, or it covers more launches above target."""
        cuts: list[int] = []
        narrowest = lately = target
        fitting = 0
        for cut in places[:_LONGEST_SEGMENT]:
            if self._crossing[cut] < (lately if len(cuts) < _MOST_CUTS else narrowest):
                cuts.append(cut)
                lately = self._crossing[cut]
                narrowest = min(narrowest, lately)
            if places.step > 0 and cut < len(self._live) and self._live[cut] > target:
                lately, fitting = target, 0
            elif places.step > 0 and (fitting := fitting + 1) > _MOST_FITTING:
                break
        return cuts

    def _first_count(self, span: range, target: int) -> int:
        """The fewest bands in which the launch with the most live bytes could fit."""
        outer = self._outer_bytes(span)
        most = max(self._live[span.start : span.stop])
        return self._count_from(span, (most - outer) / (target - outer))

    def _count_from(self, span: range, least: float) -> int:
        """The next usual count, or that which gives the fullest launch one strip in each band."""
        own = self.strips(max(span, key=self._live.__getitem__)).count
        usual = next((bands for bands in _BAND_COUNTS if bands >= least), _BAND_COUNTS[-1])
        return own if least <= own < usual else usual

    def _count_outer_bytes(self, span: range) -> int:
        """The temporaries that enter or leave a segment. They are whole all through it."""
        slots = {slot for k in span for slot in self.launches[k].slots if slot in self._spans}
        born = (slot for slot in slots if self._spans[slot].start >= span.start)
        leaving = sum(slot.nbytes for slot in born if self._spans[slot].stop > span.stop)
        return self._crossing[span.start] + leaving

    def _make_segment(self, span: range) -> Segment:
        slots = {slot for k in span for slot in self.launches[k].slots if slot in self._spans}
        inner = {x for x in slots if self._spans[x][0] in span and self._spans[x][-1] in span}
        return Segment([self.strips(k) for k in span], inner)

    def _guess_peak(self, span: range, bands: int) -> int:
        return self._outer_bytes(span) + self._segment(span).midway_bytes(bands)

    def _simulate(self, span: range, bands: int) -> Banding:
        shares = list(self._segment(span).shares(bands))
        cost = sum(
            self._overheads[share.strips.launch] + estimates.halo_copies(share) for share in shares
        )
        cost -= sum(self._overheads[self.launches[k]] for k in span)
        return Banding(span, bands, self._outer_bytes(span) + peak_bytes(shares), cost)
