"""Elementwise formulas, which any kernel can apply on its way to storing a result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias, cast

import devmem_shaders as kl
from devmem_shaders import ir
from devmem_shaders.builder import build
from devmem_shaders.kernels.flags import OverflowCheck
from devmem_shaders.kernels.functions import FUNCTIONS

Function: TypeAlias = Callable[..., kl.Value] | str | kl.Type
"""A function of traced values, a name in `FUNCTIONS`, or the type to cast to."""
Store: TypeAlias = Callable[[tuple[kl.Index, ...], kl.Value, kl.Index | None], None]
"""It takes a place, a result and a count."""
CHECKED_HALF = "checked half"
"""The outermost function of a formula that is stored as f16. It takes the value and a flag."""


class Apply(NamedTuple):
    function: Function
    arguments: tuple[Formula, ...]


Formula: TypeAlias = Apply | int
"""A number stands for that operand."""


class Input(NamedTuple):
    """What a kernel reads, computed by a formula as it is loaded."""

    formula: Formula
    operands: tuple[kl.Buffer | kl.Number | None, ...]

    def load(
        self,
        place: tuple[kl.Index, ...],
        lanes: int,
        count: kl.Index | None = None,
        result: kl.Value | None = None,
    ) -> kl.Value:
        values = [
            operand.load(place, lanes, count=count)
            if isinstance(operand, kl.Buffer)
            else result if operand is None else operand
            for operand in self.operands
        ]  # fmt: skip
        return evaluate(self.formula, values, lanes)


class Output(NamedTuple):
    """Where a kernel's results go, and the formula that they pass through first.

    A kernel stores each place at most once, so a result may overwrite an operand of the formula.
    """

    buffer: kl.Buffer
    formula: Formula
    operands: tuple[kl.Buffer | kl.Number | None, ...]
    """Buffers have the output's shape. None stands for the kernel's own result."""

    def store(
        self, place: tuple[kl.Index, ...], result: kl.Value, count: kl.Index | None = None
    ) -> None:
        with self.storing(result.lanes) as store:
            store(place, result, count)

    @contextmanager
    def storing(self, lanes: int) -> Iterator[Store]:
        """For a tile's stores, of multiples of `lanes`, which share one check for overflow."""
        formula, check = self.formula, None
        if isinstance(formula, Apply) and formula.function == CHECKED_HALF:
            formula, flag = formula.arguments
            check = OverflowCheck(cast(kl.Buffer, self.operands[cast(int, flag)]), lanes)

        def store(place: tuple[kl.Index, ...], result: kl.Value, count: kl.Index | None) -> None:
            value = Input(formula, self.operands).load(place, result.lanes, count, result)
            if check:
                check.add(value, count)
            self.buffer.store(place, value, count=count)

        yield store
        if check:
            check.report()


@lru_cache(256)
def statements(formula: Formula, types: tuple[kl.Type, ...]) -> float:
    """How many it takes for one element, from operands of these types. Infinite if it loops."""
    function, counted = ir.Function("formula", [], 0, 1, None), list[ir.Node]()

    def body() -> None:
        values = [kl.variable(0, kl.f32 if type == kl.f16 else type).get() for type in types]
        start = len(function.body)
        evaluate(formula, values, 1)
        counted.extend(ir.walk(function.body[start:]))

    build(function, kl.Target(), body)
    return math.inf if any(node.op == "loop" for node in counted) else len(counted)


def evaluate(formula: Formula, values: Sequence[Any], lanes: int) -> kl.Value:
    """A constant among the values must be under a cast, which gives it a type."""
    if isinstance(formula, int):
        value: kl.Value = values[formula]
        return kl.convert(value, value.type.with_lanes(lanes))
    function, arguments = formula
    if isinstance(function, kl.Type):
        (source,) = arguments
        if isinstance(source, int) and not isinstance(values[source], kl.Value):
            return kl.constant(values[source], function.with_lanes(lanes))
        return evaluate(source, values, lanes).cast(function)
    function = FUNCTIONS[function] if isinstance(function, str) else function
    return function(*[evaluate(argument, values, lanes) for argument in arguments])
