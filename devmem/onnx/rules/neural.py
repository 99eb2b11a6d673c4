"""Matrix products and normalisation."""

from math import prod

from devmem import ops
from devmem.onnx.rule import Data, OptionalData, require, rule
from devmem.tensor import Tensor


@rule("Gemm")
def gemm(
    a: Data,
    b: Data,
    c: OptionalData = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    return ops.gemm(a, b, c, alpha=alpha, beta=beta, trans_a=bool(transA), trans_b=bool(transB))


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
) -> Tensor:
    """`momentum` concerns only training."""
    require(not training_mode, "training")
    return ops.batch_norm(x, scale, bias, mean, variance, epsilon)


@rule("Softmax", until=12)
def flat_softmax(x: Data, *, axis: int = 1) -> Tensor:
    rows = x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))
    return ops.softmax(rows).reshape(x.shape)


@rule("Softmax")
def softmax(x: Data, *, axis: int = -1) -> Tensor:
    return ops.softmax(x, axis=axis)
