"""Convolutions and pooling. Those over one axis run as two-dimensional ones of height 1."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.onnx.rule import Data, OptionalData, require, rule
from devmem.tensor import Tensor


class Geometry(TypedDict, total=False):
    auto_pad: str
    dilations: Sequence[int]
    kernel_shape: Sequence[int]
    pads: Sequence[int]
    strides: Sequence[int]


def planar(x: Tensor) -> Tensor:
    require(x.ndim in (3, 4), f"windows over {x.ndim - 2} axes")
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], 1, x.shape[2])


def with_rank(rank: int, y: Tensor) -> Tensor:
    return y if rank == 4 else y.reshape(*y.shape[:2], y.shape[3])


def pair(values: Sequence[int] | None, default: int) -> list[int]:
    return [default, default, *(values or ())][-2:]


def window(shape: Sequence[int], size: Sequence[int], geometry: Geometry) -> dict[str, Any]:
    """The strides, pads and dilations for an input of this shape, as the operators take them."""
    if list(geometry.get("kernel_shape", size)) != list(size):
        raise ShapeError(
            f"kernel_shape is {geometry['kernel_shape']}, but the weights have {size}."
        )
    strides, dilations = pair(geometry.get("strides"), 1), pair(geometry.get("dilations"), 1)
    mode, pads = geometry.get("auto_pad", "NOTSET"), geometry.get("pads", ())
    if mode in ("NOTSET", "VALID", ""):
        pads = [*pair(pads[: len(size)], 0), *pair(pads[len(size) :], 0)]
    else:
        axes = zip(pair(shape[2:], 1), pair(size, 1), strides, dilations, strict=True)
        totals = [max(0, (k - 1) * d - (n - 1) % max(stride, 1)) for n, k, stride, d in axes]
        pads = same_pads(mode, totals)
    return {"strides": strides, "pads": pads, "dilations": dilations}


def same_pads(mode: str, totals: Sequence[int]) -> list[int]:
    if mode not in ("SAME_UPPER", "SAME_LOWER"):
        raise InvalidModel(f"auto_pad cannot be {mode!r}.")
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if mode == "SAME_UPPER" else larger + smaller


@rule("Conv")
def conv(
    x: Data, w: Data, bias: OptionalData = None, *, group: int = 1, **geometry: Unpack[Geometry]
) -> Tensor:
    options = window(x.shape, w.shape[2:], geometry)
    return with_rank(x.ndim, ops.conv2d(planar(x), planar(w), bias, groups=group, **options))


@rule("MaxPool")
def max_pool(
    x: Data, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Unpack[Geometry]
) -> Tensor:
    """`storage_order` concerns only the indices, which are refused."""
    return _pool(ops.max_pool, x, ceil_mode, geometry)


@rule("AveragePool")
def average_pool(
    x: Data, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Unpack[Geometry]
) -> Tensor:
    return _pool(
        ops.average_pool, x, ceil_mode, geometry, count_include_pad=bool(count_include_pad)
    )


def _pool(pool: Any, x: Tensor, ceil_mode: int, geometry: Geometry, **options: Any) -> Tensor:
    size = geometry["kernel_shape"]
    ceil = bool(ceil_mode) and geometry.get("auto_pad", "NOTSET") == "NOTSET"
    options |= window(x.shape, size, geometry)
    return with_rank(x.ndim, pool(planar(x), pair(size, 1), ceil_mode=ceil, **options))


@rule("GlobalAveragePool")
def global_average_pool(x: Data) -> Tensor:
    return ops.global_average_pool(x)
