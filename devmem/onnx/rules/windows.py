"""Convolutions and pooling. A convolution over one axis runs as one over two, of height 1."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from operator import mul
from typing import Any, TypedDict, TypeVar, Unpack

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.memory.tensor import Tensor
from devmem.onnx import quantized
from devmem.onnx.rule import Data, Ints, OptionalData, Value, on_device, require, rule
from devmem.onnx.rules.elementwise import cast_to
from devmem_shaders.sizes import larger

T = TypeVar("T")


class Geometry(TypedDict, total=False):
    auto_pad: str
    dilations: Sequence[int]
    kernel_shape: Sequence[int]
    pads: Sequence[int]
    strides: Sequence[int]


def planar(x: Tensor) -> Tensor:
    require(x.ndim in (3, 4), f"convolutions over {x.ndim - 2} axes")
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], 1, x.shape[2])


def with_rank(rank: int, y: Tensor) -> Tensor:
    return y if rank >= 4 else y.reshape(*y.shape[:2], y.shape[3])


def to_channels_first(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def to_channels_last(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, *range(2, x.ndim), 1))


def window(
    shape: Sequence[int], size: Sequence[int], geometry: Geometry, axes: int = 2
) -> dict[str, Any]:
    """The strides, pads and dilations as the operators take them, filled up to so many axes."""
    if list(geometry.get("kernel_shape", size)) != list(size):
        raise ShapeError(
            f"kernel_shape is {geometry['kernel_shape']}, but the weights have {size}."
        )

    def filled(values: Sequence[int] | None, default: int = 1) -> list[int]:
        return [*[default] * axes, *(values or ())][-axes:]

    strides, dilations = filled(geometry.get("strides")), filled(geometry.get("dilations"))
    mode, pads = geometry.get("auto_pad", "NOTSET"), geometry.get("pads", ())
    if mode in ("NOTSET", "VALID", ""):
        pads = filled(pads[: len(size)], 0) + filled(pads[len(size) :], 0)
    else:
        slides = zip(filled(shape[2:]), filled(size), strides, dilations, strict=True)
        totals = [larger(0, (k - 1) * d - (n - 1) % max(stride, 1)) for n, k, stride, d in slides]
        pads = same_pads(mode, totals)
    return {"strides": strides, "pads": pads, "dilations": dilations}


def same_pads(mode: str, totals: Sequence[int]) -> list[int]:
    if mode not in ("SAME_UPPER", "SAME_LOWER"):
        raise InvalidModel(f"auto_pad cannot be {mode!r}.")
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if mode == "SAME_UPPER" else larger + smaller


@rule("Conv")
def conv(
    x: Value, w: Value, bias: OptionalData = None, *, group: int = 1, **geometry: Unpack[Geometry]
) -> Tensor:
    axes = 3 if len(x.shape) == 5 else 2
    options: dict[str, Any] = {"groups": group, **window(x.shape, w.shape[2:], geometry, axes)}
    if axes == 3:
        return ops.conv3d(on_device(x), on_device(w), bias, **options)
    if pair := quantized.factors(x, w, 0, prod(w.shape[1:])):
        x, w = pair
        total = ops.quantized_conv2d(planar(x.data), planar(w.data), x.zero, w.zero, **options)
        y = quantized.scaled(total, x, w, 1)
        y = y if bias is None else y + bias.reshape(w.shape[0], 1, 1)
    else:
        y = ops.conv2d(planar(on_device(x)), planar(on_device(w)), bias, **options)
    return with_rank(len(x.shape), y)


@rule("MaxPool")
def max_pool(
    x: Value,
    *,
    ceil_mode: int = 0,
    storage_order: int = 0,
    outputs: Sequence[bool],
    **geometry: Unpack[Geometry],
) -> Value | Sequence[Tensor]:
    if any(outputs[1:]):
        pool = ops.max_pool_with_indices
        return _pool(pool, on_device(x), ceil_mode, geometry, column_major=bool(storage_order))
    if integers := quantized.by_order(x):
        return replace(integers, data=_pool(ops.max_pool, integers.data, ceil_mode, geometry))
    return _pool(ops.max_pool, on_device(x), ceil_mode, geometry)


@rule("AveragePool")
def average_pool(
    x: Data, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Unpack[Geometry]
) -> Tensor:
    pool = partial(ops.average_pool, count_include_pad=bool(count_include_pad))
    y = _pool(pool, x, ceil_mode, geometry)
    if ceil_mode and count_include_pad and max(geometry.get("dilations", ()), default=1) > 1:
        require(
            y.shape == _pool(pool, x, 0, geometry).shape,
            "a dilated window that overhangs the padding, with count_include_pad",
        )
    return y


@rule("LpPool")
def lp_pool(x: Data, *, p: float = 2, ceil_mode: int = 0, **geometry: Unpack[Geometry]) -> Tensor:
    return _pool(ops.lp_pool, x, ceil_mode, geometry, p=p)


def _pool(
    pool: Callable[..., T], x: Tensor, ceil_mode: int, geometry: Geometry, **options: Any
) -> T:
    size = geometry["kernel_shape"]
    ceil = bool(ceil_mode) and not geometry.get("auto_pad", "").startswith("SAME")
    return pool(x, size, ceil_mode=ceil, **options, **window(x.shape, size, geometry, len(size)))


@rule("MaxRoiPool")
def max_roi_pool(
    x: Data, regions: Data, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    return ops.max_roi_pool(x, regions, pooled_shape, scale=spatial_scale)


@rule("GlobalAveragePool")
def global_average_pool(x: Data) -> Tensor:
    return ops.global_average_pool(x)


@rule("GlobalMaxPool")
def global_max_pool(x: Data) -> Tensor:
    return ops.global_max_pool(x)


@rule("GlobalLpPool")
def global_lp_pool(x: Data, *, p: float = 2) -> Tensor:
    require(p > 0, f"p = {p}")
    total = ops.sum(abs(cast_to(x, "float32")) ** p, tuple(range(2, x.ndim)), keepdims=True)
    return cast_to(total ** (1 / p), x.dtype)


@rule("ConvTranspose")
def conv_transpose(
    x: Data,
    w: Data,
    bias: OptionalData = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **geometry: Unpack[Geometry],
) -> Tensor:
    mode = geometry.pop("auto_pad", "NOTSET")
    image, filters = (x, w) if x.ndim == 5 else (planar(x), planar(w))
    axes = image.ndim - 2
    options = window(x.shape, w.shape[2:], geometry, axes)
    extra = [0, 0, 0, *output_padding][-axes:]
    if output_shape or mode not in ("NOTSET", "VALID"):
        extents, strides = image.shape[2:], options["strides"]
        wanted = (
            [1, *output_shape[2 - x.ndim :]][-axes:] if output_shape else map(mul, extents, strides)
        )
        each = zip(
            extents, strides, filters.shape[2:], options["dilations"], extra, wanted, strict=True
        )
        surplus = [(n - 1) * s + (k - 1) * d + 1 + more - size for n, s, k, d, more, size in each]
        explicit = mode in ("NOTSET", "VALID")
        options["pads"] = same_pads(
            "SAME_LOWER" if explicit else mode, [max(n, 0) for n in surplus]
        )
        if output_shape:  # As in ONNX Runtime, SAME padding never adds to the result.
            extra = [more - min(n, 0) for more, n in zip(extra, surplus, strict=True)]
    spread = ops.conv_transpose3d if axes == 3 else ops.conv_transpose2d
    y = spread(image, filters, bias, output_padding=extra, groups=group, **options)
    return with_rank(x.ndim, y)


@rule("DeformConv")
def deform_conv(
    x: Data,
    w: Data,
    offsets: Data,
    bias: OptionalData = None,
    mask: OptionalData = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **geometry: Unpack[Geometry],
) -> Tensor:
    options = window(x.shape, w.shape[2:], geometry, x.ndim - 2)
    return ops.deform_conv(
        x, w, offsets, bias, mask, groups=group, offset_groups=offset_group, **options
    )


@rule("Col2Im")
def col2im(x: Data, shape: Ints, size: Ints, **geometry: Unpack[Geometry]) -> Tensor:
    terms = cast_to(x, "int32") if x.dtype.kind == "b" else x
    options = window((*x.shape[:2], *shape), size, geometry, len(size))
    return cast_to(ops.col2im(terms, shape, size, **options), x.dtype)
