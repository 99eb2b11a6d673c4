"""Operators that scatter, sort, select by data, suppress, or sample at places from data."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.memory.tensor import Tensor
from devmem.onnx.rule import (
    Data,
    Int,
    Ints,
    Library,
    OptionalData,
    OptionalInts,
    Value,
    on_device,
    rule,
)
from devmem.ops.checks import axis_of, check_shape, one_of
from devmem.ops.general.scatter import scatter_along


@rule("GatherND")
def gather_nd(x: Data, indices: Data, *, batch_dims: int = 0, lib: Library) -> Tensor:
    return lib.gather_nd(x, indices, batch_dims)


@rule("ScatterND")
def scatter_nd(
    x: Data, indices: Data, updates: Data, *, reduction: str = "none", lib: Library
) -> Tensor:
    return lib.scatter_nd(x, indices, updates, reduction)


@rule("Scatter", "ScatterElements")
def scatter_elements(
    x: Data, indices: Data, updates: Data, *, axis: int = 0, reduction: str = "none", lib: Library
) -> Tensor:
    return lib.scatter_elements(x, indices, updates, axis, reduction)


@rule("TensorScatter")
def tensor_scatter(
    cache: Data, update: Data, starts: OptionalData = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = axis_of("TensorScatter", axis, cache.ndim)
    if not axis:
        raise InvalidModel("Its axis cannot be the batch's.")
    room, length = cache.shape[axis], update.shape[axis]
    check_shape("The update", update, (*cache.shape[:axis], length, *cache.shape[axis + 1 :]))
    if length > room:
        raise ShapeError(f"An update of length {length} does not fit a cache of length {room}.")
    places = ops.arange(length, dtype="int64").reshape(*[1] * axis, length)
    if starts is not None:
        check_shape("write_indices", starts, cache.shape[:1])
        places = places + starts.reshape(cache.shape[0], *[1] * axis)
    if one_of("mode", mode, ("linear", "circular")) == "circular":
        places = places % room
    name = "TensorScatter"
    return scatter_along(name, cache, places, update, axis, from_end=False, distinct=True)


@rule("MaxUnpool")
def max_unpool(
    x: Data,
    indices: Data,
    shape: OptionalInts = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    check_shape("The indices", indices, x.shape)
    rank = len(kernel_shape)
    pads, strides = pads or [0] * (2 * rank), strides or [1] * rank
    axes = zip(x.shape[2:], kernel_shape, strides, pads[:rank], pads[rank:], strict=True)
    spatial = [(n - 1) * stride + size - before - after for n, size, stride, before, after in axes]
    shape = [*x.shape[:2], *spatial] if shape is None else shape
    zeros = ops.broadcast_to(on_device(np.zeros((), x.dtype)), [prod(shape)])
    flat = indices.reshape(x.size), x.reshape(x.size)
    return scatter_along("MaxUnpool", zeros, *flat, 0, from_end=False).reshape(shape)


@rule("TopK")
def top_k(
    x: Data, k: Int, *, axis: int = -1, largest: int = 1, sorted: int = 1, lib: Library
) -> Any:
    """The results are always `sorted`."""
    results: Any = lib.top_k(x, k, axis, largest=bool(largest))
    return list(results)


@rule("NonZero")
def nonzero(x: Data, *, lib: Library) -> Tensor:
    """A scalar counts as a vector, as in ONNX Runtime."""
    return lib.nonzero(x if x.ndim else x.reshape(1))


@rule("Compress")
def compress(x: Data, condition: Value, *, axis: int | None = None, lib: Library) -> Tensor:
    return lib.compress(x, condition, axis)


@rule("Unique")
def unique(x: Data, *, axis: int | None = None, sorted: int = 1) -> Any:
    return [*ops.unique(x, axis, sorted=bool(sorted))]


@rule("NonMaxSuppression")
def non_max_suppression(
    boxes: Data,
    scores: Data,
    limit: Value | int = 0,
    overlap: Value | float = 0.0,
    least: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    options = (x if _is_plain(x) else on_device(x) for x in (limit, overlap, least))  # type: ignore[arg-type]
    return ops.non_max_suppression(boxes, scores, *options, centred=bool(center_point_box))  # type: ignore[arg-type]


def _is_plain(option: Any) -> bool:
    return option is None or type(option) in (int, float, np.ndarray)


@rule("RoiAlign")
def roi_align(
    x: Data,
    regions: Data,
    images: Data,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    shifts = one_of("Its mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel"))
    return ops.roi_align(
        x,
        regions,
        images,
        (output_height, output_width),
        scale=spatial_scale,
        samples=sampling_ratio,
        mode="average" if one_of("mode", mode.lower(), ("avg", "max")) == "avg" else "max",
        half_pixel=shifts == "half_pixel",
    )


rule("RoiAlign", until=10)(partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


@rule("GridSample")
def grid_sample(
    x: Data,
    grid: Data,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    """Integers are blended in f32, and cast back."""
    mode = mode.removeprefix("bi")
    is_direct = x.dtype.kind == "f" or mode == "nearest"
    source = x if is_direct else ops.cast(x, "float32")
    y = ops.grid_sample(source, grid, mode, padding_mode, align_corners=bool(align_corners))
    return y if is_direct else ops.cast(y, x.dtype)


@rule("AffineGrid")
def affine_grid(theta: Data, size: Ints, *, align_corners: int = 0) -> Tensor:
    """onnx's function fails on a batch of one."""
    if size[0] != theta.shape[0]:
        raise ShapeError(f"theta of shape {theta.shape} does not fit the size {size}.")
    return ops.affine_grid(theta, size[2:], align_corners=bool(align_corners))
