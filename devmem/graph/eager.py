"""Eager calls: an operator's schedule is cached, and its memory comes from the allocator."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from devmem.errors import DtypeError
from devmem.graph.context import require_device
from devmem.graph.launch import Launch, Slot, lifetimes, rehoused
from devmem.graph.running.executable import Executable
from devmem.graph.schedule import ScheduleBuilder, Signature
from devmem.graph.trees import map_tensors, outline
from devmem.region import Region
from devmem.tensor import Tensor

if TYPE_CHECKING:
    from devmem.device import Device
    from devmem.graph.operator import Operator

_MOST_SCHEDULES = 256


def run_eagerly(operator: Operator[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves: list[Any] = []
    key = operator, outline(args, leaves), outline(kwargs, leaves) if kwargs else None
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            return leaf.device.eager.run(key, operator, (args, kwargs), leaves)
    raise DtypeError(
        "An operator needs a tensor among its operands, which says where it runs. "
        "Make one with `devmem.device().tensor(array)`."
    )


def on_device(device: Device, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return device.tensor(value)
    require_device(device, value.device)
    return value


def gather(device: Device, values: Sequence[Any]) -> tuple[tuple[Signature, ...], list[Region]]:
    """The signatures and regions of inputs. Arrays are uploaded, and stored tensors converted."""
    signatures, regions = [], []
    converted: dict[int, Tensor] = {}
    for x in values:
        if type(x) is not Tensor or x.device is not device:
            if id(x) not in converted:
                converted[id(x)] = on_device(device, x).operand()
            x = converted[id(x)]
        regions.append(x.region)
        signatures.append((x.shape, x.dtype, x.aligned))
    return tuple(signatures), regions


class EagerRunner:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._cache: dict[Hashable, Executable] = {}

    def clear(self) -> None:
        self._cache.clear()

    def run(
        self, key: Hashable, operator: Operator[..., Any], arguments: Any, leaves: list[Any]
    ) -> Any:
        signatures, regions = gather(self._device, leaves)
        executable = self._cache.get((key, signatures))
        if executable is None:
            with self._device.connection:
                executable = self._lower(operator, arguments, signatures)
                if len(self._cache) >= _MOST_SCHEDULES:
                    del self._cache[next(iter(self._cache))]
                self._cache[key, signatures] = executable
        return executable.run(regions)

    def _lower(
        self, operator: Operator[..., Any], arguments: Any, signatures: tuple[Signature, ...]
    ) -> Executable:
        def body(inputs: list[Tensor]) -> Any:
            remaining = iter(inputs)
            args, kwargs = map_tensors(lambda _: next(remaining), arguments)
            return operator.lower(*args, **kwargs)

        builder = ScheduleBuilder(self._device)
        builder.label = operator.name
        schedule = builder.lower(signatures, body)
        if not self._device.guarded:  # guards tell a temporary's first write from its slot
            schedule.launches = _taking_turns(schedule.launches)
        return Executable(self._device, schedule, {})


def _taking_turns(launches: list[Launch]) -> list[Launch]:
    """A run allocates all its slots at once, so a temporary moves into one that is done with."""
    busy_until: dict[Slot, int] = {}
    places: dict[Slot, tuple[Slot, int]] = {}
    for slot, steps in lifetimes(launches).items():
        idle = (x for x, end in busy_until.items() if end <= steps.start)
        fitting = (x for x in idle if x.nbytes >= slot.nbytes)
        host = min(fitting, key=lambda x: x.nbytes, default=slot)
        busy_until[host] = steps.stop
        if host is not slot:
            places[slot] = host, 0
    return rehoused(launches, places)
