"""Packs executables' weights into a file, so that the device never holds them all."""

from __future__ import annotations

from collections.abc import Hashable, MutableMapping, Sequence
from functools import partial
from typing import IO, TYPE_CHECKING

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


def move_to_file(device: Device, executable: Executable, known: Packed) -> None:
    """Give each constant its `stored`. Those that are not `known` go into a new, unnamed file."""
    keys = keys_of(executable)
    slots = [slot for slot in executable.slots("constant") if not slot.stored]
    if new := [slot for slot in slots if keys[slot] not in known]:
        with unnamed_file() as file:
            offsets = write_weights(file, device, [(executable, new)])
            file.flush()
            weights = WeightFile(file, "The file of packed weights")
        known.update({keys[slot]: Stored(weights, offsets[slot]) for slot in new})
    for slot in slots:
        slot.stored = known[keys[slot]]


def write_weights(
    file: IO[bytes], device: Device, wanted: Sequence[tuple[Executable, list[Slot]]]
) -> dict[Slot, int]:
    """Write each distinct constant once, and return their offsets from the first."""
    granule, size = device.allocator.granule, 0
    starts: dict[Hashable, int] = {}
    offsets: dict[Slot, int] = {}
    for executable, slots in wanted:
        keys = keys_of(executable)
        new = [*{keys[slot]: slot for slot in slots if keys[slot] not in starts}.values()]
        for slot, pieces in packed(device, new, executable.preparation, partial(run_now, device)):
            for _, piece in pieces:
                file.write(piece.data)
            file.write(bytes(device.allocator.padded(slot.nbytes) - slot.nbytes))
            starts[keys[slot]], size = size, size + device.allocator.padded(slot.nbytes)
        offsets |= {slot: starts[keys[slot]] for slot in slots}
    file.write(bytes(-size % max(granule, device.limits.import_alignment or 1)))
    return offsets
