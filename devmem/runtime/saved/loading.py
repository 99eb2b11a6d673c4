"""`devmem.load`: a program from its file, with no compiler."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from devmem.errors import DeviceMismatch, InvalidArgument, InvalidState, LimitTooSmall, ShapeError
from devmem.memory.device import Device
from devmem.memory.manager import MemoryManager
from devmem.memory.region import Region
from devmem.runtime import registry
from devmem.runtime.constants import Store
from devmem.runtime.deferred import DeferredExecutable
from devmem.runtime.inputs import InputData, Signatures
from devmem.runtime.matching import flattened
from devmem.runtime.pools import Managers
from devmem.runtime.program import BuiltProgram, Configuration, with_total_limit
from devmem.runtime.report import MemoryReport
from devmem.runtime.saved.archive import Archive, Path, opened
from devmem.runtime.saved.compatibility import obstacle
from devmem.runtime.saved.content import Content
from devmem.runtime.trees import tensors_in
from devmem.runtime.variants import Runnable


class SavedProgram(BuiltProgram):
    """It is called like the program that was saved, and never compiles."""

    def __init__(self, content: Content, managers: Managers, store: Store | None = None) -> None:
        super().__init__(content.inputs, managers, store)
        self._content, self.size_names = content, content.size_names
        vars(self).update(content.attributes)
        for executable in content.executables:
            self.add(executable)
        if content.routine:
            self.add_routine(content.routine)
        for key, plan in content.state_plans.items():
            program = SavedProgram(plan.program, managers, self._store)
            self.state_plans[key] = plan._replace(program=program)

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidArgument(
            "A loaded program cannot be pickled. Load its file in each process, which shares the "
            "weights."
        )

    def attributes(self) -> dict[str, Any]:
        return self._content.attributes

    @property
    def memory(self) -> MemoryReport:
        """For the shapes of the latest call, or those that it was saved with."""
        return (self._current is None and self._content.memory) or self._latest().memory

    def _latest(self) -> Configuration:
        return self._current or self.configuration(self._content.signatures or ())

    def _existing(self, signatures: Signatures) -> Configuration | None:
        aligned = tuple((shape, dtype, True) for shape, dtype, _ in signatures)
        if self._routine and not self.variants:  # its flows tell only while they run
            self._refuse_other_extents(signatures)
        if not (found := super()._existing(aligned)):
            return super()._existing(signatures)
        if aligned == signatures and not self.device.guarded:
            return found
        moved = [k for k, signature in enumerate(signatures) if not signature[2]]
        return Configuration(signatures, _Adapted(self._content, self.device, found.built(), moved))

    def _configure(self, signatures: Signatures) -> Configuration:
        self._refuse_other_extents(signatures)
        self._refuse_larger_totals(signatures)
        return super()._configure(signatures)

    def _refuse_larger_totals(self, signatures: Signatures) -> None:
        if not (streamer := self._managers.streamer):
            return
        given = flattened([(shape, dtype, True) for shape, dtype, _ in signatures])
        instances = (
            x.instance_of_any_total(symbols)
            for x in self.variants
            if isinstance(x, DeferredExecutable)
            and (symbols := x.pattern.symbols(given)) is not None
        )
        if limits := [*map(streamer.smallest_limit, filter(None, instances))]:
            raise LimitTooSmall(streamer.limit, min(limits), "total_limit")

    def _refuse_other_extents(self, signatures: Signatures) -> None:
        served = self._content.served()
        for k, (name, example) in enumerate(self.inputs.items()):
            ranges = dict(example.ranges)
            for axis, extent in enumerate(signatures[k][0]):
                built = [each[k][0][axis] for each in served]
                if axis in ranges and extent not in ranges[axis]:
                    raise _outside(name, axis, extent, _described(ranges[axis]))
                if all(type(n) is int for n in built) and extent not in built:
                    raise _outside(name, axis, extent, ", ".join(map(str, sorted({*built}))))


class _Adapted:
    """Copies inputs that are not aligned, and tells guards what they cannot see being written."""

    def __init__(
        self, content: Content, device: Device, instance: Runnable, moved: list[int]
    ) -> None:
        self._device, self._instance, self._moved = device, instance, moved
        self._changed = {k for x in content.executables for k in x.changed_inputs()}
        self._changed.update(
            k for x in (content.routine.flows if content.routine else ()) for k in x.changed
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._instance, name)

    def run(self, inputs: list[InputData], pools: Sequence[Region] = ()) -> Any:
        given: list[Any] = [*inputs]
        originals = {k: given[k] for k in self._moved}
        for k, original in originals.items():
            given[k] = self._device.allocate(original.nbytes, name="an aligned input")
            given[k].copy_from(original)
        results = self._instance.run(given, pools)
        for k in self._changed.intersection(originals):
            originals[k].copy_from(given[k])
        for tensor in tensors_in(results) if self._device.guarded else ():
            tensor.region.address()
        return results


def load(
    path: Path, device: Device | str | None = None, *, total_limit: int | None = None
) -> SavedProgram:
    """Open a file of `program.save` or `devmem build`. It holds code, so load only what you trust.

    Without a `device`, it takes the first one of the file's backend that can run it.
    `total_limit` caps all that it holds on the device: weights then stream from the file.
    """
    with opened(path) as archive:
        manager, content = MemoryManager(device_for(archive, device)), archive.content()
    managers = with_total_limit(Managers(manager, manager), total_limit)
    if total_limit is None:
        return SavedProgram(content, managers)
    program = SavedProgram(content._replace(memory=None), managers)
    with suppress(InvalidState):  # sizes that depend on data are known only in a call
        _ = program.memory  # which raises if the limit is too small
    return program


def device_for(archive: Archive, wanted: Device | str | None) -> Device:
    built = archive.device
    if wanted is None:
        default = os.environ.get("DEVMEM_DEVICE", "").strip().lower()
        wanted = default if default.partition(":")[0] == built["backend"] else built["backend"]
    candidates = registry.devices_for_loading(wanted)
    for candidate in candidates:
        if not obstacle(built, candidate):
            return candidate
    device = candidates[0]
    raise DeviceMismatch(
        f"{archive.name} was built for {built['backend']} ({built['name']}), but {device.id} "
        f"({device.name}) {obstacle(built, device)}. Build it again for that device."
    )


def _described(extents: range) -> str:
    return f"{extents[0]} to {extents[-1]}" + f" in steps of {extents.step}" * (extents.step != 1)


def _outside(name: str, axis: int, extent: int, served: str) -> ShapeError:
    return ShapeError(
        f"Axis {axis} of input {name} is {extent}, but the program was saved for {served}. "
        "Build it with a range that covers this shape."
    )
