"""Eager calls: an operator's schedule is cached, and its memory comes from the allocator."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from devmem.errors import DtypeError
from devmem.graph.context import require_device
from devmem.graph.launch import Launch, Slot, lifetimes, rehoused
from devmem.graph.running.executable import Executable, Source
from devmem.graph.schedule import ScheduleBuilder
from devmem.graph.trees import map_tensors, outline
from devmem.spec import Signature
from devmem.tensor import Tensor
from devmem_shaders.types import ELEMENT_TYPES

if TYPE_CHECKING:
    from devmem.device import Device
    from devmem.graph.operator import Operator

_MOST_SCHEDULES = 256


def run_eagerly(operator: Operator[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves: list[Any] = []
    form = outline(args, leaves)
    named = (*kwargs, outline(kwargs.values(), leaves)) if kwargs else None
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            device = leaf.device
            signatures, sources = gather(device, leaves)
            key = operator, form, named, signatures
            found = device.eager.cache.get(key)
            if found is None:
                found = device.eager.add(key, operator, (args, kwargs), signatures)
            return found.run(sources)
    raise DtypeError(
        "An operator needs a tensor among its operands, which says where it runs. "
        "Make one with `devmem.device().tensor(array)`."
    )


def on_device(device: Device, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return device.tensor(value)
    require_device(device, value.device)
    return value


def gather(device: Device, values: Sequence[Any]) -> tuple[tuple[Signature, ...], list[Source]]:
    """The signatures of inputs, and where their elements are. Stored tensors are converted."""
    signatures: list[Signature] = []
    sources: list[Any] = []
    converted: dict[int, Tensor] = {}
    for x in values:
        if type(x) is not Tensor or x.device is not device:
            if type(x) is ndarray and x.dtype in ELEMENT_TYPES:
                signatures.append((x.shape, x.dtype, True))
                sources.append(x)
                continue
            if id(x) not in converted:
                converted[id(x)] = on_device(device, x).operand()
            x = converted[id(x)]
        signatures.append(x.signature or x.note_signature())
        sources.append(x.storage)  # a region, since it has a signature
    return tuple(signatures), sources


class EagerSchedules:
    def __init__(self, device: Device) -> None:
        self.cache: dict[Hashable, Executable] = {}
        self._device = device

    def clear(self) -> None:
        self.cache.clear()

    def add(
        self,
        key: Hashable,
        operator: Operator[..., Any],
        arguments: Any,
        signatures: tuple[Signature, ...],
    ) -> Executable:
        with self._device.connection:
            executable = self._lower(operator, arguments, signatures)
            if len(self.cache) >= _MOST_SCHEDULES:
                del self.cache[next(iter(self.cache))]
            self.cache[key] = executable
        return executable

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
