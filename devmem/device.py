"""A device: where regions and tensors come from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from devmem.connection import Connection
from devmem.driver import Adapter, Backend
from devmem.errors import InvalidArgument
from devmem.graph.context import active
from devmem.graph.eager import EagerRunner
from devmem.graph.library import KernelLibrary
from devmem.memory.allocator import CachingAllocator, Stats
from devmem.region import Region, whole_number
from devmem.spec import Spec, host_array
from devmem.tensor import Tensor


class Device:
    """One processor and its memory. Its driver starts on first use."""

    def __init__(self, backend: str, number: int, plugin: Backend, adapter: Adapter) -> None:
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
        self.allocator = CachingAllocator(self.id, self.connection, self.limits)
        self.kernels = KernelLibrary(self.connection, self.target)
        self.eager = EagerRunner(self)

    def __repr__(self) -> str:
        return f"<Device {self.id}: {self.name}>"

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def allocate(self, nbytes: int, alignment: int = 1, *, name: str = "a region") -> Region:
        """Bytes with unspecified contents, from the caching allocator."""
        nbytes = whole_number(nbytes, "A region's size")
        return Region(self, self.allocator.allocate(nbytes, alignment, name), 0, nbytes)

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Tensor:
        """A tensor with unspecified contents."""
        spec = Spec(shape, dtype)
        if context := active():
            return context.empty(self, spec)
        return Tensor(self, spec.shape, spec.dtype, self.allocate(spec.nbytes, name="a tensor"))

    def tensor(self, data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A copy of `data` on this device."""
        array = host_array(data, dtype)
        if context := active():
            return context.constant(self, array)
        tensor = self.empty(array.shape, array.dtype)
        tensor.region.write(array)
        return tensor

    def synchronize(self) -> None:
        """Wait for all queued work."""
        self.connection.synchronize()

    def stats(self) -> Stats:
        return self.allocator.stats()

    def trim(self) -> None:
        """Give cached memory back to the driver."""
        self.eager.clear()
        self.allocator.trim()

    def reopen(self, **changes: Any) -> Device:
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
        return Device(self.backend, self.number, self.plugin, adapter)

    def close(self) -> None:
        """Release the driver. Using the device or its memory afterwards is an error."""
        if self.connection.usable:
            self.eager.clear()
            self.allocator.close()
        self.connection.close()
