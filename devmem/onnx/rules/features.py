"""The steps that prepare features for a classical model, as scikit-learn's exporter writes them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from operator import add, and_

import numpy as np

from devmem import ops
from devmem.errors import InvalidModel, OutOfRange
from devmem.memory.tensor import Tensor
from devmem.onnx.rule import Data, rule
from devmem.onnx.tensors import Array
from devmem.ops.general.elementwise import cast_to
from devmem.spec import checked_shape
from devmem_shaders.sizes import larger


@rule("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Data, indices: Data) -> Tensor:
    rows = x[None] if x.ndim == 1 else x
    return ops.gather(rows, indices.reshape(indices.size), -1)


@rule("ai.onnx.ml.Binarizer")
def binarizer(x: Data, *, threshold: float = 0.0) -> Tensor:
    return ops.cast(cast_to(x, "float32") > threshold, x.dtype)


@rule("ai.onnx.ml.Imputer")
def imputer(
    x: Data,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if x.dtype.kind != "f":
        return ops.where(x == replaced_value_int64, np.array(imputed_value_int64s, x.dtype), x)
    missing = ops.isnan(x) if np.isnan(replaced_value_float) else x == replaced_value_float
    return ops.where(missing, np.array(imputed_value_floats, x.dtype), x)


@rule("ai.onnx.ml.Normalizer")
def normalizer(x: Data, *, norm: str = "MAX") -> Tensor:
    """As in ONNX Runtime, MAX is the largest value, and not the largest magnitude."""
    x = cast_to(x, "float32")
    match norm:
        case "MAX":
            size = ops.max(x, -1, keepdims=True)
        case "L1":
            size = ops.sum(abs(x), -1, keepdims=True)
        case "L2":
            size = ops.sqrt(ops.sum(x * x, -1, keepdims=True))
        case _:
            raise InvalidModel(f"norm cannot be {norm!r}.")
    return x / ops.where(size == 0, 1, size)


@rule("ai.onnx.ml.Scaler")
def scaler(x: Data, *, offset: Sequence[float], scale: Sequence[float]) -> Tensor:
    return (cast_to(x, "float32") - np.array(offset, "f4")) * np.array(scale, "f4")


@rule("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Data,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int],
    weights: Sequence[float] = (),
) -> Tensor:
    if mode not in ("TF", "IDF", "TFIDF") or max_skip_count < 0:
        raise InvalidModel(f"mode cannot be {mode!r} with a max_skip_count of {max_skip_count}.")
    tokens, pool, counts = cast_to(x, "int64"), np.array(pool_int64s, np.int64), []
    for length, (start, stop) in enumerate(pairwise([*ngram_counts, len(pool)]), 1):
        grams = pool[start:stop].reshape(-1, length)
        steps = range(1, 2 if length == 1 else max_skip_count + 2)
        if min_gram_length <= length <= max_gram_length and len(grams):
            counts.append(reduce(add, (_occurrences(tokens, grams, step) for step in steps)))
        else:
            counts.append(_zeros(tokens, len(grams)))
    found = ops.concat([*counts, _zeros(tokens, 1)], -1)
    if found.shape[-1] != len(ngram_indexes) + 1:
        raise InvalidModel("ngram_indexes must have an index for each n-gram of the pool.")
    found = ops.minimum(found, 1) if mode == "IDF" else found
    found = found * np.array([*weights, 0], "f4") if weights and mode != "TF" else found
    return ops.sum(ops.gather(found, _sources(ngram_indexes), -1), -1)


def _zeros(tokens: Tensor, count: int) -> Tensor:
    return ops.broadcast_to(tokens.device.tensor(np.float32(0)), (*tokens.shape[:-1], count))


def _occurrences(tokens: Tensor, grams: Array, step: int) -> Tensor:
    starts = larger(tokens.shape[-1] - (grams.shape[1] - 1) * step, 0)
    matches = (
        tokens[..., k * step : k * step + starts, None] == column.copy()
        for k, column in enumerate(grams.T)
    )
    return ops.sum(ops.cast(reduce(and_, matches), "float32"), -2)


def _sources(indexes: Sequence[int]) -> Array:
    """For each output, the n-grams that it counts, filled up with the zero that follows them."""
    if min(indexes) < 0:
        raise OutOfRange(f"ngram_indexes cannot hold {min(indexes)}.")
    grams = defaultdict(list)
    for gram, index in enumerate(indexes):
        grams[index].append(gram)
    shape = checked_shape((max(indexes) + 1, max(map(len, grams.values()))))
    table = np.full(shape, len(indexes), np.int32)
    for index, each in grams.items():
        table[index, : len(each)] = each
    return table
