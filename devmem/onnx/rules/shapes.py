"""Operators that make, measure, rearrange or select."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import ceil, frexp, prod
from operator import sub
from typing import Any

import numpy as np

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.launch.layout import broadcast_shapes
from devmem.memory.tensor import Tensor
from devmem.onnx.host import MOST_FOLDED
from devmem.onnx.quantized import Quantized
from devmem.onnx.rule import (
    DEVICE,
    Data,
    Float,
    Int,
    Ints,
    Library,
    OptionalInts,
    SizeArray,
    Value,
    on_device,
    on_host,
    one_number,
    require,
    rule,
)
from devmem.onnx.rules.elementwise import operands
from devmem.onnx.sizes import array_of
from devmem.onnx.tensors import Array, dtype_of
from devmem.ops.checks import axes_of, axis_of
from devmem.spec import checked_shape
from devmem_shaders.sizes import (
    ceil_divide,
    depends_on_data,
    example,
    larger,
    same,
    smaller,
    varies,
)

_LONGEST_RANGE = 1 << 24
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
"""ONNX Runtime slices to the end of the axis for these, also backwards."""


def reshaped(x: Value, shape: Sequence[int]) -> Value:
    if isinstance(x, np.ndarray) and x.size <= MOST_FOLDED and not any(map(varies, shape)):
        return x.reshape(shape).copy()  # a read-only view would count as a new weight on each trace
    if isinstance(x, Quantized) and x.varies_only_along(None):
        return replace(x, data=x.data.reshape(tuple(shape)))
    return on_device(x).reshape(tuple(shape))


@rule("Identity")
def identity(x: Value) -> Value:
    return x


@rule("Dropout")
def dropout(
    x: Value,
    ratio: Value | float | None = None,
    training: Int = 0,
    *,
    seed: int = 0,
    outputs: Sequence[bool],
) -> tuple[Value, Tensor | None]:
    """Outside training nothing is dropped, whatever the ratio and the seed."""
    require(not training or (ratio is not None and on_host(ratio) == 0), "training")
    return x, ops.broadcast_to(on_device(np.array(True)), x.shape) if any(outputs[1:]) else None


@rule("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return array_of(x.shape[start:end], [len(x.shape[start:end])])


@rule("Size")
def size_of(x: Value) -> Value:
    return array_of([prod(x.shape)], ())


@rule("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Array | None = None, lib: Library) -> Tensor:
    if value is not None and value.size != 1:
        raise InvalidModel(f"value must hold one element, not {value.size}.")
    element = np.zeros((), np.float32) if value is None else value.reshape(())
    return lib.broadcast_to(*operands(lib, element), shape)


@rule("Range")
def arange(start: Value, end: Value, delta: Float, *, stash_type: int = 1) -> Value:
    """`stash_type` asks for at least f32 while counting; f64 is used."""
    if not delta:
        raise ShapeError(f"A range needs a step, not {delta}.")
    whole, measured = start.dtype.kind != "f", Tensor in (type(start), type(end))
    if measured and not whole and abs(frexp(delta)[0]) == 0.5:  # so that the quotient is exact
        a, b = (ops.cast(on_device(x), "float32").reshape(()) for x in (start, end))
        count = larger(ops.item(ops.cast(ops.ceil((b - a) / delta), "int64")), 0)
        return ops.cast(a + ops.arange(count, dtype="float32") * delta, start.dtype)
    first, limit = one_number(start), one_number(end)
    if any(map(varies, (first, limit, delta))):
        return ops.arange(first, limit, delta, start.dtype)
    count = -((first - limit) // delta) if whole else (limit - first) / delta
    if not count <= _LONGEST_RANGE:
        raise ShapeError(f"A range has at most {_LONGEST_RANGE:,} values, not {count}.")
    return np.asarray(first + np.arange(ceil(max(count, 0))) * delta, start.dtype)


@rule("Reshape")
def reshape(x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    """A zero stands for the extent that x has there."""
    extents = [*shape]
    for k, n in enumerate(shape):
        if n < 0:
            extents[k] = int(n)
        elif not (allowzero or (k < len(x.shape) and same(n, x.shape[k])) or n):
            if k >= len(x.shape):
                raise ShapeError(f"Cannot reshape {x.shape} into {shape}.")
            extents[k] = x.shape[k]
    given = [n for n in extents if not same(n, -1)]
    if len(given) == len(extents) - 1 and not example(prod(given)) and not prod(given):
        # Any extent would fit. ONNX Runtime takes the one that fits the extents other than 0.
        free, rest = divmod(prod(filter(None, x.shape)), prod(filter(None, given)))
        if rest:
            raise ShapeError(f"Cannot reshape {x.shape} into {shape}.")
        extents = [free if same(n, -1) else n for n in extents]
    return reshaped(x, extents)


@rule("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return reshaped(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@rule("Squeeze")
def squeeze(x: Value, axes: OptionalInts = None) -> Value:
    ones = (k for k, extent in enumerate(x.shape) if extent == 1)
    dropped = [*ones] if axes is None else axes_of("Squeeze", axes, len(x.shape))
    return reshaped(x, [extent for k, extent in enumerate(x.shape) if k not in dropped])


@rule("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    shape = list(x.shape)
    for axis in sorted(axes_of("Unsqueeze", axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return reshaped(x, shape)


@rule("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None, lib: Library = DEVICE) -> Value:
    if not isinstance(x, Quantized):
        return lib.transpose(*operands(lib, x), perm)
    moved, rank = ops.transpose(x.data, perm), len(x.shape)
    order = [axis % rank for axis in (range(rank)[::-1] if perm is None else perm)]
    return replace(x, data=moved, axis=order.index(x.axis % rank) if rank else 0)


@rule("Expand")
def expand(x: Data, shape: Ints, *, lib: Library) -> Tensor:
    return lib.broadcast_to(x, broadcast_shapes(x.shape, checked_shape(shape)))


@rule("Tile")
def tile(x: Data, repeats: Ints, *, lib: Library) -> Tensor:
    return lib.tile(x, repeats)


@rule("Concat")
def concat(*parts: Data, axis: int, lib: Library) -> Tensor:
    return lib.concat(parts, axis)


@rule("Split")
def split(
    x: Data,
    split: OptionalInts = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
    outputs: Sequence[bool],
    lib: Library,
) -> Any:
    extent, count = x.shape[axis_of("Split", axis, x.ndim)], len(outputs)
    if split is None:
        if num_outputs not in (0, count):
            raise InvalidModel(f"num_outputs is {num_outputs}, but it has {count} outputs.")
        if not num_outputs and varies(extent) and extent % count:  # onnx checks plain extents
            raise ShapeError(f"An extent of {extent} has no {count} equal parts.")
        split = [ceil_divide(extent, count)] * count
    elif len(split) != count or sum(split) != extent or any(n < 0 for n in split):
        raise ShapeError(f"Cannot split an extent of {extent} into {split}.")
    return lib.split(x, list(accumulate(split[:-1])), axis)


@rule("Slice")
def slice_of(
    x: Data, starts: Ints, ends: Ints, axes: OptionalInts = None, steps: OptionalInts = None
) -> Tensor:
    chosen = [axis_of("Slice", k, x.ndim) for k in (range(len(starts)) if axes is None else axes)]
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(set(chosen)) == len(steps):
        raise InvalidModel("It needs as many starts, ends and steps as distinct axes.")
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(chosen, starts, ends, steps, strict=True):
        # Going backwards from before the axis, ONNX starts at 0 where Python takes nothing.
        may_be_open = not varies(end) or (step < 0 and depends_on_data(end))
        key[axis] = slice(
            larger(start, -x.shape[axis]) if step < 0 else start,
            None if may_be_open and end in _OPEN_ENDS else end,
            step,
        )
    return x[tuple(key)]


@rule("Pad")
def pad(
    x: Data, pads: Ints, value: Float = 0, axes: OptionalInts = None, *, mode: str = "constant"
) -> Tensor:
    chosen = [axis_of("Pad", k, x.ndim) for k in (range(x.ndim) if axes is None else axes)]
    if len(pads) != 2 * len(chosen):
        raise ShapeError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(pads)}.")
    given = dict(zip(chosen, zip(pads, pads[len(chosen) :], strict=False), strict=True))
    widths = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    crops = [(smaller(before, 0), smaller(after, 0)) for before, after in widths]
    if mode == "constant" and any(
        n + sum(crop) < 0 for n, crop in zip(x.shape, crops, strict=True)
    ):
        # It crops so much that some of the padding goes too.
        x, widths = (
            ops.pad(x, [(larger(a, 0), larger(b, 0)) for a, b in widths], mode, value),
            crops,
        )
    return ops.pad(x, widths, mode, value)


@rule("CenterCropPad")
def center_crop_pad(x: Data, shape: Ints, *, axes: Sequence[int] | None = None) -> Tensor:
    """onnx's function fails on a shape of int32."""
    chosen = axes_of("CenterCropPad", axes, x.ndim)
    growth = [size - x.shape[axis] for axis, size in zip(chosen, shape, strict=True)]
    before = [larger(total, 0) // 2 - larger(-total, 0) // 2 for total in growth]
    return pad(x, [*before, *map(sub, growth, before)], axes=chosen)


@rule("Gather")
def gather(x: Data, indices: Value, *, axis: int = 0, lib: Library) -> Tensor:
    is_number = lib is DEVICE and isinstance(indices, np.ndarray | SizeArray) and not indices.shape
    if is_number and not depends_on_data(index := one_number(indices)):
        return x[(*[slice(None)] * axis_of("Gather", axis, x.ndim), index)]
    return lib.gather(x, _indices(indices), axis)


@rule("GatherElements")
def gather_elements(x: Data, indices: Value, *, axis: int = 0, lib: Library) -> Tensor:
    return lib.gather_elements(x, _indices(indices), axis)


def _indices(value: Value) -> Tensor | Array:
    """An array is checked when it is traced."""
    return value if isinstance(value, np.ndarray) else on_device(value)


@rule("DepthToSpace")
def depth_to_space(x: Data, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    if _is_depth_first(mode):
        parts = ops.transpose(x.reshape(batch, *block, depth, height, width), (0, 3, 4, 1, 5, 2))
    else:
        parts = ops.transpose(x.reshape(batch, depth, *block, height, width), (0, 1, 4, 2, 5, 3))
    return parts.reshape(batch, depth, height * blocksize, width * blocksize)


@rule("SpaceToDepth")
def space_to_depth(x: Data, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    order = (0, 3, 5, 1, 2, 4) if _is_depth_first(mode) else (0, 1, 3, 5, 2, 4)
    return ops.transpose(blocks, order).reshape(batch, channels * blocksize**2, height, width)


def _is_depth_first(mode: str) -> bool:
    if mode not in ("DCR", "CRD"):
        raise InvalidModel(f"mode cannot be {mode!r}.")
    return mode == "DCR"


def _diagonals(rows: int, columns: int) -> Tensor:
    """Column minus row."""
    return ops.arange(columns) - ops.arange(rows).reshape(rows, 1)


@rule("Trilu")
def triangle(x: Data, k: Value | None = None, *, upper: int = 1) -> Tensor:
    diagonals, edge = _diagonals(*x.shape[-2:]), 0 if k is None else on_device(k).reshape(())
    return ops.where(diagonals >= edge if upper else diagonals <= edge, x, 0)


@rule("EyeLike")
def eye(x: Value, *, dtype: int = 0, k: int = 0) -> Tensor:
    ones = ops.equal(_diagonals(*x.shape), k)
    return ops.cast(ones, dtype_of(dtype, "The result") if dtype else x.dtype)


def matches(indices: Tensor, depth: int, axis: int) -> Tensor:
    """Whether each position along `axis` is the index, of which that axis holds one."""
    checked_shape((indices.size, depth))
    positions = ops.arange(depth).reshape(depth, *[1] * (indices.ndim - 1 - axis % indices.ndim))
    return ops.equal(indices, positions)


@rule("OneHot")
def one_hot(indices: Data, depth: Int, values: Data, *, axis: int = -1) -> Tensor:
    if values.size != 2:
        raise ShapeError(f"It needs two values, not {values.size}.")
    whole = ops.cast(on_device(unsqueeze(indices, [axis])), "int64")
    depth = depth if varies(depth) else int(depth)
    if indices.dtype.kind != "u":
        whole = ops.where(whole < 0, whole + depth, whole)
    return ops.where(matches(whole, depth, axis), values[1], values[0])
