"""Chooses which launches run in bands, and in how many, to stay below a peak at the least cost."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import accumulate
from math import inf, prod
from typing import TYPE_CHECKING, NamedTuple

from devmem.graph.launch import Launch, lifetimes, live_bytes
from devmem.graph.shrinking.bands import Run, Segment, launches_of, peak_bytes
from devmem.graph.shrinking.strips import Strips

if TYPE_CHECKING:
    from devmem.device import Device

_BAND_COUNTS = (2, 3, 4, 5, 7, 10, 14, 20, 28, 40, 56, 80, 128, 256, 512)
_MOST_CUTS = 8
_LONGEST_SEGMENT = 256
# Rough rates in one microsecond. Only the order of the candidates depends on them.
_SERIAL_STATEMENTS = 10_000
_LOCKSTEP_STATEMENTS = 500
_BYTES_PER_UNIT = 40_000


class Banding(NamedTuple):
    launches: range
    bands: int
    peak: int
    microseconds: float


class Choice(NamedTuple):
    bandings: tuple[Banding, ...]
    peak: int
    microseconds: float
    """What it adds to a run, by the estimate."""


class BandSearch:
    def __init__(self, device: Device, launches: list[Launch]) -> None:
        self.launches = launches
        self._target = device.target
        self._spans = lifetimes(launches)
        self._live = live_bytes(launches)
        self.peak = max(self._live, default=0)
        changes = [0] * (len(launches) + 2)
        for slot, steps in self._spans.items():
            changes[steps.start + 1] += slot.nbytes
            changes[steps.stop] -= slot.nbytes
        self._crossing = list(accumulate(changes[:-1]))
        """[k]: the bytes that are alive between launch k - 1 and launch k."""
        self._strips = cache(lambda k: Strips(launches[k]))
        self._segment = cache(self._make_segment)
        self._banding = cache(self._simulate)

    @cached_property
    def microseconds(self) -> float:
        """An estimate of one run without bands."""
        target = self._target
        at_once = target.units * (1 if target.serial else 8 if target.emulated else 512)
        waves = (-(-prod(map(len, launch.box)) // at_once) for launch in self.launches)
        return sum(n * self._position_time(x) for n, x in zip(waves, self.launches, strict=True))

    def cheapest(self, target: int, budget: float = inf) -> Choice | None:
        """Cover every launch that is above the target, from the first on."""
        above = [k for k, live in enumerate(self._live) if live > target]
        # For each launch up to which all is covered: the cheapest way to get there.
        reached = {0: Choice((), 0, 0.0)}
        complete: Choice | None = None
        while reached:
            done = min(reached)
            so_far = reached.pop(done)
            following = bisect_left(above, done)
            if following == len(above):
                if so_far.microseconds <= budget:
                    complete, budget = so_far, so_far.microseconds
                continue
            for span in self._candidates(done, above[following], target):
                allowed = min(
                    budget, reached[span.stop].microseconds if span.stop in reached else inf
                )
                if banding := self._fewest_bands(span, target, allowed - so_far.microseconds):
                    cost = so_far.microseconds + banding.microseconds
                    reached[span.stop] = Choice((*so_far.bandings, banding), 0, cost)
        if complete is None:
            return None
        live = list(self._live)
        for banding in complete.bandings:
            live[banding.launches.start : banding.launches.stop] = [banding.peak] * len(
                banding.launches
            )
        return complete._replace(peak=max(live, default=0))

    def apply(self, choice: Choice) -> list[Launch]:
        launches = list(self.launches)
        for span, bands, _, _ in reversed(choice.bandings):
            launches[span.start : span.stop] = launches_of([*self._segment(span).runs(bands)])
        return launches

    def _candidates(self, done: int, first: int, target: int) -> Iterator[range]:
        """Segments around a launch, between cuts that few bytes cross."""
        starts = self._cuts(range(first, done - 1, -1), target)
        for stop in self._cuts(range(first + 1, len(self.launches) + 1), target):
            for start in starts:
                if self._outer_bytes(range(start, stop)) < target:
                    yield range(start, stop)

    def _cuts(self, places: range, target: int) -> list[int]:
        """A further cut is worthwhile if it is narrower, or covers more that is above target."""
        cuts: list[int] = []
        narrowest = lately = target
        for cut in places[:_LONGEST_SEGMENT]:
            if self._crossing[cut] < (lately if len(cuts) < _MOST_CUTS else narrowest):
                cuts.append(cut)
                lately = self._crossing[cut]
                narrowest = min(narrowest, lately)
            if places.step > 0 and cut < len(self._live) and self._live[cut] > target:
                lately = target
        return cuts

    def _fewest_bands(self, span: range, target: int, budget: float) -> Banding | None:
        outer = self._outer_bytes(span)
        # The parts of the widest launch alone rule out small counts.
        least = (max(self._live[span.start : span.stop]) - outer) / (target - outer)
        previous = None
        for bands in _BAND_COUNTS[min(bisect_left(_BAND_COUNTS, least), len(_BAND_COUNTS) - 1) :]:
            if (bands - 1) * len(span) * self._target.launch_microseconds > budget:
                return None
            banding = self._banding(span, bands)
            if banding.microseconds > budget:
                return None
            if banding.peak <= target:
                return banding
            if previous and bands > 5 and banding.peak >= previous.peak:
                return None
            previous = banding
        return None

    def _outer_bytes(self, span: range) -> int:
        """The temporaries that enter or leave a segment. They are whole all through it."""
        slots = {slot for k in span for slot in self.launches[k].slots if slot in self._spans}
        born = (slot for slot in slots if self._spans[slot].start >= span.start)
        leaving = sum(slot.nbytes for slot in born if self._spans[slot].stop > span.stop)
        return self._crossing[span.start] + leaving

    def _make_segment(self, span: range) -> Segment:
        spans = {
            s: self._spans[s] for k in span for s in self.launches[k].slots if s in self._spans
        }
        inner = {slot for slot, steps in spans.items() if steps[0] in span and steps[-1] in span}
        return Segment([self._strips(k) for k in span], inner)

    def _simulate(self, span: range, bands: int) -> Banding:
        runs = list(self._segment(span).runs(bands))
        whole = sum(self._overhead(self.launches[k]) for k in span)
        cost = sum(map(self._run_overhead, runs)) - whole
        return Banding(span, bands, self._outer_bytes(span) + peak_bytes(runs), cost)

    def _run_overhead(self, run: Run) -> float:
        carried = [len(part) for part in run.closes.values() if part]
        copies = 2 * (len(carried) * self._target.launch_microseconds + self._moving(sum(carried)))
        return self._overhead(run.strips.launch) + copies

    def _overhead(self, launch: Launch) -> float:
        """Starting it, reading its weights, and units that idle while its last positions run."""
        weights = sum(slot.nbytes for slot in launch.slots if slot.role == "constant")
        idle = self._position_time(launch) / 2 * (1 - 1 / self._target.units)
        return self._target.launch_microseconds + self._moving(weights) + idle

    def _moving(self, nbytes: int) -> float:
        return nbytes / (_BYTES_PER_UNIT * self._target.units)

    def _position_time(self, launch: Launch) -> float:
        serial = self._target.serial
        return launch.effort.statements / (_SERIAL_STATEMENTS if serial else _LOCKSTEP_STATEMENTS)
