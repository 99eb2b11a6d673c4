"""Numeric functions that need no approximation."""

from collections.abc import Callable, Sequence
from typing import overload

from devmem_shaders.types import Type, f32, i32
from devmem_shaders.values import Number, Value, apply, constant, join


@overload
def minimum(a: int, b: int) -> int: ...
@overload
def minimum(a: Value, b: Number) -> Value: ...
@overload
def minimum(a: Number, b: Value) -> Value: ...
def minimum(a: Number, b: Number) -> Number:
    """The smaller, or NaN if either is. Two constants give a constant."""
    return apply("min", a, b) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)


@overload
def maximum(a: int, b: int) -> int: ...
@overload
def maximum(a: Value, b: Number) -> Value: ...
@overload
def maximum(a: Number, b: Value) -> Value: ...
def maximum(a: Number, b: Number) -> Number:
    """The larger, or NaN if either is. Two constants give a constant."""
    return apply("max", a, b) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)


def clamp(x: Value, low: Number, high: Number) -> Value:
    return minimum(maximum(x, low), high)


def saturate(x: Value, element: Type) -> Value:
    """Convert to an integer type: floats round to even, and what does not fit is clamped."""
    if x.type.kind == "f":
        return round(x).cast(element)
    low, high = max(element.lowest, x.type.lowest), min(element.highest, x.type.highest)
    return clamp(x, low, high).cast(element)


def fma(a: Number, b: Number, c: Number) -> Value:
    """a * b + c, with one rounding where the device fuses them."""
    return apply("fma", a, b, c)


def sqrt(x: Number) -> Value:
    return apply("sqrt", x)


def floor(x: Value) -> Value:
    return apply("floor", x)


def ceil(x: Value) -> Value:
    return -floor(-x)


def round(x: Value) -> Value:
    """The nearest whole number; ties go to the even one."""
    return apply("round", x)


def isnan(x: Value) -> Value:
    # On the bits, because shader compilers may assume that x == x.
    return (x.bitcast(i32) & 0x7FFFFFFF) > 0x7F800000


def signbit(x: Value) -> Value:
    return x.bitcast(i32) < 0


def copysign(magnitude: Value, sign: Value) -> Value:
    return (abs(magnitude).bitcast(i32) | sign.bitcast(i32) & i32.lowest).bitcast(f32)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The coefficients start with the constant term."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def lane_numbers(lanes: int) -> Value:
    """The i32 vector 0, 1, 2, ..."""
    return join([constant(lane, i32) for lane in range(lanes)])


def fold_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Combine a vector's lanes into one scalar, pairwise."""
    while x.lanes > 1 and x.lanes % 2 == 0:
        x = combine(x[: x.lanes // 2], x[x.lanes // 2 :])
    return x if x.lanes == 1 else combine(fold_lanes(combine, x[1:]), x[0])


def power_of_two(exponent: Value) -> Value:
    """2**exponent as an f32, for exponents from -126 to 127. -127 gives 0."""
    return ((exponent + 127) << 23).bitcast(f32)
