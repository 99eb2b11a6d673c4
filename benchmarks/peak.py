"""Large products in f32, as a share of the device's measured peak of multiply-adds.

`DEVMEM_CPU=haswell` gives the figures of AVX2. Only a direct sum's operations count, so a method
with fewer multiplications can pass 100%.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import devmem
from benchmarks.harness import Bench, close_to, repeated
from benchmarks.harness.table import OURS
from benchmarks.zoo.samples import Array
from devmem import ops
from devmem.compiler.measuring.peaks import peaks_of

_MATRICES = (128, 384, 1536), (197, 768, 768), (1500, 1536, 384), (1024, 1024, 1024)
"""Rows, depth and columns."""
_CONVOLUTIONS = (56, 64, 256, 1), (14, 1024, 256, 1), (56, 64, 64, 3), (14, 256, 256, 3)
"""The result's side, channels, filters and the window's side."""


def run(bench: Bench) -> None:
    for device in bench.devices:
        table = bench.table("Products against the peak", device)
        for name, function, x, w, expected in _cases():
            if not bench.wants(name):
                continue
            tensor = device.tensor(x)
            call = repeated(
                partial(devmem.compile(function, tensor), tensor), 1, device.synchronize
            )
            table.compare(name, ours=lambda c=call: c, peers={}, check=close_to(expected, 1e-2))  # type: ignore[misc]
            row = table.rows[-1]
            if seconds := row.figures.get(OURS):
                rate = 2 * w.size * (expected.size // expected.shape[-1]) / seconds
                row.notes["GFLOP/s"] = f"{rate / 1e9:,.0f}"
                row.notes["of peak"] = f"{rate / peaks_of(device).operations:.0%}"


def _cases() -> Iterator[tuple[str, Callable[..., Any], Array, Array, Array]]:
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    for rows, depth, columns in _MATRICES:
        x, w = normal((rows, depth)), normal((depth, columns))
        yield f"{rows}x{depth} by weights of {columns}", partial(ops.matmul, b=w), x, w, x @ w
    for side, channels, filters, size in _CONVOLUTIONS:
        x = normal((1, side + size - 1, side + size - 1, channels))
        w = normal((filters, channels, size, size))
        expected = np.tensordot(
            sliding_window_view(x, (size, size), (1, 2)), w, [(3, 4, 5), (1, 2, 3)]
        )
        function = partial(ops.conv2d, w=w, method="direct", layout="nhwc")
        yield f"{side}x{side}x{channels} to {filters}, {size}x{size}", function, x, w, expected
