"""Random numbers. A node without a seed takes one from its place in the model."""

import zlib
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from devmem import ops
from devmem.memory.tensor import Tensor
from devmem.onnx.rule import Data, Value, rule
from devmem.onnx.tensors import dtype_of
from devmem.ops.general.random import Seed
from devmem.spec import Dtype


def _seed(path: str, seed: float | None, trips: Sequence[int]) -> Seed:
    """Each trip of a loop draws its own from that of the loop around it."""
    key: Seed = 1 << 32 | zlib.crc32(path.encode())
    key = key if seed is None else int(np.float32(seed).view(np.uint32))
    for trip in trips:
        high, low = (ops.cast(x, "int64") for x in ops.split(ops.random_bits(2, key), 2))
        key = ((high << 31 ^ low) + trip).reshape(())
    return key


def _dtype(code: int | None, like: Value | None = None) -> Dtype:
    if code is None and like is not None:
        return like.dtype
    return dtype_of(TensorProto.FLOAT if code is None else code, "The result")


@rule("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    path: str,
    trips: Sequence[int],
) -> Tensor:
    shape = shape if like is None else like.shape
    key = _seed(path, seed, trips)
    return ops.random_normal(shape, key, mean=mean, scale=scale, dtype=_dtype(dtype, like))


@rule("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    path: str,
    trips: Sequence[int],
) -> Tensor:
    shape = shape if like is None else like.shape
    key = _seed(path, seed, trips)
    return ops.random_uniform(shape, key, low=low, high=high, dtype=_dtype(dtype, like))


@rule("Bernoulli")
def bernoulli(
    p: Data, *, dtype: int | None = None, seed: float | None = None, path: str, trips: Sequence[int]
) -> Tensor:
    return ops.bernoulli(p, _seed(path, seed, trips), dtype=_dtype(dtype, p))


@rule("Multinomial")
def multinomial(
    logits: Data,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
    path: str,
    trips: Sequence[int],
) -> Tensor:
    return ops.multinomial(logits, sample_size, _seed(path, seed, trips), dtype=_dtype(dtype))
