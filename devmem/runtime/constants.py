"""An executable's constants: uploaded or computed once, and shared among a program's shapes."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from heapq import nlargest
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from numpy.typing import NDArray

from devmem.errors import OutOfDeviceMemory
from devmem.hal.driver import Bytes
from devmem.memory.faults import require_clean
from devmem.memory.frozen import digest, is_frozen
from devmem.memory.region import Region
from devmem.memory.slot import Slot
from devmem.memory.spill import pieces
from devmem.memory.weight_file import WeightFile
from devmem.runtime.executable import Executable, Step
from devmem_shaders.sizes import round_up

if TYPE_CHECKING:
    from devmem.memory.device import Device

Store = MutableMapping[Hashable, Region]
Pieces = Iterator[tuple[int, Bytes]]
"""Bytes in order, with their offsets."""
_DOWNLOAD_BYTES = 1 << 20
_WORTH_A_BLOCK = 1 << 20
_WORTH_A_TRIM = 32 << 20


class FilingStore(WeakValueDictionary[Hashable, Region]):
    """`file` sees each executable first, and may give its constants their `stored`."""

    def __init__(self) -> None:
        super().__init__()
        self.file: Callable[[Executable], None] = lambda _: None
        self.loads = 0
        """How many it has seen, since its owner last looked."""


class _UsesSlots(Protocol):
    """A step, or the launch that will become one."""

    @property
    def slots(self) -> list[Slot]: ...

    @property
    def written(self) -> list[Slot]: ...


S = TypeVar("S", bound=_UsesSlots)


class _Identity:
    """Stands for the bytes of an array that cannot change, and keeps their address in use."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self._place = array.ctypes.data, array.shape, array.strides, array.dtype

    def __hash__(self) -> int:
        return hash(self._place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._place == self._place


def prepare(
    device: Device, executable: Executable, store: Store, run: Callable[..., None]
) -> dict[Slot, Region]:
    """Make the constants that `store` does not have yet. `run` takes a step and its regions."""
    if isinstance(store, FilingStore):
        store.file(executable)
        store.loads += 1
    kept, keys = executable.slots("constant"), keys_of(executable)
    found = {slot: region for slot in kept if (region := store.get(keys[slot])) is not None}
    mapped = _map(device, [slot for slot in kept if slot not in found])
    missing = [slot for slot in kept if slot not in found and slot not in mapped]
    made = allocate_together(device, missing)
    filled = {} if device.adapter.packer else made  # a device that only builds never reads them
    for slot, region in filled.items():
        upload(region, contents(slot))
    computed = [slot for slot in filled if not slot.stored]
    for _ in _compute(device, made, computing(computed, executable.preparation), run):
        pass
    if made and device.queues.several:
        device.synchronize()  # runs on any queue read constants without claiming them
    store.update({keys[slot]: region for slot, region in (mapped | made).items()})
    return found | mapped | made


def packed(
    device: Device, slots: list[Slot], preparation: Sequence[Step], run: Callable[..., None]
) -> Iterator[tuple[Slot, Pieces]]:
    """Each of these constants, with its bytes. The device holds it only until the next one."""
    computed = [slot for slot in slots if not slot.stored and slot.data is None]
    wanted = set(computed)
    yield from ((slot, contents(slot)) for slot in slots if slot not in wanted)
    for slot, region in _compute(device, {}, computing(computed, preparation), run):
        if slot in wanted:
            yield slot, downloaded(region)


def packing_bytes(device: Device, kept: list[Slot], preparation: Sequence[S]) -> int:
    """The most that the originals and intermediates take at once, while constants are made."""
    padded = device.allocator.padded
    held = most = 0
    for _, starting, ending in _passing(set(kept), computing(kept, preparation)):
        held += sum(padded(slot.nbytes) for slot in starting)
        most = max(most, held)
        held -= sum(padded(slot.nbytes) for slot in ending)
    return most


def _passing(kept: Container[Slot], steps: list[S]) -> Iterator[tuple[S, list[Slot], list[Slot]]]:
    """Each step, with the slots that are not kept and that it is the first or last to use."""
    first = {slot: step for step in reversed(steps) for slot in step.slots}
    last = {slot: step for step in steps for slot in step.slots}
    for step in steps:
        slots = [slot for slot in dict.fromkeys(step.slots) if slot not in kept]
        starting = [slot for slot in slots if first[slot] is step]
        yield step, starting, [slot for slot in slots if last[slot] is step]


def keys_of(executable: Executable) -> dict[Slot, Hashable]:
    """Equal keys mean equal contents: the same data, or the same steps on it."""
    keys: dict[Slot, Hashable] = {}
    kept = executable.slots("constant")
    for slot in (*(slot for step in executable.preparation for slot in step.slots), *kept):
        if slot.data is not None and slot not in keys:
            keys[slot] = _Identity(slot.data) if is_frozen(slot.data) else digest(slot.data)
    for step in executable.preparation:
        sources = tuple((keys.get(x.slot), x.slot.nbytes, x.first) for x in step.operands)
        parts = step.kernel, step.arguments, tuple(part.words for part in step.parts), sources
        recipe = _recipes.setdefault(parts, _Recipe(parts))
        keys |= {slot: (recipe, k) for k, slot in enumerate(step.written)}
    return keys | {slot: (x.file, x.offset, slot.nbytes) for slot in kept if (x := slot.stored)}


class _Recipe:
    """Equal recipes are one object, so that comparing them never descends into their sources."""

    def __init__(self, parts: Hashable) -> None:
        self.parts = parts


_recipes: WeakValueDictionary[Hashable, _Recipe] = WeakValueDictionary()


def computing(slots: list[Slot], preparation: Sequence[S]) -> list[S]:
    needed, steps = set(slots), []
    for step in reversed(preparation):
        if needed.intersection(step.written):
            needed.update(step.slots)
            steps.append(step)
    return _largest_first(slots, steps[::-1])


def _largest_first(slots: list[Slot], steps: list[S]) -> list[S]:
    """Host memory counts once it is written, so the largest original should meet few results."""
    linked, early = set(nlargest(1, slots, key=lambda slot: slot.nbytes)), []
    for step in reversed(steps):
        if linked.intersection(step.slots):
            linked.update(step.slots)
            early.append(step)
    return list(dict.fromkeys([*early[::-1], *steps]))


def allocate_together(device: Device, slots: list[Slot]) -> dict[Slot, Region]:
    """End to end, in as few allocations as the device allows."""
    runs: list[dict[Slot, int]] = []
    sizes: list[int] = []
    for slot in slots:
        size = device.allocator.padded(slot.nbytes)
        if not runs or sizes[-1] + size > device.allocator.largest:
            runs.append({})
            sizes.append(0)
        runs[-1][slot] = sizes[-1]
        sizes[-1] += size
    regions: dict[Slot, Region] = {}
    for offsets, size in zip(runs, sizes, strict=True):
        lease = device.allocator.allocate(size, 1, "constants", cached=size < _WORTH_A_BLOCK)
        regions |= {slot: Region(device, lease, at, slot.nbytes) for slot, at in offsets.items()}
    return regions


def _map(device: Device, slots: list[Slot]) -> dict[Slot, Region]:
    """Those that the device can use where they lie in their file. A GPU reads that too slowly."""
    if device.kind != "cpu" or not (multiple := device.limits.import_alignment):
        return {}
    multiple, runs = max(multiple, device.allocator.granule), list[_Run]()
    places = [(slot, x.file, x.offset) for slot in slots if (x := slot.stored)]
    for slot, file, offset in sorted(places, key=lambda place: (id(place[1]), place[2])):
        start = offset // multiple * multiple
        stop = round_up(offset + device.allocator.padded(slot.nbytes), multiple)
        last = runs[-1] if runs and runs[-1].file is file and start <= runs[-1].stop else None
        if last and stop - last.start <= device.allocator.largest:
            last.stop, last.offsets[slot] = max(last.stop, stop), offset
        elif stop - start <= device.allocator.largest and stop <= file.nbytes:
            runs.append(_Run(file, start, stop, {slot: offset}))
    regions: dict[Slot, Region] = {}
    for run in runs:
        with suppress(OutOfDeviceMemory):  # an allocation says what holds the memory
            lease = device.allocator.adopt(run.file.mapped[run.start : run.stop], "constants")
            for slot, offset in run.offsets.items():
                regions[slot] = Region(device, lease, offset - run.start, slot.nbytes)
    return regions


class _Run:
    """Constants that follow each other in a file."""

    def __init__(self, file: WeightFile, start: int, stop: int, offsets: dict[Slot, int]) -> None:
        self.file, self.start, self.stop, self.offsets = file, start, stop, offsets


def _compute(
    device: Device, kept: dict[Slot, Region], steps: list[Step], run: Callable[..., None]
) -> Iterator[tuple[Slot, Region]]:
    """Run the steps. Slots that are not kept pass through the device, and are given as they go."""
    regions, passed = dict(kept), 0
    for step, starting, ending in _passing(kept, steps):
        for slot in starting:
            regions[slot] = device.allocate(slot.nbytes, name=slot.name)
            passed += slot.nbytes
            upload(regions[slot], contents(slot))
            if slot.check:
                regions[slot].write(bytes(slot.nbytes))
        run(step, regions)
        for slot in ending:
            if slot.check:
                require_clean([slot.check], regions[slot].read())
            yield slot, regions[slot]
            regions.pop(slot).free()
        if any(slot.nbytes >= _WORTH_A_TRIM for slot in ending):
            device.allocator.trim()
    if passed >= _WORTH_A_BLOCK:
        device.allocator.trim()


def contents(slot: Slot) -> Pieces:
    """Nothing, if steps compute them."""
    if slot.stored:
        yield from slot.stored.file.pieces(slot.stored.offset, slot.nbytes)
    elif slot.data is not None:
        yield from pieces(slot.data)


def upload(region: Region, source: Pieces) -> None:
    for offset, piece in source:
        region.subregion(offset, piece.size).write(piece)


def downloaded(region: Region) -> Pieces:
    for offset in range(0, region.nbytes, _DOWNLOAD_BYTES):
        yield offset, region.subregion(offset, min(_DOWNLOAD_BYTES, region.nbytes - offset)).read()
