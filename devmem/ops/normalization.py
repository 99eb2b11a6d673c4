"""Normalising operators."""

from devmem.graph.operator import operator
from devmem.ops.checks import FLOATS, TensorLike, check_shape, check_tensor, real
from devmem.ops.elementwise import sqrt
from devmem.tensor import Tensor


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
