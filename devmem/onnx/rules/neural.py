"""Matrix products and normalisation. As in ONNX Runtime, `stash_type` changes nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto

from devmem import ops
from devmem.launch.expression import Expression
from devmem.launch.layout import broadcast, broadcast_shapes
from devmem.memory.tensor import Tensor
from devmem.onnx import quantized
from devmem.onnx.rule import Data, OptionalData, Value, on_device, require, rule
from devmem.onnx.rules.elementwise import cast_to
from devmem.onnx.rules.shapes import matches, transpose
from devmem.ops.checks import axis_of
from devmem.ops.general.elementwise import alike, evaluate
from devmem.ops.neural.normalization import normalized
from devmem_shaders.kernels.normalization import SOFTMAX_IN_HALVES
from devmem_shaders.sizes import same


@rule("MatMul")
def matmul(a: Value, b: Value) -> Tensor:
    matrices = min(len(a.shape), len(b.shape)) >= 2
    if matrices and (pair := quantized.factors(a, b, -1, a.shape[-1])):
        a, b = pair
        return quantized.scaled(ops.quantized_matmul(a.data, b.data, a.zero, b.zero), a, b, -1)
    return ops.matmul(on_device(a), on_device(b))


@rule("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: OptionalData = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    rank = len(a.shape)
    a = transpose(a, perm=[*range(rank - 2), rank - 1, rank - 2]) if transA and rank > 1 else a
    y = matmul(a, transpose(b) if transB else b)
    if y.dtype.kind != "f":
        limits = np.iinfo(y.dtype)
        whole = all(n % 1 == 0 and limits.min <= n <= limits.max for n in (alpha, beta))
        require(whole, "alpha and beta that the integer type cannot hold")
        alpha, beta = int(alpha), int(beta)
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    broadcast(c, y.shape)  # refuses a bias that would enlarge the result
    if beta == 1:
        return y + c
    scaled = Expression.apply("multiply", alike("Gemm", "iuf", (c, beta)), c.dtype)
    return evaluate(scaled.then("add", y))  # one formula, so that halves are rounded only once


def _along_axis(function: Callable[[Tensor, int], Tensor], x: Data, *, axis: int = -1) -> Tensor:
    return function(x, axis)


def over_later_axes(function: Callable[[Tensor, int], Tensor], x: Data, *, axis: int = 1) -> Tensor:
    """Before opset 13, the axes from `axis` on count as one."""
    axis = axis_of("axis", axis, x.ndim)
    return function(x.reshape(*x.shape[:axis], prod(x.shape[axis:])), axis).reshape(x.shape)


def _softmax(x: Tensor, axis: int) -> Tensor:
    """onnx's tests of attention in f16 expect the rounded steps of its definition."""
    if x.dtype == np.float16:
        return normalized(x, (axis_of("Softmax", axis, x.ndim),), SOFTMAX_IN_HALVES, 1.0)
    return ops.softmax(x, axis)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if x.shape[axis] == 0:
        return x
    return ops.cast(matches(ops.argmax(x, axis, keepdims=True), x.shape[axis], axis), x.dtype)


_OVER_AN_AXIS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Hardmax": _hardmax,
    "LogSoftmax": ops.log_softmax,
    "Softmax": _softmax,
}
for _name, _function in _OVER_AN_AXIS.items():
    rule(_name, until=12)(partial(over_later_axes, _function))
    rule(_name)(partial(_along_axis, _function))
rule("devmem.LogSoftmax")(partial(_along_axis, ops.log_softmax))


@rule("BatchNormalization")
def batch_norm(
    x: Data,
    scale: Data,
    bias: Data,
    mean: Data,
    variance: Data,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: Sequence[bool],
) -> Tensor:
    """`momentum` concerns only training, which older opsets ask for with further outputs."""
    require(not training_mode and len(outputs) == 1, "training")
    tensors = x[:, None] if x.ndim == 1 else x, scale, bias, mean, variance
    common = np.result_type(*(each.dtype for each in tensors))
    widened: Any = (cast_to(each, common) for each in tensors)
    y = cast_to(ops.batch_norm(*widened, epsilon=epsilon), x.dtype)  # type: ignore[misc]
    return y[:, 0] if x.ndim == 1 else y


@rule("LayerNormalization")
def layer_norm(
    x: Data,
    scale: OptionalData = None,
    bias: OptionalData = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
    outputs: Sequence[bool],
) -> list[Tensor]:
    results = [ops.layer_norm(x, scale, bias, axis=axis, epsilon=epsilon)]
    if any(outputs[1:]):
        axes, wide = tuple(range(axis % x.ndim, x.ndim)), cast_to(x, "float32")
        mean = ops.mean(wide, axes, keepdims=True)
        variance = ops.mean(ops.square(wide - mean), axes, keepdims=True)
        results += mean, ops.rsqrt(variance + epsilon)
    return results


@rule("devmem.LayerNormalization")
def joined_layer_norm(x: Data, *vectors: Data, axis: int, epsilon: float) -> Tensor:
    """Its scale and bias came from a Mul and an Add, which may widen an axis of one element."""
    if x.ndim and same(x.shape[-1], 1):
        x = ops.broadcast_to(x, broadcast_shapes(x.shape, *(each.shape for each in vectors)))
    return ops.layer_norm(x, *vectors, axis=axis, epsilon=epsilon)


@rule("RMSNormalization")
def rms_norm(
    x: Data,
    scale: Data,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Tensor:
    common = np.promote_types(x.dtype, scale.dtype)
    y = ops.rms_norm(cast_to(x, common), cast_to(scale, common), axis=axis, epsilon=epsilon)
    return cast_to(y, scale.dtype)


@rule("InstanceNormalization")
def instance_norm(x: Data, scale: Data, bias: Data, *, epsilon: float = 1e-5) -> Tensor:
    require(x.ndim > 2, "instances without spatial axes")
    by_channel: Any = (each.reshape(x.shape[1], *[1] * (x.ndim - 2)) for each in (scale, bias))
    return ops.layer_norm(x, *by_channel, axis=2, epsilon=epsilon)


@rule("GroupNormalization")
def group_norm(
    x: Data,
    scale: Data,
    bias: Data,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Tensor:
    """onnx's function subtracts the squared mean from the mean square, which cancels."""
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, prod(x.shape[2:]))
    by_channel: Any = (each.reshape(num_groups, -1, 1) for each in (scale, bias))
    return ops.layer_norm(groups, *by_channel, axis=2, epsilon=epsilon).reshape(x.shape)


@rule("MeanVarianceNormalization")
def mean_variance_norm(
    x: Data, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    """Before opset 29, onnx's function cancels too, and squares halves in f16."""
    wide = cast_to(x, "float32")
    centred = wide - ops.mean(wide, axes or None, keepdims=True)
    deviation = ops.sqrt(ops.mean(ops.square(centred), axes or None, keepdims=True))
    return cast_to(centred / (deviation + epsilon), x.dtype)


@rule("LpNormalization")
def lp_normalize(x: Data, *, axis: int = -1, p: int = 2) -> Tensor:
    require(p in (1, 2), f"p = {p}")
    if p == 2:
        return ops.l2_normalize(x, axis)
    wide = cast_to(x, "float32")
    norm = ops.sum(abs(wide), axis, keepdims=True)
    return cast_to(ops.where(ops.equal(norm, 0), 0, wide / norm), x.dtype)


@rule("LRN")
def local_response_norm(
    x: Data, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    planes = x if x.ndim == 4 else x.reshape(*x.shape[:2], 1, prod(x.shape[2:]))
    if size % 2:
        y = ops.local_response_norm(planes, size, alpha=alpha, beta=beta, bias=bias)
    else:
        squares = ops.square(cast_to(planes, "float32"))[:, None]
        window, pads = (size, 1, 1), ((size - 1) // 2, 0, 0, size // 2, 0, 0)
        mean = ops.average_pool(squares, window, strides=1, pads=pads, count_include_pad=True)
        y = cast_to(cast_to(planes, "float32") / (mean[:, 0] * alpha + bias) ** beta, x.dtype)
    return y if x.ndim == 4 else y.reshape(x.shape)
