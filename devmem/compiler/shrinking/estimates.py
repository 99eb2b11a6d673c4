"""Rough times, in microseconds. Only the choice between schedules depends on them."""

from typing import TypeVar

from devmem.compiler.shrinking.bands import Share
from devmem.launch.launch import Launch
from devmem_shaders.sizes import ceil_divide

T = TypeVar("T")

_SERIAL_STATEMENTS = 10_000
_LOCKSTEP_STATEMENTS = 500
_BYTES_PER_UNIT = 40_000
_WIDEST_ACCESS = 256
_CACHED_BYTES = 640 << 10
"""A core reads so few weights again while it multiplies, at about half the cost."""
_HIDDEN_BYTES = 1 << 20
"""Of the weights that every position reads, so many stay in a core's cache or arrive unnoticed."""


def duration(launch: Launch) -> float:
    target = launch.device.target
    at_once = target.units * (1 if target.serial else 8 if target.emulated else 512)
    arithmetic = ceil_divide(launch.positions, at_once) * _one_position(launch)
    nbytes = sum(map(len, _usual(launch, launch.extents())))
    nbytes += launch.positions * max(_streamed(launch) - _HIDDEN_BYTES, 0)
    # A lookup may touch a whole table, but reads only as much as its statements can.
    nbytes = min(nbytes, launch.positions * launch.effort.statements * _WIDEST_ACCESS)
    traffic = nbytes / (_BYTES_PER_UNIT * target.units)
    return target.launch_microseconds + max(arithmetic, traffic) + min(arithmetic, traffic) / 2


def overhead(launch: Launch) -> float:
    """The cost of one more band: a start, reading the weights, and units idle at the end."""
    target = launch.device.target
    weights = _weights(launch, [slot.nbytes for slot in launch.slots]) - _streamed(launch)
    if target.serial and weights <= _CACHED_BYTES:
        weights //= 2
    idle = _one_position(launch) / 2 * (1 - 1 / target.units)
    return target.launch_microseconds + weights / (_BYTES_PER_UNIT * target.units) + idle


def halo_copies(share: Share) -> float:
    """Copying a band's halos out, and later into the next band."""
    target = share.strips.launch.device.target
    per_byte = 1 / (_BYTES_PER_UNIT * target.units)
    halos = [len(part) for part in share.closes.values() if part]
    return 2 * (len(halos) * target.launch_microseconds + sum(halos) * per_byte)


def _streamed(launch: Launch) -> int:
    """The weights that one position reads, if they are too many to stay in a core's cache."""
    whole = _weights(launch, [slot.nbytes for slot in launch.slots])
    if not launch.device.target.serial or whole <= _HIDDEN_BYTES:
        return 0
    starts, stops = launch.reach([[axis[:1] for axis in launch.box]])[..., 0].T
    return whole if 2 * _weights(launch, (stops - starts).tolist()) > whole else 0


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
