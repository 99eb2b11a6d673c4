"""A region: a checked range of bytes on a device."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from devmem.driver import Bytes
from devmem.errors import DeviceMismatch, DtypeError, InvalidArgument, OutOfRange, UseAfterFree

if TYPE_CHECKING:
    from devmem.device import Device
    from devmem.memory.allocator import Block, Lease
    from devmem.tensor import Tensor


class Backing(Protocol):
    """Where a region's bytes are at the moment: a lease, a parent region or a place in a pool."""

    def locate(self) -> tuple[Lease, int]:
        """The lease that keeps the bytes, and their offset in its block."""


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

    def address(self) -> tuple[Block, int]:
        """The driver's block, and the offset in it."""
        lease, offset = self.locate()
        return lease.block, offset

    def subregion(self, offset: int, size: int) -> Region:
        """Any range of these bytes. It keeps them alive."""
        self.locate()
        try:
            offset, size = operator.index(offset), operator.index(size)
        except TypeError:
            raise DtypeError(f"A range is two integers, not {offset!r} and {size!r}.") from None
        if offset < 0 or size < 0 or offset + size > self.nbytes:
            raise OutOfRange(
                f"{size:,} bytes at offset {offset:,} lie outside a region of {self.nbytes:,} bytes."
            )
        return Region(self.device, self, offset, size)

    def write(self, data: Any) -> None:
        """Copy an array's or a buffer's bytes to the start of the region."""
        source = _bytes_of(data)
        block, offset = self.address()
        if source.size > self.nbytes:
            raise OutOfRange(f"{source.size:,} bytes do not fit a region of {self.nbytes:,}.")
        if source.size:
            with self.device.connection as driver:
                driver.write(0, block.handle, offset, source)

    def read(self) -> Bytes:
        """A copy of the bytes, after all queued work."""
        block, offset = self.address()
        out = np.empty(self.nbytes, np.uint8)
        if out.size:
            with self.device.connection as driver:
                driver.read(0, block.handle, offset, out)
        return out

    def copy_from(self, source: Region) -> None:
        """Queue a copy of all of `source` to the start of the region. They may overlap."""
        if source.device is not self.device:
            raise DeviceMismatch(f"Cannot copy from {source.device.id} to {self.device.id}.")
        size = source.nbytes
        (target, to), (origin, at) = self.subregion(0, size).address(), source.address()
        if target is origin and abs(to - at) < size:
            with self.device.allocate(size) as between:
                between.copy_from(source)
                self.copy_from(between)
        elif size:
            with self.device.connection as driver:
                driver.copy(0, target.handle, to, origin.handle, at, size)

    @contextmanager
    def map(self) -> Iterator[Bytes]:
        """Wait for queued work and expose the bytes. Leaving the block publishes changes."""
        lease, offset = self.locate()
        if lease.block.host is not None:
            self.device.synchronize()
            yield lease.host_view(offset, self.nbytes)
            return
        staged = self.read()
        try:
            yield staged
        finally:
            if self._backing is not None:
                self.write(staged)

    def view(self, shape: int | Sequence[int], dtype: DTypeLike) -> Tensor:
        """A tensor in the first bytes of this region."""
        from devmem.spec import Spec
        from devmem.tensor import Tensor

        spec = Spec(shape, dtype)
        part = self.subregion(0, spec.nbytes)
        if part.address()[1] % spec.dtype.itemsize:
            raise InvalidArgument(
                f"A {spec.dtype} tensor must start at a multiple of {spec.dtype.itemsize} bytes."
            )
        return Tensor(self.device, spec.shape, spec.dtype, part)


def whole_number(value: Any, what: str) -> int:
    if not isinstance(value, int | np.integer) or value < 0:
        raise InvalidArgument(f"{what} must be a whole number, not {value!r}.")
    return int(value)


def _bytes_of(data: Any) -> Bytes:
    if not isinstance(data, np.ndarray):
        try:
            data = np.asarray(memoryview(data))
        except TypeError:
            raise DtypeError(f"Expected an array or bytes, not {type(data).__name__}.") from None
    if data.dtype.hasobject:
        raise DtypeError("An array of Python objects has no bytes to copy.")
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
