"""A region: a checked range of bytes on a device."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from devmem.errors import DtypeError, InvalidArgument, OutOfRange, Unsupported, UseAfterFree
from devmem.hal.driver import Bytes
from devmem.memory.context import require_device
from devmem.memory.faults import report
from devmem.memory.lease import HostView, Lease
from devmem.memory.lending import Native, native_memory
from devmem.spec import Dtype, Shape, Spec, require_native_order

if TYPE_CHECKING:
    from devmem.hal.queues import Event
    from devmem.memory.device import Device
    from devmem.memory.shadow import Shadow
    from devmem.memory.spans import Block
    from devmem.memory.tensor import Tensor

_BYTE = np.dtype(np.uint8)


class _Pending(NamedTuple):
    token: Any


class Backing(Protocol):
    """Where a region's bytes are at the moment: a lease, a parent region or a place in a pool."""

    def locate(self) -> tuple[Lease, int]:
        """The lease that keeps the bytes, and their offset in its block."""

    def place(self) -> tuple[Block, int]:
        """The driver's block and the offset in it, while the connection's lock is held.

        The next allocation may move the bytes.
        """

    def shadow(self) -> tuple[Shadow, int]:
        """What guards know of the bytes, and their offset in it. Only a guarded device has this."""


class Region:
    """It is freed by `free`, by leaving a `with` block, or when nothing refers to it."""

    __slots__ = ("__weakref__", "_backing", "_offset", "device", "nbytes")

    def __init__(self, device: Device, backing: Backing, offset: int, nbytes: int) -> None:
        self.device = device
        self.nbytes = nbytes
        self._backing: Backing | None = backing
        self._offset = offset

    def __len__(self) -> int:
        return self.nbytes

    def __repr__(self) -> str:
        state = "freed " if self._backing is None else ""
        return f"<{state}Region of {self.nbytes:,} bytes on {self.device.id}>"

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *_: object) -> None:
        self._backing = None

    def free(self) -> None:
        """Release it and its sub-regions. Freeing a sub-region leaves its parent intact."""
        if self._backing is None:
            raise UseAfterFree(f"This region of {self.nbytes:,} bytes was already freed.")
        self._backing = None

    def locate(self) -> tuple[Lease, int]:
        if self._backing is None:
            raise UseAfterFree(f"A region of {self.nbytes:,} bytes is used after it was freed.")
        lease, offset = self._backing.locate()
        return lease, offset + self._offset

    def shadow(self) -> tuple[Shadow, int]:
        self.locate()
        shadow, offset = cast(Backing, self._backing).shadow()
        return shadow, offset + self._offset

    def place(self) -> tuple[Block, int]:
        backing = self._backing
        if type(backing) is Lease:  # the usual case, on the path of every call
            return backing.span.block, backing.span.offset + self._offset
        lease, offset = self.locate()
        return lease.span.block, offset

    def address(self) -> tuple[Block, int]:
        """The driver's block, and the offset in it. From now on the bytes stay there."""
        self.report_faults()
        self.device.connection.call(self.device.allocator.pin, self.locate()[0])
        if self.device.guarded:  # they cannot see what is written through it
            self._note_written(self.nbytes)
        return self.place()

    def native(self) -> Native:
        """The API's own handle, and the range in it. Use it on the current queue's native one."""
        return native_memory(self)

    def subregion(self, offset: int, size: int) -> Region:
        """Any range of these bytes. It keeps them alive."""
        self.locate()
        try:
            offset, size = operator.index(offset), operator.index(size)
        except TypeError:
            raise DtypeError(f"A range is two integers, not {offset!r} and {size!r}.") from None
        if offset < 0 or size < 0 or offset + size > self.nbytes:
            raise OutOfRange(
                f"{size:,} bytes at offset {offset:,} lie outside a region of {self.nbytes:,}."
            )
        return Region(self.device, self, offset, size)

    def write(self, data: Any) -> None:
        """Queue a copy of an array's or a buffer's bytes to the start of the region."""
        source = _bytes_of(data)
        if source.size > self.nbytes:
            raise OutOfRange(f"{source.size:,} bytes do not fit a region of {self.nbytes:,}.")
        connection = self.device.connection
        if (token := connection.call(self._write, source, False)) is not None:
            connection.wait(token)
            connection.call(self._write, source, True)
        if self.device.faults.runs and source.size:
            self._forget_faults(source.size)
        if self.device.guarded and source.size:
            self._note_written(source.size)

    def read(self) -> Bytes:
        """A copy of the bytes, after the queued work that uses them."""
        return self.read_as((self.nbytes,), _BYTE)

    def read_as(self, shape: Shape, dtype: Dtype) -> NDArray[Any]:
        """`read` into an array, which the caller knows to be of the region's size."""
        device = self.device
        array = device.connection.call(self._read, shape, dtype, False)
        if type(array) is _Pending:
            device.connection.wait(array.token)
            array = device.connection.call(self._read, shape, dtype, True)
        if device.faults.runs:
            self.report_faults(finished=self.nbytes > 0)
        return array  # type: ignore[no-any-return]

    def read_finished(self) -> Bytes:
        """`read` for a caller who has waited for the work on these bytes."""
        return cast(Bytes, self.device.connection.call(self._read, (self.nbytes,), _BYTE, True))

    def read_async(self) -> Download:
        """Queue a snapshot of the bytes, and return without waiting. Later work may change them."""
        snapshot = self.device.allocate(self.nbytes, name="a download")
        snapshot.copy_from(self)
        return Download(snapshot, self.device.queues.current.record())

    def copy_from(self, source: Region) -> None:
        """Queue a copy of all of `source` to the start of the region. They may overlap."""
        if not isinstance(source, Region):
            raise DtypeError(f"Expected a region, not {type(source).__name__}. Use `write`.")
        require_device(self.device, source.device)
        if not self.device.connection.call(self.subregion(0, source.nbytes)._copy_apart, source):
            with self.device.allocate(source.nbytes) as between:
                between.copy_from(source)
                self.copy_from(between)
        elif source.nbytes:
            self.note_copied(source)

    @property
    def mapped(self) -> bool:
        """Whether the host can use the bytes where they lie."""
        self.device.connection.require_usable()
        return self.device.connection.call(self.place)[0].host is not None

    def host_view(self) -> Bytes:
        """The bytes themselves, after all queued work. The view keeps them alive."""
        if not self.mapped:
            raise Unsupported(
                f"The host cannot reach the memory of {self.device.id} directly. "
                "Map it first (`with x.map() as host:`), or copy it (`numpy()`, `read`, `write`)."
            )
        _, offset = self.address()
        self.device.synchronize()
        return np.asarray(HostView(self.locate()[0], self.device.connection, offset, self.nbytes))

    @contextmanager
    def map(self) -> Iterator[Bytes]:
        """Wait for queued work and expose the bytes. Leaving the block publishes changes."""
        if self.mapped:
            yield self.host_view()
            return
        staged, abandoned = self.read(), False
        try:
            yield staged
        except GeneratorExit:  # the block's exit was interrupted, and the bytes may be stale by now
            abandoned = True
            raise
        finally:
            if self._backing is not None and not abandoned:
                self.write(staged)

    def view(self, shape: int | Sequence[int], dtype: DTypeLike) -> Tensor:
        """A tensor in the first bytes of this region."""
        spec = Spec(shape, dtype)
        require_native_order(dtype)
        part = self.subregion(0, spec.nbytes)
        self.device.connection.require_usable()
        block, offset = self.device.connection.call(part.place)
        start = 0 if (host := block.host) is None else host.ctypes.data
        if (start + offset) % spec.dtype.itemsize:
            raise InvalidArgument(
                f"A {spec.dtype} tensor must start at a multiple of {spec.dtype.itemsize} bytes."
            )
        return self.device.tensor_in(part, spec)

    def publish(self) -> None:
        """A run has written to this input. One that stands for other memory passes that on."""

    def note_copied(self, source: Region) -> None:
        """`source` was copied to the start of the region, with what is known of its bytes."""
        if self.device.faults.runs:
            self._forget_faults(source.nbytes)
            self.device.faults.spread([source], [self])
        if self.device.guarded:
            shadow, start = source.shadow()
            self._note_written(source.nbytes, shadow.written[start : start + source.nbytes].copy())

    def report_faults(self, *, finished: bool = False) -> None:
        """Raise a fault of the work behind these bytes. Unless that has `finished`, this waits."""
        lease = self.locate()[0]
        report(lease.runs, finished=finished)
        lease.runs = ()

    # The next three hold the connection's lock. A transfer gives a token if it would have to wait.

    def _write(self, source: Bytes, waited: bool) -> Any:
        driver, (block, offset) = self.device.connection.driver, self.place()
        if not source.size:
            return None
        queue = self.device.queues.claim((self,))
        token = None if waited else driver.pending(queue, block.handle, source.size, True)
        if waited and block.host is not None:
            block.host[offset : offset + source.size] = source
        elif token is None:
            driver.write(queue, block.handle, offset, source)
        return token

    def _read(self, shape: Shape, dtype: Dtype, waited: bool) -> Any:
        device = self.device
        driver = device.connection.driver
        block, offset = self.place()
        if not self.nbytes:
            return np.empty(shape, dtype)
        if waited and block.host is not None:
            return np.ndarray(shape, dtype, block.host, offset).copy()
        queue = device.queues.claim((self,)) if device.queues.several else 0
        token = None if waited else driver.pending(queue, block.handle, self.nbytes, False)
        if token is not None:
            return _Pending(token)
        return driver.read_array(queue, block.handle, offset, shape, dtype)

    def _copy_apart(self, source: Region) -> bool:
        """Queue the copy, unless the two overlap."""
        self.device.connection.require_usable()
        (target, to), (origin, at) = self.place(), source.place()
        if target is origin and abs(to - at) < self.nbytes:
            return False
        if self.nbytes:
            queue = self.device.queues.claim((self, source))
            self.device.connection.copy(queue, target.handle, to, origin.handle, at, self.nbytes)
        return True

    def _forget_faults(self, overwritten: int) -> None:
        lease = self.locate()[0]
        if overwritten == lease.span.requested:
            lease.runs = ()

    def _note_written(self, size: int, which: Any = True) -> None:
        shadow, start = self.shadow()
        shadow.begin_writing()
        shadow.written[start : start + size] = which


@dataclass(frozen=True)
class Download:
    """What `read_async` gives."""

    snapshot: Region
    event: Event

    def done(self) -> bool:
        return self.event.done()

    def result(self) -> Bytes:
        """The bytes as they were when the download was queued."""
        self.event.wait()
        self.snapshot.report_faults(finished=True)
        return self.snapshot.read_finished()


def shared_bytes(data: Any) -> Bytes:
    """The bytes of an array or a buffer, without a copy."""
    array = _array_of(data)
    if not (array.flags.c_contiguous and array.flags.writeable):
        raise InvalidArgument("Only contiguous, writable memory can be imported.")
    return _bytes_of(array)


def _bytes_of(data: Any) -> Bytes:
    return _array_of(data).ravel().view(_BYTE)


def _array_of(data: Any) -> NDArray[Any]:
    if not isinstance(data, np.ndarray):
        try:
            data = np.asarray(memoryview(data))
        except TypeError:
            raise DtypeError(f"Expected an array or bytes, not {type(data).__name__}.") from None
    if data.dtype.hasobject:
        raise DtypeError("An array of Python objects has no bytes to copy.")
    require_native_order(data.dtype)
    return np.asarray(data)
