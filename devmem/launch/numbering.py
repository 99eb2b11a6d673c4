"""Turns symbolic sizes into an executable's arithmetic, in which each value is computed once."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from devmem.runtime.arithmetic import OPERATIONS, Arithmetic, Computed, Operation, Requirement
from devmem_shaders import polynomials
from devmem_shaders.polynomials import Polynomial
from devmem_shaders.sizes import at_most, settled
from devmem_shaders.symbolic import Size
from devmem_shaders.symbols import Condition, Symbols

_NEUTRAL = {"+": 0, "*": 1, "//": 1}


class Numbering:
    def __init__(self, symbols: Symbols, given: Sequence[int]) -> None:
        """`given` are the numbers of the symbols whose values a call passes."""
        self._symbols, self._given = symbols, len(given)
        self._initial = [0] * len(given)
        self._operations: list[Operation] = []
        self._limits: dict[int, str] = {}
        self._known: dict[Any, Any] = {
            polynomials.variable(number): Computed(k) for k, number in enumerate(given)
        }

    def number(self, size: Any) -> Any:
        """An int or a `Computed`."""
        size = settled(size)
        return self._polynomial(size.polynomial) if type(size) is Size else size

    def apply(self, name: str, a: Any, b: Any) -> Any:
        if type(a) is not Computed and type(b) is not Computed:
            return OPERATIONS[name](a, b)
        if b == _NEUTRAL.get(name) or (a == b and name in ("min", "max")):
            return a
        if a == _NEUTRAL.get(name) and name != "//":
            return b
        if (name, a, b) not in self._known:
            places = self._place(a), self._place(b)
            self._operations.append(Operation(name, len(self._initial), *places))
            self._known[name, a, b] = Computed(len(self._initial))
            self._initial.append(0)
        return self._known[name, a, b]

    def limit(self, size: Any, most: Any, text: str) -> None:
        """Require that a size or a `Computed` is at most so much."""
        if type(size) is Computed or not at_most(size, most):
            holds = self.apply(">=", self.number(most), self.number(size))
            self._limits.setdefault(self._place(holds), text)

    def arithmetic(self, conditions: Iterable[Condition]) -> Arithmetic:
        """The equalities come first. With them, many other conditions turn out to be the same."""
        texts: dict[int, str] = {}
        for condition in sorted(conditions, key=lambda x: x.relation != "=="):
            a, relation = condition
            a = a if relation == "==" else self._symbols.rewritten(a)
            holds = self.apply(relation, self._polynomial(a), 0)
            if holds is not True and (place := self._place(holds)) not in texts:
                texts[place] = self._symbols.described(condition)
        required, limits = (map(Requirement._make, x.items()) for x in (texts, self._limits))
        initial, operations = tuple(self._initial), tuple(self._operations)
        return Arithmetic(self._given, initial, operations, (*required,), (*limits,))

    def _place(self, number: Any) -> int:
        if type(number) is not Computed and number not in self._known:
            self._known[number] = Computed(len(self._initial))
            self._initial.append(int(number))
        place: int = self._known.get(number, number).index
        return place

    def _polynomial(self, a: Polynomial) -> Any:
        if a not in self._known:
            self._known[a] = self._compute(a)
        return self._known[a]

    def _compute(self, a: Polynomial) -> Any:
        varying, offset = polynomials.split_constant(a)
        if not varying:
            return offset
        base, factor = polynomials.split_factor(varying)
        if base != a:
            return self.apply("+", self.apply("*", self._polynomial(base), factor), offset)
        if len(a) > 1:
            if a[1:] not in self._known:  # from the end, or a long sum would overflow the stack
                for start in range(len(a) - 1, 1, -1):
                    self._polynomial(a[start:])
            return self.apply("+", self._polynomial(a[1:]), self._polynomial(a[:1]))
        ((monomial, sign),) = a
        if len(monomial) > 1 or sign < 0:
            factors = (self._polynomial(polynomials.variable(x)) for x in reversed(monomial))
            return reduce(lambda x, y: self.apply("*", x, y), [*factors, sign])
        variable = self._symbols.variables[monomial[0]]
        return self.apply(variable.op, *map(self._polynomial, variable.args))
