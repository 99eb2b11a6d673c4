"""Elementwise formulas, which any kernel can apply on its way to storing a result."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import devmem_shaders as kl

FUNCTIONS: dict[str, Callable[..., kl.Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "sqrt": kl.sqrt,
    "relu": lambda x: kl.maximum(x, 0),
}


class Apply(NamedTuple):
    function: str | kl.Type
    """A name in `FUNCTIONS`, or the type to cast to."""
    arguments: tuple[Formula, ...]


Formula: TypeAlias = Apply | int
"""A number stands for that operand."""


class Output(NamedTuple):
    """Where a kernel's results go, and the formula that they pass through first."""

    buffer: kl.Buffer
    formula: Formula
    operands: tuple[kl.Buffer | kl.Number | None, ...]
    """Buffers have the output's shape. None stands for the kernel's own result."""

    def store(
        self, place: tuple[kl.Index, ...], result: kl.Value, count: kl.Index | None = None
    ) -> None:
        values = [
            operand.load(place, result.lanes, count=count)
            if isinstance(operand, kl.Buffer)
            else result if operand is None else operand
            for operand in self.operands
        ]  # fmt: skip
        value = _evaluate(self.formula, values)
        type = self.buffer.value_type.with_lanes(result.lanes)
        self.buffer.store(place, kl.convert(value, type), count=count)


def _evaluate(formula: Formula, values: list[kl.Number]) -> kl.Number:
    if isinstance(formula, int):
        return values[formula]
    arguments = [_evaluate(argument, values) for argument in formula.arguments]
    if isinstance(formula.function, str):
        return FUNCTIONS[formula.function](*arguments)
    (value,) = arguments
    traced = value if isinstance(value, kl.Value) else kl.constant(value, formula.function)
    return traced.cast(formula.function)
