"""Chooses which weights stay on the device, and groups the steps by the fillings of the window."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from devmem.memory.slot import Slot
from devmem.runtime.executable import Panel, Part, Piece, Step

if TYPE_CHECKING:
    from devmem.memory.device import Device
    from devmem.runtime.report import MemoryReport

_BYTES_PER_BATCH = 512 << 10
"""Stopping for one more batch takes about as long as reading this much."""


class UsesWeights(Protocol):
    """A step, or what is known of one before it is built."""

    @property
    def slots(self) -> Sequence[Slot]: ...

    @property
    def panels(self) -> Sequence[Panel]: ...


class Turn(NamedTuple):
    """A step, or one of its panels."""

    step: int
    panel: int | None
    pieces: list[Piece]
    """What it needs in the window."""


class Batch(NamedTuple):
    turns: list[Turn]
    places: dict[Piece, int]
    """Where each piece lies in the window."""


class WeightPlan(NamedTuple):
    resident: list[Slot]
    window_bytes: int
    batches: list[Batch]
    nbytes: int
    """Of the resident weights and the window."""

    @property
    def cost(self) -> int:
        read = sum(x.stop - x.start for batch in self.batches for x in batch.places)
        return read + _BYTES_PER_BATCH * len(self.batches)


def turns_of(number: int, step: UsesWeights, slots: Sequence[Slot], *, whole: bool) -> list[Turn]:
    """`slots` are those of the step that pass through the window."""
    entire = {slot: Piece(slot, 0, slot.nbytes) for slot in slots}
    if whole or not step.panels:
        return [Turn(number, None, [*entire.values()])]
    cut = ({x.slot: x for x in panel.pieces if x.slot in entire} for panel in step.panels)
    return [Turn(number, k, [*(entire | pieces).values()]) for k, pieces in enumerate(cut)]


def bytes_of(device: Device, pieces: Iterable[Piece]) -> int:
    return sum(device.allocator.padded(x.stop - x.start) for x in pieces)


def in_window(step: Step, parts: Sequence[Part], shifts: Mapping[Slot, int], window: Slot) -> Step:
    """The step on a window in which each of these slots has its byte 0 at its shift."""
    moves = [shifts.get(slot, 0) for slot in step.slots]
    operands = (
        x._replace(slot=window, first=x.first + shifts[x.slot]) if x.slot in shifts else x
        for x in step.operands
    )
    moved = (
        x._replace(reach=tuple((a + k, b + k) for (a, b), k in zip(x.reach, moves, strict=True)))
        for x in parts
    )
    return replace(step, operands=(*operands,), parts=(*moved,), panels=())


class Weights:
    """The constants of a list of steps."""

    def __init__(self, device: Device, steps: Sequence[UsesWeights]) -> None:
        self._device, self._steps = device, steps
        self._own = [[x for x in dict.fromkeys(y.slots) if x.role == "constant"] for y in steps]
        uses = Counter(slot for slots in self._own for slot in slots)
        self._by_worth = sorted(uses, key=lambda slot: (-uses[slot], slot.nbytes))
        self._all_bytes = sum(device.allocator.padded(slot.nbytes) for slot in uses)
        self.least_bytes = self._largest_turn(whole=False)
        """The smallest window."""

    def plan(self, room: int) -> WeightPlan:
        """The one that reads least. `room` is at least `least_bytes`."""
        if room >= self._all_bytes:
            return self._plan(room, 0)
        most = min(room, self._device.allocator.largest)
        sizes = {self.least_bytes << k for k in range(0, 12, 2)} | {self._largest_turn(whole=True)}
        sizes = {max(min(size, most), self.least_bytes) for size in sizes}
        return min((self._plan(room, size) for size in sorted(sizes)), key=lambda plan: plan.cost)

    def _largest_turn(self, *, whole: bool) -> int:
        turns = (
            turn
            for step, slots in zip(self._steps, self._own, strict=True)
            for turn in turns_of(0, step, slots, whole=whole)
        )
        return max((bytes_of(self._device, turn.pieces) for turn in turns), default=0)

    def _plan(self, room: int, window: int) -> WeightPlan:
        device, padded = self._device, self._device.allocator.padded
        resident: dict[Slot, None] = {}
        nbytes = window
        for slot in self._by_worth:
            if nbytes + padded(slot.nbytes) <= room and slot.nbytes <= device.allocator.largest:
                resident[slot], nbytes = None, nbytes + padded(slot.nbytes)
        batches, filled = [Batch([], {})], 0
        for number, (step, own) in enumerate(zip(self._steps, self._own, strict=True)):
            slots = [slot for slot in own if slot not in resident]
            whole = sum(padded(slot.nbytes) for slot in slots) <= window
            for turn in turns_of(number, step, slots, whole=whole):
                new = [piece for piece in turn.pieces if piece not in batches[-1].places]
                if filled + bytes_of(device, new) > window:
                    batches.append(Batch([], {}))
                    new, filled = turn.pieces, 0
                batches[-1].turns.append(turn)
                for piece in new:
                    batches[-1].places[piece], filled = filled, filled + bytes_of(device, [piece])
        return WeightPlan([*resident], window, batches, nbytes)


def least_total(whole: MemoryReport, weights: Weights) -> int:
    """`whole` is with all weights on the device."""
    return whole.total_bytes - whole.constant_bytes + weights.least_bytes
