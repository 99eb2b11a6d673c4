"""Reductions over any axes. Floats are summed in f32, and results keep their input's dtype."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from devmem.graph.operator import empty, operator
from devmem.ops.checks import FLOATS, NUMBERS, axes_of, check_tensor
from devmem.ops.expression import Expression
from devmem.ops.layout import expanded, memory_order, view, without
from devmem.ops.lines import reduce_into
from devmem.tensor import Tensor
from devmem_shaders.kernels.lines import MAXIMUM, MINIMUM, PRODUCT, SUM, Reduction

Axes: TypeAlias = int | Sequence[int] | None
_REDUCTIONS: dict[str, Reduction] = {
    "sum": SUM,
    "mean": SUM,
    "prod": PRODUCT,
    "max": MAXIMUM,
    "min": MINIMUM,
}


def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("sum", x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    check_tensor("mean: x", x, dtypes=FLOATS)
    return _reduce("mean", x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("max", x, axis, keepdims)


def _reduce(name: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    check_tensor(f"{name}: x", x, dtypes=NUMBERS)
    return reduce(x, name, axes_of(name, axis, x.ndim), bool(keepdims))


@operator
def reduce(
    x: Tensor, name: str, axes: tuple[int, ...], keepdims: bool, epilogue: Expression | None = None
) -> Tensor:
    epilogue = epilogue or Expression.result(x.dtype)
    if name == "mean":
        count = float(math.prod(x.shape[axis] for axis in axes))
        epilogue = epilogue.inline(None, Expression.result(x.dtype).then("divide", count))
    kept = without(x.shape, axes, keepdims=True)
    out = empty(kept, epilogue.dtype, memory_order(x))
    result = out if keepdims else view(out, without(kept, axes), without(out.strides, axes))
    views = [expanded(each, () if keepdims else axes) for each in epilogue.views(result)]
    reduce_into(views, epilogue, Expression.of(x), x.shape, axes, _REDUCTIONS[name])
    return result
