"""Fourier transforms, against NumPy's."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from devmem import Device, ops
from devmem_conformance import case, check
from devmem_conformance.cases._common import Array, sample


def _parts(z: Array) -> Array:
    return np.stack([z.real, z.imag], -1)


def _complex(x: Array) -> Array:
    return np.asarray(x[..., 0].astype(float) + 1j * x[..., 1])


def _check(result: Any, expected: Array) -> None:
    """The largest bin is far below the sum of the terms' magnitudes, and so a stricter scale."""
    check.dot(result, expected, abs(expected).max())


@case(length={"one product": 15, "convolved and split": 331}, quick="first")
def complex_signals_are_padded_and_transformed(device: Device, rng: Generator, length: int) -> None:
    x = sample(rng, (length - 3, 2, 2))
    _check(ops.dft(device.tensor(x), length, 0), _parts(np.fft.fft(_complex(x), length, 0)))


@case(length=[10, 9])
def half_a_spectrum_gives_real_values(device: Device, rng: Generator, length: int) -> None:
    x = sample(rng, (3, 8, 2))
    result = ops.dft(device.tensor(x), length, inverse=True, onesided=True)
    _check(result, np.fft.irfft(_complex(x), length)[..., None])


@case()
def frames_overlap_and_are_windowed(device: Device, rng: Generator) -> None:
    x, window = sample(rng, (2, 200), "float16"), np.hanning(32).astype("float16")
    frames = sliding_window_view(x.astype(float), 32, 1)[:, ::12] * window
    _check(ops.stft(device.tensor(x), 12, window), _parts(np.fft.rfft(frames)))
