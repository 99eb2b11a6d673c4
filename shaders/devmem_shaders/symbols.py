"""The symbols of one trace, what is known of them, and the conditions that the trace relies on.

A size is a polynomial. Its variables are symbols, or quotients, minima and maxima of other sizes.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import dataclass, replace
from math import gcd, inf, prod
from typing import Any, Literal, NamedTuple

from devmem_shaders import polynomials as p
from devmem_shaders.polynomials import Polynomial

Relation = Literal[">=", "==", "!="]
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "min": min,
    "max": max,
}
_DEEPEST_PROOF = 3
_TYPICAL, _HIGHEST_TYPICAL = 64, 1 << 14


@dataclass
class Variable:
    op: str
    """One of `_OPERATIONS`, or else the name of a symbol."""
    args: tuple[Polynomial, ...]
    example: int
    low: float
    high: float
    symbols: frozenset[int]
    stage: int = 0
    """How often a run must wait for the device before it is known."""


class Condition(NamedTuple):
    """How a polynomial relates to 0."""

    polynomial: Polynomial
    relation: Relation


class Symbols:
    def __init__(self, origin: Callable[[], str] = str) -> None:
        """`origin` describes the code that is running, for each condition that it records."""
        self.variables: list[Variable] = []
        self.conditions: dict[Condition, str] = {}
        self.recording = True
        self.version = 0
        """It rises when an equality lets one variable be written in terms of others."""
        self.given: list[int] = []
        """The variables that are symbols."""
        self.latest: deque[Condition] = deque(maxlen=4)
        """The latest comparisons that could have ended otherwise. They explain an error."""
        self.unshown: dict[Condition, str] | None = None
        """The conditions before a size first became text, as it does in an error's message."""
        self._origin = origin
        self._numbers: dict[tuple[object, ...], int] = {}
        self._floors: dict[Polynomial, int] = {}
        self._solved: dict[int, Polynomial] = {}
        self._rewritten: dict[int, Polynomial] = {}
        self._proofs: dict[Polynomial, bool] = {}

    def symbol(self, name: str, example: int, low: float = 0, stage: int = 0) -> Polynomial:
        """`low` is taken on trust, and is no condition."""
        number = len(self.variables)
        self.variables.append(Variable(name, (), example, low, inf, frozenset([number]), stage))
        self.given.append(number)
        return p.variable(number)

    @property
    def examples(self) -> list[int]:
        return [self.variables[number].example for number in self.given]

    @property
    def are_bounded(self) -> bool:
        return all(self.variables[number].high < inf for number in self.given)

    def with_examples(self, values: Sequence[int]) -> Symbols:
        """A copy that records again. Its examples should meet the conditions."""
        other, given = copy(self), dict(zip(self.given, values, strict=True))
        vars(other).update({k: copy(x) for k, x in vars(self).items() if isinstance(x, Collection)})
        other.recording, other.variables = True, []
        for number, x in enumerate(self.variables):
            value = given.get(number, x.example)
            if x.args:
                a, b = map(other.example, x.args)
                unused = x.op == "//" and not b  # a condition rules that divisor out
                value = a if unused else _OPERATIONS[x.op](a, b)
            other.variables.append(replace(x, example=int(value)))
        return other

    def part(self, places: Sequence[int], values: Sequence[int]) -> Symbols:
        """A copy with only some of `given`, in which the conditions so far are taken on trust."""
        other = copy(self)
        other.given, other.conditions = [self.given[k] for k in places], {}
        return other.with_examples(values)

    def stage(self, *polynomials: Polynomial) -> int:
        return max(
            (self.variables[x].stage for a in polynomials for x in p.variables(a)), default=0
        )

    def typical(self) -> Callable[[Any], int]:
        """Gives a size where each symbol is at its highest, or else is not small."""
        symbols = map(self.variables.__getitem__, self.given)
        other = self.with_examples(
            [
                int(x.high) if x.high <= _HIGHEST_TYPICAL else max(x.example, _TYPICAL)
                for x in symbols
            ]
        )
        return lambda n: n if type(n) is int else max(other.example(n.polynomial), 0)

    def example(self, a: Polynomial) -> int:
        return sum(k * prod(self.variables[x].example for x in monomial) for monomial, k in a)

    def symbols_of(self, *polynomials: Polynomial) -> frozenset[int]:
        used = (self.variables[x].symbols for a in polynomials for x in p.variables(a))
        return frozenset[int]().union(*used)

    def text(self, a: Polynomial) -> str:
        def factor(number: int) -> str:
            x = self.variables[number]
            args = [*map(self.text, x.args)]
            if x.op == "//":
                return f"(({args[0]}) // {args[1]})"
            return f"{x.op}({', '.join(args)})" if args else x.op

        terms = (" * ".join([str(k)] * (k != 1 or not m) + [*map(factor, m)]) for m, k in a)
        return " + ".join(terms).replace("-1 * ", "-").replace("+ -", "- ") or "0"

    def described(self, condition: Condition, origin: str = "") -> str:
        """With no negative term on either side, and with the code that recorded it."""
        left = tuple(term for term in condition.polynomial if term[1] > 0)
        right = p.add(left, condition.polynomial, -1)
        origin = origin or self.conditions.get(condition, "")
        return f"{self.text(left)} {condition.relation} {self.text(right)}{origin}"

    # Arithmetic

    def quotient(self, a: Polynomial, b: Polynomial) -> Polynomial:
        """a // b, for a b that is positive."""
        if (exact := p.exact_quotient(a, b)) is not None:
            return exact
        varying, divisor = p.split_constant(b)
        if varying:
            return self._variable("//", a, b)
        whole = p.collected((monomial, k // divisor) for monomial, k in a)
        rest, offset = p.split_constant(p.add(a, whole, -divisor))
        common = gcd(divisor, *(k for _, k in rest))
        rest = p.collected([*((m, k // common) for m, k in rest), ((), offset // common)])
        divisor //= common
        if divisor == 1:
            return p.add(whole, rest)
        (number, *others), times = rest[0]
        inner = self.variables[number]
        if not others and times == 1 and inner.op == "//" and len(p.split_constant(rest)[0]) == 1:
            top, bottom = inner.args  # (top // bottom + c) // divisor needs only one division
            top = p.add(top, bottom, offset // common)
            return p.add(whole, self.quotient(top, p.add((), bottom, divisor)))
        return p.add(whole, self._variable("//", rest, p.constant(divisor)))

    def extreme(self, op: str, a: Polynomial, b: Polynomial) -> Polynomial:
        """The minimum or the maximum, as `op` says."""
        for high, low in ((a, b), (b, a)):
            if self.never_negative(p.add(high, low, -1)):
                return high if op == "max" else low
        return self._variable(op, *sorted([a, b]))

    def standalone(self, a: Polynomial) -> Polynomial:
        is_variable = len(a) == 1 and len(a[0][0]) == a[0][1] == 1
        return a if is_variable else self._variable("max", a, a)

    def _variable(self, op: str, a: Polynomial, b: Polynomial) -> Polynomial:
        if (op, a, b) not in self._numbers:
            (a0, a1), (b0, b1) = self.bounds(a), self.bounds(b)
            if op == "//":
                b0 = max(b0, 1)
                low, high = _floor(a0, b1 if a0 >= 0 else b0), _floor(a1, b0 if a1 >= 0 else b1)
            else:
                low, high = map(max if op == "max" else min, (a0, a1), (b0, b1))
            if low == high:
                return p.constant(int(low))
            example = _OPERATIONS[op](self.example(a), self.example(b))
            self._numbers[op, a, b] = len(self.variables)
            known = self.symbols_of(a, b), self.stage(a, b)
            self.variables.append(Variable(op, (a, b), example, low, high, *known))
        return self._rewrite(self._numbers[op, a, b])

    def rewritten(self, a: Polynomial) -> Polynomial:
        """Without the variables that equalities have solved for."""
        return p.substituted(a, self._rewrite)

    def _rewrite(self, number: int) -> Polynomial:
        if number not in self._rewritten:
            x = self.variables[number]
            self._rewritten[number] = p.variable(number)  # for a solution that leads back to it
            if number in self._solved:
                self._rewritten[number] = self.rewritten(self._solved[number])
            elif (args := tuple(map(self.rewritten, x.args))) != x.args:
                new = self.quotient(*args) if x.op == "//" else self.extreme(x.op, *args)
                self._rewritten[number] = new
        return self._rewritten[number]

    # Proofs, which may fail for what is true

    def bounds(self, a: Polynomial) -> tuple[float, float]:
        total_low = total_high = 0.0
        for monomial, k in a:
            low = high = float(k)
            for x in map(self.variables.__getitem__, monomial):
                ends = [_product(m, n) for m in (low, high) for n in (x.low, x.high)]
                low, high = min(ends), max(ends)
            total_low, total_high = total_low + low, total_high + high
        if max(abs(end) for end in (total_low, total_high, 0) if abs(end) < inf) >= 2**53:
            return (0 if total_low >= 0 else -inf), inf  # floats no longer count exactly
        return total_low, total_high

    def never_negative(self, a: Polynomial, depth: int = _DEEPEST_PROOF) -> bool:
        if self.example(a) < 0:
            return False
        if a not in self._proofs:
            varying, offset = p.split_constant(a)
            known = max(self._floors.get(varying, -inf) + offset, self.bounds(a)[0]) >= 0
            self._proofs[a] = known or self._only_grows(a) or self._holds_by_parts(a, depth)
        return self._proofs[a]

    def _only_grows(self, a: Polynomial) -> bool:
        """Whether it has no negative coefficient when each variable counts from its lowest."""
        lows = {x: self.variables[x].low for x in p.variables(a)}
        if -inf in lows.values():
            return False
        shifted = p.substituted(a, lambda x: p.add(p.variable(x), p.constant(int(lows[x]))))
        return all(k >= 0 for _, k in shifted)

    def _holds_by_parts(self, a: Polynomial, depth: int) -> bool:
        """Replace the latest quotient, minimum or maximum by what bounds it."""
        number = max((x for x in p.variables(a) if self.variables[x].args), default=None)
        if number is None or not depth:
            return False
        x, (factor, rest) = self.variables[number], p.split_variable(a, number)
        low, high = self.bounds(factor)
        if number in p.variables(factor) or low < 0 < high:
            return False
        if x.op != "//":
            cases = (p.add(p.multiply(factor, arg), rest) for arg in x.args)
            one_is_enough = (x.op == "max") == (low >= 0)
            return (any if one_is_enough else all)(self.never_negative(c, depth - 1) for c in cases)
        top, bottom = x.args
        slack = p.add(bottom, p.constant(-1))
        scaled = p.add(p.multiply(factor, p.add(top, slack, -(low >= 0))), p.multiply(rest, bottom))
        return self.never_negative(p.add(scaled, slack), depth - 1)

    # Conditions

    def mismatch(self) -> Polynomial | None:
        """After an error, the difference of the sizes that were most likely its cause."""
        unequal = [x.polynomial for x in self.latest if x.relation == "!="]
        several = [a for a in unequal if len(self.symbols_of(a)) > 1]
        return next(reversed(several or unequal), None)

    def is_not_negative(self, a: Polynomial) -> bool:
        """For the examples. The answer becomes a condition."""
        answer = self.example(a) >= 0
        holding = a if answer else p.add(p.constant(-1), a, -1)
        if self.recording and not self.never_negative(holding):
            self.latest.append(Condition(holding, ">="))
            varying, offset = p.split_constant(holding)
            varying, factor = p.split_factor(varying)
            floor = -(offset // factor)
            if floor > self._floors.get(varying, -inf):
                self._raise_floor(varying, floor)
        return answer

    def _raise_floor(self, a: Polynomial, floor: int) -> None:
        if a in self._floors:
            self.conditions.pop(Condition(p.add(a, p.constant(-self._floors[a])), ">="), None)
        self.conditions[Condition(p.add(a, p.constant(-floor)), ">=")] = self._origin()
        self._floors[a] = floor
        if len(a) == 1 and len(a[0][0]) == 1:
            x = self.variables[a[0][0][0]]
            x.low, x.high = (floor, x.high) if a[0][1] > 0 else (x.low, -floor)
        self._proofs = {each: True for each, proved in self._proofs.items() if proved}

    def is_zero(self, a: Polynomial) -> bool:
        """For the examples. The answer becomes a condition."""
        value = self.example(a)
        if not self.recording or not p.split_constant(a)[0]:
            return value == 0
        a, _ = p.split_factor(a if value >= 0 else p.add((), a, -1))
        if value == 0:
            self.conditions.setdefault(Condition(a, "=="), self._origin())
            self._solve(a)
            return True
        self.latest.append(Condition(a, "!="))
        if self.never_negative(a):
            self.is_not_negative(p.add(a, p.constant(-1)))
        elif p.split_constant(a)[1] % p.split_factor(p.split_constant(a)[0])[1] == 0:
            self.conditions.setdefault(Condition(a, "!="), self._origin())
        return False

    def _solve(self, a: Polynomial) -> None:
        """Prefer a solution without negative terms, of which more can be proved."""
        solutions = []
        for number in p.variables(a):
            x, (factor, rest) = self.variables[number], p.split_variable(a, number)
            others = self.symbols_of(rest)
            free = number > max(p.variables(rest), default=-1) if x.args else number not in others
            if free and x.stage >= self.stage(rest) and factor in (p.constant(1), p.constant(-1)):
                solution = p.add((), rest, -factor[0][1])
                solutions.append((all(k > 0 for _, k in solution), number, solution))
        if solutions:
            _, number, solution = max(solutions)
            self._solved[number] = solution
            self._rewritten.clear()
            self.version += 1


def _product(a: float, b: float) -> float:
    """Of bounds, where infinity times 0 is 0."""
    return a * b if a and b else 0


def _floor(a: float, b: float) -> float:
    return a if abs(a) == inf else a // b
