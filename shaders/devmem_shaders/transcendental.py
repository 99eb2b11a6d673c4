"""Transcendental functions of f32, from polynomials and integers, so that every device agrees.

The tabulated polynomials are minimax fits, with relative errors below 4e-8.
"""

import math

from devmem_shaders.control import target, when
from devmem_shaders.math import (
    clamp,
    copysign,
    floor,
    fma,
    fold_lanes,
    isnan,
    maximum,
    minimum,
    polynomial,
    power_of_two,
    round,
    signbit,
    sqrt,
)
from devmem_shaders.types import f32, i32, u32, u64
from devmem_shaders.values import Value, constant, select, variable

# ln 2 and pi / 2 in parts. All but the last have few bits, so their small multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_HALF_PI = (201 / 2**7, 2029 / 2**22, 1297 / 2**34)
_HALF_PI_LOW = math.pi / 2 - sum(_HALF_PI)
_TURNS_PER_RADIAN = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
"""1 / (2 pi), 32 bits at a time, from its integer part on."""
_ROUNDER = 1.5 * 2**23
"""A sum with this holds the other term's nearest integer in its low bits."""
_BIAS = 127
"""Of an f32's exponent."""

_EXPM1 = (0.500000006, 0.166665431, 0.0416662825, 0.00836656982, 0.00139464239)
"""(exp(r) - 1 - r) / r**2, for |r| <= ln(2) / 2."""
_LOG_ERFC = (
    -1.12837921, -0.636616486, -0.102814529, 0.0193221943,
    -0.000206587714, -0.0012509681, 0.000380669772, -4.06547069e-05,
)  # fmt: skip
"""log(erfc(x)) / x on [0, 4], weighted by its effect on erf."""
_ATAN = (
    1.0, -0.33333094, 0.199930541, -0.142071336, 0.106546774,
    -0.0753367602, 0.0430393675, -0.0162830078, 0.00290355248,
)  # fmt: skip
"""atan(x) / x on [0, 1], as a polynomial in x**2."""


def exp(x: Value) -> Value:
    exponent, excess = _split_exponential(clamp(x, -104.0, 89.0), 2 * _BIAS)
    return _scaled(excess, exponent)


def exp_of_negative(x: Value) -> Value:
    """A faster `exp` for x <= 0. Results below 2**-126 are 0."""
    exponent, excess = _split_exponential(maximum(x, -88.0))
    scale = power_of_two(exponent)
    return fma(excess, scale, scale)


def expm1(x: Value) -> Value:
    return select(x > 64.0, exp(x), _moderate_expm1(clamp(x, -64.0, 64.0)))


def _moderate_expm1(x: Value) -> Value:
    exponent, excess = _split_exponential(x)
    scale = power_of_two(exponent)
    return fma(excess, scale, scale - 1.0)


def _split_exponential(x: Value, bias: int = _BIAS) -> tuple[Value, Value]:
    """n and e, where exp(x) = 2**n * (1 + e). A compiler folds away a later n + bias."""
    shifted = fma(x, math.log2(math.e), _ROUNDER + bias)
    n = shifted - (_ROUNDER + bias)
    # A shader compiler may regroup two `fma`s so that the parts become one again.
    high = fma(n, -_LN2_HIGH, x) if target().serial else x - n * _LN2_HIGH
    rest = fma(n, -_LN2_LOW, high)
    exponent = shifted.bitcast(i32) - (0x4B400000 + bias)
    return exponent, fma(rest * rest, polynomial(rest, _EXPM1), rest)


def _scaled(excess: Value, exponent: Value) -> Value:
    """2**exponent * (1 + excess), by two factors, since the power itself may be out of range."""
    both = exponent + 2 * _BIAS
    first = both << 22 & 0x7F800000
    scale = first.bitcast(f32)
    return fma(excess, scale, scale) * ((both << 23) - first).bitcast(f32)


def log(x: Value) -> Value:
    n, rest = _split_logarithm(x)
    result = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, rest))
    result = select(x > 0.0, result, select(x == 0.0, -math.inf, math.nan))
    return select(x == math.inf, x, result)


def _split_logarithm(x: Value) -> tuple[Value, Value]:
    """A whole n and a small r, where log(x) = n * ln(2) + r, for a positive and finite x."""
    tiny = x < 2.0**-126
    bits = select(tiny, x * 2.0**24, x).bitcast(i32)
    exponent = (bits - 0x3F3504F3) >> 23  # leaves the mantissa in [sqrt(1/2), sqrt(2))
    excess = (bits - (exponent << 23)).bitcast(f32) - 1.0
    s = excess / (excess + 2.0)
    tail = s * s * polynomial(s * s, [2 / k for k in (3, 5, 7, 9)])
    return (exponent - select(tiny, 24, 0)).cast(f32), fma(s, tail - excess, excess)


def log1p(x: Value) -> Value:
    whole = x + 1.0
    lost = (x - (whole - 1.0)) / whole
    return log(whole) + select((whole > 0.0) & (whole < math.inf), lost, 0.0)


def power(x: Value, y: Value) -> Value:
    """As C's `pow`. Whole exponents up to 31 multiply, so representable powers are exact."""
    base, bounded = abs(x), clamp(y, -(2.0**40), 2.0**40)
    n, rest = _split_logarithm(base)
    # y * n may be large, so it is formed exactly, from the two halves of y's mantissa.
    high = (bounded.bitcast(i32) & -4096).bitcast(f32)
    whole = round(high * n)
    small = (high * n - whole + (bounded - high) * n) * math.log(2) + bounded * rest
    exponent, excess = _split_exponential(clamp(small, -256.0, 256.0))
    total = clamp(exponent.cast(f32) + whole, -252.0, 252.0)
    result = _scaled(excess, (total + _ROUNDER).bitcast(i32) - 0x4B400000)
    extreme = (
        (base == 0.0) | (base == math.inf) | (abs(bounded * fma(n, math.log(2), rest)) > 110.0)
    )
    result = select(extreme, select((base > 1.0) == (y > 0.0), math.inf, 0.0), result)

    count, is_whole = (bounded + _ROUNDER).bitcast(i32), floor(y) == y
    product, square = constant(1, x.type), base
    for bit in range(5):
        product, square = select(count & 1 << bit != 0, product * square, product), square * square
    result = select(is_whole & (y > 0.0) & (y < 32.0), product, result)

    odd = is_whole & (floor(y * 0.5) != y * 0.5)
    result = select(odd & signbit(x), -result, result)
    undefined = isnan(x) | isnan(y) | ((x < 0.0) & (x > -math.inf) & ~is_whole)
    return select((y == 0.0) | (x == 1.0), 1.0, select(undefined, math.nan, result))


def sigmoid(x: Value) -> Value:
    small = exp_of_negative(-abs(x))
    return select(x < 0.0, small, 1.0) / (small + 1.0)


def tanh(x: Value) -> Value:
    excess = _moderate_expm1(minimum(abs(x), 10.0) * 2.0)
    return copysign(excess / (excess + 2.0), x)


def sinh(x: Value) -> Value:
    excess, root = _moderate_expm1(minimum(abs(x), 16.0)), exp(abs(x) * 0.5)
    moderate = (excess + excess / (excess + 1.0)) * 0.5
    return copysign(select(abs(x) < 16.0, moderate, root * 0.5 * root), x)


def cosh(x: Value) -> Value:
    root = exp(abs(x) * 0.5)  # exp(x) overflows sooner than cosh(x)
    half = root * 0.5 * root
    return half + 0.25 / half


def asinh(x: Value) -> Value:
    size = abs(x)
    return copysign(_log_of_doubled(size, size + size * size / (sqrt(size * size + 1.0) + 1.0)), x)


def acosh(x: Value) -> Value:
    return select(x < 1.0, math.nan, _log_of_doubled(x, x - 1.0 + sqrt((x - 1.0) * (x + 1.0))))


def _log_of_doubled(x: Value, excess: Value) -> Value:
    """log1p(excess), where the excess tends to 2 * x but overflows on the way."""
    huge = x > 2.0**24
    return log1p(select(huge, x, excess)) + select(huge, math.log(2), 0.0)


def atanh(x: Value) -> Value:
    size = abs(x)
    return copysign(select(size > 1.0, math.nan, log1p((size + size) / (1.0 - size)) * 0.5), x)


def erf(x: Value) -> Value:
    size = minimum(abs(x), 4.0)
    return copysign(_moderate_expm1(size * polynomial(size, _LOG_ERFC)), x)


def sin(x: Value) -> Value:
    return _sine(*_quarter_turns(x))


def cos(x: Value) -> Value:
    quarters, rest = _quarter_turns(x)
    return _sine(quarters + 1, rest)


def tan(x: Value) -> Value:
    quarters, rest = _quarter_turns(x)
    return _sine(quarters, rest) / _sine(quarters + 1, rest)


def _sine(quarters: Value, rest: Value) -> Value:
    sine, cosine = (
        polynomial(rest * rest, [(-1) ** k / math.factorial(2 * k + odd) for k in range(5)])
        for odd in (1, 0)
    )
    value = select(quarters & 1 == 0, rest * sine, cosine)
    return select(quarters & 2 == 0, value, -value)


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """n and a small r, where x = n * pi / 2 + r. Only n's two low bits are right."""
    shifted = fma(x, 2 / math.pi, _ROUNDER)
    reduced = x
    for part in (*_HALF_PI, _HALF_PI_LOW):
        reduced = reduced - (shifted - _ROUNDER) * part
    quarters, rest, large = variable(shifted.bitcast(i32)), variable(reduced), abs(x) > 8192.0
    with when(fold_lanes(maximum, large.cast(i32)) != 0):
        turn = _fraction_of_turn(abs(x))
        turn = select(x < 0.0, -turn, turn) + (1 << 61)
        fraction = ((turn >> 30).cast(i32) ^ i32.lowest).cast(f32) * (math.pi / 2**33)
        quarters.set(select(large, (turn >> 62).cast(i32), quarters))
        rest.set(select(large, select(abs(x) < math.inf, fraction, math.nan), rest))
    return quarters.get(), rest.get()


def _fraction_of_turn(x: Value) -> Value:
    """x / (2 pi) modulo 1, in 64-bit fixed point, from the bits of 1 / (2 pi) that matter."""
    bits = x.bitcast(u32)
    mantissa, first = bits & 0x7FFFFF | 0x800000, (bits >> 23) - (150 - 32)
    words = [constant(0, bits.type)] * 3
    for k in range(len(_TURNS_PER_RADIAN) - 2):
        pairs = zip(_TURNS_PER_RADIAN[k:], words, strict=False)
        words = [select(first >> 5 == k, word, other) for word, other in pairs]
    high, low = (words[k] << (first & 31) | words[k + 1] >> 32 - (first & 31) for k in (0, 1))
    return mantissa.cast(u64) * (high.cast(u64) << 32 | low.cast(u64))


def atan2(y: Value, x: Value) -> Value:
    steep = abs(y) > abs(x)
    low, high = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    ratio = select(low == high, select(low == 0.0, low, 1.0), low / high)
    angle = ratio * polynomial(ratio * ratio, _ATAN)
    angle = select(steep, math.pi / 2 - angle, angle)
    return copysign(select(signbit(x), math.pi - angle, angle), y)


def atan(x: Value) -> Value:
    return atan2(x, constant(1, x.type))


def asin(x: Value) -> Value:
    return atan2(x, sqrt((1.0 - x) * (1.0 + x)))


def acos(x: Value) -> Value:
    return atan2(sqrt((1.0 - x) * (1.0 + x)), x)
