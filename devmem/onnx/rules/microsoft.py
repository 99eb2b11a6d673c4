"""Operators of floats that ONNX Runtime's optimisers join from ONNX's, and its oldest ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.memory.tensor import Tensor
from devmem.onnx.quantized import Quantized
from devmem.onnx.rule import DEVICE, RULES, Data, OptionalData, Value, on_device, require, rule
from devmem.onnx.rules import elementwise, neural, windows
from devmem.onnx.rules.windows import Geometry, to_channels_first, to_channels_last

_ACTIVATIONS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
"""With the attributes that `activation_params` stands for."""

for _name in ("LayerNormalization", "ThresholdedRelu"):
    rule(f"com.microsoft.{_name}")(RULES[_name][-1].function)
rule("com.microsoft.DynamicSlice")(RULES["Slice"][-1].function)
rule("com.microsoft.MemcpyFromHost", "com.microsoft.MemcpyToHost")(RULES["Identity"][-1].function)


def _plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        x = x if term is None else x + term
    return x


@rule("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Data, bias: OptionalData = None) -> Tensor:
    return ops.gelu(_plus(x, bias))


@rule("com.microsoft.FastGelu")
def fast_gelu(x: Data, bias: OptionalData = None) -> Tensor:
    return ops.gelu(_plus(x, bias), "tanh")


@rule("com.microsoft.GemmFastGelu")
def matmul_fast_gelu(x: Value, w: Value, bias: OptionalData = None) -> Tensor:
    return fast_gelu(neural.matmul(x, w), bias)


@rule("com.microsoft.QuickGelu")
def quick_gelu(x: Data, *, alpha: float = 1.702) -> Tensor:
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


@rule("com.microsoft.BiasSplitGelu")
def split_gelu(x: Data, bias: Data) -> Tensor:
    value, gate = ops.split(x + bias, 2, -1)
    return value * ops.gelu(gate)


@rule("com.microsoft.BiasAdd")
def bias_add(x: Data, bias: Data, skip: Data) -> Tensor:
    return _plus(x, bias, skip)


@rule("com.microsoft.SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Data, scale: Data, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return neural.rms_norm(x, scale, axis=axis, epsilon=epsilon)


@rule("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Data,
    skip: Data,
    scale: Data,
    shift: OptionalData = None,
    bias: OptionalData = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor | None, ...]:
    """The two outputs in the middle are for training."""
    total = _plus(x, skip, bias)
    return ops.layer_norm(total, scale, shift, epsilon=epsilon), None, None, total


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Data, skip: Data, scale: Data, bias: OptionalData = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = _plus(x, skip, bias)
    return ops.rms_norm(total, scale, epsilon=epsilon), None, None, total


@rule("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    tokens: Data,
    segments: OptionalData,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Data,
    shift: Data,
    mask: OptionalData = None,
    positions: OptionalData = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The second result counts the tokens that the mask keeps."""
    batch, length = tokens.shape
    positions = ops.arange(length) if positions is None else positions
    total = _rows(token_table, tokens) + _rows(position_table, positions)
    if segments is not None and segment_table is not None:
        total = total + _rows(segment_table, segments)
    if mask is None:
        kept = ops.broadcast_to(on_device(np.zeros((), np.int32)), (batch,))
    else:
        kept = ops.sum(ops.cast(ops.equal(mask, 1), "int32"), 1)
    return ops.layer_norm(total, scale, shift, epsilon=epsilon), kept, total


def _rows(table: Value, indices: Tensor) -> Tensor:
    if isinstance(table, Quantized):
        return replace(table, data=ops.gather(table.data, indices, 0)).tensor()
    return ops.gather(on_device(table), indices, 0)


@rule("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm")
def group_norm(
    x: Data,
    scale: Data,
    shift: Data,
    skip: OptionalData = None,
    bias: OptionalData = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    require(channels_last or (skip is None and bias is None), "a skip with channels first")
    total = _plus(x, skip[:, None, None] if skip is not None and skip.ndim == 2 else skip, bias)
    planes = elementwise.cast_to(to_channels_first(total) if channels_last else total, scale.dtype)
    y = neural.group_norm(planes, scale, shift, num_groups=groups, epsilon=epsilon)
    y = elementwise.cast_to(ops.silu(y) if activation else y, x.dtype)
    return to_channels_last(y) if channels_last else y, total


@rule("com.microsoft.NhwcConv")
def conv_channels_last(
    x: Data, w: Data, bias: OptionalData = None, *, group: int = 1, **geometry: Unpack[Geometry]
) -> Tensor:
    x, w = to_channels_first(x), to_channels_first(w)
    return to_channels_last(windows.conv(x, w, bias, group=group, **geometry))


@rule("com.microsoft.FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    bias: OptionalData = None,
    addend: OptionalData = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    **geometry: Unpack[Geometry],
) -> Tensor:
    y = _plus(windows.conv(x, w, bias, group=group, **geometry), addend)
    names = _ACTIVATIONS.get(activation, ())
    return _activated(y, activation, dict(zip(names, activation_params, strict=False)))


@rule("com.microsoft.FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: OptionalData = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = neural.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(y, activation, {name: n for name, n in given.items() if n is not None})


def _activated(x: Tensor, activation: str, attributes: dict[str, Any]) -> Tensor:
    if not activation:
        return x
    require(activation in _ACTIVATIONS, f"the activation {activation}")
    chosen = RULES[activation][-1]
    library = {"lib": DEVICE} if "lib" in chosen.signature.parameters else {}
    return on_device(chosen.function(x, **attributes, **library))


@rule("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Data,
    b: Data,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    y = ops.matmul(_turned(a, transBatchA, transA), _turned(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


def _turned(x: Tensor, rows_first: int, transposed: int) -> Tensor:
    if x.ndim < 2 or not (rows_first or transposed):
        return x
    *batch, rows = (*range(1, x.ndim - 1), 0) if rows_first else range(x.ndim - 1)
    return ops.transpose(x, [*batch, *[rows, x.ndim - 1][:: -1 if transposed else 1]])


@rule("com.microsoft.Affine", "com.microsoft.Scale")
def affine(x: Data, *, alpha: float = 1.0, beta: float = 0.0, scale: float = 1.0) -> Tensor:
    return x * (alpha * scale) + beta


def _scaled(function: Any, x: Data, *, alpha: float, beta: float) -> Tensor:
    return on_device(function(x * beta)) * alpha


rule("com.microsoft.ParametricSoftplus")(partial(_scaled, ops.softplus))
rule("com.microsoft.ScaledTanh")(partial(_scaled, ops.tanh))


@rule("com.microsoft.ImageScaler")
def scale_image(x: Data, *, bias: Sequence[float] = (0.0,), scale: float = 1.0) -> Tensor:
    return x * scale + np.array(bias, x.dtype).reshape(-1, 1, 1)


@rule("com.microsoft.Crop")
def crop(x: Data, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`scale` is the size of the result."""
    if min(*border, *scale) < 0:
        raise InvalidModel("border and scale cannot be negative.")
    (left, top, right, bottom), (_, _, height, width) = border, x.shape
    rows, columns = scale or (height - top - bottom, width - left - right)
    if not (0 <= rows <= height - top and 0 <= columns <= width - left):
        raise ShapeError(f"The crop does not lie inside {x.shape}.")
    return x[:, :, top : top + rows, left : left + columns]


@rule("com.microsoft.MeanVarianceNormalization")
def mean_variance_norm(x: Data, *, across_channels: int = 0, normalize_variance: int = 1) -> Tensor:
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    if normalize_variance:
        return neural.mean_variance_norm(x, axes=axes)
    return x - ops.mean(x, axes, keepdims=True)
