"""A tensor: a shape and a dtype over device memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from devmem.errors import InvalidState, ShapeError
from devmem.graph.context import active
from devmem.region import Region
from devmem.spec import Dtype, Shape, checked_shape, dense_strides
from devmem_shaders.kernel import Operand

if TYPE_CHECKING:
    from devmem.device import Device
    from devmem.graph.schedule import Slot


def _operator(name: str, *, swap: bool = False) -> Callable[..., Tensor]:
    def method(*operands: Any) -> Tensor:
        from devmem import ops

        result: Tensor = getattr(ops, name)(*(operands[::-1] if swap else operands))
        return result

    return method


class Tensor(Operand):
    """The tensors that callers hold are dense and lie in a `Region`.

    While a function is traced, and inside operators, a tensor lies in a `Slot`, which has no
    memory yet. Inside operators it may also be a strided view, `offset` elements into its slot.
    """

    __slots__ = ("device", "dtype", "offset", "shape", "storage", "strides")
    __array_ufunc__ = None  # makes `array + tensor` come here

    def __init__(
        self,
        device: Device,
        shape: Shape,
        dtype: Dtype,
        storage: Region | Slot,
        strides: Shape | None = None,
        offset: int = 0,
    ) -> None:
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self.storage = storage
        self.strides = dense_strides(shape) if strides is None else strides
        self.offset = offset

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)} on {self.device.id}>"

    def __bool__(self) -> bool:
        raise InvalidState("A tensor has no truth value. Read it with .numpy() first.")

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)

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
            return self.storage.locate()[1] % (4 * self.dtype.itemsize) == 0
        return self.storage.aligned and self.offset % 4 == 0

    @property
    def region(self) -> Region:
        if not isinstance(self.storage, Region):
            raise InvalidState(
                "A tensor has no contents while its function is being compiled. "
                "Return it, and read the program's result."
            )
        return self.storage

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, after all queued work."""
        return self.region.read().view(self.dtype).reshape(self.shape)

    def free(self) -> None:
        self.region.free()

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in another shape, without a copy. One extent may be -1."""
        resolved = self._resolve(shape[0] if len(shape) == 1 else shape)
        if active():
            from devmem.ops.views import reshape

            return reshape(self, resolved)
        return Tensor(self.device, resolved, self.dtype, self.region)

    def _resolve(self, shape: Any) -> Shape:
        extents = list(shape) if isinstance(shape, Sequence) else [shape]
        if extents.count(-1) == 1:
            known = math.prod(checked_shape([extent for extent in extents if extent != -1]))
            extents[extents.index(-1)] = self.size // max(known, 1)
        resolved = checked_shape(extents)
        if math.prod(resolved) != self.size:
            raise ShapeError(f"Cannot reshape {self.shape} into {shape}.")
        return resolved
