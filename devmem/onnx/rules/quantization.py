"""Quantised operators: ONNX's own, and those that ONNX Runtime's quantiser writes besides.

A QLinear operator is its QDQ form: dequantise, apply the float operator's rule, and quantise.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from operator import add
from typing import Any, Unpack

import numpy as np
from onnx import TensorProto

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.memory.tensor import Tensor
from devmem.onnx.quantized import Quantized, parameter, product_scale
from devmem.onnx.rule import Data, OptionalData, Value, on_device, require, rule
from devmem.onnx.rules import blocks, microsoft, neural, recurrent, windows
from devmem.onnx.rules.elementwise import as_float, cast_to
from devmem.onnx.rules.windows import (
    Geometry,
    planar,
    to_channels_first,
    to_channels_last,
    window,
    with_rank,
)
from devmem.onnx.tensors import dtype_of
from devmem.ops.checks import axis_of, slides_of
from devmem.ops.neural.volumes import sum_of_planes
from devmem_shaders.sizes import ceil_divide

_FLOAT32 = np.dtype("float32")


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = TensorProto.UNDEFINED,
    precision: int = TensorProto.UNDEFINED,
    saturate: int = 1,
) -> Tensor:
    """`saturate` concerns only 8-bit floats."""
    in_halves = precision == TensorProto.FLOAT16
    require(in_halves or precision <= TensorProto.FLOAT, "division in that precision")
    dtype = (
        dtype_of(output_dtype or TensorProto.UINT8, "The result") if zero is None else zero.dtype
    )
    x, scale = (v if v.dtype.kind == "f" else as_float(on_device(v)) for v in (x, scale))
    if block_size or in_halves:
        spread = partial(_spread, x.shape, axis, block_size)
        terms = [cast_to(v, "f2" if in_halves else "f4") for v in (on_device(x), spread(scale))]
        steps = ops.round(ops.cast(ops.cast(terms[0] / terms[1], terms[0].dtype), _FLOAT32))
        steps = steps if zero is None else steps + ops.cast(spread(zero), _FLOAT32)
        return ops.quantize(steps, 1.0, 0, dtype)
    step, offset = parameter(scale), parameter(zero)
    if isinstance(x, Quantized) and x.data.dtype == dtype and x.dtype == _FLOAT32:
        numbers = x.scale, x.zero, step, offset
        if all(isinstance(each, int | float) for each in numbers) and numbers[:2] == numbers[2:]:
            return x.data
    return ops.quantize(on_device(x), step, offset, dtype, axis=axis)


def _spread(shape: tuple[int, ...], axis: int, block_size: int, value: Value) -> Tensor:
    """Return a scale or a zero point in a form that broadcasts to `shape`."""
    tensor = on_device(value)
    if not block_size and tensor.size == 1:
        return tensor.reshape(())
    axis = axis_of("QuantizeLinear", axis, len(shape))
    if not block_size:
        return tensor.reshape(shape[axis], *[1] * (len(shape) - axis - 1))
    wanted = (*shape[:axis], ceil_divide(shape[axis], block_size), *shape[axis + 1 :])
    if tensor.shape != wanted:
        raise ShapeError(f"Blocks of {block_size} in {shape} need {wanted}, not {tensor.shape}.")
    return ops.gather(tensor, ops.arange(shape[axis]) // block_size, axis)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(x: Data) -> tuple[Tensor, Tensor, Tensor]:
    low, high = ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero = ops.quantize(-low / scale, 1.0, 0, "uint8")
    return ops.quantize(x, scale, zero, "uint8"), scale, zero


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = TensorProto.UNDEFINED,
) -> Value:
    dtype = dtype_of(output_dtype, "The result") if output_dtype else scale.dtype
    if (block_size and prod(scale.shape) > 1) or blocks.is_weight_matrix(x, scale):
        scales = cast_to(on_device(scale), np.promote_types(scale.dtype, dtype))
        return cast_to(blocks.dequantized(x, scales, zero, axis, block_size), dtype)
    zero = None if zero is None else blocks.widened(zero)
    return replace(Quantized.of(on_device(blocks.widened(x)), scale, zero, axis), dtype=dtype)


def _real(x: Value, scale: Value, zero: Value | None, axis: int = 1) -> Quantized:
    return replace(Quantized.of(on_device(x), scale, zero, axis), dtype=_FLOAT32)


def _to_bytes(y: Value, scale: Value, zero: Value | None, like: Value) -> Tensor:
    return quantize(y, scale, np.zeros((), like.dtype) if zero is None else zero)


@rule("ConvInteger")
def conv_integer(
    x: Data,
    w: Data,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    **geometry: Unpack[Geometry],
) -> Tensor:
    zeros = parameter(x_zero), parameter(w_zero)
    if x.ndim == 5:

        def convolve(images: Tensor, tap: int, **options: Any) -> Tensor:
            return ops.quantized_conv2d(images, w[:, :, tap], *zeros, groups=group, **options)

        size = w.shape[2:]
        slides = slides_of("ConvInteger", 3, size, **window(x.shape, size, geometry, 3))
        return sum_of_planes(x, slides, convolve, zeros[0])
    options = window(x.shape, w.shape[2:], geometry)
    total = ops.quantized_conv2d(planar(x), planar(w), *zeros, groups=group, **options)
    return with_rank(x.ndim, total)


@rule("MatMulInteger")
def matmul_integer(
    a: Data, b: Data, a_zero: Value | None = None, b_zero: Value | None = None
) -> Tensor:
    by_row = a_zero is not None and prod(a_zero.shape) != 1
    if by_row or (b_zero is not None and len(b_zero.shape) > 1):
        zero = on_device(a_zero)[:, None] if by_row and len(a_zero.shape) == 1 else a_zero  # type: ignore[arg-type, union-attr]
        return ops.matmul(_centred(a, zero), _centred(b, b_zero))
    left, right = a.reshape(1, a.size) if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    y = ops.quantized_matmul(left, right, parameter(a_zero), parameter(b_zero))
    kept = (*y.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:])
    return y if kept == y.shape else y.reshape(kept)


def _centred(x: Tensor, zero: Value | None) -> Tensor:
    wide = ops.cast(x, "int32")
    return wide if zero is None else wide - ops.cast(on_device(zero), "int32")


@rule("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    a: Data,
    b: Data,
    a_scale: Data,
    b_scale: Data,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: OptionalData = None,
) -> Tensor:
    scale = cast_to(a_scale, _FLOAT32) * cast_to(b_scale, _FLOAT32)
    y = ops.cast(matmul_integer(a, b, a_zero, b_zero), _FLOAT32) * scale
    return cast_to(y if bias is None else y + cast_to(bias, _FLOAT32), a_scale.dtype)


@rule("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    x: Data, w: Data, w_scale: Data, w_zero: Value | None = None, bias: OptionalData = None
) -> Tensor:
    integers, scale, zero = dynamic_quantize(x)
    return matmul_to_float(integers, w, scale, w_scale, zero, w_zero, bias)


@rule("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(
    x: Data,
    w: Data,
    r: Data,
    *others: OptionalData,
    input_forget: int = 0,
    **layer: Unpack[recurrent.Layer],
) -> Sequence[Tensor]:
    """After LSTM's inputs come two scales with zero points. The activations stay floats."""
    *rest, w_scale, w_zero, r_scale, r_zero = others

    def weights(integers: Tensor, scale: Any, zero: Any) -> Tensor:
        scale, zero = (each.reshape(integers.shape[0], 1, -1) for each in (scale, zero))
        return ops.transpose(ops.cast(_centred(integers, zero), _FLOAT32) * scale, (0, 2, 1))

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return recurrent.lstm(x, w, r, *rest, input_forget=input_forget, **layer)


@rule("com.microsoft.QEmbedLayerNormalization")
def embed_layer_norm(
    tokens: Data, segments: OptionalData, *others: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """The others are five tables, the mask, and the tables' scales and zero points."""
    triples = zip(others[:5], others[6:11], others[11:], strict=True)
    tables: list[Any] = [None if each[0] is None else _real(*each) for each in triples]
    tables[3:] = map(on_device, tables[3:])
    mask = None if others[5] is None else on_device(others[5])
    return microsoft.embed_layer_norm(tokens, segments, *tables, mask=mask, epsilon=epsilon)  # type: ignore[misc]


@rule("QLinearConv", "com.microsoft.QLinearConv")
def linear_conv(
    x: Data,
    x_scale: Value,
    x_zero: Value,
    w: Data,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: OptionalData = None,
    *,
    channels_last: int = 0,
    group: int = 1,
    **geometry: Unpack[Geometry],
) -> Tensor:
    x = to_channels_first(x) if channels_last else x
    image, filters = _real(x, x_scale, x_zero), _real(w, w_scale, w_zero, 0)
    y = windows.conv(image, filters, _real_bias(bias, image, filters), group=group, **geometry)
    y = quantize(y, y_scale, y_zero)
    return to_channels_last(y) if channels_last else y


@rule("com.microsoft.NhwcMaxPool")
def max_pool_channels_last(x: Data, *, ceil_mode: int = 0, **geometry: Unpack[Geometry]) -> Tensor:
    y: Any = windows.max_pool(to_channels_first(x), ceil_mode=ceil_mode, outputs=[], **geometry)
    return to_channels_last(y)


@rule("QLinearMatMul")
def linear_matmul(
    a: Data,
    a_scale: Value,
    a_zero: Value,
    b: Data,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Tensor:
    y = neural.matmul(_real(a, a_scale, a_zero, -2), _real(b, b_scale, b_zero, -1))
    return quantize(y, y_scale, y_zero, axis=-2)


@rule("com.microsoft.QGemm")
def linear_gemm(
    a: Data,
    a_scale: Value,
    a_zero: Value,
    b: Data,
    b_scale: Value,
    b_zero: Value,
    c: OptionalData = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, right = _real(a, a_scale, a_zero), _real(b, b_scale, b_zero, 0 if transB else 1)
    bias = _real_bias(c, left, right)
    y = neural.gemm(left, right, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if y_scale is None else _to_bytes(y, y_scale, y_zero, a)


def _real_bias(bias: Tensor | None, x: Quantized, w: Quantized) -> Tensor | None:
    return None if bias is None else ops.dequantize(bias, product_scale(x, w), axis=-1)


def _binary(
    function: Callable[[Tensor, Tensor], Tensor],
    a: Data,
    a_scale: Value,
    a_zero: Value | None,
    b: Data,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
) -> Tensor:
    y = function(_real(a, a_scale, a_zero).tensor(), _real(b, b_scale, b_zero).tensor())
    return _to_bytes(y, y_scale, y_zero, a)


rule("com.microsoft.QLinearAdd")(partial(_binary, ops.add))
rule("com.microsoft.QLinearMul")(partial(_binary, ops.multiply))


def _unary(function: Callable[[Tensor], Tensor], x: Tensor, parameters: tuple[Any, ...]) -> Tensor:
    if len(parameters) not in (3, 4) or parameters[0] is None or parameters[2] is None:
        raise InvalidModel("It needs a scale for its input and one for its result.")
    x_scale, x_zero, y_scale = parameters[:3]
    y_zero = parameters[3] if len(parameters) == 4 else None
    return _to_bytes(function(_real(x, x_scale, x_zero).tensor()), y_scale, y_zero, x)


@rule("com.microsoft.QLinearGlobalAveragePool")
def linear_global_average_pool(x: Data, *parameters: Value, channels_last: int = 0) -> Tensor:
    layout = "nhwc" if channels_last else "nchw"
    return _unary(lambda real: ops.global_average_pool(real, layout=layout), x, parameters)


@rule("com.microsoft.QLinearAveragePool")
def linear_average_pool(
    x: Data,
    *parameters: Value,
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **geometry: Unpack[Geometry],
) -> Tensor:
    options: Any = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad, **geometry}
    if channels_last:
        return to_channels_last(linear_average_pool(to_channels_first(x), *parameters, **options))
    if not (ceil_mode and count_include_pad):
        return _unary(lambda real: windows.average_pool(real, **options), x, parameters)
    # Unlike AveragePool, it also counts what overhangs the padding.
    size, rank = geometry["kernel_shape"], x.ndim - 2
    strides, pads, _ = window(x.shape, size, geometry, rank).values()
    wider = [*pads[:rank], *(np.add(pads[rank:], strides) - 1)]
    counts = map(ceil_divide, map(add, x.shape[2:], pads), strides)
    pool = partial(ops.average_pool, size=size, strides=strides, pads=wider, count_include_pad=True)
    return _unary(pool, x, parameters)[(..., *map(slice, counts))]


@rule("com.microsoft.QLinearSigmoid")
def linear_sigmoid(x: Data, *parameters: Value) -> Tensor:
    return _unary(ops.sigmoid, x, parameters)


@rule("com.microsoft.QLinearLeakyRelu")
def linear_leaky_relu(x: Data, *parameters: Value, alpha: float = 0.01) -> Tensor:
    return _unary(lambda real: ops.leaky_relu(real, alpha), x, parameters)


@rule("com.microsoft.QLinearSoftmax")
def linear_softmax(x: Data, *parameters: Value, opset: int, axis: int = -1) -> Tensor:
    softmax = ops.softmax if opset >= 13 else partial(neural.over_later_axes, ops.softmax)
    return _unary(lambda real: softmax(real, axis=axis), x, parameters)


@rule("com.microsoft.QLinearWhere")
def linear_where(condition: Data, *others: Any) -> Tensor:
    """The others are two tensors with their scales and zero points, and those of the result."""
    *sources, y_scale, y_zero = others
    a, b = (quantize(_real(*sources[k : k + 3]), y_scale, y_zero) for k in (0, 3))
    return ops.where(condition, a, b)


@rule("com.microsoft.QLinearConcat")
def linear_concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Tensor:
    if not triples or len(triples) % 3:
        raise InvalidModel("It needs a tensor, a scale and a zero point for each part.")
    parts = [_real(*triples[k : k + 3]) for k in range(0, len(triples), 3)]  # type: ignore[arg-type]
    return ops.concat([quantize(part, y_scale, y_zero) for part in parts], axis)
