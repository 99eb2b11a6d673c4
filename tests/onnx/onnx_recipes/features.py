"""Recipes for the operators that prepare features."""

import itertools

import numpy as np
from onnx_generator import Unfit
from onnx_oracle import _run, exception

from onnx_recipes.registry import recipe

_ML = "ArrayFeatureExtractor Binarizer Imputer Normalizer Scaler"


@recipe(" ".join(f"ai.onnx.ml.{name}" for name in _ML.split()))
def features(n):
    x, name = n.first(1, 2, "mild", empty=False), n.operator.rpartition(".")[2]
    count = n.pick(1, x.shape[-1])
    if name == "ArrayFeatureExtractor":
        n.given(n.between(0, x.shape[-1] - 1, n.between(1, 5)))
    elif name == "Imputer" and x.dtype.kind == "f":
        x.flat[0] = np.nan
        n.set(imputed_value_floats=n.rng.random(count).tolist())
        n.maybe(replaced_value_float=[np.nan, float(x.flat[-1])])
    elif name == "Imputer":
        n.set(imputed_value_int64s=n.between(20, 30, count))
        n.maybe(replaced_value_int64=[3])
    n.set(offset=n.rng.random(count).tolist(), scale=n.rng.random(count).tolist())
    n.set(norm=n.pick("MAX", "L1", "L2"))
    n.maybe(threshold=[-1.5, 2.0])


@exception("ai.onnx.ml.Binarizer ai.onnx.ml.Imputer")
def _in_its_dtypes(step, x, **_):
    """ONNX Runtime has these for fewer dtypes."""
    known = "f4" if x.dtype.kind == "f" or step.operator.endswith("Binarizer") else "i8"
    return _run(step, [x.astype(known)])[0].astype(x.dtype)


@recipe("TfIdfVectorizer")
def tf_idf(n):
    n.given(n.rng.integers(0, 3, n.shape(n.between(1, 2), empty=False)))
    pool, starts, count = [], [], 0
    for length in (1, 2, 3):
        grams = [each for each in itertools.product(range(3), repeat=length) if n.chance(0.4)]
        starts, count = [*starts, len(pool)], count + len(grams)
        pool += itertools.chain(*grams)
    if not count:
        raise Unfit
    shortest = n.between(1, 3)
    n.set(pool_int64s=pool, ngram_counts=starts, ngram_indexes=n.rng.permutation(count).tolist())
    n.set(min_gram_length=shortest, max_gram_length=n.between(shortest, 3))
    n.set(max_skip_count=n.between(0, 2), mode=n.pick("TF", "IDF", "TFIDF"))
    n.maybe(weights=[n.rng.random(count).tolist()])
