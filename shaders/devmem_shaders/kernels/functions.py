"""The meaning of each elementwise operator, for one vector of each operand."""

import math
import operator
from collections.abc import Callable

import devmem_shaders as kl
from devmem_shaders import Value


def _truncate(x: Value) -> Value:
    return kl.copysign(kl.floor(abs(x)), x)


def _sign(x: Value) -> Value:
    positive = kl.select(x > 0, 1, x)
    return positive if x.type.kind == "u" else kl.select(x < 0, -1, positive)


def _float_fmod(a: Value, b: Value) -> Value:
    """Exact, by long division of the mantissas, eight bits at a time."""

    def parts(x: Value) -> tuple[Value, Value]:
        bits = abs(x).bitcast(kl.i32)
        exponent = kl.maximum(bits >> 23, 1)
        return (bits - (exponent - 1 << 23)).cast(kl.u32), exponent

    (dividend, high), (divisor, low) = parts(a), parts(b)
    rest, left = kl.variable(dividend % divisor), kl.variable(high - low)
    for _ in kl.loop(32):
        kl.break_if(kl.fold_lanes(kl.maximum, left.get()) <= 0)
        rest.set((rest << kl.clamp(left, 0, 8).cast(kl.u32)) % divisor)
        left -= 8
    result = kl.copysign(rest.cast(kl.f32) * 2.0**-23 * kl.power_of_two(low - 127), a)
    defined = (abs(a) < math.inf) & (abs(b) > 0.0)
    return kl.select(defined, kl.select(abs(a) < abs(b), a, result), math.nan)


def round_to_bfloat16(x: Value) -> Value:
    """The nearest f32 whose low 16 bits are zero. Ties go to even."""
    bits = x.bitcast(kl.u32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16
    return kl.select(abs(x) < math.inf, rounded.bitcast(kl.f32), x)


def _differ_in_sign(rest: Value, b: Value) -> Value:
    return (rest != 0) & ((rest < 0) != (b < 0))


def _fmod(a: Value, b: Value) -> Value:
    if a.type.kind == "f":
        return _float_fmod(a, b)
    return a % b - kl.select(_differ_in_sign(a % b, a), b, 0)


def _remainder(a: Value, b: Value) -> Value:
    if a.type.kind != "f":
        return a % b
    rest = _float_fmod(a, b)
    return kl.copysign(kl.select(_differ_in_sign(rest, b), rest + b, rest), b)


def _floor_divide(a: Value, b: Value) -> Value:
    if a.type.kind != "f":
        return a // b
    rest = _float_fmod(a, b)
    quotient = kl.round((a - rest) / b) - _differ_in_sign(rest, b).cast(kl.f32)
    return kl.select(b == 0.0, a / b, quotient)


def _truncate_divide(a: Value, b: Value) -> Value:
    return a // b + _differ_in_sign(a % b, a).cast(a.type)


def _power(x: Value, y: Value) -> Value:
    """For integers, a negative exponent gives the reciprocal rounded toward zero."""
    if x.type.kind == "f":
        return kl.power(x, y)
    product, square = kl.variable(1, x.type), kl.variable(x)
    left = kl.variable(kl.select(y < 0, y & 1, y))
    for _ in kl.loop(y.type.bits):
        kl.break_if(kl.fold_lanes(operator.or_, left.get()) == 0)
        product *= kl.select(left & 1 == 0, 1, square)
        square *= square
        left >>= 1
    return kl.select((y < 0) & (abs(x) != 1), 0, product)


def _relu(x: Value) -> Value:
    return kl.maximum(x, 0)


def _softplus(x: Value) -> Value:
    return _relu(x) + kl.log1p(kl.exp_of_negative(-abs(x)))


def _hard_sigmoid(x: Value, alpha: kl.Number, beta: kl.Number) -> Value:
    return kl.clamp(kl.fma(x, alpha, beta), 0.0, 1.0)


def _gelu_tanh(x: Value) -> Value:
    scale = 2 * math.sqrt(2 / math.pi)
    return x * kl.sigmoid(x * kl.fma(x * x, 0.044715 * scale, scale))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": _floor_divide,
    "truncate_divide": _truncate_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "power": _power,
    "minimum": kl.minimum,
    "maximum": kl.maximum,
    "clip": kl.clamp,
    "where": kl.select,
    "negative": operator.neg,
    "abs": abs,
    "sign": _sign,
    "square": lambda x: x * x,
    "cube": lambda x: x * x * x,
    "reciprocal": lambda x: 1.0 / x,
    "sqrt": kl.sqrt,
    "rsqrt": lambda x: 1.0 / kl.sqrt(x),
    "floor": kl.floor,
    "ceil": kl.ceil,
    "round": kl.round,
    "trunc": _truncate,
    "exp": kl.exp,
    "expm1": kl.expm1,
    "log": kl.log,
    "log1p": kl.log1p,
    "erf": kl.erf,
    "sin": kl.sin,
    "cos": kl.cos,
    "tan": kl.tan,
    "arcsin": kl.asin,
    "arccos": kl.acos,
    "arctan": kl.atan,
    "arctan2": kl.atan2,
    "sinh": kl.sinh,
    "cosh": kl.cosh,
    "tanh": kl.tanh,
    "arcsinh": kl.asinh,
    "arccosh": kl.acosh,
    "arctanh": kl.atanh,
    "isnan": kl.isnan,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "relu": _relu,
    "leaky_relu": lambda x, slope: kl.select(x < 0, x * slope, x),
    "elu": lambda x, alpha: kl.select(x > 0.0, x, alpha * kl.expm1(kl.minimum(x, 0.0))),
    "selu": lambda x, alpha, gamma: gamma * FUNCTIONS["elu"](x, alpha),
    "celu": lambda x, alpha: kl.select(x > 0.0, x, alpha * kl.expm1(x / alpha)),
    "sigmoid": kl.sigmoid,
    "hard_sigmoid": _hard_sigmoid,
    "silu": lambda x: x * kl.sigmoid(x),
    "hard_swish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "gelu": lambda x: x * kl.fma(kl.erf(x * math.sqrt(0.5)), 0.5, 0.5),
    "gelu_tanh": _gelu_tanh,
    "softplus": _softplus,
    "softsign": lambda x: x / (abs(x) + 1.0),
    "mish": lambda x: x * kl.tanh(_softplus(x)),
}
