"""Normalising operators."""

import math

from devmem.errors import InvalidArgument
from devmem.graph.operator import operator
from devmem.ops.checks import FLOATS, TensorLike, axis_of, check_shape, check_tensor, real
from devmem.ops.elementwise import sqrt
from devmem.ops.lines import normalize
from devmem.tensor import Tensor
from devmem_shaders.kernels.lines import Normalization
from devmem_shaders.kernels.normalization import LOG_SOFTMAX, SOFTMAX


def softmax(x: Tensor, axis: int = -1, beta: float = 1.0) -> Tensor:
    """exp(beta * x), divided by its sum along the axis."""
    return _softmax("softmax", SOFTMAX, x, axis, beta)


def log_softmax(x: Tensor, axis: int = -1, beta: float = 1.0) -> Tensor:
    return _softmax("log_softmax", LOG_SOFTMAX, x, axis, beta)


def _softmax(name: str, kind: Normalization, x: Tensor, axis: int, beta: float) -> Tensor:
    check_tensor(f"{name}: x", x, dtypes=FLOATS)
    if not 0 < real(f"{name}: beta", beta) < math.inf:
        raise InvalidArgument(f"{name}: beta must be positive and finite, not {beta}.")
    return normalized(x, (axis_of(name, axis, x.ndim),), kind, float(beta))


@operator
def normalized(x: Tensor, axes: tuple[int, ...], kind: Normalization, parameter: float) -> Tensor:
    return normalize(x, axes, kind, parameter)


def batch_norm(
    x: Tensor,
    scale: TensorLike,
    bias: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    epsilon: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, with statistics along axis 1."""
    check_tensor("batch_norm: x", x, rank=range(2, 9), dtypes=FLOATS)
    statistics = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
    for name, value in statistics.items():
        check_tensor(f"batch_norm: {name}", value, dtypes=[x.dtype])
        check_shape(f"batch_norm: {name}", value, x.shape[1:2])
    scale, bias, mean, variance = (
        value if isinstance(value, Tensor) else x.device.tensor(value)
        for value in statistics.values()
    )
    factor = scale / sqrt(variance + real("batch_norm: epsilon", epsilon))
    return scale_channels(x, factor, bias - mean * factor)


@operator
def scale_channels(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """A program folds this into the weights of a convolution before it."""
    along_channels = (scale.size, *[1] * (x.ndim - 2))
    return x * scale.reshape(along_channels) + shift.reshape(along_channels)
