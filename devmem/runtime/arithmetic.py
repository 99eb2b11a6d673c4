"""The integers of an executable that follow from sizes, and the list of operations that gives them.

Wherever an executable has a size, an offset or a word, a `Computed` may stand in its place.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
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
_SPELLINGS = {name: f"{{0}} {name} {{1}}" for name in OPERATIONS}
_SPELLINGS |= {"min": "{0} if {0} < {1} else {1}", "max": "{0} if {0} > {1} else {1}"}
Values = Sequence[int]
"""What an `Arithmetic` gives."""


@dataclass(frozen=True, slots=True)
class Computed:
    index: int


def value_of(number: Any, values: Values) -> int:
    found: int = values[number.index] if type(number) is Computed else number
    return found


def picker(indices: Sequence[int]) -> Callable[[Sequence[T]], Sequence[T]]:
    """A function in C that takes these items of a sequence."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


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
    """It interprets the operations once. For more sizes it makes a function, which is faster."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._function: Callable[..., Values] | None = None
        self._used = False

    def __call__(self, symbols: Sequence[int]) -> Values | None:
        """None if a divisor is 0, which a condition would rule out."""
        if self._used and not self._function:
            self._function = _function_of(self._arithmetic)
        self._used = True
        try:
            return self._function(*symbols) if self._function else self._interpreted(symbols)
        except ZeroDivisionError:
            return None

    def refusal(self, symbols: Sequence[int]) -> str:
        """The first condition or limit that these sizes fail, or nothing."""
        if (values := self(symbols)) is None:
            return "no divisor is 0"
        return first_unmet(self._arithmetic.conditions + self._arithmetic.limits, values) or ""

    def _interpreted(self, symbols: Sequence[int]) -> Values:
        values = [*symbols, *self._arithmetic.initial[len(symbols) :]]
        for name, result, left, right in self._arithmetic.operations:
            values[result] = OPERATIONS[name](values[left], values[right])
        return values


def _function_of(arithmetic: Arithmetic) -> Callable[..., Values]:
    """Only integers and the operations' own spellings reach its source."""
    names = [f"{number:d}" for number in arithmetic.initial]
    names[: arithmetic.symbols] = parameters = [f"v{k}" for k in range(arithmetic.symbols)]
    lines = [f"def evaluate({', '.join(parameters)}):"]
    for name, result, left, right in arithmetic.operations:
        names[result] = f"v{result:d}"
        lines.append(f" {names[result]} = {_SPELLINGS[name].format(names[left], names[right])}")
    scope: dict[str, Any] = {}
    exec("\n".join([*lines, f" return [{', '.join(names)}]"]), scope)
    function: Callable[..., Values] = scope.pop("evaluate")
    return function


def first_unmet(requirements: Sequence[Requirement], values: Values) -> str | None:
    for place, text in requirements:
        if not values[place]:
            return text
    return None
