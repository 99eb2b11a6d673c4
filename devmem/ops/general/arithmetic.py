"""Elementwise arithmetic, comparisons and logic, under NumPy's names."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from devmem.launch.expression import Expression
from devmem.memory.tensor import Tensor
from devmem.ops.checks import TensorLike, check_tensor
from devmem.ops.general.elementwise import Operand, alike, apply, evaluate
from devmem.spec import Dtype, host_array
from devmem_shaders.sizes import example, varies

F = TypeVar("F", bound=Callable[..., Tensor])
_BOOL = np.dtype(bool)
_CHEAP_POWERS: dict[float, str] = {2: "square", 3: "cube", -1: "reciprocal"}


def _named(function: F, name: str, doc: str) -> F:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc or f"Elementwise {name}."
    return function


def unary(
    name: str, kinds: str, doc: str = "", result: Dtype | None = None
) -> Callable[[TensorLike], Tensor]:
    options = {} if result is None else {"result": result}  # an eager call's key is then shorter
    return _named(lambda x: apply(name, kinds, x, **options), name, doc)


def _binary(name: str, kinds: str, doc: str = "") -> Callable[[Operand, Operand], Tensor]:
    return _named(lambda a, b: apply(name, kinds, a, b), name, doc)


def _comparison(name: str, kinds: str) -> Callable[[Operand, Operand], Tensor]:
    def compare(a: Operand, b: Operand) -> Tensor:
        # Rounded to the tensor's dtype, so that a half made from 0.1 equals 0.1.
        sides = [
            x.cast(x.dtype) if x.numbers and x.dtype == np.float16 else x
            for x in alike(name, kinds, (a, b))
        ]
        return evaluate(Expression.apply(name, sides, _BOOL))

    return _named(compare, name, "")


add = _binary("add", "iuf")
subtract = _binary("subtract", "iuf")
multiply = _binary("multiply", "iuf")
divide = _binary("divide", "f", "True division. Integers have floor_divide and truncate_divide.")
floor_divide = _binary("floor_divide", "iuf", "Rounds down. An integer divided by zero gives 0.")
truncate_divide = _binary("truncate_divide", "iu", "Rounds toward zero. Dividing by zero gives 0.")
remainder = _binary("remainder", "iuf", "Has the divisor's sign, as Python's % does.")
fmod = _binary("fmod", "iuf", "Has the dividend's sign, as C's % and fmod do.")
minimum = _binary("minimum", "iuf", "The smaller, or NaN if either is.")
maximum = _binary("maximum", "iuf", "The larger, or NaN if either is.")
arctan2 = _binary("arctan2", "f", "The angle of the point (b, a).")

negative = unary("negative", "iuf")
abs = unary("abs", "iuf")
sign = unary("sign", "iuf")
square = unary("square", "iuf")
reciprocal = unary("reciprocal", "f")
sqrt = unary("sqrt", "f")
rsqrt = unary("rsqrt", "f", "1 / sqrt(x).")
floor = unary("floor", "f")
ceil = unary("ceil", "f")
round = unary("round", "f", "The nearest whole number. Ties go to the even one.")
trunc = unary("trunc", "f")
exp = unary("exp", "f")
expm1 = unary("expm1", "f")
log = unary("log", "f")
log1p = unary("log1p", "f")
erf = unary("erf", "f")
sin = unary("sin", "f")
cos = unary("cos", "f")
tan = unary("tan", "f")
arcsin = unary("arcsin", "f")
arccos = unary("arccos", "f")
arctan = unary("arctan", "f")
sinh = unary("sinh", "f")
cosh = unary("cosh", "f")
tanh = unary("tanh", "f")
arcsinh = unary("arcsinh", "f")
arccosh = unary("arccosh", "f")
arctanh = unary("arctanh", "f")

isnan = unary("isnan", "f", result=_BOOL)
isinf = unary("isinf", "f", result=_BOOL)
isfinite = unary("isfinite", "f", result=_BOOL)
equal = _comparison("equal", "iufb")
not_equal = _comparison("not_equal", "iufb")
less = _comparison("less", "iuf")
less_equal = _comparison("less_equal", "iuf")
greater = _comparison("greater", "iuf")
greater_equal = _comparison("greater_equal", "iuf")

logical_and = _binary("logical_and", "b")
logical_or = _binary("logical_or", "b")
logical_xor = _binary("logical_xor", "b")
logical_not = unary("logical_not", "b")
bitwise_and = _binary("bitwise_and", "iub")
bitwise_or = _binary("bitwise_or", "iub")
bitwise_xor = _binary("bitwise_xor", "iub")
invert = unary("invert", "iub")
left_shift = _binary("left_shift", "iu", "A negative or too large count shifts every bit out.")
right_shift = _binary("right_shift", "iu", "A negative or too large count shifts every bit out.")


def power(a: Operand, b: Operand) -> Tensor:
    """As C's `pow`. For integers, a negative exponent gives the reciprocal rounded toward zero."""
    dtype = alike("power", "iuf", (a, b))[0].dtype
    cheap = _CHEAP_POWERS.get(b) if isinstance(b, int | float) and not varies(b) else None
    if cheap and (cheap != "reciprocal" or dtype.kind == "f"):
        return apply(cheap, "iuf", a)
    return apply("power", "iuf", a, b)


def clip(x: TensorLike, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """minimum(maximum(x, min), max). Either bound may be left out."""
    check_tensor("clip: x", x)
    if min is None:
        return apply("minimum", "iuf", x, x if max is None else max)
    return apply("maximum", "iuf", x, min) if max is None else apply("clip", "iuf", x, min, max)


def where(condition: TensorLike, a: Operand, b: Operand) -> Tensor:
    """a where the condition holds, else b. Two Python floats give float32, and two ints int64."""
    check_tensor("where: the condition", condition, dtypes=[_BOOL])
    mask: Any = condition
    if any(isinstance(x, Tensor | np.ndarray) for x in (a, b)):
        choices = alike("where", "iufb", (a, b))
    else:
        numbers: list[Any] = [a, b]
        dtype = host_array([*map(example, numbers)]).dtype
        choices = [Expression.number("where", x, dtype) for x in numbers]
    return evaluate(Expression.apply("where", [Expression.of(mask), *choices], choices[0].dtype))
