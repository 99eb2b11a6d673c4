"""Rough times, in microseconds. Only the choice between schedules depends on them."""

from math import prod
from typing import TypeVar

from devmem.compiler.shrinking.bands import Share
from devmem.launch.launch import Launch
from devmem_shaders.sizes import ceil_divide

T = TypeVar("T")

_SERIAL_STATEMENTS = 10_000
_LOCKSTEP_STATEMENTS = 500
_BYTES_PER_UNIT = 40_000
_CACHED_BYTES = 640 << 10
"""A core reads so few weights again while it multiplies, at about half the cost."""


def duration(launch: Launch) -> float:
    target = launch.device.target
    at_once = target.units * (1 if target.serial else 8 if target.emulated else 512)
    arithmetic = ceil_divide(prod(map(len, launch.box)), at_once) * _one_position(launch)
    traffic = sum(map(len, _usual(launch, launch.extents()))) / (_BYTES_PER_UNIT * target.units)
    return target.launch_microseconds + max(arithmetic, traffic) + min(arithmetic, traffic) / 2


def overhead(launch: Launch) -> float:
    """The cost of one more band: a start, reading the weights, and units idle at the end."""
    target = launch.device.target
    weights = _weights(launch, [slot.nbytes for slot in launch.slots])
    if target.serial and weights <= _CACHED_BYTES:
        weights //= 2
    elif target.serial and weights > 2 * _CACHED_BYTES:
        starts, stops = launch.reach([[axis[:1] for axis in launch.box]])[..., 0].T
        weights -= _weights(launch, (stops - starts).tolist())  # every position reads these anyway
    idle = _one_position(launch) / 2 * (1 - 1 / target.units)
    return target.launch_microseconds + weights / (_BYTES_PER_UNIT * target.units) + idle


def halo_copies(share: Share) -> float:
    """Copying a band's halos out, and later into the next band."""
    target = share.strips.launch.device.target
    per_byte = 1 / (_BYTES_PER_UNIT * target.units)
    halos = [len(part) for part in share.closes.values() if part]
    return 2 * (len(halos) * target.launch_microseconds + sum(halos) * per_byte)


def _weights(launch: Launch, nbytes: list[int]) -> int:
    pairs = _usual(launch, [*zip(launch.slots, nbytes, strict=True)])
    return sum(size for slot, size in pairs if slot.role == "constant")


def _usual(launch: Launch, by_operand: list[T]) -> list[T]:
    """The items of the operands that the kernel uses outside its rare branches."""
    module = launch.build.module
    pairs = zip(module.buffers, by_operand, strict=True)
    return [item for buffer, item in pairs if buffer in module.analysis.usual_buffers]


def _one_position(launch: Launch) -> float:
    serial = launch.device.target.serial
    return launch.effort.statements / (_SERIAL_STATEMENTS if serial else _LOCKSTEP_STATEMENTS)
