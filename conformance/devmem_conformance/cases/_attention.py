"""Attention by its definition, in float64."""

import numpy as np

from devmem_conformance.cases._common import Array


def products(q: Array, k: Array) -> Array:
    return np.asarray(q.astype(np.float64) @ np.swapaxes(for_each_head(k, q), -1, -2))


def for_each_head(x: Array, q: Array) -> Array:
    return x if x.ndim < 3 else np.repeat(x, q.shape[-3] // x.shape[-3], -3)


def softmax(scores: Array) -> Array:
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        return np.asarray(weights / weights.sum(-1, keepdims=True))


def weighted(weights: Array, v: Array) -> tuple[Array, Array]:
    """The result, and the sum of its terms' magnitudes."""
    with np.errstate(invalid="ignore"):
        return weights @ for_each_head(v, weights), weights @ abs(for_each_head(v, weights))


def attention(scores: Array, v: Array) -> tuple[Array, Array]:
    """Rows that are all minus infinity have no weights."""
    hidden = (scores == -np.inf).all(-1, keepdims=True)
    return weighted(np.where(hidden, 0, softmax(scores)), v)


def rotated(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Array:
    pairs = np.arange(2 * cos.shape[-1])
    first, second = pairs.reshape(-1, 2).T if interleaved else pairs.reshape(2, -1)
    turned = (x[..., first] + 1j * x[..., second].astype(np.float64)) * (cos + 1j * sin)
    result = x.astype(np.float64)
    result[..., first], result[..., second] = turned.real, turned.imag
    return result
