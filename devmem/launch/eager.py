"""Eager calls: an operator's executables are cached, and its memory comes from the allocator."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from devmem.errors import DtypeError, LimitExceeded
from devmem.launch.assignment import as_output
from devmem.launch.building import instantiate, symbolic_executable
from devmem.launch.generalising import UNRELATED_TO_SIZES, Generalised, History, generalised
from devmem.launch.launch import Launch, lifetimes, with_slots_moved
from devmem.launch.schedule import Schedule, ScheduleBuilder
from devmem.memory.lifetimes import blobs_of
from devmem.memory.planning import Buffer
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.runtime.inputs import Signatures, gather
from devmem.runtime.loaded import LoadedExecutable
from devmem.runtime.trees import map_tensors, outline
from devmem.runtime.variants import Runnable, Variants
from devmem_shaders.sizes import example, larger, settled
from devmem_shaders.symbols import Symbols

if TYPE_CHECKING:
    from devmem.launch.operator import Operator
    from devmem.memory.device import Device

_MOST_VARIANTS = 8


def run_eagerly(operator: Operator[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves: list[Any] = []
    form = outline(args, leaves)
    named = (*kwargs, outline(kwargs.values(), leaves)) if kwargs else None
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            device = leaf.device
            signatures, sources = gather(device, leaves)
            found = device.eager.entry(operator, form, named, signatures)
            if not found:
                kinds = tuple([(len(shape), dtype) for shape, dtype, _ in signatures])
                shared = device.eager.entry(kinds, operator, form, named)
                if not shared:
                    shared.append(_AllSizes(device))
                found.append(shared[0].instance(operator, (args, kwargs), signatures))
            return found[0].run(sources)
    raise DtypeError(
        "An operator needs a tensor among its operands, which says where it runs. "
        "Make one with `devmem.device().tensor(array)`."
    )


class _AllSizes:
    """The calls of an operator that differ only in their tensors' extents."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._history = History()
        self._variants = Variants(_MOST_VARIANTS)

    def instance(
        self, operator: Operator[..., Any], arguments: Any, signatures: Signatures
    ) -> Runnable:
        if found := self._variants.find(signatures):
            return found

        def lower(given: Signatures) -> Schedule:
            return _lowered(self._device, operator, arguments, given)

        general = generalised(signatures, self._history.varying(signatures), Symbols())
        found = self._for_all(lower, general) if general.symbols.given else None
        found = found or self._for_one(lower(signatures))
        self._history.note(signatures)
        return found

    def _for_all(
        self, lower: Callable[[Signatures], Schedule], general: Generalised
    ) -> Runnable | None:
        device, (symbols, signatures, template) = self._device, general
        try:
            schedule = lower(signatures)
        except UNRELATED_TO_SIZES:
            raise
        except Exception:  # plain sizes then give a result, or the error itself
            return None
        symbols.recording = False
        schedule = schedule.resolved(settled)
        if not device.guarded:  # guards check launches, which have plain sizes
            turns = replace(schedule, launches=_taking_turns(schedule.launches))
            if executable := symbolic_executable(device, turns, symbols, template):
                self._variants.add(loaded := LoadedExecutable(device, executable, {}))
                return loaded.instance(symbols.examples)
        with suppress(LimitExceeded):  # kernels that are built for one size may be cut more finely
            return self._for_one(schedule.resolved(example))
        return None

    def _for_one(self, schedule: Schedule) -> Runnable:
        if not self._device.guarded:  # guards tell a temporary's first write from its slot
            schedule = replace(schedule, launches=_taking_turns(schedule.launches))
        return instantiate(self._device, schedule, {})[0]


def _lowered(
    device: Device, operator: Operator[..., Any], arguments: Any, signatures: Signatures
) -> Schedule:
    def body(inputs: list[Tensor]) -> Any:
        remaining = iter(inputs)
        args, kwargs = map_tensors(lambda _: next(remaining), arguments)
        return map_tensors(as_output, operator.lower(*args, **kwargs))

    builder = ScheduleBuilder(device)
    builder.label = operator.name
    return builder.lower(signatures, body)


def _taking_turns(launches: list[Launch]) -> list[Launch]:
    """A run allocates all its slots at once, so temporaries that never meet share one."""
    spans = lifetimes(launches)
    buffers = [Buffer(steps.start, steps.stop, example(x.nbytes)) for x, steps in spans.items()]
    slots = list(spans)
    places: dict[Slot, tuple[Slot, int]] = {}
    for blob in blobs_of(buffers):
        host, *others = sorted((slots[k] for k in blob), key=lambda slot: -example(slot.nbytes))
        if others:
            shared = replace(host)
            for slot in others:
                shared.nbytes = larger(shared.nbytes, slot.nbytes)
            places |= dict.fromkeys([host, *others], (shared, 0))
    return with_slots_moved(launches, places)
