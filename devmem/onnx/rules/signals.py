"""Fourier transforms and mel filters. The window functions run as onnx defines them."""

import numpy as np
from onnx import TensorProto

from devmem import ops
from devmem.errors import InvalidModel
from devmem.memory.tensor import Tensor
from devmem.onnx.rule import Data, Float, Int, OptionalData, OptionalInt, rule
from devmem.onnx.tensors import Array, dtype_of
from devmem.spec import checked_shape
from devmem_shaders.sizes import depends_on_data, pinned


@rule("DFT")
def dft(
    x: Data, length: OptionalInt = None, axis: Int = -2, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return ops.dft(x, length, axis, inverse=bool(inverse), onesided=bool(onesided))


@rule("DFT", until=17)
def dft_of_batches(
    x: Data, length: OptionalInt = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@rule("STFT")
def stft(
    x: Data,
    step: Int,
    window: OptionalData = None,
    length: OptionalInt = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if length is not None and depends_on_data(length):
        length = pinned(length)  # a frame of a plain length takes one product
    return ops.stft(x, step, window, length, onesided=bool(onesided))


@rule("MelWeightMatrix")
def mel_weight_matrix(
    bands: Int,
    length: Int,
    rate: Int,
    lowest: Float,
    highest: Float,
    *,
    output_datatype: int = TensorProto.FLOAT,
) -> Array:
    """Triangles whose corners lie on whole bins, evenly spaced on the mel scale."""
    bins, bands = checked_shape((length // 2 + 1, bands))
    if rate < 1 or not 0 <= lowest <= highest < bins * rate / (length + 1):
        raise InvalidModel(f"{lowest} to {highest} Hz is not within a spectrum at {rate} Hz.")
    low, high = 2595 * np.log10(1 + np.array([lowest, highest]) / 700)
    hertz = 700 * (10 ** (np.linspace(low, high, bands + 2, endpoint=False) / 2595) - 1)
    corners, at = np.floor((length + 1) * hertz / rate), np.arange(bins)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    rising, falling = (at - left) / (peak - left).clip(1), (right - at) / (right - peak).clip(1)
    weights = np.where(at == peak, 1, np.where(at < peak, rising, falling).clip(0))
    return weights.astype(dtype_of(output_datatype, "The result"))
