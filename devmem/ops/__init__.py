"""Operators. Each means the same on every backend, eagerly and inside `devmem.compile`."""

from devmem.ops.convolution import conv2d
from devmem.ops.elementwise import add, cast, divide, multiply, relu, sqrt, subtract
from devmem.ops.linear import fully_connected, gemm
from devmem.ops.normalization import batch_norm
from devmem.ops.views import transpose

__all__ = [
    "add",
    "batch_norm",
    "cast",
    "conv2d",
    "divide",
    "fully_connected",
    "gemm",
    "multiply",
    "relu",
    "sqrt",
    "subtract",
    "transpose",
]
