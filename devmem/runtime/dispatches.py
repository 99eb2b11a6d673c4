"""From steps and the addresses of their slots to what a driver runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from struct import pack
from typing import TYPE_CHECKING, NamedTuple

from devmem.hal.driver import Binding, Dispatch, Limits
from devmem.memory.region import Region
from devmem.memory.slot import Slot
from devmem.memory.spans import Block
from devmem.runtime.executable import Part, Step
from devmem.runtime.kernels import Code, LoadedKernel, load
from devmem.runtime.submissions import launch_paced, submissions_of
from devmem_shaders.sizes import round_up

if TYPE_CHECKING:
    from devmem.memory.device import Device

Address = tuple[Block, int]
_MOST_UNORDERED = 64


class _Access(NamedTuple):
    block: Block
    start: int
    stop: int
    written: bool


def binding_granule(limits: Limits) -> int:
    """Bindings start and end at multiples of this, so that they hold whole words and vectors."""
    return max(limits.binding_alignment, 32)


def dispatches_of(
    steps: Sequence[Step],
    kernels: Mapping[Code, LoadedKernel],
    addresses: Mapping[Slot, Address],
    limits: Limits,
) -> list[Dispatch]:
    """One for each part of each step."""
    granule, dispatches = binding_granule(limits), []
    unordered: list[_Access] = []
    """The accesses since the last barrier."""
    for step in steps:
        handle = kernels[step.kernel].handle
        for part in step.parts:
            accesses, origins = _bind(step, part, addresses, granule)
            barrier = bool(unordered) and _conflict(unordered, accesses)
            unordered = accesses if barrier else unordered + accesses
            bindings = (Binding(x.block.handle, x.start, x.stop - x.start) for x in accesses)
            words = *step.arguments, *origins, *part.words
            packed = pack(f"{len(words)}i", *words)
            dispatches.append(Dispatch(handle, tuple(bindings), packed, part.groups, barrier))
    return dispatches


def run_now(device: Device, step: Step, regions: Mapping[Slot, Region]) -> None:
    kernels = load(device, [step.kernel])

    def launch() -> None:
        addresses = {slot: regions[slot].place() for slot in step.slots}
        queue = device.queues.claim(regions[slot] for slot in step.slots)
        dispatches = dispatches_of([step], kernels, addresses, device.limits)
        submissions = submissions_of([step], device.limits)
        launch_paced(device.connection.driver, queue, dispatches, submissions)

    device.connection.call(launch)


def _bind(
    step: Step, part: Part, addresses: Mapping[Slot, Address], granule: int
) -> tuple[list[_Access], list[int]]:
    """The range that each operand binds, and the index in it of the operand's element 0."""
    accesses, origins = [], []
    operands = zip(step.operands, part.reach, strict=True)
    for (slot, first, itemsize, written), (low, high) in operands:
        block, base = addresses[slot]
        end = max(high, low + 1)  # drivers reject empty bindings
        start = min(base + low, block.nbytes - 1) // granule * granule
        stop = min(round_up(base + end, granule), block.nbytes)
        accesses.append(_Access(block, start, stop, written))
        origins.append((base + first - start) // itemsize)
    return accesses, origins


def _conflict(earlier: list[_Access], later: list[_Access]) -> bool:
    """Byte ranges decide, since tensors that share a pool also have write-after-read hazards."""
    return len(earlier) > _MOST_UNORDERED or any(
        (a.written or b.written) and a.block is b.block and a.start < b.stop and b.start < a.stop
        for a in earlier
        for b in later
    )
