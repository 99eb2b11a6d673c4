"""Eager calls: an operator's schedule is cached, and its memory comes from the allocator."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from devmem.errors import DtypeError
from devmem.graph.context import require_device
from devmem.graph.dispatches import dispatches_of
from devmem.graph.executable import Executable
from devmem.graph.schedule import ScheduleBuilder, Signature, Slot
from devmem.graph.trees import map_tensors, outline
from devmem.tensor import Tensor

if TYPE_CHECKING:
    from devmem.device import Device
    from devmem.graph.operator import Operator

_MOST_SCHEDULES = 256


def run_eagerly(operator: Operator[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves: list[Any] = []
    key = operator, outline((args, kwargs), leaves)
    device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
    if device is None:
        raise DtypeError(
            f"{operator.name} needs a tensor, which says where it runs. "
            "Make one with `devmem.device().tensor(array)`."
        )
    return device.eager.run(key, operator, (args, kwargs), [on_device(device, x) for x in leaves])


def on_device(device: Device, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return device.tensor(value)
    require_device(device, value.device)
    return value


def signature_of(tensor: Tensor) -> Signature:
    return tensor.shape, tensor.dtype, tensor.aligned


class EagerRunner:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._cache: dict[Hashable, tuple[Executable, list[Slot]]] = {}

    def clear(self) -> None:
        self._cache.clear()

    def run(
        self, key: Hashable, operator: Operator[..., Any], arguments: Any, inputs: list[Tensor]
    ) -> Any:
        signatures = tuple(map(signature_of, inputs))
        given = [tensor.region for tensor in inputs]
        with self._device.connection as driver:
            found = self._cache.pop((key, signatures), None)
            executable, owned = found or self._lower(operator, arguments, signatures)
            self._cache[key, signatures] = executable, owned  # the most recently used come last
            regions = executable.allocate(owned)
            slots = executable.schedule.inputs + owned
            if self._device.guarded:
                executable.run_guarded(slots, given + regions)
            elif executable.steps:
                addresses = executable.addresses(slots, given + regions)
                queue = self._device.queues.claim(given + regions)
                driver.launch(queue, dispatches_of(executable.steps, addresses))
        return executable.results(regions)

    def _lower(
        self, operator: Operator[..., Any], arguments: Any, signatures: tuple[Signature, ...]
    ) -> tuple[Executable, list[Slot]]:
        def body(inputs: list[Tensor]) -> Any:
            remaining = iter(inputs)
            args, kwargs = map_tensors(lambda _: next(remaining), arguments)
            return operator.lower(*args, **kwargs)

        builder = ScheduleBuilder(self._device)
        builder.label = operator.name
        schedule = builder.lower(signatures, body)
        executable = Executable(self._device, schedule, {})
        if len(self._cache) >= _MOST_SCHEDULES:
            del self._cache[next(iter(self._cache))]
        return executable, executable.outputs + schedule.slots("temporary")
