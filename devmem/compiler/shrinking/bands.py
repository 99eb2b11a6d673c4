"""Runs consecutive launches in bands, so that their temporaries are never whole.

In each band every launch advances by some strips. A temporary holds only the bytes that the band
touches. Those that a later band needs too, the halo, are carried over: nothing is computed twice.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from heapq import nlargest
from math import ceil
from operator import add, itemgetter
from typing import Any, NamedTuple

import numpy as np

from devmem.compiler.shrinking.strips import Strips
from devmem.launch.assignment import assign
from devmem.launch.launch import HALO, Launch
from devmem.launch.schedule import ScheduleBuilder
from devmem.memory.device import Device
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem_shaders.sizes import round_up

LINE = 64
"""Parts of a temporary start and end at multiples of this, which keeps operands' alignment."""
_MOST_PIECES = 32
"""A halo slides in pieces as long as its step, and each piece is a launch."""
_SLACK = 0.15
"""A launch with one strip more than its neighbours takes another band, and no longer steps."""


class Share(NamedTuple):
    """One launch's share of a band."""

    strips: Strips
    part: range
    opens: dict[Slot, range]
    """The temporaries that the band first touches here, with the bytes that it needs of each."""
    closes: dict[Slot, range]
    """Those that it last touches here, with the bytes to carry over."""


class _Dependence(NamedTuple):
    """A strip may run once an earlier launch has passed all the bytes that it touches."""

    earlier: int
    ahead: list[int]
    behind: list[int]


class Segment:
    def __init__(self, launches: Sequence[Strips], inner: set[Slot]) -> None:
        """`inner` are the temporaries that no other launch uses."""
        self._launches = launches
        self._totals = [strips.count for strips in launches]
        self._units = [1] * len(launches)
        """Strips that advance together. A finely cut launch keeps pace with its neighbours."""
        for k in range(1, len(launches) - 1):
            before, own, after = self._totals[k - 1 : k + 2]
            if before == after and own % before == 0:
                self._units[k] = own // before
        self._dependences: list[list[_Dependence]] = [[] for _ in launches]
        self._followers: list[list[int]] = [[] for _ in launches]
        users: dict[Slot, list[int]] = {}
        for k, later in enumerate(launches):
            for slot in later.accesses:
                for j in users.setdefault(slot, []):
                    for first, second in conflicts(launches[j], later, slot):
                        self._dependences[k].append(_Dependence(j, first.ahead, second.behind))
                        self._followers[j].append(k)
                users[slot].append(k)
        self._users = {
            slot: {k: launches[k].accesses[slot] for k in found}
            for slot, found in users.items()
            if slot in inner
        }

    def shares(self, bands: int) -> Iterator[Share]:
        """Each launch takes about 1/`bands` of its strips at a time; later ones lag behind."""
        before, steps = [0] * len(self._totals), self._steps(bands)
        while before != self._totals:
            after = self._advance(before, steps)
            yield from self._band(before, after)
            before = after

    def midway_bytes(self, bands: int) -> int:
        """A quick guess at `peak_bytes` that errs low: what one band in the middle holds."""
        halfway = [
            total if dependences else total // 2
            for total, dependences in zip(self._totals, self._dependences, strict=True)
        ]
        steps = self._steps(bands)
        before = self._advance(self._supply([0] * len(halfway), halfway), steps)
        changes = [{slot: self._needed(slot, before, before) for slot in self._users}]
        for share in self._band(before, self._advance(before, steps)):
            changes += share.opens, share.closes
        return _peak(changes, {}, copies=False)

    def _steps(self, bands: int) -> list[int]:
        """The most strips that each launch takes in a band."""
        pairs = zip(self._totals, self._units, strict=True)
        return [max(ceil(total // unit / bands - _SLACK), 1) * unit for total, unit in pairs]

    def _advance(self, done: list[int], steps: list[int]) -> list[int]:
        most = list(map(min, map(add, done, steps), self._totals))
        return self._supply(done, self._demand(done, most))

    def _demand(self, done: list[int], most: list[int]) -> list[int]:
        """The last launches want to reach `most`, and the others as far as that needs."""
        wanted = list(done)
        for k in reversed(range(len(done))):
            last = all(done[j] == self._totals[j] for j in self._followers[k])
            wanted[k] = most[k] if last else min(wanted[k], most[k])
            for earlier, ahead, behind in self._dependences[k] if wanted[k] > done[k] else []:
                wanted[earlier] = max(wanted[earlier], bisect_left(ahead, behind[wanted[k]]))
        return wanted

    def _supply(self, done: list[int], wanted: list[int]) -> list[int]:
        """How far each launch gets on the results of those before it."""
        reached = list(wanted)
        for k, dependences in enumerate(self._dependences):
            for earlier, ahead, behind in dependences if wanted[k] > done[k] else []:
                if behind[reached[k]] > ahead[reached[earlier]]:
                    reached[k] = max(done[k], bisect_right(behind, ahead[reached[earlier]]) - 1)
        return reached

    def _band(self, before: list[int], after: list[int]) -> Iterable[Share]:
        shares = {
            k: Share(strips, range(before[k], after[k]), {}, {})
            for k, strips in enumerate(self._launches)
            if after[k] > before[k]
        }
        for slot, users in self._users.items():
            if active := [k for k in users if k in shares]:
                shares[active[0]].opens[slot] = self._needed(slot, before, after)
                shares[active[-1]].closes[slot] = self._needed(slot, after, after)
        return shares.values()

    def _needed(self, slot: Slot, before: list[int], after: list[int]) -> range:
        """The bytes that are touched by the time of `after`, and not done with at `before`."""
        users = self._users[slot].items()
        start = min([progress.ahead[before[k]] for k, progress in users])
        return _lines(start, max([progress.behind[after[k]] for k, progress in users]))


def conflicts(earlier: Any, later: Any, slot: Slot) -> Iterator[tuple[Any, Any]]:
    """The pairs of two launches' accesses to a slot of which at least one writes."""
    if slot in earlier.writes:
        yield earlier.writes[slot], later.accesses[slot]
    if slot in later.writes and earlier.writes.get(slot) is not earlier.accesses[slot]:
        yield earlier.accesses[slot], later.writes[slot]


def _lines(start: int, stop: int) -> range:
    return range(start // LINE * LINE, round_up(stop, LINE)) if start < stop else range(0)


def _resident(shares: Sequence[Share]) -> dict[Slot, int]:
    """The temporaries that are mostly halo, with their largest part.

    Copying such a halo out and back would hold it twice. It slides within one slot instead.
    """
    parts: dict[Slot, int] = {}
    halos: dict[Slot, int] = {}
    starts: dict[Slot, int] = {}
    short_steps: set[Slot] = set()
    for share in shares:
        for slot, part in share.opens.items():
            parts[slot], starts[slot] = max(parts.get(slot, 0), len(part)), part.start
        for slot, halo in share.closes.items():
            halos[slot] = max(halos.get(slot, 0), len(halo))
            if 0 < (halo.start - starts[slot]) * _MOST_PIECES < len(halo):
                short_steps.add(slot)
    return {x: size for x, size in parts.items() if 2 * halos[x] > size and x not in short_steps}


def peak_bytes(shares: Sequence[Share]) -> int:
    """The most that the inner temporaries' parts and halos take at once."""
    return _lowest_peak(shares)[0]


def _lowest_peak(shares: Sequence[Share]) -> tuple[int, dict[Slot, int]]:
    """The peak, and the resident temporaries. Many of them take more than one halo held twice."""
    changes = [parts for share in shares for parts in (share.opens, share.closes) if parts]
    resident = _resident(shares)
    counts = sorted({min(count, len(resident)) for count in (1, 2, len(resident))}, reverse=True)
    options = [dict(nlargest(count, resident.items(), key=itemgetter(1))) for count in counts]
    return min(((_peak(changes, x, copies=True), x) for x in options), key=itemgetter(0))


def _peak(changes: list[dict[Slot, range]], resident: dict[Slot, int], *, copies: bool) -> int:
    """A temporary holds each part until its next. With `copies`, it holds both for a moment.

    The search calls this thousands of times, and `live_bytes` would take twice as long.
    """
    held: dict[Slot, int] = {}
    live = peak = 0
    for parts in changes:
        for slot, part in parts.items():
            old, held[slot] = held.get(slot, 0), resident.get(slot, len(part)) if part else 0
            live += held[slot] - old
            peak = max(peak, live + old if copies and slot not in resident else live)
    return peak


class _Placement(NamedTuple):
    slot: Slot
    part: range
    """The bytes of the temporary that lie in the slot, from its start."""


def launches_of(shares: Sequence[Share]) -> list[Launch]:
    builder = ScheduleBuilder(shares[0].strips.launch.device)
    _, resident = _lowest_peak(shares)
    held: dict[Slot, _Placement] = {}

    def hold(whole: Slot, part: range, kind: str) -> None:
        old = held.pop(whole, None)
        if not part:
            return
        if old and whole in resident:
            slot = old.slot
        else:
            size, name = resident.get(whole, len(part)), f"{kind} of {whole.name}"
            slot = Slot(size, "temporary", name, varies=True, transition=whole.transition)
        held[whole] = _Placement(slot, part)
        if old:
            builder.label = HALO + whole.name
            _move(builder, old, held[whole])

    def lower() -> None:
        for strips, part, opens, closes in shares:
            for slot, needed in opens.items():
                hold(slot, needed, "band")
            places = {whole: (x.slot, x.part.start) for whole, x in held.items()}
            builder.launches += [strips.launch.moved(places, box) for box in strips.boxes(part)]
            for slot, carried in closes.items():
                hold(slot, carried, "halo")

    builder.run(lower)
    return builder.launches


def _move(builder: ScheduleBuilder, old: _Placement, new: _Placement) -> None:
    """Copy the bytes that both hold. Within one slot, in pieces that do not overlap."""
    first, stop = new.part.start, min(old.part.stop, new.part.stop)
    piece = first - old.part.start if new.slot is old.slot else stop - first
    for start in range(first, stop, piece) if piece > 0 else []:
        places = ((x.slot, start - x.part.start) for x in (new, old))
        copy_halo(builder.device, min(start + piece, stop) - start, *places)


def copy_halo(device: Device, nbytes: int, *places: tuple[Slot, int]) -> None:
    """Inside a builder: to the first slot from the second, each from its offset in bytes."""
    word = np.dtype("uint32")
    assign(*(Tensor(device, (nbytes // 4,), word, slot, offset=at // 4) for slot, at in places))
