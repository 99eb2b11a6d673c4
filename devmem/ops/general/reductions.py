"""Reductions over any axes. Floats are summed in f32, and results keep their input's dtype."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from devmem.errors import ShapeError
from devmem.launch.assignment import assign
from devmem.launch.expression import Expression
from devmem.launch.layout import expanded, layout_of, narrowed, view, without
from devmem.launch.operator import operator
from devmem.launch.primitives import empty
from devmem.launch.reads import Reads, Use, across
from devmem.launch.traits import Arguments, Halving, Makes
from devmem.memory.tensor import Tensor
from devmem.ops.checks import FLOATS, NUMBERS, axes_of, axis_of, check_tensor
from devmem.ops.general.lines import reduce_into, scan_into
from devmem.ops.general.views import indices_of
from devmem_shaders.kernels.formula import Apply
from devmem_shaders.kernels.lines import MAXIMUM, MINIMUM, PRODUCT, SUM, Reduction, index_if_equal

Axes: TypeAlias = int | Sequence[int] | None
_REDUCTIONS: dict[str, Reduction] = {
    "sum": SUM,
    "mean": SUM,
    "prod": PRODUCT,
    "max": MAXIMUM,
    "min": MINIMUM,
    "any": MAXIMUM,
    "all": MINIMUM,
}
_INT32 = np.dtype("int32")


def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("sum", x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("mean", x, axis, keepdims, FLOATS)


def prod(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("prod", x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """NaN wins. The maximum of nothing is minus infinity, or the dtype's lowest value."""
    return _reduce("max", x, axis, keepdims, ())


def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """NaN wins. The minimum of nothing is infinity, or the dtype's highest value."""
    return _reduce("min", x, axis, keepdims, ())


def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("any", x, axis, keepdims, ["bool"])


def all(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("all", x, axis, keepdims, ["bool"])


def argmax(
    x: Tensor, axis: int | None = None, *, keepdims: bool = False, last: bool = False
) -> Tensor:
    """The int64 index of the first maximum, or of the `last`. NaN wins."""
    return _locate("argmax", MAXIMUM, x, axis, keepdims, last)


def argmin(
    x: Tensor, axis: int | None = None, *, keepdims: bool = False, last: bool = False
) -> Tensor:
    """The int64 index of the first minimum, or of the `last`. NaN wins."""
    return _locate("argmin", MINIMUM, x, axis, keepdims, last)


def cumsum(
    x: Tensor, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """Running sums, of x flattened if there is no axis. An `exclusive` one starts with 0."""
    return _running("cumsum", SUM, x, axis, exclusive, reverse)


def cumprod(
    x: Tensor, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """As `cumsum`, of products. An `exclusive` one starts with 1."""
    return _running("cumprod", PRODUCT, x, axis, exclusive, reverse)


def _running(
    name: str, reduction: Reduction, x: Tensor, axis: int | None, exclusive: bool, reverse: bool
) -> Tensor:
    check_tensor(f"{name}: x", x, dtypes=NUMBERS)
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis_of(name, axis, x.ndim))
    return _cumsum(x, axis, bool(exclusive), bool(reverse), reduction)


def _reduce(
    name: str, x: Tensor, axis: Axes, keepdims: bool, dtypes: Sequence[str] = NUMBERS
) -> Tensor:
    check_tensor(f"{name}: x", x, dtypes=dtypes)
    return reduce(x, name, axes_of(name, axis, x.ndim), bool(keepdims))


def _halving(arguments: Arguments) -> Halving:
    grows = arguments["name"] in ("sum", "prod")
    return Halving(Makes.SUMS if grows else Makes.FOLDS, [arguments["x"]])


def reads_of_reduce(use: Use) -> Reads:
    name, axes, keepdims = (use.arguments[key] for key in ("name", "axes", "keepdims"))
    return across(use, f"the {name}", axes, keepdims=keepdims)


@operator(reads=reads_of_reduce, halving=_halving, epilogue="epilogue")
def reduce(
    x: Tensor, name: str, axes: tuple[int, ...], keepdims: bool, epilogue: Expression | None = None
) -> Tensor:
    terms, total = Expression.of(x), Expression.result(x.dtype)
    if name == "mean":
        total = total.then("divide", math.prod(x.shape[axis] for axis in axes))
    if x.dtype.kind == "b":
        terms, total = terms.cast(np.dtype("uint8")), total.cast(x.dtype)
    epilogue = total if epilogue is None else epilogue.inline(None, total)
    return reduced(terms, x, axes, keepdims, _REDUCTIONS[name], epilogue)


def reduced(
    terms: Expression,
    x: Tensor,
    axes: Sequence[int],
    keepdims: bool,
    reduction: Reduction,
    epilogue: Expression,
) -> Tensor:
    kept = without(x.shape, axes, keepdims=True)
    out = empty(kept, epilogue.dtype, layout_of(x))
    result = out if keepdims else view(out, without(kept, axes), without(out.strides, axes))
    views = [expanded(each, () if keepdims else axes) for each in epilogue.views(result)]
    reduce_into(views, epilogue, terms, x.shape, axes, reduction)
    return result


def _locate(
    name: str, reduction: Reduction, x: Tensor, axis: int | None, keepdims: bool, last: bool
) -> Tensor:
    check_tensor(f"{name}: x", x, dtypes=NUMBERS)
    if axis is None:
        index = _locate(name, reduction, x.reshape(x.size), 0, False, last)
        return index.reshape((1,) * x.ndim) if keepdims else index
    axis = axis_of(name, axis, x.ndim)
    if x.shape[axis] == 0:
        raise ShapeError(f"{name}: axis {axis} of the shape {x.shape} is empty.")
    return locate(x, reduction, axis, bool(keepdims), bool(last))


def _reads_of_locate(use: Use) -> Reads:
    axes, keepdims = (use.arguments["axis"],), use.arguments["keepdims"]
    return across(use, "an argmax or argmin", axes, keepdims=keepdims)


@operator(reads=_reads_of_locate)
def locate(x: Tensor, reduction: Reduction, axis: int, keepdims: bool, last: bool) -> Tensor:
    """Find the extreme value, and then the extreme index among the elements that equal it."""
    extreme = reduced(Expression.of(x), x, [axis], True, reduction, Expression.result(x.dtype))
    other = -1 if last else x.shape[axis]
    indices = Expression(Apply(index_if_equal, (0, 1, 2, 3)), (x, extreme, None, other), _INT32)
    widened = Expression.result(_INT32).cast(np.dtype("int64"))
    return reduced(indices, x, [axis], keepdims, MAXIMUM if last else MINIMUM, widened)


@operator(reads=lambda use: across(use, "a running sum", (use.arguments["axis"],)))
def _cumsum(x: Tensor, axis: int, exclusive: bool, reverse: bool, reduction: Reduction) -> Tensor:
    out = empty(x.shape, x.dtype, layout_of(x))

    def part(whole: Tensor, *bounds: int | None) -> Tensor:
        return narrowed(whole, axis, indices_of(slice(*bounds), whole.shape[axis]))

    written, read = (part(each, None, None, -1 if reverse else 1) for each in (out, x))
    if exclusive:
        assign(part(written, 1), Expression.number("", reduction.neutral, x.dtype))
        written, read = part(written, 1, None), part(read, -1)
    scan_into(written, read, axis, reduction)
    return out
