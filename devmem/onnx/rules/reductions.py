"""Reductions and running sums."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from devmem import ops
from devmem.memory.tensor import Tensor
from devmem.onnx.rule import Data, Int, Library, OptionalInts, rule
from devmem.onnx.rules.elementwise import cast_to
from devmem.ops.checks import axes_of

Axes = tuple[int, ...]
Reduction = Callable[[Library, Tensor, Axes, bool], Tensor]


def _plain(name: str) -> Reduction:
    return lambda lib, x, axes, keepdims: getattr(lib, name)(x, axes, keepdims=keepdims)


def _exact(name: str) -> Reduction:
    return lambda lib, x, axes, keepdims: lib.reduce_exactly(x, name, axes, keepdims)


def _sum_of(term: Callable[[Tensor], Any], finish: Callable[[Tensor], Tensor]) -> Reduction:
    """Neither the terms nor their sum are rounded to f16."""

    def apply(lib: Library, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
        total = ops.sum(term(cast_to(x, "float32")), axes, keepdims=keepdims)
        return cast_to(finish(total), x.dtype)

    return apply


def _same(x: Tensor) -> Tensor:
    return x


def _mean(lib: Library, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    """The mean of nothing is 0, as in ONNX Runtime."""
    mean = ops.mean if prod(x.shape[axis] for axis in axes) else ops.sum
    return mean(x, axes, keepdims=keepdims)


def _log_sum_exp(lib: Library, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    wide = cast_to(x, "float32")
    largest = ops.max(wide, axes, keepdims=True)
    largest = ops.where(ops.isfinite(largest), largest, 0)
    total = ops.log(ops.sum(ops.exp(wide - largest), axes, keepdims=keepdims))
    return cast_to(total + largest.reshape(total.shape), x.dtype)


def _integer_log_sum(lib: Library, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    total = lib.reduce_exactly(cast_to(x, f"{x.dtype.kind}8"), "sum", axes, keepdims)
    return ops.cast(ops.log(ops.cast(total, "float32")), x.dtype)


def _integer_log_sum_exp(lib: Library, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    """The largest element stays an integer, since f32 could not hold it."""
    largest = ops.max(x, axes, keepdims=True)
    below = ops.cast(cast_to(largest - x, f"u{x.dtype.itemsize}"), "float32")
    total = ops.sum(ops.exp(-below), axes, keepdims=keepdims)
    excess = ops.cast(ops.relu(ops.log(total)), x.dtype)
    return ops.minimum(largest.reshape(total.shape), int(np.iinfo(x.dtype).max) - excess) + excess


_REDUCTIONS: dict[str, tuple[Reduction, Reduction]] = {
    "ReduceL1": (_sum_of(abs, _same), _exact("l1")),
    "ReduceL2": (_sum_of(ops.square, ops.sqrt), _exact("l2")),
    "ReduceLogSum": (_sum_of(_same, ops.log), _integer_log_sum),
    "ReduceLogSumExp": (_log_sum_exp, _integer_log_sum_exp),
    "ReduceMax": (_plain("max"), _plain("max")),
    "ReduceMean": (_mean, _exact("mean")),
    "ReduceMin": (_plain("min"), _plain("min")),
    "ReduceProd": (_plain("prod"), _exact("prod")),
    "ReduceSum": (_plain("sum"), _exact("sum")),
    "ReduceSumSquare": (_sum_of(ops.square, _same), _exact("sum of squares")),
}
"""For floats, and for integers."""


def _reduce(
    of_floats: Reduction,
    of_integers: Reduction,
    x: Data,
    axes: OptionalInts = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    lib: Library,
) -> Tensor:
    axes = [*dict.fromkeys(axes or ())]  # ONNX Runtime lets an axis repeat
    chosen = axes_of("axes", axes or (() if noop_with_empty_axes else None), x.ndim)
    return (of_floats if x.dtype.kind == "f" else of_integers)(lib, x, chosen, bool(keepdims))


def _locate(
    find: Callable[..., Tensor],
    x: Data,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    return find(x, axis, keepdims=bool(keepdims), last=bool(select_last_index))


for _name, _reductions in _REDUCTIONS.items():
    rule(_name)(partial(_reduce, *_reductions))
rule("ArgMax")(partial(_locate, ops.argmax))
rule("ArgMin")(partial(_locate, ops.argmin))


@rule("CumSum")
def cumulative_sum(
    x: Data, axis: Int, *, exclusive: int = 0, reverse: int = 0, lib: Library
) -> Tensor:
    return lib.cumsum(x, axis, exclusive=bool(exclusive), reverse=bool(reverse))
