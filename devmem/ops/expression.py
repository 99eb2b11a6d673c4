"""An elementwise formula with its operands: a node of its own, or another operator's epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import devmem_shaders as kl
from devmem.ops.layout import broadcast
from devmem.spec import Dtype
from devmem.tensor import Tensor
from devmem_shaders.kernels.formula import Apply, Formula, Output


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

    @property
    def tensors(self) -> list[Tensor]:
        return [operand for operand in self.operands if isinstance(operand, Tensor)]

    @property
    def terms(self) -> int:
        return _terms(self.formula)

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

    def views(self, out: Tensor) -> list[Tensor]:
        """`out`, then the operands broadcast to it."""
        return [out, *(broadcast(tensor, out.shape) for tensor in self.tensors)]

    def output(
        self, views: Sequence[Tensor], wrap: Callable[[Tensor], Any] = lambda x: x
    ) -> Output:
        """The argument for a kernel, from `views` rearranged alike as that kernel wants them."""
        out, *rest = map(wrap, views)
        tensors = iter(rest)
        operands = [next(tensors) if isinstance(x, Tensor) else _scalar(x) for x in self.operands]
        return Output(out, self.formula, tuple(operands))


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
