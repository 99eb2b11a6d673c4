"""Runs consecutive launches in bands, so that their temporaries are never whole.

In each band every launch advances by some strips. A temporary holds only the bytes that the band
touches. Those that a later band needs too, the halo, are carried over: nothing is computed twice.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from devmem.graph.launch import HALO, Launch, Slot
from devmem.graph.schedule import ScheduleBuilder
from devmem.graph.shrinking.strips import Strips
from devmem.memory.allocator import round_up
from devmem.ops.elementwise import assign
from devmem.tensor import Tensor

_LINE = 64
"""Parts of a temporary start and end at multiples of this, which keeps operands' alignment."""


class Run(NamedTuple):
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
        self._dependences: list[list[_Dependence]] = [[] for _ in launches]
        self._followers: list[list[int]] = [[] for _ in launches]
        users: dict[Slot, list[int]] = {}
        for k, later in enumerate(launches):
            for slot, behind in later.behind.items():
                for j in users.setdefault(slot, []):
                    if slot in later.launch.written or slot in launches[j].launch.written:
                        self._dependences[k].append(_Dependence(j, launches[j].ahead[slot], behind))
                        self._followers[j].append(k)
                users[slot].append(k)
        self._users = {slot: found for slot, found in users.items() if slot in inner}

    def runs(self, bands: int) -> Iterator[Run]:
        """Each launch takes about 1/`bands` of its strips at a time; later ones lag behind."""
        totals = [strips.count for strips in self._launches]
        before = [0] * len(totals)
        while before != totals:
            after = self._advance(before, bands)
            runs = {
                k: Run(strips, range(before[k], after[k]), {}, {})
                for k, strips in enumerate(self._launches)
                if after[k] > before[k]
            }
            for slot, users in self._users.items():
                if active := [k for k in users if k in runs]:
                    start, keep = (
                        min([self._launches[k].ahead[slot][done[k]] for k in users])
                        for done in (before, after)
                    )
                    stop = max([self._launches[k].behind[slot][after[k]] for k in users])
                    runs[active[0]].opens[slot] = _lines(start, stop)
                    runs[active[-1]].closes[slot] = _lines(keep, stop)
            yield from runs.values()
            before = after

    def _advance(self, done: list[int], bands: int) -> list[int]:
        """Demand flows from the last launches backward, and then results flow forward."""
        launches = self._launches
        most = [
            min(at + -(-x.count // bands), x.count) for at, x in zip(done, launches, strict=True)
        ]
        wanted = list(done)
        for k in reversed(range(len(launches))):
            last = all(done[j] == launches[j].count for j in self._followers[k])
            wanted[k] = most[k] if last else min(wanted[k], most[k])
            for earlier, ahead, behind in self._dependences[k] if wanted[k] > done[k] else []:
                wanted[earlier] = max(wanted[earlier], bisect_left(ahead, behind[wanted[k]]))
        reached: list[int] = []
        for k, dependences in enumerate(self._dependences):
            allowed = [bisect_right(d.behind, d.ahead[reached[d.earlier]]) - 1 for d in dependences]
            reached.append(max(done[k], min([wanted[k], *allowed])))
        return reached


def _lines(start: int, stop: int) -> range:
    return range(start // _LINE * _LINE, round_up(stop, _LINE)) if start < stop else range(0)


def peak_bytes(runs: Sequence[Run]) -> int:
    """The most that the inner temporaries' parts and carried bytes take at once."""
    held: dict[Slot, int] = {}
    live = peak = 0
    for run in runs:
        for slot, part in run.opens.items():
            peak = max(peak, live + len(part))
            live += len(part) - held.get(slot, 0)
            held[slot] = len(part)
        for slot, carried in run.closes.items():
            peak = max(peak, live + len(carried))
            live += len(carried) - held[slot]
            held[slot] = len(carried)
    return peak


def launches_of(runs: Sequence[Run]) -> list[Launch]:
    device = runs[0].strips.launch.device
    builder = ScheduleBuilder(device)
    held: dict[Slot, tuple[Slot, int]] = {}

    def hold(slot: Slot, part: range, kind: str) -> None:
        """Move what is held of a temporary into a new slot for these bytes."""
        new = Slot(len(part), "temporary", f"{kind} of {slot.name}", varies=True)
        new.transition = slot.transition
        if slot in held and part:
            old, start = held[slot]
            first, stop = max(start, part.start), min(start + old.nbytes, part.stop)
            shape, word = ((stop - first) // 4,), np.dtype("uint32")
            source, target = (
                Tensor(device, shape, word, where, offset=(first - origin) // 4)
                for where, origin in ((old, start), (new, part.start))
            )
            builder.label = HALO + slot.name
            assign(target, source)
        held[slot] = new, part.start
        if not part:
            del held[slot]

    with builder.activated():
        for strips, part, opens, closes in runs:
            for slot, needed in opens.items():
                hold(slot, needed, "band")
            builder.launches += [strips.launch.moved(held, box) for box in strips.boxes(part)]
            for slot, carried in closes.items():
                hold(slot, carried, "halo")
    return builder.launches
