"""Arithmetic, broadcasting, casts and batch normalisation."""

import numpy as np
from numpy.random import Generator

from devmem import Device, errors, ops
from devmem_conformance import case, check
from devmem_conformance.cases._common import sample


@case(quick=True)
def any_length_works(device: Device, rng: Generator) -> None:
    for length in (0, 17, 255, 4097, 100_003):
        a, b = sample(rng, length), sample(rng, length)
        check.exact(device.tensor(a) + device.tensor(b), a + b, f"a sum of length {length}")


@case()
def floats_match_numpy(device: Device, rng: Generator) -> None:
    a, b = sample(rng, 1001), sample(rng, 1001)
    a[:3] = np.nan, np.inf, -np.inf
    x, y = device.tensor(a), device.tensor(b)
    check.exact(2.5 - x, 2.5 - a, "subtract")
    check.exact(ops.relu(x), np.maximum(a, 0), "relu")
    check.close(x / y, a / b, "divide")
    check.close(ops.sqrt(device.tensor(abs(a))), np.sqrt(abs(a)), "sqrt")


@case(dtype=["float16", "uint8", "int64"])
def operands_broadcast(device: Device, rng: Generator, dtype: str) -> None:
    a, b = sample(rng, (3, 1, 5, 21), dtype), sample(rng, (7, 5, 1), dtype)
    check.exact(ops.multiply(device.tensor(a), device.tensor(b)), a * b)


@case()
def casts_truncate_and_saturate(device: Device, rng: Generator) -> None:
    x = 200 * sample(rng, 1001)
    x[:3] = np.nan, np.inf, -np.inf
    expected = np.clip(np.nan_to_num(x), -128, 127).astype(np.int8)
    check.exact(ops.cast(device.tensor(x), "int8"), expected)


@case()
def transpose_permutes_axes(device: Device, rng: Generator) -> None:
    x = sample(rng, (3, 19, 5, 7), "int16")
    check.exact(ops.transpose(device.tensor(x), (2, 0, 3, 1)), x.transpose(2, 0, 3, 1))


@case()
def batch_norm_matches_its_definition(device: Device, rng: Generator) -> None:
    x, (scale, bias, mean) = sample(rng, (2, 19, 5, 7)), sample(rng, (3, 19))
    variance = rng.uniform(0.1, 2, 19).astype(np.float32)
    result = ops.batch_norm(device.tensor(x), scale, bias, mean, variance, epsilon=0.01)
    channels_last = x.transpose(0, 2, 3, 1).astype(np.float64)
    expected = (channels_last - mean) / np.sqrt(variance + 0.01) * scale + bias
    check.close(result, expected.transpose(0, 3, 1, 2))


@case(quick=True)
def what_does_not_fit_is_refused(device: Device) -> None:
    x = device.empty((3, 4))
    with check.raises(errors.ShapeError, "broadcast"):
        ops.add(x, device.empty(3))
    with check.raises(errors.DtypeError, "int32"):
        ops.add(x, device.empty((3, 4), "int32"))
    with device.reopen() as other, check.raises(errors.DeviceMismatch):
        ops.add(x, other.empty((3, 4)))
    x.free()
    with check.raises(errors.UseAfterFree):
        ops.relu(x)
