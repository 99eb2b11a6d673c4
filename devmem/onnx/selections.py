"""Scattering, sorting and selecting for NumPy arrays, with their meaning in `devmem.ops`."""

from typing import Any

import numpy as np

from devmem.errors import OutOfRange, ShapeError
from devmem.onnx.tensors import Array

_COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def gather(x: Array, indices: Array, axis: int) -> Any:
    return np.take(x, _inside(indices, x.shape[axis]), axis)


def gather_elements(x: Array, indices: Array, axis: int) -> Any:
    return x[_elements(x, indices, axis)]


def gather_nd(x: Array, indices: Array, batch_dims: int) -> Any:
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ShapeError(f"Indices of shape {indices.shape} do not fit {x.shape}.")
    return x[_tuples(x, indices, batch_dims)]


def scatter_elements(x: Array, indices: Array, updates: Array, axis: int, reduction: str) -> Any:
    return _scattered(x, _elements(x, indices, axis), updates, reduction)


def scatter_nd(x: Array, indices: Array, updates: Array, reduction: str) -> Any:
    return _scattered(x, _tuples(x, indices, 0), updates, reduction)


def top_k(x: Array, k: int, axis: int, *, largest: bool) -> Any:
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"Axis {axis} of the shape {x.shape} has no {k} elements.")
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis, stable=True)
    indices = order.take(np.arange(k), axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


def nonzero(x: Array) -> Any:
    return np.array(np.nonzero(x), np.int64)


def compress(x: Array, condition: Array, axis: int | None) -> Any:
    return gather(x.ravel() if axis is None else x, np.flatnonzero(condition), axis or 0)


def _elements(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    key: list[Array] = list(np.indices(indices.shape, sparse=True))
    key[axis] = _inside(indices, x.shape[axis])
    return tuple(key)


def _tuples(x: Array, indices: Array, batch: int) -> tuple[Array, ...]:
    own = (_inside(indices[..., k], x.shape[batch + k]) for k in range(indices.shape[-1]))
    return *np.indices(indices.shape[:-1], sparse=True)[:batch], *own


def _scattered(x: Array, key: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    places = np.arange(x.size).reshape(x.shape)[key]
    if places.shape != updates.shape:
        raise ShapeError(f"The updates must have the shape {places.shape}, not {updates.shape}.")
    out = x.astype(np.float32 if x.dtype == np.float16 else x.dtype).flatten()
    if reduction == "none":
        out.put(places, updates)
    elif reduction == "mean" and x.dtype.kind != "b":
        counts = 1 + np.bincount(places.ravel(), minlength=x.size)
        out = out.astype(float if x.dtype.kind == "f" else object)
        np.add.at(out, places.ravel(), updates.ravel().astype(out.dtype))
        out = out / counts if x.dtype.kind == "f" else out // counts.astype(object)
    elif reduction in _COMBINE:
        _COMBINE[reduction].at(out, places.ravel(), updates.ravel())
    else:
        raise ValueError(f"there is no reduction {reduction!r} of {x.dtype}")
    return out.astype(x.dtype).reshape(x.shape)


def _inside(indices: Array, extent: int) -> Array:
    if (outside := indices[(indices < -extent) | (indices >= extent)]).size:
        raise OutOfRange(f"The index {outside[0]} is outside an axis of {extent}.")
    return indices
