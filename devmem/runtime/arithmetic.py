"""The integers of an executable that follow from sizes, and the list of operations that gives them.

Wherever an executable has a size, an offset or a word, a `Computed` may stand in its place.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
    "max": max,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
Values = Sequence[int]
"""What an `Arithmetic` gives."""


@dataclass(frozen=True, slots=True)
class Computed:
    index: int


def value_of(number: Any, values: Values) -> int:
    found: int = values[number.index] if type(number) is Computed else number
    return found


class Operation(NamedTuple):
    """Its result and its operands are places among the values."""

    name: str
    result: int
    left: int
    right: int


class Requirement(NamedTuple):
    value: int
    """The place of a value that must be true."""
    text: str


@dataclass(frozen=True)
class Arithmetic:
    symbols: int = 0
    """How many of the first values a call gives."""
    initial: tuple[int, ...] = ()
    """The values before any operation. This is where constants come from."""
    operations: tuple[Operation, ...] = ()
    conditions: tuple[Requirement, ...] = ()
    """What tracing relied on."""
    limits: tuple[Requirement, ...] = ()
    """What the device and the memory limit allow. Beyond them, the work must be cut otherwise."""


class Evaluator:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self._rest = arithmetic.initial[arithmetic.symbols :]
        self._code = [(OPERATIONS[name], to, a, b) for name, to, a, b in arithmetic.operations]

    def __call__(self, symbols: Sequence[int]) -> Values | None:
        """None if a divisor is 0, which a condition would rule out."""
        values = [*symbols, *self._rest]
        try:
            for function, result, left, right in self._code:
                values[result] = function(values[left], values[right])
        except ZeroDivisionError:
            return None
        return values


def first_unmet(requirements: Sequence[Requirement], values: Values) -> str | None:
    for place, text in requirements:
        if not values[place]:
            return text
    return None
