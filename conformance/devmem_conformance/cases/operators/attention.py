"""Attention and rotary embeddings."""

from typing import Any

import numpy as np
from numpy.random import Generator

from devmem import Device, ops
from devmem_conformance import case, check
from devmem_conformance.cases import _attention as reference
from devmem_conformance.cases._common import sample


@case(
    problem={
        # The outer axes of q and of k; queries, keys, depth and width; the dtype.
        "tiles and a tail": ((2, 4), (2, 2), 35, 70, 16, 24, "float32"),
        "one token": ((1, 6), (1, 2), 1, 131, 64, 64, "float32"),
        "odd halves": ((3,), (1,), 13, 9, 7, 19, "float16"),
        "many keys": ((), (), 10, 9001, 8, 5, "float32"),
        "no keys": ((2,), (2,), 1, 0, 4, 4, "float32"),
    },
    quick="first",
)
def attention_weighs_values(device: Device, rng: Generator, problem: Any) -> None:
    heads, key_heads, queries, keys, depth, width, dtype = problem
    q = sample(rng, (*heads, queries, depth), dtype)
    k, v = (sample(rng, (*key_heads, keys, n), dtype) for n in (depth, width))
    expected = reference.attention(reference.products(q, k) / np.sqrt(depth), v)
    check.dot(ops.attention(device.tensor(q), k, v), *expected)


@case(
    mask={
        "flags": ((2, 1, 34, 150), "bool", False),
        "causal with padding": ((2, 1, 1, 150), "float32", True),
        "by query": ((34, 1), "bool", False),
    }
)
def masks_hide_keys(device: Device, rng: Generator, mask: Any) -> None:
    """A hidden key still has a weight of 0, which makes NaN of a value that is not finite."""
    shape, dtype, causal = mask
    q, (k, v) = sample(rng, (2, 2, 34, 8)), sample(rng, (2, 2, 2, 150, 8))
    mask = sample(rng, shape, dtype)
    mask[..., 64:] = mask[1] = False if dtype == "bool" else -np.inf
    q[0, 0, 3, 0], v[0, 1, 149, 2], v[1, 0, 0, 5] = np.nan, np.inf, np.nan
    scores = 3 * np.tanh(reference.products(q, k) * 0.5 / 3)
    scores = np.where(mask, scores, -np.inf) if dtype == "bool" else scores + mask
    scores = np.where(np.tri(34, 150, 150 - 34, bool) | (not causal), scores, -np.inf)
    result = ops.attention(device.tensor(q), k, v, mask, scale=0.5, causal=causal, softcap=3)
    check.dot(result, *reference.attention(scores, v))


@case()
def causal_queries_stand_for_the_last_keys(device: Device, rng: Generator) -> None:
    queries, keys = 110, 99
    q, (k, v) = sample(rng, (queries, 8)), sample(rng, (2, keys, 8))
    v[-1, 1] = np.inf
    scores = np.where(np.tri(queries, keys, keys - queries), reference.products(q, k), -np.inf)
    result = ops.attention(device.tensor(q), k, v, scale=1, causal=True)
    check.dot(result, *reference.attention(scores, v))


@case(interleaved=[False, True], pairs=[32, 5])
def rotary_embedding_turns_pairs(
    device: Device, rng: Generator, interleaved: bool, pairs: int
) -> None:
    x, angles = sample(rng, (2, 3, 5, 64)), sample(rng, (2, 1, 5, pairs))
    cos, sin = np.cos(angles), np.sin(angles)
    result = ops.rotary_embedding(device.tensor(x), cos, sin, interleaved=interleaved)
    check.close(result, reference.rotated(x, cos, sin, interleaved))
