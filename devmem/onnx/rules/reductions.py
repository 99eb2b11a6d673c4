"""Reductions and running sums."""

from collections.abc import Callable
from functools import partial
from typing import Any

from devmem import ops
from devmem.onnx.rule import Data, Int, OptionalInts, rule
from devmem.onnx.rules.elementwise import cast_to
from devmem.tensor import Tensor


def _in_f32(reduction: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, axes: Any, *, keepdims: bool) -> Tensor:
        return cast_to(reduction(cast_to(x, "float32"), axes, keepdims=keepdims), x.dtype)

    return apply


def _mean(x: Tensor, axes: Any, **options: bool) -> Tensor:
    if x.dtype.kind == "f":
        return ops.mean(x, axes, **options)
    total = ops.sum(x, axes, **options)
    return ops.truncate_divide(total, x.size // max(total.size, 1))


def _log_sum_exp(x: Tensor, axes: Any, *, keepdims: bool) -> Tensor:
    largest = ops.max(x, axes, keepdims=True)
    largest = ops.where(ops.isfinite(largest), largest, 0)
    total = ops.log(ops.sum(ops.exp(x - largest), axes, keepdims=keepdims))
    return total + largest.reshape(total.shape)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": lambda x, axes, **options: ops.sum(abs(x), axes, **options),
    "ReduceL2": _in_f32(lambda x, axes, **options: ops.sqrt(ops.sum(x * x, axes, **options))),
    "ReduceLogSum": _in_f32(lambda x, axes, **options: ops.log(ops.sum(x, axes, **options))),
    "ReduceLogSumExp": _in_f32(_log_sum_exp),
    "ReduceMax": ops.max,
    "ReduceMean": _mean,
    "ReduceMin": ops.min,
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, axes, **options: ops.sum(x * x, axes, **options),
}


def _reduce(
    reduction: Callable[..., Tensor],
    x: Data,
    axes: OptionalInts = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = tuple(axes or (() if noop_with_empty_axes else range(x.ndim)))
    return reduction(x, chosen, keepdims=bool(keepdims))


def _locate(
    find: Callable[..., Tensor],
    x: Data,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    return find(x, axis, keepdims=bool(keepdims), last=bool(select_last_index))


for _name, _reduction in _REDUCTIONS.items():
    rule(_name)(partial(_reduce, _reduction))
rule("ArgMax")(partial(_locate, ops.argmax))
rule("ArgMin")(partial(_locate, ops.argmin))


@rule("CumSum")
def cumulative_sum(x: Data, axis: Int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return ops.cumsum(x, axis, exclusive=bool(exclusive), reverse=bool(reverse))
