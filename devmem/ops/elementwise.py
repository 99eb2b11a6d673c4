"""Elementwise operators. They broadcast as in NumPy, and never convert a tensor unasked."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

import devmem_shaders as kl
from devmem.errors import DtypeError, ShapeError
from devmem.graph.operator import empty, launch, operator, target
from devmem.ops.checks import TensorLike, check_tensor
from devmem.ops.expression import Expression
from devmem.ops.layout import memory_order, merged, permuted
from devmem.spec import Dtype, checked_dtype
from devmem.tensor import Tensor
from devmem_shaders.kernels.elementwise import elementwise
from devmem_shaders.kernels.formula import Apply, Formula
from devmem_shaders.types import ELEMENT_TYPES

Operand: TypeAlias = TensorLike | float
_SERIAL_SPAN = 4096


def add(a: Operand, b: Operand) -> Tensor:
    return _apply("add", "iuf", a, b)


def subtract(a: Operand, b: Operand) -> Tensor:
    return _apply("subtract", "iuf", a, b)


def multiply(a: Operand, b: Operand) -> Tensor:
    return _apply("multiply", "iuf", a, b)


def divide(a: Operand, b: Operand) -> Tensor:
    return _apply("divide", "f", a, b)


def sqrt(x: TensorLike) -> Tensor:
    return _apply("sqrt", "f", x)


def relu(x: TensorLike) -> Tensor:
    return _apply("relu", "iuf", x)


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Integers wrap. Floats truncate and saturate, and NaN becomes 0."""
    check_tensor("cast: x", x)
    dtype = checked_dtype(dtype)
    return evaluate(Expression(Apply(ELEMENT_TYPES[dtype], (0,)), (x,), dtype))


def _apply(function: str, kinds: str, *operands: Any) -> Tensor:
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor | np.ndarray)}
    if len(dtypes) != 1:
        found = " and ".join(sorted(map(str, dtypes))) or "none"
        raise DtypeError(f"{function} needs tensors of one dtype, but got {found}. Use ops.cast.")
    (dtype,) = dtypes
    if dtype.kind not in kinds:
        raise DtypeError(f"{function} is not defined for {dtype}. Use ops.cast.")
    leaves: list[Formula] = []
    values = list(operands)
    for k, operand in enumerate(operands):
        if isinstance(operand, Tensor | np.ndarray):
            leaves.append(k)
        else:
            values[k] = _scalar(function, operand, dtype)
            leaves.append(Apply(kl.f32 if dtype.kind == "f" else ELEMENT_TYPES[dtype], (k,)))
    return evaluate(Expression(Apply(function, tuple(leaves)), tuple(values), dtype))


def _scalar(function: str, number: Any, dtype: Dtype) -> float:
    element = ELEMENT_TYPES[dtype]
    if dtype.kind == "f" and isinstance(number, int | float | np.integer | np.floating):
        return float(number)
    if isinstance(number, int | np.integer) and element.lowest <= number <= element.highest:
        return int(number)
    raise DtypeError(f"{function}: {number!r} is not a value of {dtype}.")


@operator
def evaluate(expression: Expression) -> Tensor:
    tensors = expression.tensors
    try:
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    except ValueError:
        shapes = " and ".join(str(tensor.shape) for tensor in tensors)
        raise ShapeError(f"Cannot broadcast the shapes {shapes} together.") from None
    # The result keeps its operands' layout, so that a program transposes only at its ends.
    full = (
        x
        for x in tensors
        if x.shape == shape and all(x.strides[k] or n == 1 for k, n in enumerate(shape))
    )
    out = empty(shape, expression.dtype, next(map(memory_order, full), None))
    assign(out, expression)
    return out


def assign(out: Tensor, source: Tensor | Expression) -> None:
    """Inside an operator: fill any strided view."""
    expression = Expression.of(source) if isinstance(source, Tensor) else source
    order = memory_order(out)
    views = merged([permuted(tensor, order) for tensor in expression.views(out)])
    *outer, width = views[0].shape
    lanes = target().lanes(max(tensor.dtype.itemsize for tensor in views))
    lanes = min(lanes, target().lanes(), 1 << max(width - 1, 0).bit_length())
    span = _SERIAL_SPAN if target().serial else lanes
    too_many_words = (len(outer) + 1) * (len(views) + 2) + len(expression.operands) > 28
    output = expression.output(views, kl.fixed) if too_many_words else expression.output(views)
    launch(elementwise, (*outer, -(-width // span)), output, lanes, span)
