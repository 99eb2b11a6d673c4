"""Tensors that a run collects: lists of any length, and the stacked outputs of a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from devmem.errors import OutOfRange, ShapeError
from devmem.memory.region import Region
from devmem.memory.tensor import Tensor, dense_tensor
from devmem.runtime.flow import LIST
from devmem.spec import checked_shape, dense_form

if TYPE_CHECKING:
    from devmem.memory.device import Device
    from devmem.runtime.flow_memory import Usage

_FIRST_ROWS = 4


class Items:
    """Lists that grew from one another share these, so that appending takes constant time."""

    def __init__(self, usage: Usage, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.nbytes = [*tensors], sum(map(held_bytes, tensors))
        usage.count(self)


def held_bytes(x: Any) -> int:
    """Of a register's tensor. An array is not on the device, and lists count their own."""
    return x.device.allocator.padded(x.region.nbytes) if type(x) is Tensor else 0


class TensorList:
    """It never changes."""

    dtype = LIST

    def __init__(self, items: Items, length: int) -> None:
        self.items, self.length, self.shape = items, length, (length,)
        self.signature = self.shape, LIST, True

    @property
    def tensors(self) -> list[Tensor]:
        return self.items.tensors[: self.length]


def place_in(length: int, position: int, *, end: bool = False) -> int:
    """A negative position counts from the end. With `end`, the end itself is one too."""
    if not -length <= position < length + end:
        raise OutOfRange(f"The position {position} is outside a sequence of {length}.")
    return position + length if position < 0 else position


def _new(usage: Usage, *tensors: Tensor) -> TensorList:
    return TensorList(Items(usage, tensors), len(tensors))


def _insert(usage: Usage, position: int, listed: TensorList, x: Tensor) -> TensorList:
    length, tensors = listed.length, listed.items.tensors
    if (k := place_in(length, position, end=True)) == length == len(tensors):
        tensors.append(x)
        listed.items.nbytes += held_bytes(x)
        return TensorList(listed.items, length + 1)
    return _new(usage, *tensors[:k], x, *tensors[k:length])


def _erase(usage: Usage, position: int, listed: TensorList) -> TensorList:
    del (tensors := listed.tensors)[place_in(listed.length, position)]
    return _new(usage, *tensors)


def _take(usage: Usage, position: int, listed: TensorList) -> Tensor:
    return listed.items.tensors[place_in(listed.length, position)]


def _join(usage: Usage, new_axis: int, listed: TensorList) -> Tensor:
    """Along the first axis."""
    if not (tensors := listed.tensors):
        raise ShapeError("An empty sequence cannot be joined.")
    shapes = [(1, *x.shape) if new_axis else x.shape for x in tensors]
    for shape, x in zip(shapes, tensors, strict=True):
        if not shape or shape[1:] != shapes[0][1:]:
            raise ShapeError(f"A sequence's {tensors[0]} and {x} cannot be joined.")
    shape = sum(each[0] for each in shapes), *shapes[0][1:]
    joined, start = tensors[0].device.empty(shape, tensors[0].dtype), 0
    for x in tensors:
        Region(x.device, joined.region, start, x.region.nbytes).copy_from(x.region)
        start += x.region.nbytes
    return joined


OPERATIONS: dict[str, Callable[..., Tensor | TensorList]] = {
    "new": _new,
    "insert": _insert,
    "erase": _erase,
    "take": _take,
    "join": _join,
}
"""Each takes the sizes of a `ListStep`, and then its operands."""


class Stack:
    """Rows of one shape. It has room for `expected` of them, and beyond that grows by half."""

    def __init__(self, device: Device, expected: int | None) -> None:
        self._device, self._expected = device, expected or _FIRST_ROWS
        self._count = self._capacity = self.nbytes = 0
        self._memory: Any = None
        self._row: Any = None

    def add(self, x: Tensor, several: bool, usage: Usage, held: int) -> int:
        """One row, or `several`. `held` is what the run holds, with the stack and x.

        Return it without x.
        """
        count, shape = (x.shape[0], x.shape[1:]) if several else (1, x.shape)
        device, nbytes, others = self._device, x.region.nbytes // count, held - self.nbytes
        self._row = self._row or (shape, x.dtype)
        if (shape, x.dtype) != self._row:
            raise ShapeError(f"A loop's trips give the shapes {self._row[0]} and {shape} to stack.")
        if self._count + count > self._capacity:
            roomy = min(self._count * 3 // 2, device.allocator.largest // max(nbytes, 1))
            self._capacity = max(roomy, self._count + count, self._expected)
            self.nbytes = device.allocator.padded(self._capacity * nbytes)
            usage.hold(held + self.nbytes)
            old = self._memory
            self._memory = device.allocator.lease(self._capacity * nbytes, "the results of a loop")
            if filled := self._count * nbytes:
                Region(device, self._memory, 0, filled).copy_from(Region(device, old, 0, filled))
        Region(device, self._memory, self._count * nbytes, count * nbytes).copy_from(x.region)
        self._count += count
        return others + self.nbytes - held_bytes(x)

    def tensor(self) -> Tensor:
        shape, dtype = self._row
        form = dense_form(checked_shape((self._count, *shape)), dtype)
        return dense_tensor(self._device, form, self._memory)
