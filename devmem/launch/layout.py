"""Strided views, for use inside operators. None of them moves data."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from devmem.errors import ShapeError
from devmem.memory.tensor import Tensor
from devmem.spec import Shape, dense_strides
from devmem_shaders.sizes import capped, covering_power_of_two, example, is_multiple, larger, same

CHANNELS_LAST = (0, 2, 3, 1)
CHANNELS_FIRST = (0, 3, 1, 2)


class Indices(NamedTuple):
    """Like a `range`, of sizes that may be symbolic."""

    start: int
    length: int
    step: int = 1


def view(x: Tensor, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Tensor:
    strides = [0 if same(n, 1) else stride for n, stride in zip(shape, strides, strict=True)]
    return Tensor(x.device, tuple(shape), x.dtype, x.storage, tuple(strides), x.offset + shift)


def permuted(x: Tensor, axes: Sequence[int]) -> Tensor:
    return view(x, [x.shape[axis] for axis in axes], [x.strides[axis] for axis in axes])


def swapped(x: Tensor) -> Tensor:
    """With its last two axes exchanged."""
    return permuted(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def narrowed(x: Tensor, axis: int, part: range | Indices) -> Tensor:
    start, length, step = (part.start, len(part), part.step) if isinstance(part, range) else part
    shape, strides = list(x.shape), list(x.strides)
    shape[axis], strides[axis] = length, strides[axis] * step
    return view(x, shape, strides, 0 if same(length, 0) else start * x.strides[axis])


def picked(x: Tensor, axis: int, index: int) -> Tensor:
    """One index of an axis, which disappears."""
    return view(x, without(x.shape, [axis]), without(x.strides, [axis]), index * x.strides[axis])


def expanded(x: Tensor, axes: Sequence[int]) -> Tensor:
    """With new axes of extent 1, at these places of the result."""
    shape, strides = list(x.shape), list(x.strides)
    for axis in sorted(axes):
        shape.insert(axis, 1)
        strides.insert(axis, 0)
    return view(x, shape, strides)


def stacked(x: Tensor, count: int, step: int) -> Tensor:
    """With a new first axis: `count` such views, each `step` elements after the one before."""
    return view(x, (count, *x.shape), (step, *x.strides))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[int] = []
    for extents in zip_longest(*map(reversed, shapes), fillvalue=1):
        common = 1
        for n in extents:
            if same(common, 1) or not _repeats(n, common):
                if not _repeats(common, n):
                    listed = " and ".join(map(str, shapes))
                    raise ShapeError(f"Cannot broadcast the shapes {listed} together.")
                common = n
        result.insert(0, common)
    return tuple(result)


def _repeats(n: int, m: int) -> bool:
    """Whether an extent of n broadcasts to m. Equal symbolic sizes need not differ from 1."""
    return same(n, 1) or n == m or n == 1


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    missing = len(shape) - x.ndim
    if missing < 0 or not all(map(_repeats, x.shape, shape[missing:])):
        raise ShapeError(f"Cannot broadcast the shape {x.shape} to {shape}.")
    return view(x, shape, (0,) * missing + view(x, x.shape, x.strides).strides)


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor | None:
    """The view with this shape, if the strides allow one."""
    if same(x.size, 0):
        return view(x, shape, [0] * len(shape))
    (runs,) = merged([x])
    if runs.ndim == 1:
        return view(x, shape, [runs.strides[0] * k for k in dense_strides(tuple(shape))])
    pending = list(zip(runs.shape, runs.strides, strict=True))
    strides: list[int] = []
    left, stride = 1, 0
    for extent in reversed(shape):
        if same(left, 1) and pending:
            left, stride = pending.pop()
        if not example(extent) or not is_multiple(left, extent):
            return None
        strides.insert(0, stride)
        left, stride = left // extent, stride * extent
    return view(x, shape, strides)


def split(x: Tensor, axis: int, parts: int) -> Tensor:
    """Turn one axis into two, of extents `parts` and extent / `parts`."""
    extent, stride = x.shape[axis] // parts, x.strides[axis]
    shape = (*x.shape[:axis], parts, extent, *x.shape[axis + 1 :])
    return view(x, shape, (*x.strides[:axis], stride * extent, *x.strides[axis:]))


def merged(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors of one shape, with as few axes as all their strides allow, and at least one."""
    shape: list[int] = []
    columns: list[list[int]] = []
    for axis, extent in enumerate(tensors[0].shape):
        strides = [tensor.strides[axis] for tensor in tensors]
        if columns and same(columns[-1], [stride * extent for stride in strides]):
            shape[-1], columns[-1] = shape[-1] * extent, strides
        elif not same(extent, 1):
            shape.append(extent)
            columns.append(strides)
    return [
        view(tensor, shape or [1], [column[k] for column in columns] or [0])
        for k, tensor in enumerate(tensors)
    ]


def memory_order(x: Tensor) -> list[int]:
    """The axes from slowest to fastest."""
    keys = [(not same(n, 1), -abs(example(k))) for n, k in zip(x.shape, x.strides, strict=True)]
    return sorted(range(x.ndim), key=keys.__getitem__)


def layout_of(x: Tensor) -> list[int] | None:
    """The `order` for a result like x: None, for row-major, unless x clearly lies otherwise."""
    order = memory_order(x)
    moving = [axis for axis in order if example(x.strides[axis])]
    repeated = any(example(n) > 1 for axis, n in enumerate(x.shape) if axis not in moving)
    return None if repeated or moving == sorted(moving) else order


def without(shape: Shape, axes: Sequence[int], *, keepdims: bool = False) -> Shape:
    """The shape that is left when `axes` are reduced."""
    return tuple(1 if k in axes else n for k, n in enumerate(shape) if keepdims or k not in axes)


def resized(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def vector_lanes(extent: int, most: int) -> int:
    """The smallest power of two that covers `extent`, or `most`."""
    return min(most, covering_power_of_two(capped(extent, most)))


def bindable_extent(x: Tensor, axis: int, share: float = 3 / 4) -> int:
    """How many indices of an axis lie within this share of the device's largest binding."""
    return 1 + int(x.device.limits.max_binding * share) // larger(_step(x, axis), 1)


def bindable_lanes(tensors: Sequence[Tensor], axis: int, most: int = 1 << 30) -> int:
    """A power of two n up to `most`, such that n indices of this axis and of another fit a binding.

    Each smaller n is one more condition on symbolic strides, so `most` should be no larger than is
    of use.
    """
    lanes, room = covering_power_of_two(most), tensors[0].device.limits.max_binding // 3
    for x in tensors:
        while (lanes - 1) * _step(x, axis) > room:
            lanes //= 2
    return min(lanes, most)


def _step(x: Tensor, axis: int) -> int:
    return larger(x.strides[axis], -x.strides[axis]) * x.dtype.itemsize
