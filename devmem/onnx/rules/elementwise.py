"""Arithmetic, logic, activations and casts."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from devmem import ops
from devmem.errors import InvalidModel
from devmem.launch.expression import Expression
from devmem.memory.tensor import Tensor
from devmem.onnx import arrays
from devmem.onnx.rule import DEVICE, HOST, Data, Library, Value, on_device, rule
from devmem.onnx.tensors import Array, dtype_of
from devmem.ops.general.elementwise import cast_to as cast_to
from devmem.ops.general.elementwise import evaluate
from devmem.spec import Dtype
from devmem_shaders.kernels.functions import round_to_bfloat16

_UNARY = {
    "Abs": "abs",
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "BitwiseNot": "invert",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "HardSwish": "hard_swish",
    "IsNaN": "isnan",
    "Log": "log",
    "Log1p": "log1p",
    "Mish": "mish",
    "Neg": "negative",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Relu": "relu",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Softplus": "softplus",
    "Softsign": "softsign",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_CHAINED = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Or": "logical_or",
    "PRelu": "leaky_relu",
    "Sub": "subtract",
    "Xor": "logical_xor",
}


def operands(lib: Library, *values: Value) -> list[Any]:
    """Tensors, but numbers for constant scalars: those need no binding and no load."""
    if lib is HOST:
        return list(values)
    # The one that stays a tensor gives the result its dtype and its rank.
    widest = max(values, key=lambda x: (len(x.shape), not _is_scalar(x)))
    return [x.item() if x is not widest and _is_scalar(x) else on_device(x) for x in values]


def _is_scalar(value: Value) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.size == 1


def _unary(name: str, x: Data, *, lib: Library) -> Any:
    return getattr(lib, name)(x)


def _chained(name: str, *values: Value, lib: Library) -> Value:
    return reduce(lambda a, b: getattr(lib, name)(*operands(lib, a, b)), values)


for _name, _function in _UNARY.items():
    rule(_name)(partial(_unary, _function))
for _name, _function in _CHAINED.items():
    rule(_name)(partial(_chained, _function))


def _sum_in_f32(values: Sequence[Value]) -> Tensor:
    wide = (x if x.dtype == np.float32 else ops.cast(on_device(x), "float32") for x in values)
    return on_device(_chained("add", *wide, lib=DEVICE))


@rule("Sum")
def total(*values: Value) -> Tensor:
    return cast_to(_sum_in_f32(values), values[0].dtype)


@rule("Mean")
def mean(*values: Value) -> Tensor:
    return cast_to(_sum_in_f32(values) / len(values), values[0].dtype)


@rule("Div")
def divide(a: Value, b: Value, *, lib: Library) -> Tensor:
    return (lib.divide if a.dtype.kind == "f" else lib.truncate_divide)(*operands(lib, a, b))


@rule("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0, lib: Library) -> Tensor:
    return (lib.fmod if fmod else lib.remainder)(*operands(lib, a, b))


@rule("Pow")
def power(base: Value, exponent: Value, *, lib: Library) -> Tensor:
    if _is_scalar(exponent):
        with np.errstate(all="ignore"):
            alike = arrays.cast(exponent, base.dtype)
        is_double = exponent.dtype == np.float64  # which no device holds
        if alike.item() == exponent.item() or (is_double and base.dtype == np.float32):
            exponent = alike
    if base.dtype == exponent.dtype or lib is HOST:
        return lib.power(*operands(lib, base, exponent))
    return lib.mixed_power(on_device(base), on_device(exponent))


@rule("BitShift")
def shift(a: Value, b: Value, *, direction: str) -> Tensor:
    if direction not in ("LEFT", "RIGHT"):
        raise InvalidModel(f"direction cannot be {direction!r}.")
    return (ops.left_shift if direction == "LEFT" else ops.right_shift)(*operands(DEVICE, a, b))


@rule("Where")
def where(condition: Data, a: Value, b: Value, *, lib: Library) -> Tensor:
    return lib.where(condition, *operands(lib, a, b))


def _clip(
    narrowest: DTypeLike,
    x: Data,
    min: Value | float | None = None,
    max: Value | float | None = None,
    *,
    lib: Library,
) -> Tensor:
    """A missing bound is the last finite value of x's dtype, or of a wider `narrowest`."""
    if x.dtype.kind == "f":
        end = float(np.finfo(np.promote_types(x.dtype, narrowest)).max)
        min, max = -end if min is None else min, end if max is None else max
    low, high = (
        bound if bound is None or isinstance(bound, float) else operands(lib, x, bound)[1]
        for bound in (min, max)
    )
    return lib.clip(x, low, high)


rule("Clip", until=11)(partial(_clip, "float32"))
rule("Clip")(partial(_clip, "float16"))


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


@rule("Erf")
def erf(x: Data) -> Tensor:
    return cast_to(ops.erf(as_float(x)), x.dtype)


@rule("Gelu")
def gelu(x: Data, *, approximate: str = "none") -> Tensor:
    return ops.gelu(x, approximate)


@rule("ThresholdedRelu")
def thresholded_relu(x: Data, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


@rule("Shrink")
def shrink(x: Data, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = as_float(x)
    y = ops.where(real < -lambd, real + bias, ops.where(real > lambd, real - bias, 0))
    return cast_to(y, x.dtype)


def as_float(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else ops.cast(x, "float32")


@rule("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up", lib: Library) -> Value:
    """`saturate` and `round_mode` concern only 8-bit floats, which are refused."""
    if to == TensorProto.BFLOAT16:
        return _in_bfloat16(_converted(x, np.dtype("float32"), lib), lib)
    in_doubles = lib is HOST and to == TensorProto.DOUBLE
    return _converted(x, np.dtype(float) if in_doubles else dtype_of(to, "The result"), lib)


def _in_bfloat16(x: Value, lib: Library) -> Value:
    """Rounded to bf16, but held in f32."""
    if lib is HOST:
        narrow = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
        return np.asarray(x).astype(narrow).astype(np.float32)
    return evaluate(Expression.of(on_device(x)).then(round_to_bfloat16))


@rule("CastLike")
def cast_like(
    x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up", lib: Library
) -> Value:
    return _converted(x, like.dtype, lib)


def _converted(x: Value, dtype: Dtype, lib: Library) -> Value:
    # Fused operators hand on f32, so a cast from f16 to f16 still has to round.
    return x if x.dtype == dtype != np.float16 else lib.cast(*operands(lib, x), dtype)
