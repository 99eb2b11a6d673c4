"""The random numbers that the manual defines, in NumPy."""

from collections.abc import Sequence
from math import prod

import numpy as np

from devmem_conformance.cases._common import Array


def words(shape: Sequence[int], seed: int) -> tuple[Array, Array]:
    """Both words of Threefry-2x32-20 for the counters (0, 0), (1, 0) and so on."""
    key = np.array([seed % 2**32, seed >> 32, seed % 2**32 ^ seed >> 32 ^ 0x1BD11BDA], np.uint32)
    a, b = np.arange(prod(shape), dtype=np.uint32) + key[0], np.full(prod(shape), key[1])
    for round in range(20):
        rotation = (13, 15, 26, 6, 17, 29, 16, 24)[round % 8]
        a += b
        b = (b << rotation | b >> 32 - rotation) ^ a
        if round % 4 == 3:
            count = round // 4 + 1
            a, b = a + key[count % 3], b + key[(count + 1) % 3] + count
    return a.reshape(shape), b.reshape(shape)


def uniform(shape: Sequence[int], seed: int) -> Array:
    return np.asarray((words(shape, seed)[0] >> 8) / 2**24)


def normal(shape: Sequence[int], seed: int) -> Array:
    a, b = words(shape, seed)
    tail = ((a >> 1).astype(np.float32) + np.float32(0.5)).astype(float) / 2**31
    return np.asarray(np.sqrt(-2 * np.log(tail)) * np.cos(2 * np.pi * (b >> 8) / 2**24))


def classes(logits: Array, samples: int, seed: int) -> Array:
    """The first class whose running probability exceeds a uniform number."""
    weights = np.exp(logits.astype(float) - logits.max(1, keepdims=True))
    limits = weights.cumsum(1) / weights.sum(1, keepdims=True)
    shares = uniform((len(logits), samples), seed)
    return np.asarray((limits[:, None] <= shares[..., None]).sum(2))
