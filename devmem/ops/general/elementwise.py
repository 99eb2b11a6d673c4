"""Evaluates elementwise formulas. They broadcast as in NumPy, and convert no tensor unasked."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from devmem.errors import DtypeError
from devmem.launch.assignment import (
    assign,
)
from devmem.launch.expression import Expression
from devmem.launch.layout import (
    broadcast_shapes,
    layout_of,
)
from devmem.launch.operator import composite, operator
from devmem.launch.primitives import new_result
from devmem.launch.reads import broadcasting
from devmem.launch.traits import Halving, Makes
from devmem.memory.tensor import Tensor
from devmem.ops.checks import TensorLike, check_tensor
from devmem.spec import Dtype, checked_dtype
from devmem_shaders.sizes import same

Operand: TypeAlias = TensorLike | float


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Integers wrap. Floats truncate and saturate, and NaN becomes 0."""
    check_tensor("cast: x", x)
    return evaluate(Expression.of(x).cast(checked_dtype(dtype)))


def cast_to(x: Tensor, dtype: DTypeLike) -> Tensor:
    """x itself, if it has this dtype."""
    return x if x.dtype == dtype else cast(x, dtype)


@composite
def apply(function: str, kinds: str, *operands: Any, result: Dtype | None = None) -> Tensor:
    """A function of `kernels.functions`, of operands whose dtype is of one of NumPy's `kinds`."""
    arguments = alike(function, kinds, operands)
    dtype = arguments[0].dtype if result is None else result
    return evaluate(Expression.apply(function, arguments, dtype))


def alike(name: str, kinds: str, operands: Sequence[Any]) -> list[Expression]:
    """Tensors of one dtype, and numbers that take that dtype."""
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor | np.ndarray)}
    if len(dtypes) != 1:
        found = " and ".join(sorted(map(str, dtypes))) or "none"
        raise DtypeError(f"{name} needs tensors of one dtype, but got {found}. Use ops.cast.")
    (dtype,) = dtypes
    if dtype.kind not in kinds:
        raise DtypeError(f"{name} is not defined for {dtype}. Use ops.cast.")

    def leaf(x: Any) -> Expression:
        is_number = not isinstance(x, Tensor | np.ndarray)
        return Expression.number(name, x, dtype) if is_number else Expression.of(x)

    return [*map(leaf, operands)]


@operator(reads=broadcasting, formula="expression", halving=lambda _: Halving(Makes.FOLDS))
def evaluate(expression: Expression) -> Tensor:
    tensors = expression.tensors
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    # The result keeps its operands' layout, so that a program transposes only at its ends.
    layouts = (layout_of(x) for x in tensors if same(x.shape, shape))
    out = new_result(shape, expression.dtype, next(filter(None, layouts), None))
    assign(out, expression)
    return out
