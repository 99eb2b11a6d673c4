"""Doubles in integer arithmetic, which round exactly as the host's do.

The functions take NumPy's numbers too, so that one formula fills a table on the host or in a
kernel. Traced integers are i64. There are no infinities, NaN or subnormal numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

import devmem_shaders as kl

Numbers: TypeAlias = Any
"""An array or a number on the host. In a kernel, a `Double`, a traced integer or a constant."""
_BITS = 53
_SINGLE_BITS = 24
_WIDEST = 62
_GUARD_BITS = 7
_DIGIT_BITS = 19
_EXPONENT_OF_ZERO = -(1 << 20)


class Double:
    """mantissa * 2**exponent, with a signed mantissa that is 0 or from 2**52 to 2**53."""

    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    def __init__(self, mantissa: kl.Value, exponent: kl.Value) -> None:
        self.mantissa, self.exponent = mantissa, exponent

    def __neg__(self) -> Double:
        return Double(-self.mantissa, self.exponent)

    def __abs__(self) -> Double:
        return Double(abs(self.mantissa), self.exponent)

    def __add__(self, other: Numbers) -> Double:
        return _rounded(*_sum(self, _double(other)))

    def __sub__(self, other: Numbers) -> Double:
        return self + -_double(other)

    def __rsub__(self, other: Numbers) -> Double:
        return -self + _double(other)

    def __mul__(self, other: Numbers) -> Double:
        other = _double(other)
        (a, b), (c, d) = (_split(abs(x.mantissa), 27) for x in (self, other))
        carry, lowest = _split(b * d, 27)
        middle, low = _split(a * d + b * c + carry, 19)
        product = _sticky((a * c << 8) + middle, low | lowest)
        return _rounded(_signed(product, self, other), self.exponent + other.exponent + 46)

    def __truediv__(self, other: Numbers) -> Double:
        """Long division. f32 estimates each digit to within 2, and the remainder is exact."""
        other = _double(other)
        rest, divisor = abs(self.mantissa), abs(other.mantissa)
        inverse = 2.0 ** (_DIGIT_BITS + 3) / (divisor >> 23).cast(kl.i32).cast(kl.f32)
        quotient = kl.constant(0, kl.i64)
        for _ in range(3):
            digit = ((rest >> 26).cast(kl.i32).cast(kl.f32) * inverse).cast(kl.i32).cast(kl.i64)
            quotient = (quotient << _DIGIT_BITS) + digit
            rest = (rest << _DIGIT_BITS) - digit * divisor
        for _ in range(2):
            quotient += (rest >= divisor).cast(kl.i64) - (rest < 0).cast(kl.i64)
            rest += kl.select(rest < 0, divisor, kl.select(rest >= divisor, -divisor, 0))
        exponent = self.exponent - other.exponent - 3 * _DIGIT_BITS
        return _rounded(_signed(_sticky(quotient, rest), self, other), exponent)

    def __rtruediv__(self, other: Numbers) -> Double:
        return _double(other) / self

    def __floordiv__(self, other: Numbers) -> Numbers:
        return floor(self if other == 1 else self / other)

    def __lt__(self, other: Numbers) -> kl.Value:
        return _sum(self, -_double(other))[0] < 0

    def __gt__(self, other: Numbers) -> kl.Value:
        return -self < -_double(other)

    def __le__(self, other: Numbers) -> kl.Value:
        return ~(self > _double(other))

    def __ge__(self, other: Numbers) -> kl.Value:
        return ~(self < _double(other))

    __radd__, __rmul__ = __add__, __mul__

    def as_f32(self) -> kl.Value:
        x = _rounded(self.mantissa, self.exponent, _SINGLE_BITS)
        fraction = (x.mantissa >> _BITS - _SINGLE_BITS).cast(kl.i32).cast(kl.f32) * 2.0**-23
        return fraction * kl.power_of_two(kl.maximum(x.exponent + (_BITS - 1), -127))


def _split(x: kl.Value, bits: int) -> tuple[kl.Value, kl.Value]:
    return x >> bits, x & (1 << bits) - 1


def _double(x: Numbers) -> Double:
    if isinstance(x, Double):
        return x
    if isinstance(x, kl.Value):
        return _rounded(x, kl.constant(0, kl.i32))
    fraction, exponent = math.frexp(x)
    return Double(
        kl.constant(int(fraction * 2**_BITS), kl.i64),
        kl.constant(exponent - _BITS if x else _EXPONENT_OF_ZERO, kl.i32),
    )


def _sticky(kept: kl.Value, lost: kl.Value) -> kl.Value:
    """The lowest bit tells the rounding that something was lost."""
    return kept | (lost != 0).cast(kl.i64)


def _signed(magnitude: kl.Value, a: Double, b: Double) -> kl.Value:
    return kl.select(a.mantissa ^ b.mantissa < 0, -magnitude, magnitude)


def _sum(a: Double, b: Double) -> tuple[kl.Value, kl.Value]:
    """The mantissa and the exponent before rounding."""
    exponent = kl.maximum(a.exponent, b.exponent)

    def aligned(x: Double) -> kl.Value:
        wide, shift = x.mantissa << _GUARD_BITS, kl.minimum(exponent - x.exponent, _WIDEST)
        kept = wide >> shift.cast(kl.i64)
        return _sticky(kept, wide - (kept << shift.cast(kl.i64)))

    return aligned(a) + aligned(b), exponent - _GUARD_BITS


def _rounded(mantissa: kl.Value, exponent: kl.Value, bits: int = _BITS) -> Double:
    """To this many bits, with ties to even. The mantissa is below 2**62."""
    magnitude, dropped = abs(mantissa), _WIDEST - bits
    high, low = (part.cast(kl.i32) for part in _split(magnitude, 31))
    word = kl.select(high != 0, high, low)
    # Without its second bit, the word cannot round up to the next power of two.
    length = ((word & ~(word >> 1)).cast(kl.f32).bitcast(kl.i32) >> 23) - 126
    length = kl.maximum(length, 0) + kl.select(high != 0, 31, 0)
    magnitude = magnitude << (_WIDEST - length).cast(kl.i64)
    magnitude = magnitude + (magnitude >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped
    magnitude = magnitude << _BITS - bits
    return Double(
        kl.select(mantissa < 0, -magnitude, magnitude),
        kl.select(word == 0, _EXPONENT_OF_ZERO, exponent + length - _BITS),
    )


def _is_traced(*numbers: Numbers) -> bool:
    return any(isinstance(x, Double | kl.Value) for x in numbers)


def real(x: Numbers) -> Numbers:
    return _double(x) if _is_traced(x) else np.asarray(x, np.float64)


def single(x: Numbers) -> Numbers:
    """The nearest f32, as a double. So rounded, a sum, product or quotient is that of f32."""
    if isinstance(x, Double):
        return _rounded(x.mantissa, x.exponent, _SINGLE_BITS)
    return np.float64(np.float32(x))


def floor(x: Numbers) -> Numbers:
    """As an integer, for a number below 2**53."""
    if isinstance(x, Double):
        return x.mantissa >> kl.clamp(-x.exponent, 0, _WIDEST).cast(kl.i64)
    return np.floor(x).astype(np.int64)


def where(condition: Numbers, a: Numbers, b: Numbers) -> Numbers:
    if not _is_traced(condition):
        return np.where(condition, a, b)
    if any(isinstance(x, Double | float) for x in (a, b)):
        a, b = _double(a), _double(b)
        mantissa = kl.select(condition, a.mantissa, b.mantissa)
        return Double(mantissa, kl.select(condition, a.exponent, b.exponent))
    return kl.select(condition, kl.constant(a, kl.i64) if isinstance(a, int) else a, b)


def minimum(a: Numbers, b: Numbers) -> Numbers:
    return where(a < b, a, b)


def maximum(a: Numbers, b: Numbers) -> Numbers:
    return where(a > b, a, b)


def clip(x: Numbers, low: Numbers, high: Numbers) -> Numbers:
    return minimum(maximum(x, low), high)


class Total:
    """A sum that a kernel's loop carries."""

    def __init__(self, lanes: int) -> None:
        self._mantissa = kl.variable(0, kl.i64.with_lanes(lanes))
        self._exponent = kl.variable(_EXPONENT_OF_ZERO, kl.i32.with_lanes(lanes))

    def get(self) -> Double:
        return Double(self._mantissa.get(), self._exponent.get())

    def add(self, term: Double) -> None:
        total = self.get() + term
        self._mantissa.set(total.mantissa)
        self._exponent.set(total.exponent)


def summed(term: Callable[[Numbers], Numbers], count: Numbers, like: Numbers) -> Numbers:
    """term(0) + term(1) + ..., each of which has as many numbers as `like`."""
    if not _is_traced(like):
        return term(np.arange(count)[:, None]).sum(0)
    total = Total(like.lanes)
    for k in kl.loop(count):
        total.add(term(k.cast(kl.i64)))
    return total.get()
