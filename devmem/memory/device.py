"""A device: where regions and tensors come from."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

from numpy.typing import ArrayLike, DTypeLike

from devmem.errors import BackendUnavailable, InvalidArgument
from devmem.hal.connection import Connection
from devmem.hal.driver import Adapter, Backend
from devmem.hal.queues import Queue, Queues
from devmem.lru import Lru
from devmem.memory.allocator import CachingAllocator, checked_alignment
from devmem.memory.context import active
from devmem.memory.extensions import Extensions
from devmem.memory.faults import Faults
from devmem.memory.lending import allocate_native
from devmem.memory.region import Region, shared_bytes
from devmem.memory.shadow import guard, report_leaks
from devmem.memory.statistics import Holder, Stats
from devmem.memory.tensor import Tensor, dense_tensor
from devmem.spec import Spec, dense_form, host_array, whole_number

if TYPE_CHECKING:
    from devmem.memory.storage import Storage
    from devmem.memory.trace import MemoryTrace

_MOST_BUILDS = 128
_MOST_EAGER_CALLS = 256


class Device:
    """One processor and its memory. Its driver starts on first use."""

    extensions: ClassVar[Extensions]

    def __init__(
        self,
        backend: str,
        number: int,
        plugin: Backend,
        adapter: Adapter,
        guarded: bool | None = None,
    ) -> None:
        self.backend = backend
        self.id = f"{backend}:{number}"
        self.name = adapter.name
        self.kind = adapter.kind
        self.limits = adapter.limits
        self.target = adapter.target
        self.number = number
        self.plugin = plugin
        self.adapter = adapter
        self.connection = Connection(self.id, plugin, adapter)
        self.queues = Queues(self.connection, self.limits.queues)
        self.faults = Faults()
        self.allocator = CachingAllocator(self)
        # What the layers that launch kernels keep for each device.
        self.loaded: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self.builds: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self.recent_builds: Lru[Any] = Lru(_MOST_BUILDS)
        self.eager: Lru[Any] = Lru(_MOST_EAGER_CALLS)
        self._packer: Device | None = None
        self.guarded = _debugging() if guarded is None else guarded
        """Whether every access of every kernel is checked. `DEVMEM_DEBUG=1` turns it on."""
        if self.guarded:
            guard(self)

    def __repr__(self) -> str:
        return f"<Device {self.id}: {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _receivers_device, (self.id,)

    def __deepcopy__(self, memo: object) -> Device:
        return self

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def packer(self) -> Device:
        """The device that packs this one's weights: itself, unless it only builds."""
        if self._packer is None and self.adapter.packer:
            self._packer = Device(
                self.backend, self.number, self.plugin, self.adapter.packer, False
            )
        return self._packer or self

    def allocate(self, nbytes: int, alignment: int = 1, *, name: str = "a region") -> Region:
        """Bytes with unspecified contents, from the caching allocator."""
        nbytes = whole_number(nbytes, "A region's size")
        lease = self.allocator.allocate(nbytes, checked_alignment(alignment), str(name))
        return Region(self, lease, 0, nbytes)

    def import_memory(self, memory: Any) -> Region:
        """A caller's array or buffer, shared without a copy. It is never pooled or freed."""
        shared = shared_bytes(memory)
        return Region(self, self.allocator.wrap(shared), 0, shared.size)

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        storage: Storage | None = None,
        precision: DTypeLike | None = None,
    ) -> Tensor:
        """A tensor with unspecified contents. It is dense unless it prefers a `storage` type."""
        if storage is not None or precision is not None:
            from devmem.memory.storage.stored import stored_empty

            return stored_empty(self, Spec(shape, dtype), storage, precision or "f32")
        if context := active():
            return context.empty(self, Spec(shape, dtype))
        form = dense_form(shape, dtype)
        return dense_tensor(self, form, self.allocator.lease(form.nbytes, form))

    def tensor(
        self,
        data: ArrayLike,
        dtype: DTypeLike | None = None,
        *,
        storage: Storage | None = None,
        precision: DTypeLike | None = None,
    ) -> Tensor:
        """A copy of `data` on this device."""
        if storage is not None or precision is not None:
            from devmem.memory.storage.stored import stored_copy

            return stored_copy(self, data, dtype, storage, precision or "f32")
        array = host_array(data, dtype)
        if context := active():
            return context.constant(self, array)
        tensor = self.empty(array.shape, array.dtype)
        tensor.region.write(array)
        return tensor

    def tensor_in(self, region: Region, spec: Spec) -> Tensor:
        """For `Region.view`, which has checked that the two fit."""
        return Tensor(self, spec.shape, spec.dtype, region)

    def from_dlpack(self, array: Any, *, copy: bool | None = None) -> Tensor:
        """Another library's array, shared if possible. `copy` demands or forbids a copy."""
        return self.extensions.from_dlpack(self, array, copy)

    def from_native(self, array: Any, *, copy: bool | None = None) -> Tensor:
        """The same for an array of the backend's own library, such as pyopencl."""
        return self.extensions.from_native(self, array, copy)

    def allocate_native(self, nbytes: int) -> Any:
        """An allocator for the backend's own array library, so that a process has one pool."""
        return allocate_native(self, nbytes)

    def adopt(self, queue: Any) -> Device:
        """An independent instance of this device, whose queue 0 is the application's."""
        adapter = replace(self.adapter, adopted=self.plugin.adopt(self.adapter, queue))
        return Device(self.backend, self.number, self.plugin, adapter, self.guarded)

    def queue(self, number: int = 0) -> Queue:
        """Work goes to queue 0 outside `with queue:`. Numbers wrap at `limits.queues`."""
        queue = self.queues.all[whole_number(number, "A queue's number") % self.limits.queues]
        if queue.number:
            self.connection.queues_in_use = self.limits.queues
        return queue

    def synchronize(self) -> None:
        """Wait for all queued work."""
        self.connection.synchronize()

    def stats(self) -> Stats:
        return self.allocator.stats()

    def reset_peaks(self) -> None:
        self.allocator.reset_peaks()

    def holders(self) -> list[Holder]:
        """The live allocations by name, largest first."""
        return self.allocator.holders()

    def trace_memory(self) -> MemoryTrace:
        """`with dev.trace_memory() as trace:` records allocations, for `trace.memory_map()`."""
        from devmem.memory.trace import MemoryTrace

        return MemoryTrace(self)

    @property
    def memory_limit(self) -> int:
        """The most bytes to reserve from the driver. Setting None restores the device's own."""
        return self.allocator.limit

    @memory_limit.setter
    def memory_limit(self, limit: int | None) -> None:
        limit = self.limits.memory if limit is None else whole_number(limit, "A memory limit")
        self.allocator.set_limit(min(limit, self.limits.memory))

    def trim(self) -> None:
        """Give cached memory, and kernels that no program uses, back to the driver."""
        self.eager.clear()
        self.recent_builds.clear()
        self.connection.collect()
        self.allocator.trim()

    def reopen(self, *, guarded: bool | None = None, **changes: Any) -> Device:
        """An independent instance of this device, with some limits or target fields replaced.

        With `max_binding=1 << 20`, say, it behaves like hardware with that limit.
        """
        adapter = self.adapter
        for part in ("limits", "target"):
            description = getattr(adapter, part)
            names = {field.name for field in fields(description)} & changes.keys()
            narrowed = replace(description, **{name: changes.pop(name) for name in names})
            adapter = replace(adapter, **{part: narrowed})
        if changes:
            raise InvalidArgument(
                f"Neither a limit nor a field of the target: {', '.join(changes)}."
            )
        guarded = self.guarded if guarded is None else guarded
        return Device(self.backend, self.number, self.plugin, adapter, guarded)

    def close(self) -> None:
        """Release the driver. Using the device or its memory afterwards is an error."""
        try:
            if self.guarded:
                report_leaks(self)
            if self.connection.usable and self.connection.opened:
                self.eager.clear()
                self.allocator.close()
        finally:
            self.connection.close()
            self.eager.clear()
            self.recent_builds.clear()


def _receivers_device(name: str) -> Device:
    """The one of the same name, or the default device in a process that has none such."""
    try:
        return Device.extensions.device_named(name)
    except BackendUnavailable:
        return Device.extensions.device_named(None)


def _debugging() -> bool:
    return os.environ.get("DEVMEM_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off")
