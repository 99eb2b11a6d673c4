"""Random kernels. Each piece is a function that runs alike on a `Traced` or an `Arrays` machine."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.random import Generator

from devmem_conformance.cases.kernels._machines import ROW, Machine
from devmem_conformance.cases.kernels._pairs import telling_integers

T = TypeVar("T")
Piece: TypeAlias = Callable[[Machine], Any]
Form: TypeAlias = tuple[str, int]
"""A dtype and a number of lanes."""

INDEX: Form = "int32", 1
_DTYPES = "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"
_UNARY: list[Callable[[Any], Any]] = [operator.neg, operator.invert, abs]
_CHEAP = [getattr(operator, name) for name in ("add", "sub", "mul", "and_", "or_", "xor")]
_ALL = [*_CHEAP, operator.add, operator.lshift, operator.rshift, operator.floordiv, operator.mod]
_COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne


class RandomKernel:
    """Changes a few variables and one row of a tensor, in nested loops and branches."""

    def __init__(self, rng: Generator, statements: int, *, grouped: bool) -> None:
        self._rng = rng
        self.element = self._pick(_DTYPES)
        lanes = self._pick((2, 3, 4, 8))
        self.variables = [(self._pick(_DTYPES), n) for n in (1, 1, lanes, lanes)]
        self._depth = 0
        """The loops around what is being generated."""
        self.body = self._block(statements, uniform=grouped)

    def _pick(self, options: Sequence[T]) -> T:
        return options[int(self._rng.integers(len(options)))]

    def _block(self, statements: int, *, uniform: bool = False) -> Piece:
        """Where control flow is `uniform` in the workgroup, there may be barriers."""
        pieces = []
        while statements > 0:
            size = int(self._rng.integers(1, min(statements, 5) + 1))
            pieces.append(self._nested(size - 1, uniform) if size > 2 else self._simple(uniform))
            statements -= size if size > 2 else 1
        return lambda m: [piece(m) for piece in pieces]

    def _nested(self, statements: int, uniform: bool) -> Piece:
        if self._rng.random() < 0.4:
            condition, body = self._condition(1), self._block(statements)
            return lambda m: m.when(condition(m), body)
        uniform &= self._rng.random() < 0.7
        start, stop, step = self._place(4), self._place(8), self._pick((1, 1, 2, 4))
        self._depth += 1
        leave, body = self._condition(1), self._block(statements, uniform=uniform)
        self._depth -= 1
        if uniform:
            return lambda m: m.loop(m.constant(0, INDEX), m.constant(3, INDEX), 1, body, None)
        return lambda m: m.loop(start(m), stop(m), step, body, leave)

    def _simple(self, uniform: bool) -> Piece:
        number = int(self._rng.integers(len(self.variables)))
        form, kind = self.variables[number], self._rng.random()
        if uniform and kind < 0.3:
            return lambda m: m.set(number, m.get(number) + m.from_neighbour(m.get(number)))
        if kind > 0.7:
            value = self._value((self.element, form[1]), 2)
            place, count = self._place(ROW - 8), self._count()
            return lambda m: m.store(place(m), value(m), count and count(m))
        value, combine = self._value(form, 3), self._pick((operator.add, operator.xor))
        return lambda m: m.set(number, combine(m.get(number), value(m)))

    def _count(self) -> Piece | None:
        return self._place(7) if self._rng.random() < 0.4 else None

    def _place(self, stop: int) -> Piece:
        """An i32 below `stop`, which is often known to be a multiple, plus a constant."""
        value, factor = self._value(INDEX, 1), self._pick((1, 1, 2, 4))
        offset = self._pick(range(min(factor, stop - factor + 1)))
        return lambda m: value(m) % (stop // factor) * factor + offset

    def _condition(self, lanes: int) -> Piece:
        form = self._pick(_DTYPES), lanes
        a, b, compare = self._value(form, 1), self._value(form, 0), self._pick(_COMPARISONS)
        return lambda m: compare(a(m), b(m))

    def _value(self, form: Form, depth: int) -> Piece:
        if depth == 0:
            return self._leaf(form)
        dtype, lanes = form
        a, kind = self._value(form, depth - 1), self._rng.integers(12)
        if kind == 0:
            function = self._pick(_UNARY)
            return lambda m: function(a(m))
        if kind == 1:
            place, count = self._place(ROW - 8), self._count()
            return lambda m: m.cast(m.load(place(m), lanes, count and count(m)), dtype)
        if kind == 2:
            other = self._value((self._pick(_DTYPES), lanes), depth - 1)
            return lambda m: m.cast(other(m), dtype)
        # Wide division is slow to build where it is emulated, and has a case of its own.
        combine = self._pick(_CHEAP if np.dtype(dtype).itemsize * lanes > 16 else _ALL)
        if kind < 6:
            number = int(self._pick(list(telling_integers(self._rng, dtype))))
            return lambda m: combine(a(m), number) if kind < 5 else combine(number, a(m))
        b = self._value(form, depth - 1)
        if kind == 6:
            condition = self._condition(self._pick((1, lanes)))
            return lambda m: m.select(condition(m), a(m), b(m))
        if kind == 7:
            name = self._pick(("minimum", "maximum"))
            return lambda m: getattr(m.library, name)(a(m), b(m))
        return lambda m: combine(a(m), b(m))

    def _leaf(self, form: Form) -> Piece:
        dtype, lanes = form
        kind = self._rng.random()
        if kind < 0.1:
            number = self._pick((0, 1, 4, 100))
            return lambda m: m.constant(number, form)
        if kind < 0.3:
            level = self._pick(range(self._depth + 1))
            return lambda m: m.cast(m.pick(m.counters[level], [0] * lanes), dtype)
        number = self._pick(range(len(self.variables)))
        chosen = [self._pick(range(self.variables[number][1])) for _ in range(lanes)]
        return lambda m: m.cast(m.pick(m.get(number), chosen), dtype)
