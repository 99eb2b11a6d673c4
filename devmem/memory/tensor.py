"""A tensor: a shape and a dtype over device memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from devmem.errors import DtypeError, InvalidState, ShapeError
from devmem.hal.exchange import DLPACK_CUDA, DLPACK_HOST
from devmem.memory.context import active
from devmem.memory.lending import Native, cuda_array_interface, export
from devmem.memory.region import Backing, Region
from devmem.spec import DenseForm, Dtype, Shape, Signature, checked_shape, dense_strides
from devmem_shaders.operand import Operand
from devmem_shaders.sizes import example, is_multiple, same

if TYPE_CHECKING:
    from devmem.memory.device import Device
    from devmem.memory.slot import Slot

_new = object.__new__
_COMPARABLE = (Operand, int, float, np.ndarray, np.generic)


@cache
def _ops() -> ModuleType:
    """Python's operators on tensors are the one way from this layer to a later one."""
    from devmem import ops

    return ops


def _operator(name: str, *, swap: bool = False) -> Callable[..., Tensor]:
    is_equality = name in ("equal", "not_equal")

    def method(*operands: Any) -> Tensor:
        if is_equality and not isinstance(operands[1], _COMPARABLE):
            return NotImplemented  # type: ignore[no-any-return]
        result: Tensor = getattr(_ops(), name)(*(operands[::-1] if swap else operands))
        return result

    return method


def _operators(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    return _operator(name), _operator(name, swap=True)


class Tensor(Operand):
    """The tensors that callers hold are dense and lie in a `Region`.

    While a function is traced, and inside operators, a tensor lies in a `Slot`, which has no
    memory yet. Inside operators it may also be a strided view, `offset` elements into its slot.
    """

    __slots__ = ("device", "dtype", "offset", "shape", "signature", "storage", "strides")
    __array_ufunc__ = None  # makes `array + tensor` come here

    def __init__(
        self,
        device: Device,
        shape: Shape,
        dtype: Dtype,
        storage: Region | Slot,
        strides: Shape | None = None,
        offset: int = 0,
        signature: Signature | None = None,
    ) -> None:
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self.storage = storage
        self.strides = dense_strides(shape) if strides is None else strides
        self.offset = offset
        self.signature = signature
        """What calls look their schedules up by. The first one notes it, if its maker did not."""

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)} on {self.device.id}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _uploaded, (self.device, self.numpy(), self._stored_as())

    def __copy__(self) -> Tensor:
        copy = Context().run(self.device.empty, self.shape, self.dtype)
        copy.region.copy_from(self.region.subregion(0, self.nbytes))
        return copy

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def _stored_as(self) -> dict[str, Any]:
        """The options of `Device.tensor` that give this tensor's storage type."""
        return {}

    def __len__(self) -> int:
        if not self.shape:
            raise DtypeError(f"{self} has no axes, and so no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        raise InvalidState("A tensor has no truth value. Read it with .numpy() first.")

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")
    __lshift__, __rlshift__ = _operators("left_shift")
    __rshift__, __rrshift__ = _operators("right_shift")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("invert")

    def __getitem__(self, key: Any) -> Tensor:
        """As in NumPy, also with masks and indices. Outside a program the result is a copy."""
        from devmem.ops.general.masks import indexed

        return indexed(self, key)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def aligned(self) -> bool:
        if isinstance(self.storage, Region):
            return self.storage.place()[1] % (4 * self.dtype.itemsize) == 0
        return self.storage.aligned and is_multiple(self.offset, 4)

    @property
    def region(self) -> Region:
        if not isinstance(self.storage, Region):
            raise InvalidState(
                "A tensor has no contents while its function is being compiled. "
                "Return it, and read the program's result."
            )
        return self.storage

    def dense(self) -> Tensor:
        """The tensor itself, or a dense copy if it has a storage type or a lower precision."""
        return self

    def operand(self) -> Tensor:
        """What kernels are given in its place."""
        return self

    def note_signature(self) -> Signature:
        """For a tensor that has contents. Moving them never changes it."""
        self.region.locate()
        self.signature = self.shape, self.dtype, self.aligned
        return self.signature

    def numpy(self, *, copy: bool = True) -> NDArray[Any]:
        """The elements on the host, after the queued work that writes them.

        Without `copy` it is a writable view that keeps the memory alive, if that is mapped.
        """
        if not copy:
            return np.ndarray(self.shape, self.dtype, self.region.host_view())
        region = self.storage if type(self.storage) is Region else self.region  # it saves a call
        if self.device.guarded:
            shadow, start = region.shadow()
            shadow.require_written(start, self.nbytes, self.dtype.itemsize)
        return region.read_as(self.shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy(copy=copy is not False)
        # A write to a copy that nobody asked for would be lost without a trace.
        array.flags.writeable = copy is not None
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        """The host, unless other libraries can work on this device's own memory."""
        return self.device.adapter.dlpack_device or DLPACK_HOST

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return export(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        dense = type(self) is Tensor and isinstance(self.storage, Region)
        if self.__dlpack_device__()[0] != DLPACK_CUDA or not dense:
            raise AttributeError(f"{self} is not dense CUDA memory.")
        return cuda_array_interface(self)

    def native(self) -> Native:
        return self.region.native()

    @contextmanager
    def map(self) -> Iterator[NDArray[Any]]:
        """Expose the elements on any device. Leaving the block publishes changes."""
        with self.region.map() as host:
            yield host.view(self.dtype).reshape(self.shape)

    def free(self) -> None:
        self.region.free()

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in another shape, without a copy. One extent may be -1."""
        resolved = self._resolve(shape[0] if len(shape) == 1 else shape)
        if active():
            from devmem.ops.general.views import reshape

            return reshape(self, resolved)
        return Tensor(self.device, resolved, self.dtype, self.region)

    def _resolve(self, shape: Any) -> Shape:
        extents = list(shape) if np.iterable(shape) else [shape]
        unknown = [
            k for k, extent in enumerate(extents) if np.isscalar(extent) and same(extent, -1)
        ]
        if len(unknown) == 1:
            extents[unknown[0]] = 1
            known = math.prod(checked_shape(extents))
            extents[unknown[0]] = self.size // known if example(known) or known else 0
        resolved = checked_shape(extents)
        if math.prod(resolved) != self.size:
            raise ShapeError(f"Cannot reshape {self.shape} into {shape}.")
        return resolved


def _uploaded(device: Device, array: NDArray[Any], options: dict[str, Any]) -> Tensor:
    """In an empty context, so that it has contents even while a function is being traced."""
    return Context().run(device.tensor, array, **options)


def dense_tensor(device: Device, form: DenseForm, memory: Backing) -> Tensor:
    """A tensor that is the whole of an allocation. Its constructor would slow a tiny call."""
    x = _new(Tensor)
    x.device, x.shape, x.dtype = device, form.shape, form.dtype
    x.strides, x.offset, x.signature = form.strides, 0, form.signature
    x.storage = Region(device, memory, 0, form.nbytes)
    return x
