"""Sums of products in f64. Each comes with the sum of its terms' magnitudes, for tolerance D."""

from collections.abc import Sequence

import numpy as np

from devmem_conformance.cases._common import Array


def matrix_product(a: Array, b: Array, addend: Array | float = 0.0) -> tuple[Array, Array]:
    a, b, addend = (np.asarray(x, np.float64) for x in (a, b, addend))
    return a @ b + addend, abs(a) @ abs(b) + abs(addend)


def correlation(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
) -> tuple[Array, Array]:
    """x is NCHW, and `pads` are top, left, bottom and right."""
    padded = np.pad(x, [(0, 0), (0, 0), (pads[0], pads[2]), (pads[1], pads[3])])
    span = [(size - 1) * step + 1 for size, step in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, span, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    batch, _, height, width = windows.shape[:4]
    patches = windows.transpose(0, 1, 4, 5, 2, 3).reshape(batch, groups, -1, height * width)
    filters = w.reshape(groups, len(w) // groups, -1)
    addend = 0.0 if bias is None else bias.reshape(groups, -1, 1)
    result, magnitude = matrix_product(filters, patches, addend)
    return result.reshape(batch, -1, height, width), magnitude.reshape(batch, -1, height, width)
