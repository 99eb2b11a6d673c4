"""Packs weights from file to file, so that the device holds only one panel of one step."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, MutableMapping, Sequence
from typing import IO, TYPE_CHECKING

import numpy as np

from devmem.memory.faults import require_clean
from devmem.memory.region import Region
from devmem.memory.slot import Slot
from devmem.memory.spill import pieces, unnamed_file
from devmem.memory.weight_file import Stored, WeightFile
from devmem.runtime.constants import Pieces, computing, downloaded, keys_of, upload
from devmem.runtime.dispatches import run_now
from devmem.runtime.executable import Executable, Piece, Step
from devmem.runtime.streaming.plan import UsesWeights, in_window, turns_of

if TYPE_CHECKING:
    from devmem.memory.device import Device
    from devmem.runtime.report import MemoryReport


def packing_total(device: Device, whole: MemoryReport, steps: Iterable[UsesWeights]) -> int:
    """The most that a program holds while these steps pack its weights."""
    window = max((sum(_shares(device, step).values()) for step in steps), default=0)
    return whole.io_bytes + whole.staging_bytes + window


def _shares(device: Device, step: UsesWeights) -> dict[Slot, int]:
    """Each slot's share of the window, which holds its largest piece."""
    shares = dict.fromkeys(step.slots, 0)
    for turn in turns_of(0, step, [*shares], whole=False):
        for slot, start, stop in turn.pieces:
            shares[slot] = max(shares[slot], device.allocator.padded(stop - start))
    return shares


def pack(device: Device, executable: Executable, known: MutableMapping[Hashable, Stored]) -> None:
    """Give each constant its `stored`. Those that are not `known` go into a new, unnamed file."""
    device, keys = device.packer, keys_of(executable)
    slots = [slot for slot in executable.slots("constant") if not slot.stored]
    if new := [*{keys[slot]: slot for slot in slots if keys[slot] not in known}.values()]:
        steps = computing(new, executable.preparation)
        passing = {slot: None for step in steps for slot in step.written if slot not in new}
        with unnamed_file() as kept, unnamed_file() as scratch:
            files = _Files(device, [(kept, new), (scratch, passing)])
            for slot in new:
                if slot.data is not None:
                    files.write(slot, 0, pieces(slot.data))
            for step in steps:
                _run(device, step, files)
        known.update({keys[slot]: files.stored[slot] for slot in new})
        device.allocator.trim()
    for slot in slots:
        slot.stored = known[keys[slot]]


class _Files:
    """Where the slots lie while they are packed."""

    def __init__(self, device: Device, files: Sequence[tuple[IO[bytes], Iterable[Slot]]]) -> None:
        self.stored: dict[Slot, Stored] = {}
        self._open: dict[Slot, IO[bytes]] = {}
        self._begun: set[Slot] = set()
        for file, slots in files:
            offsets, size = {}, 0
            for slot in slots:
                offsets[slot], size = size, size + device.allocator.padded(slot.nbytes)
            file.truncate(size)
            weights = WeightFile(file, "The file of packed weights")
            self.stored |= {slot: Stored(weights, offset) for slot, offset in offsets.items()}
            self._open |= dict.fromkeys(offsets, file)

    def read(self, piece: Piece) -> Pieces:
        """Nothing, if no step has written to the slot yet."""
        slot, start, stop = piece
        if stored := self.stored[slot] if slot in self._begun else slot.stored:
            yield from stored.file.pieces(stored.offset + start, stop - start)
        elif slot.data is not None:
            yield from pieces(slot.data.ravel().view(np.uint8)[start:stop])
        elif slot.check:
            yield 0, np.zeros(stop - start, np.uint8)

    def write(self, slot: Slot, start: int, contents: Pieces) -> None:
        file = self._open[slot]
        file.seek(self.stored[slot].offset + start)
        for _, piece in contents:
            file.write(piece.data)
        file.flush()
        self._begun.add(slot)


def _run(device: Device, step: Step, files: _Files) -> None:
    places, size = {}, 0
    for slot, share in _shares(device, step).items():
        places[slot], size = size, size + share
    window, held = Slot(size, "temporary", "weights being packed"), dict[Slot, Piece]()
    lease = device.allocator.allocate(size, 1, window.name, cached=False)
    with Region(device, lease, 0, size) as region:
        for _, panel, needed in turns_of(0, step, [*places], whole=False):
            parts = {x: region.subregion(places[x.slot], x.stop - x.start) for x in needed}
            for piece in needed:
                if held.get(piece.slot) != piece:
                    held[piece.slot] = piece
                    upload(parts[piece], files.read(piece))
            shifts = {x.slot: places[x.slot] - x.start for x in needed}
            own = step.parts if panel is None else step.panels[panel].parts
            run_now(device, in_window(step, own, shifts, window), {window: region})
            for piece, part in parts.items():
                if piece.slot.check:
                    require_clean([piece.slot.check], part.read())
                elif piece.slot in step.written:
                    files.write(piece.slot, piece.start, downloaded(part))
