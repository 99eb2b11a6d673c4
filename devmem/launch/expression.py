"""An elementwise formula with its operands: a node of its own, or another operator's epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import devmem_shaders as kl
from devmem.errors import DtypeError
from devmem.launch.layout import broadcast
from devmem.memory.tensor import Tensor
from devmem.spec import Dtype
from devmem_shaders.kernels.formula import Apply, Formula, Function, Input, Output, statements
from devmem_shaders.module import MAX_WORDS
from devmem_shaders.sizes import same, varies
from devmem_shaders.types import ELEMENT_TYPES


class Expression(NamedTuple):
    formula: Formula
    operands: tuple[Tensor | float | None, ...]
    """None stands for the result of the operator whose epilogue this is."""
    dtype: Dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Expression:
        return cls(0, (tensor,), tensor.dtype)

    @classmethod
    def result(cls, dtype: Dtype) -> Expression:
        """The epilogue that changes nothing."""
        return cls(0, (None,), dtype)

    @classmethod
    def number(cls, what: str, number: Any, dtype: Dtype) -> Expression:
        """A Python number as a value of `dtype`. Floats stay f32, like all arithmetic."""
        element = ELEMENT_TYPES[dtype]
        if varies(number) and dtype.kind == "f":
            return cls(Apply(kl.f32, (0,)), (number,), dtype)
        if dtype.kind == "f" and isinstance(number, int | float | np.integer | np.floating):
            return cls(Apply(kl.f32, (0,)), (float(number),), dtype)
        highest = 1 if dtype.kind == "b" else element.highest
        if isinstance(number, int | np.integer | np.bool_) and element.lowest <= number <= highest:
            whole: Any = number if varies(number) else int(number)
            return cls(Apply(element, (0,)), (whole,), dtype)
        raise DtypeError(f"{what}: {number!r} is not a value of {dtype}.")

    @classmethod
    def apply(cls, function: Function, arguments: Sequence[Expression], dtype: Dtype) -> Expression:
        formulas: list[Formula] = []
        operands: list[Tensor | float | None] = []
        for each in arguments:
            leaves = range(len(operands), len(operands) + len(each.operands))
            formulas.append(_substitute(each.formula, leaves))
            operands += each.operands
        return cls(Apply(function, tuple(formulas)), tuple(operands), dtype)

    @property
    def tensors(self) -> list[Tensor]:
        return [operand for operand in self.operands if isinstance(operand, Tensor)]

    @property
    def terms(self) -> int:
        return _terms(self.formula)

    @property
    def statements(self) -> float:
        """The size of its code for one element. It has no operand of None."""
        types = [
            ELEMENT_TYPES[x.dtype] if isinstance(x, Tensor) else _type_of_number(x)
            for x in self.operands
        ]
        return statements(self.formula, tuple(types))

    @property
    def numbers(self) -> int:
        return sum(isinstance(operand, int | float) for operand in self.operands)

    def then(self, function: Function, *more: Any) -> Expression:
        """function(self, *more). The further arguments are tensors, or numbers taken as f32."""
        more = tuple(float(x) if isinstance(x, int) and not varies(x) else x for x in more)
        numbered = enumerate(more, len(self.operands))
        leaves = [Apply(kl.f32, (k,)) if varies(x) else k for k, x in numbered]
        formula = Apply(function, (self.formula, *leaves))
        return Expression(formula, (*self.operands, *more), self.dtype)

    def inline(self, value: Tensor | None, inner: Expression) -> Expression:
        """Compute the operand `value` by `inner` instead of reading it."""
        operands: list[Any] = []

        def number(operand: Any) -> int:
            for k, known in enumerate(operands):
                if known is operand and not isinstance(operand, int | float):
                    return k
            operands.append(operand)
            return len(operands) - 1

        formula = _substitute(inner.formula, [number(operand) for operand in inner.operands])
        leaves = [formula if operand is value else number(operand) for operand in self.operands]
        return Expression(_substitute(self.formula, leaves), tuple(operands), self.dtype)

    def with_tensors(self, tensors: Sequence[Tensor]) -> Expression:
        """The same formula of other tensors, such as parts of its own."""
        others = iter(tensors)
        operands = [next(others) if isinstance(x, Tensor) else x for x in self.operands]
        return self._replace(operands=tuple(operands))

    def rearranged(self, view_of: Callable[[Tensor], Tensor]) -> Expression:
        return self.with_tensors([view_of(tensor) for tensor in self.tensors])

    def cast(self, dtype: Dtype) -> Expression:
        return Expression.apply(ELEMENT_TYPES[dtype], [self], dtype)

    def views(self, out: Tensor) -> list[Tensor]:
        """`out`, then the operands broadcast to it."""
        return [out, *(broadcast(tensor, out.shape) for tensor in self.tensors)]

    def output(
        self, views: Sequence[Tensor], wrap: Callable[[Tensor], Any] = lambda x: x
    ) -> Output:
        """The argument for a kernel, from `views` rearranged alike as that kernel wants them."""
        return Output(wrap(views[0]), *self.input(views[1:], wrap))

    def input(self, views: Sequence[Tensor], wrap: Callable[[Tensor], Any] = lambda x: x) -> Input:
        """The argument for a kernel that reads the expression, from a view of each tensor."""
        tensors = map(wrap, views)
        operands = [next(tensors) if isinstance(x, Tensor) else _scalar(x) for x in self.operands]
        return Input(self.formula, tuple(operands))


def passing(views: Sequence[Tensor], rank: int, numbers: int = 0) -> Callable[[Tensor], Any]:
    """How to pass tensors to a kernel: with run-time strides, unless those take too many words.

    `rank` is the grid's, and `numbers` counts the kernel's other run-time arguments.
    """
    strides = sum(not (same(k, 0) or same(k, 1)) for view in views for k in view.strides)
    words = strides + len(views) + 2 * rank + 1 + numbers
    return (lambda x: x) if words <= MAX_WORDS else kl.shaped


def _type_of_number(number: float | None) -> kl.Type:
    return kl.i32 if isinstance(number, int) else kl.f32


def _scalar(number: float | None) -> Any:
    if number is None or (isinstance(number, int) and not -(2**31) <= number < 2**31):
        return number
    return kl.runtime(number)


def _terms(formula: Formula) -> int:
    return 1 if isinstance(formula, int) else 1 + sum(map(_terms, formula.arguments))


def _substitute(formula: Formula, leaves: Sequence[Formula]) -> Formula:
    if isinstance(formula, int):
        return leaves[formula]
    return Apply(formula.function, tuple(_substitute(each, leaves) for each in formula.arguments))
