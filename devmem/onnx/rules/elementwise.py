"""Arithmetic, logic, activations and casts."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from devmem import ops
from devmem.errors import InvalidModel
from devmem.onnx.rule import Data, Value, on_device, require, rule
from devmem.onnx.tensors import Array, dtype_of
from devmem.spec import Dtype
from devmem.tensor import Tensor

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": ops.abs,
    "Acos": ops.arccos,
    "Acosh": ops.arccosh,
    "Asin": ops.arcsin,
    "Asinh": ops.arcsinh,
    "Atan": ops.arctan,
    "Atanh": ops.arctanh,
    "BitwiseNot": ops.invert,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "HardSwish": ops.hard_swish,
    "IsNaN": ops.isnan,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Mish": ops.mish,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Round": ops.round,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Softplus": ops.softplus,
    "Softsign": ops.softsign,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
}
_CHAINED: dict[str, Callable[[Any, Any], Tensor]] = {
    "Add": ops.add,
    "And": ops.logical_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Max": ops.maximum,
    "Min": ops.minimum,
    "Mul": ops.multiply,
    "Or": ops.logical_or,
    "PRelu": ops.leaky_relu,
    "Sub": ops.subtract,
    "Sum": ops.add,
    "Xor": ops.logical_xor,
}


def operands(*values: Value) -> list[Any]:
    """Tensors, but numbers for constant scalars: those need no binding and no load."""
    # The one that stays a tensor gives the result its dtype and its rank.
    widest = max(values, key=lambda x: (len(x.shape), not _is_scalar(x)))
    return [x.item() if x is not widest and _is_scalar(x) else on_device(x) for x in values]


def _is_scalar(value: Value) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.size == 1


def _unary(function: Callable[[Tensor], Tensor], x: Data) -> Tensor:
    return function(x)


def _chained(function: Callable[[Any, Any], Tensor], *values: Value) -> Value:
    return reduce(lambda a, b: function(*operands(a, b)), values)


for _name, _function in _UNARY.items():
    rule(_name)(partial(_unary, _function))
for _name, _binary in _CHAINED.items():
    rule(_name)(partial(_chained, _binary))


@rule("Mean")
def mean(*values: Value) -> Tensor:
    return on_device(_chained(ops.add, *values)) / len(values)


@rule("Div")
def divide(a: Value, b: Value) -> Tensor:
    return (ops.divide if a.dtype.kind == "f" else ops.truncate_divide)(*operands(a, b))


@rule("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Tensor:
    return (ops.fmod if fmod else ops.remainder)(*operands(a, b))


@rule("Pow")
def power(base: Value, exponent: Value) -> Tensor:
    """Mixed types are computed in the wider kind, and the result has the base's."""
    floats = "f" in (base.dtype.kind, exponent.dtype.kind)
    common = base.dtype if base.dtype == exponent.dtype else np.dtype("f4" if floats else "i8")
    a, b = (cast_to(x, common) if isinstance(x, Tensor) else x for x in operands(base, exponent))
    return cast_to(ops.power(a, b), base.dtype)


@rule("BitShift")
def shift(a: Value, b: Value, *, direction: str) -> Tensor:
    if direction not in ("LEFT", "RIGHT"):
        raise InvalidModel(f"direction cannot be {direction!r}.")
    return (ops.left_shift if direction == "LEFT" else ops.right_shift)(*operands(a, b))


@rule("Where")
def where(condition: Data, a: Value, b: Value) -> Tensor:
    return ops.where(condition, *operands(a, b))


@rule("Clip")
def clip(x: Data, min: Value | float | None = None, max: Value | float | None = None) -> Tensor:
    low, high = (
        bound if bound is None or isinstance(bound, float) else operands(x, bound)[1]
        for bound in (min, max)
    )
    return ops.clip(x, low, high)


@rule("IsInf")
def is_infinite(x: Data, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    below = ops.equal(x, -np.inf if detect_negative else np.nan)
    return ops.logical_or(below, ops.equal(x, np.inf if detect_positive else np.nan))


@rule("LeakyRelu")
def leaky_relu(x: Data, *, alpha: float = 0.01) -> Tensor:
    return ops.leaky_relu(x, alpha)


@rule("Elu")
def elu(x: Data, *, alpha: float = 1.0) -> Tensor:
    return ops.elu(x, alpha)


@rule("Celu")
def celu(x: Data, *, alpha: float = 1.0) -> Tensor:
    return ops.celu(x, alpha)


@rule("Selu")
def selu(x: Data, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return ops.selu(x, alpha, gamma)


@rule("HardSigmoid")
def hard_sigmoid(x: Data, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.hard_sigmoid(x, alpha, beta)


@rule("Gelu")
def gelu(x: Data, *, approximate: str = "none") -> Tensor:
    return ops.gelu(x, approximate)


@rule("ThresholdedRelu")
def thresholded_relu(x: Data, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


@rule("Shrink")
def shrink(x: Data, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    require(x.dtype.kind == "f", "Shrink of integers")
    return ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0))


def cast_to(x: Tensor, dtype: DTypeLike) -> Tensor:
    return x if x.dtype == dtype else ops.cast(x, dtype)


@rule("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only 8-bit floats, which are refused."""
    return _converted(x, dtype_of(to, "The result"))


@rule("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _converted(x, like.dtype)


def _converted(x: Value, dtype: Dtype) -> Value:
    # Fused operators hand on f32, so a cast from f16 to f16 still has to round.
    return x if x.dtype == dtype != np.float16 else ops.cast(on_device(x), dtype)
