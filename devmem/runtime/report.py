"""What a program needs of a device's memory, in figures and as a map. Neither allocates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any

from devmem.memory.slot import Slot
from devmem.runtime.arithmetic import Values, value_of
from devmem.runtime.constants import packing_bytes
from devmem.runtime.executable import PoolPlan

if TYPE_CHECKING:
    from devmem.memory.device import Device
    from devmem.memory.map import MemoryMap


@dataclass(frozen=True)
class MemoryReport:
    """What one run needs, in bytes, with all padding."""

    pool_bytes: int
    """Every temporary, scratch included, as planned."""
    unshared_bytes: int
    """The same temporaries, if each were whole and had memory of its own."""
    constant_bytes: int
    """Weights as packed, and tables."""
    io_bytes: int
    """The inputs and the results, with the flags of faults."""
    staging_bytes: int
    """The driver's buffer for transfers. All work on the device shares it."""
    total_bytes: int
    """The pool, the constants, the inputs, the results and the staging buffer."""
    first_run_bytes: int
    """The most at any moment. It exceeds the total if packing the weights takes more than a run."""

    def __str__(self) -> str:
        figures = {
            "pool": self.pool_bytes,
            "  if unshared": self.unshared_bytes,
            "constants": self.constant_bytes,
            "inputs, results": self.io_bytes,
            "staging": self.staging_bytes,
            "total": self.total_bytes,
            "  in the first run": self.first_run_bytes,
        }
        return "\n".join(f"{label:<18}{nbytes:>16,} bytes" for label, nbytes in figures.items())


def flags_on_host(device: Device) -> bool:
    return device.limits.writes_stand_ins and not device.guarded


def memory_report(
    device: Device, work: Any, plan: PoolPlan, results: Sequence[Slot], values: Values = ()
) -> MemoryReport:
    """`work` is an executable, or the schedule that will become one."""
    padded, staging = device.allocator.padded, device.limits.staging

    def total(slots: Sequence[Slot]) -> int:
        return sum(padded(value_of(slot.nbytes, values)) for slot in slots)

    pool = sum(value_of(size, values) for size in chain(*plan.sizes))
    constants, inputs = total(work.slots("constant")), total(work.inputs)
    outputs = total([slot for slot in results if slot.role != "input"])
    if (flags := work.slots("flag")) and not flags_on_host(device):
        outputs += padded(sum(slot.nbytes for slot in flags))
    packing = packing_bytes(device, work.slots("constant"), work.preparation)
    standing = constants + inputs + staging
    return MemoryReport(
        pool_bytes=pool,
        unshared_bytes=value_of(work.unshared_bytes, values),
        constant_bytes=constants,
        io_bytes=inputs + outputs,
        staging_bytes=staging,
        total_bytes=standing + pool + outputs,
        first_run_bytes=standing + max(pool + outputs, packing),
    )


def memory_map(
    device: Device, plan: PoolPlan, labels: list[str], title: str, values: Values = ()
) -> MemoryMap:
    """Each launch is one step. A pool's regions are stacked on one axis."""
    from devmem.memory.map import MemoryMap
    from devmem.memory.planning import Buffer

    starts = [*accumulate((value_of(size, values) for size in chain(*plan.sizes)), initial=0)]
    buffers = []
    for slot, (region, at) in plan.places.items():
        life, offset = plan.lifetimes[slot], starts[region] + value_of(at, values)
        size = device.allocator.padded(value_of(slot.nbytes, values))
        buffers.append(Buffer(life.start, life.stop, size, name=slot.name, offset=offset))
    return MemoryMap(buffers, title=title, steps=labels)
