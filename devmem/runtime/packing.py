"""Packs executables' weights into a file, so that the device never holds them all."""

from __future__ import annotations

from collections.abc import Callable, Hashable, MutableMapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np

from devmem.hal.driver import Bytes
from devmem.memory.slot import Slot
from devmem.memory.spill import unnamed_file
from devmem.memory.weight_file import Stored, WeightFile
from devmem.runtime.constants import keys_of, packed
from devmem.runtime.dispatches import run_now
from devmem.runtime.executable import Executable

if TYPE_CHECKING:
    from devmem.memory.device import Device

Packed = MutableMapping[Hashable, Stored]
"""The constants that already lie in a file, by what they were computed from."""
NewFile = Callable[[int, Callable[[IO[bytes]], object]], WeightFile]
"""Makes a file for about so many bytes, and has a function write them."""
_WORTH_A_FILE = 1 << 20
_FIRST_BYTES = 256
_HUGE_PAGE_BYTES = 2 << 20


def unnamed(nbytes: int, write: Callable[[IO[bytes]], object]) -> WeightFile:
    with unnamed_file() as file:
        write(file)
        file.flush()
        return WeightFile(file, "The file of packed weights")


class Filer:
    """Moves the constants of one program's executables to files, if they are worth one."""

    def __init__(self, device: Device, earlier: Sequence[Executable], new_file: NewFile) -> None:
        """The constants of `earlier` ones came from a file, so only their bytes identify them."""
        self._device, self._new_file = device, new_file
        self._known: Packed = WeakValueDictionary()
        self._earlier: dict[tuple[int, bytes], list[Stored]] = {}
        slots = (slot for executable in earlier for slot in executable.slots("constant"))
        for slot in {(x.stored.file, x.stored.offset): x for x in slots if x.stored}.values():
            assert slot.stored
            self._earlier.setdefault(_outline(slot.stored, slot.nbytes), []).append(slot.stored)

    def __call__(self, executable: Executable) -> None:
        keys = keys_of(executable)
        slots = [slot for slot in executable.slots("constant") if not slot.stored]
        new = [slot for slot in slots if keys[slot] not in self._known]
        if sum(slot.nbytes for slot in new) >= _WORTH_A_FILE:
            with suppress(OSError):  # they can lie in memory too
                move_to_file(self._device, executable, self._known, self._new_file)
        for slot in new if self._earlier else ():
            if slot.stored and (equal := self._equal_to(slot.stored, slot.nbytes)):
                self._known[keys[slot]] = equal
        for slot in slots:
            slot.stored = self._known.get(keys[slot])

    def _equal_to(self, stored: Stored, nbytes: int) -> Stored | None:
        for other in self._earlier.get(_outline(stored, nbytes), ()):
            pairs = zip(*(x.file.pieces(x.offset, nbytes) for x in (stored, other)), strict=True)
            if all(np.array_equal(own, theirs) for (_, own), (_, theirs) in pairs):
                return other
        return None


def _outline(stored: Stored, nbytes: int) -> tuple[int, bytes]:
    stored.file.read_into(stored.offset, first := np.empty(min(nbytes, _FIRST_BYTES), np.uint8))
    return nbytes, first.tobytes()


def move_to_file(
    device: Device, executable: Executable, known: Packed, new_file: NewFile = unnamed
) -> None:
    """Give each constant its `stored`. Those that are not `known` go into a new file."""
    keys = keys_of(executable)
    slots = [slot for slot in executable.slots("constant") if not slot.stored]
    places = {keys[slot]: stored for slot in slots if (stored := known.get(keys[slot]))}
    if new := [slot for slot in slots if keys[slot] not in places]:
        offsets: dict[Slot, int] = {}
        weights = new_file(
            sum(slot.nbytes for slot in new),
            lambda file: offsets.update(write_weights(file, device, [(executable, new)])),
        )
        places |= {keys[slot]: Stored(weights, offsets[slot]) for slot in new}
    for slot in slots:
        slot.stored = known[keys[slot]] = places[keys[slot]]


def write_weights(
    file: IO[bytes], device: Device, wanted: Sequence[tuple[Executable, list[Slot]]], start: int = 0
) -> dict[Slot, int]:
    """Write each distinct constant once, from `start` on. Return their offsets from there."""
    blocks = _Blocks(file, start)
    device, granule, size = device.packer, device.allocator.granule, 0
    starts: dict[Hashable, int] = {}
    offsets: dict[Slot, int] = {}
    for executable, slots in wanted:
        keys = keys_of(executable)
        new = [*{keys[slot]: slot for slot in slots if keys[slot] not in starts}.values()]
        for slot, pieces in packed(device, new, executable.preparation, partial(run_now, device)):
            for _, piece in pieces:
                blocks.write(piece)
            blocks.write(np.zeros(device.allocator.padded(slot.nbytes) - slot.nbytes, np.uint8))
            starts[keys[slot]], size = size, size + device.allocator.padded(slot.nbytes)
        offsets |= {slot: starts[keys[slot]] for slot in slots}
    blocks.flush()
    file.write(bytes(-size % max(granule, device.limits.import_alignment or 1)))
    return offsets


class _Blocks:
    """Linux caches an aligned write of 2 MiB as one huge page, which kernels read faster."""

    def __init__(self, file: IO[bytes], start: int) -> None:
        self._file, self._buffer = file, np.empty(_HUGE_PAGE_BYTES, np.uint8)
        self._start = self._stop = start % _HUGE_PAGE_BYTES

    def write(self, data: Bytes) -> None:
        while count := min(data.size, _HUGE_PAGE_BYTES - self._stop):
            self._buffer[self._stop : self._stop + count] = data[:count]
            self._stop, data = self._stop + count, data[count:]
            if self._stop == _HUGE_PAGE_BYTES:
                self.flush()

    def flush(self) -> None:
        self._file.write(self._buffer[self._start : self._stop].data)
        self._start = self._stop = self._stop % _HUGE_PAGE_BYTES
