"""The operators that folding needs, for NumPy arrays, with their meaning in `devmem.ops`.

NumPy's own function serves where it has that meaning.
"""

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import (
    abs,
    add,
    broadcast_to,
    ceil,
    concat,
    divide,
    equal,
    floor,
    fmod,
    greater,
    greater_equal,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    reciprocal,
    remainder,
    round,
    sign,
    split,
    sqrt,
    subtract,
    tile,
    transpose,
    where,
)
from numpy.typing import DTypeLike

from devmem.onnx.selections import (
    compress,
    gather,
    gather_elements,
    gather_nd,
    nonzero,
    scatter_elements,
    scatter_nd,
    top_k,
)
from devmem.onnx.tensors import Array
from devmem.spec import Dtype

__all__ = [
    "abs", "add", "broadcast_to", "cast", "ceil", "clip", "compress", "concat", "cumsum", "divide",
    "equal", "floor", "fmod", "gather", "gather_elements", "gather_nd", "greater", "greater_equal",
    "less", "less_equal", "logical_and", "logical_not", "logical_or", "logical_xor", "max",
    "maximum", "min", "minimum", "mixed_power", "multiply", "negative", "nonzero", "power", "prod",
    "reciprocal", "reduce_exactly", "remainder", "round", "scatter_elements", "scatter_nd", "sign",
    "split", "sqrt", "subtract", "sum", "tile", "top_k", "transpose", "truncate_divide", "where",
]  # fmt: skip


def limits(dtype: Dtype) -> tuple[Any, Any]:
    """The lowest and the highest value, which are infinite for floats."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)


def _saturated(integers: Any, dtype: Dtype) -> Array:
    lowest, highest = limits(dtype)
    clamp = np.frompyfunc(lambda n: builtins.min(builtins.max(n, lowest), highest), 1, 1)
    return np.array(clamp(integers), dtype)


def cast(x: Array, dtype: DTypeLike) -> Array:
    dtype = np.dtype(dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        return _saturated(np.frompyfunc(int, 1, 1)(np.nan_to_num(x.astype(float))), dtype)
    return x.astype(dtype)


def clip(x: Array, low: Any, high: Any) -> Any:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def truncate_divide(a: Array, b: Array) -> Any:
    return (a - fmod(a, b)) // b


def mixed_power(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        result = np.float_power(a, b)  # whose double loses the parity of a large exponent
        return where(b % 2 == 1, np.copysign(result, a), result).astype(a.dtype)
    if b.dtype.kind == "f":
        whole = mixed_power(a, cast(clip(b.astype(float), -(2.0**62), 2.0**62), np.int64))
        return where(floor(b) == b, whole, cast(np.float_power(a, b), a.dtype))
    wrapped = np.power(a.astype(np.uint64), where(b < 0, b & 1, b).astype(np.uint64))
    return where((b < 0) & (abs(a) != 1), 0, wrapped).astype(a.dtype)


power = mixed_power


def _summed(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype == np.float16 else x


def sum(x: Array, axes: Sequence[int], *, keepdims: bool) -> Any:
    return _summed(x).sum(tuple(axes), keepdims=keepdims).astype(x.dtype)


def prod(x: Array, axes: Sequence[int], *, keepdims: bool) -> Any:
    return _summed(x).prod(tuple(axes), keepdims=keepdims).astype(x.dtype)


def max(x: Array, axes: Sequence[int], *, keepdims: bool) -> Any:
    return np.max(x, tuple(axes), keepdims=keepdims, initial=limits(x.dtype)[0])


def min(x: Array, axes: Sequence[int], *, keepdims: bool) -> Any:
    return np.min(x, tuple(axes), keepdims=keepdims, initial=limits(x.dtype)[1])


def reduce_exactly(x: Array, name: str, axes: tuple[int, ...], keepdims: bool) -> Array:
    return _saturated(getattr(np, name)(x.astype(object), axes, keepdims=keepdims), x.dtype)


def cumsum(x: Array, axis: int, *, exclusive: bool, reverse: bool) -> Any:
    terms = np.moveaxis(_summed(x), axis, 0)[:: -1 if reverse else 1]
    sums = np.cumulative_sum(terms, axis=0, include_initial=exclusive)[: len(terms)]
    return np.moveaxis(sums[:: -1 if reverse else 1], 0, axis).astype(x.dtype)
