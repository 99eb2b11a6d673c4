"""Filters beside CuPy and matrix products beside cuBLAS, on every NVIDIA GPU of any backend.

Operands are on the GPU already. A timed call queues several operations and waits once.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import devmem
from benchmarks.harness import Bench, Run, close_to, repeated
from benchmarks.harness.table import OURS
from benchmarks.harness.timing import race
from benchmarks.operators import Array
from benchmarks.runtimes import same_device
from devmem import ops

_QUEUED = 10
_SIZES = {"1080p": (1080, 1920), "8K x 16K": (8192, 16384)}
"""The second is 128 MiB, more than a GPU's cache."""
_COPIED_BYTES = 1 << 29
_PRODUCTS = [(2048, 2048, 2048), (4096, 4096, 4096), (3000, 1700, 5000)]
_BINOMIAL = np.array([1, 4, 6, 4, 1], np.float32) / 16
_DENSE = np.random.default_rng(0).integers(0, 24, (9, 9), np.int16)
_SHARPEN = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]], np.int16)


class Filter(NamedTuple):
    ours: Callable[[devmem.Tensor], devmem.Tensor]
    taps: Array
    """The whole matrix. CuPy computes in its dtype, and truncates the result."""
    dtype: str
    tolerance: int = 0


_FILTERS = {
    "gaussian5x5": Filter(ops.gaussian5x5, np.outer(_BINOMIAL, _BINOMIAL), "uint8", 1),
    "sobel 3, x": Filter(partial(ops.sobel, axes="x"), np.outer([1, 2, 1], [-1, 0, 1]), "int16"),
    "convolve 3x3": Filter(
        partial(ops.convolve, kernel=_SHARPEN, dtype="int16"), _SHARPEN, "int16"
    ),
    "convolve 9x9": Filter(partial(ops.convolve, kernel=_DENSE), _DENSE / _DENSE.sum(), "uint8", 1),
}


def run(bench: Bench) -> None:
    devices = [each for each in bench.devices if each.kind == "gpu" and "NVIDIA" in each.name]
    if not devices:
        return
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # read when cuBLAS starts; CuPy's default is off too
    import cupy

    runtime = cupy.cuda.runtime
    gpus = [
        runtime.getDeviceProperties(k)["name"].decode() for k in range(runtime.getDeviceCount())
    ]
    for device in devices:
        number = device.number if device.backend == "cuda" else same_device(device.name, gpus)
        with cupy.cuda.Device(number):
            _filters(bench, device, cupy)
            _products(bench, device, cupy)
        device.trim()


def _filters(bench: Bench, device: devmem.Device, cupy: Any) -> None:
    bandwidth = _copy_bandwidth(cupy, bench.seconds)
    title = f"Filters, {_QUEUED} calls (a copy moves {bandwidth / 1e9:,.0f} GB/s)"
    table = bench.table(title, device)
    for label, size in _SIZES.items():
        image = np.random.default_rng(0).integers(0, 256, size, np.uint8)
        for name, case in _FILTERS.items():
            if not bench.wants(f"{name} {label}"):
                continue
            peers = _cupy_filters(cupy, case, image)
            expected = peers["CuPy"]().get()
            table.compare(
                f"{name} {label}",
                ours=partial(_devmem, device, case.ours, image),
                peers={name: partial(_awaited, cupy, call) for name, call in peers.items()},
                check=close_to(expected, case.tolerance),
            )
            row = table.rows[-1]
            if OURS in row.figures:
                moved = _QUEUED * (image.nbytes + expected.nbytes) / row.figures[OURS]
                row.notes["of a copy's bandwidth"] = f"{moved / bandwidth:.0%}"


def _cupy_filters(cupy: Any, case: Filter, image: Array) -> dict[str, Run]:
    """One pass with the matrix and, if it is separable, also two passes. "mirror" is reflect101."""
    from cupyx.scipy import ndimage

    x, out = cupy.asarray(image), cupy.empty(image.shape, case.dtype)
    taps = cupy.asarray(case.taps, np.float32)  # With integer taps, it would compute in f64.
    calls = {"CuPy": lambda: ndimage.correlate(x, taps, out, mode="mirror")}
    if np.linalg.matrix_rank(case.taps) == 1:
        between = cupy.empty(image.shape, np.float32)
        column, row = taps[:, 0].copy(), taps[0] / taps[0, 0]

        def two_passes() -> Any:
            ndimage.correlate1d(x, column, 0, between, mode="mirror")
            return ndimage.correlate1d(between, row, 1, out, mode="mirror")

        calls["CuPy, two passes"] = two_passes
    return calls


def _copy_bandwidth(cupy: Any, seconds: float) -> float:
    """Bytes read and written in a second."""
    source, target = cupy.zeros((2, _COPIED_BYTES), np.uint8)
    copy = _awaited(cupy, partial(target.data.copy_from_device, source.data, _COPIED_BYTES))
    return 2 * _QUEUED * _COPIED_BYTES / min(race({"copy": copy}, None, seconds)["copy"].samples)


def _products(bench: Bench, device: devmem.Device, cupy: Any) -> None:
    table = bench.table(f"f32 matrix products without TF32, {_QUEUED} calls", device)
    random = np.random.default_rng(0)
    for rows, depth, columns in _PRODUCTS:
        case = f"matmul {rows}x{depth}x{columns}"
        if not bench.wants(case):
            continue
        a, b = (random.standard_normal(s, np.float32) for s in ((rows, depth), (depth, columns)))
        product = partial(cupy.matmul, cupy.asarray(a), cupy.asarray(b))
        table.compare(
            case,
            ours=partial(_devmem, device, ops.matmul, a, b),
            peers={"cuBLAS": partial(_awaited, cupy, product)},
            check=close_to(a @ b, 1e-4 * depth**0.5),  # too tight for TF32
        )
        row = table.rows[-1]
        for name, seconds in row.figures.items():
            rate = _QUEUED * 2 * rows * depth * columns / seconds
            row.notes[f"{name}, TFLOP/s"] = f"{rate / 1e12:.1f}"


def _devmem(device: devmem.Device, function: Callable[..., Any], *arrays: Array) -> Run:
    tensors = [device.tensor(array) for array in arrays]
    program = devmem.compile(function, *tensors)
    return repeated(partial(program, *tensors), _QUEUED, device.synchronize)


def _awaited(cupy: Any, call: Run) -> Run:
    return repeated(call, _QUEUED, cupy.cuda.runtime.deviceSynchronize)
