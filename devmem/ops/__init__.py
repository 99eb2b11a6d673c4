"""Operators. Each means the same on every backend, eagerly and inside `devmem.compile`."""

from devmem.ops.convolution import conv2d
from devmem.ops.elementwise import add, cast, divide, multiply, relu, sqrt, subtract
from devmem.ops.linear import fully_connected, gemm
from devmem.ops.normalization import batch_norm, log_softmax, softmax
from devmem.ops.pooling import average_pool, global_average_pool, global_max_pool, max_pool
from devmem.ops.quantized import dequantize, gemm_lowp, quantize, quantized_conv2d, quantized_matmul
from devmem.ops.views import transpose
from devmem.ops.vision.colour import network_input, to_grey
from devmem.ops.vision.edges import canny
from devmem.ops.vision.filters import convolve, gaussian5x5, gaussian_pyramid, scharr, sobel
from devmem.ops.vision.scaling import scale

__all__ = [
    "add",
    "average_pool",
    "batch_norm",
    "canny",
    "cast",
    "conv2d",
    "convolve",
    "dequantize",
    "divide",
    "fully_connected",
    "gaussian5x5",
    "gaussian_pyramid",
    "gemm",
    "gemm_lowp",
    "global_average_pool",
    "global_max_pool",
    "log_softmax",
    "max_pool",
    "multiply",
    "network_input",
    "quantize",
    "quantized_conv2d",
    "quantized_matmul",
    "relu",
    "scale",
    "scharr",
    "sobel",
    "softmax",
    "sqrt",
    "subtract",
    "to_grey",
    "transpose",
]
