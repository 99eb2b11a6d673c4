"""Bands whose boundaries are sizes, so that one executable has a small pool at every shape.

The search runs at the examples, and sets the pace. Each launch then goes as far as the later ones
need at the sizes of a call. A small input ends in the first bands, and leaves the others empty.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, islice
from math import inf
from typing import cast

from devmem.compiler.shrinking.bands import LINE, Share, conflicts, copy_halo
from devmem.compiler.shrinking.search import Analyses, BandSearch, Choice
from devmem.compiler.shrinking.symbolic_strips import ExampleStrips, Reach, SymbolicStrips
from devmem.launch.launch import HALO, Launch, with_a_position
from devmem.launch.schedule import Schedule, ScheduleBuilder
from devmem.launch.size_map import at_examples
from devmem.memory.slot import Slot
from devmem.runtime.pools import Managers, Pools
from devmem_shaders.sizes import ceil_divide, example, larger, same, smaller, standalone

_FINE_STEP = 0.9
_MOST_PLANS = 6
_HEADROOM_SLOWDOWN = 0.08
_SMALLEST_PACE = 0.7
"""Small inputs fill bands only so far, since their temporaries fit together less well."""
_SMALLER_INPUTS = 2
"""A band costs inputs of half the example's size as much, which is twice their share."""
_NEW_SHAPE_MICROSECONDS = 2.0
"""What a launch's share of a band adds to the arithmetic for a new shape."""


class _AtExamples(Analyses):
    def __init__(self, symbolic: dict[Launch, Launch]) -> None:
        super().__init__()
        self._symbolic = symbolic

    def strips(self, launch: Launch) -> ExampleStrips:
        return ExampleStrips(SymbolicStrips(self._symbolic[launch]), launch)

    def duration(self, launch: Launch) -> float:
        """A kernel for every size has a branch for each length of a tile, and takes one."""
        taken = launch.build.module.analysis.statements(launch.box, launch.words)
        return super().duration(launch) * min(taken / max(launch.effort.statements, 1), 1)

    def overhead(self, launch: Launch) -> float:
        return _SMALLER_INPUTS * super().overhead(launch) + _NEW_SHAPE_MICROSECONDS


def in_bands(schedule: Schedule, managers: Managers, limits: Sequence[int]) -> Schedule | None:
    """With as small a pool as costs no speed, and within the first of `limits` that bands reach.

    Without limits, any pool will do. The last limit may cost any time.
    """
    plain = [*map(with_a_position, at_examples(schedule.launches))]
    search = BandSearch(plain, _AtExamples(dict(zip(plain, schedule.launches, strict=True))))
    if not limits:
        return _applied(schedule, search, search.free)
    for limit in limits:
        budget = inf if limit == limits[-1] else _HEADROOM_SLOWDOWN * search.microseconds
        choices = islice(search.descend(limit, _FINE_STEP, 0, budget), _MOST_PLANS)
        for choice in chain([search.free] * (search.peak_of(search.free) <= limit), choices):
            banded = _applied(schedule, search, choice)
            if _pool_bytes(at_examples(banded.lifetimes()), managers) <= limit:
                return banded
    return None


def _pool_bytes(spans: dict[Slot, range], managers: Managers) -> float:
    largest = managers.transitions.device.allocator.largest
    return inf if any(x.nbytes > largest for x in spans) else Pools(spans, managers).pool_bytes


def _applied(schedule: Schedule, search: BandSearch, choice: Choice) -> Schedule:
    launches, limits, spans = [*schedule.launches], [], schedule.lifetimes()
    for banding in reversed(choice.bandings):
        span = banding.launches
        strips = [cast(ExampleStrips, search.strips(k)) for k in span]
        inner = [x for x, alive in spans.items() if alive[0] in span and alive[-1] in span]
        boundaries = _boundaries(search.shares(banding), strips)
        launches[span.start : span.stop] = _Segment(strips, inner).launches(boundaries)
        limits += [limit for each in strips for limit in each.symbolic.limits]
    return replace(schedule, launches=launches, limits=limits)


def _boundaries(shares: Sequence[Share], strips: Sequence[ExampleStrips]) -> Iterator[list[int]]:
    """How many of its symbolic strips each launch has done after each band, at the examples."""
    numbers, done, last = {x.launch: k for k, x in enumerate(strips)}, [0] * len(strips), -1
    for share in shares:
        if (k := numbers[share.strips.launch]) <= last:
            yield [*done]
        done[k], last = strips[k].starts[share.part.stop], k
    yield done


class _Segment:
    """Whatever the pace, no launch passes the bytes that an earlier one still needs."""

    def __init__(self, strips: Sequence[ExampleStrips], inner: Sequence[Slot]) -> None:
        self._strips = [x.symbolic for x in strips]
        self._totals = [x.starts[-1] for x in strips]
        self._users = {
            slot: {k: x.accesses[slot] for k, x in enumerate(self._strips) if slot in x.accesses}
            for slot in inner
        }
        self._followers: list[list[tuple[int, Reach, Reach]]] = [[] for _ in strips]
        for k, later in enumerate(self._strips):
            for j, earlier in enumerate(self._strips[:k]):
                for slot in (x for x in later.accesses if x in earlier.accesses):
                    self._followers[j] += [(k, *x) for x in conflicts(earlier, later, slot)]
        nbytes = standalone(larger(max((x.nbytes for x in inner), key=example, default=1), 1))
        enough = int(example(nbytes) * _SMALLEST_PACE)
        self._paces = [standalone(x.count * larger(nbytes, enough) // nbytes) for x in self._strips]
        """The strips that each launch would have, if its input were not much below the example."""
        self._done = [0] * len(strips)
        self._open = {*range(len(strips))}
        """The launches that have strips left at some size."""
        self._held: dict[Slot, tuple[Slot, int]] = {}
        """For each inner temporary, the slot that has a part of it, and that part's first byte."""

    def launches(self, boundaries: Iterator[list[int]]) -> Iterator[Launch]:
        earlier = [0] * len(self._strips)
        for reached in boundaries:
            after = self._advance(earlier, reached)
            closing = {k for k in after if reached[k] == self._totals[k]}
            yield from self._band(after, closing)
            self._done = [after.get(k, at) for k, at in enumerate(self._done)]
            self._open, earlier = self._open - closing, reached

    def _advance(self, earlier: list[int], reached: list[int]) -> dict[int, int]:
        """For each launch that may take part in the next band, where it then stops."""
        after: dict[int, int] = {}
        for k in sorted(self._open, reverse=True):
            wanted = [
                self._needed(k, a, b, after[j]) for j, a, b in self._followers[k] if j in after
            ]
            if reached[k] == self._totals[k]:
                wanted = [self._strips[k].count]
            elif reached[k] > max([earlier[k], *map(example, wanted)]):
                wanted.append(self._paces[k] * reached[k] // self._totals[k])
            if wanted:
                after[k] = standalone(reduce(larger, map(standalone, wanted), self._done[k]))
        return after

    def _needed(self, k: int, own: Reach, later: Reach, stop: int) -> int:
        """The strips of launch k that must be done before a later launch may reach `stop`."""
        if own.ahead.is_flat:
            return self._strips[k].count
        return ceil_divide(standalone(later.behind.at(stop) - own.ahead.offset), own.ahead.slope)

    def _band(self, after: dict[int, int], closing: set[int]) -> Iterator[Launch]:
        """`closing` are the launches that end in it."""
        active = {slot: [k for k in users if k in after] for slot, users in self._users.items()}
        for k in sorted(after):
            strips = self._strips[k]
            inner = [slot for slot in strips.accesses if slot in active]
            stops = {}
            for slot in inner:
                stops[slot] = self._stop(slot, after)
                if active[slot][0] == k:
                    start = self._held[slot][1] if slot in self._held else 0
                    yield from self._hold(slot, "band", start, stops[slot])
            yield strips.launch.moved(self._held, strips.box(self._done[k], after[k]))
            for slot in inner:
                users = self._users[slot].items()
                left = [
                    (x, after.get(j, self._done[j])) for j, x in users if j in self._open - closing
                ]
                if active[slot][-1] == k and left:
                    start = reduce(smaller, (standalone(x.ahead.at(at)) for x, at in left))
                    start = LINE * standalone(larger(start, 0) // LINE)
                    yield from self._hold(slot, "halo", start, stops[slot])

    def _stop(self, slot: Slot, after: dict[int, int]) -> int:
        """The end of the bytes that have been touched after this band."""
        users = self._users[slot].items()
        reached = [(x, after.get(k, self._done[k])) for k, x in users]
        stop = reduce(larger, (standalone(x.behind.at(at)) for x, at in reached if not same(at, 0)))
        return LINE * standalone(ceil_divide(smaller(stop, standalone(slot.nbytes)), LINE))

    def _hold(self, whole: Slot, kind: str, start: int, stop: int) -> Iterator[Launch]:
        """Move to a new slot with these bytes. Neither end is below the old slot's."""
        lines = standalone(larger((stop - start) // LINE, 0))
        name = f"{kind} of {whole.name}"
        slot = Slot(LINE * lines, "temporary", name, varies=True, transition=whole.transition)
        old, self._held[whole] = self._held.get(whole), (slot, start)
        if old:
            halo, skipped = (old[0], 0) if kind == "band" else (slot, start - old[1])
            builder = ScheduleBuilder(self._strips[0].launch.device)
            builder.label = HALO + whole.name
            builder.run(copy_halo, builder.device, halo.nbytes, (slot, 0), (old[0], skipped))
            yield from builder.launches
