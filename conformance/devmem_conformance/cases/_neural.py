"""NumPy references for the floating-point operators, in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import devmem
from devmem import Device, Tensor, ops
from devmem_conformance.cases._common import Array


def in_layout(device: Device, layout: str, function: Callable[[Tensor], Any], x: Array) -> Any:
    """Apply `function` to x (N, C, ...) as it lies in memory inside a program: "nchw" or "nhwc"."""
    if layout == "nchw":
        return function(device.tensor(x))
    stored = np.moveaxis(x, 1, -1)
    axes = (0, x.ndim - 1, *range(1, x.ndim - 1))
    return devmem.compile(lambda x: function(ops.transpose(x, axes)), stored, device=device)(stored)


def windows(
    x: Array, size: Any, strides: Any = 1, pads: Any = 0, dilations: Any = 1, fill: float = 0.0
) -> Array:
    """Of x (N, C, ...): (N, C, *outputs, *taps)."""
    rank = x.ndim - 2
    size, strides, dilations = (np.broadcast_to(each, rank) for each in (size, strides, dilations))
    margins = np.broadcast_to(pads, 2 * rank).reshape(2, rank).T
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *margins], constant_values=fill)
    spans = tuple((size - 1) * dilations + 1)
    every: Any = sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    return np.asarray(every[(..., *(slice(None, None, step) for step in (*strides, *dilations)))])


def conv_transpose2d(
    x: Array,
    w: Array,
    bias: Array,
    groups: int = 1,
    strides: Any = (1, 1),
    pads: Any = (0, 0, 0, 0),
    dilations: Any = (1, 1),
    output_padding: Any = (0, 0),
) -> Array:
    """Each tap adds its products to the outputs that it reaches."""
    reach = (np.array(x.shape[2:]) - 1) * strides + 1
    height, width = reach + (np.array(w.shape[2:]) - 1) * dilations + output_padding
    full: Any = np.zeros((len(x), len(bias), height, width))
    inputs = x.reshape(len(x), groups, -1, *x.shape[2:]).astype(np.float64)
    for tap in np.ndindex(w.shape[2:]):
        filters = w[(..., *tap)].reshape(groups, -1, w.shape[1])
        starts = np.multiply(tap, dilations)
        reached = full[(..., *map(slice, starts, starts + reach, strides))]
        reached += np.einsum("ngchw,gcm->ngmhw", inputs, filters).reshape(reached.shape)
    cropped = full[..., pads[0] : height - pads[2], pads[1] : width - pads[3]]
    return np.asarray(cropped + bias[:, None, None])


def log_softmax(x: Array, axis: int, beta: float = 1.0) -> Array:
    shifted = (x.astype(np.float64) - x.max(axis, keepdims=True)) * beta
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def layer_norm(x: Array, axes: Any, epsilon: float = 1e-5) -> Array:
    centred = x - x.mean(axes, np.float64, keepdims=True)
    return np.asarray(centred / np.sqrt((centred**2).mean(axes, keepdims=True) + epsilon))
