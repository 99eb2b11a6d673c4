"""Arithmetic on shapes, where they hold symbolic sizes. It stays on the host, and pins nothing."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from devmem import ops
from devmem.errors import ShapeError
from devmem.memory.tensor import Tensor
from devmem.onnx.model import Node
from devmem.onnx.rule import HOST, Rule, SizeArray, Value, on_device
from devmem.onnx.tensors import Array, dtype_of
from devmem.spec import Dtype
from devmem_shaders.sizes import (
    ceil_divide,
    depends_on_data,
    larger,
    same,
    settled,
    smaller,
    varies,
)

MOST_SIZES = 64
_EXACT_IN_F32 = 1 << 24
_LARGEST_DENOMINATOR = 1 << 10
MOVING = {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
MOVING |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}


class Sizes(SizeArray):
    """Floats are whole numbers over a denominator, until they are rounded.

    While a `PartlyKnown` is followed, None stands for a number that only the device has.
    """

    def __init__(self, values: Array, dtype: Dtype, denominator: int = 1) -> None:
        self.values, self.dtype, self.denominator = values, dtype, denominator
        self.shape = values.shape

    def numbers(self) -> list[Any]:
        return [n / self.denominator if self.denominator > 1 else n for n in self.values.flat]

    def tensor(self) -> Tensor:
        parts = [
            ops.arange(n, n + 1) if varies(n) else on_device(np.array([n], np.int64))
            for n in self.values.flat
        ]
        whole = (ops.concat(parts) if len(parts) > 1 else parts[0]).reshape(self.shape)
        result = whole if self.dtype == whole.dtype else ops.cast(whole, self.dtype)
        return result / self.denominator if self.denominator > 1 else result


def array_of(
    numbers: Sequence[Any], shape: Sequence[int], dtype: Any = np.int64, denominator: int = 1
) -> Array | Sizes:
    """A plain array, if none of the numbers varies."""
    dtype, numbers = np.dtype(dtype), [*map(settled, numbers)]
    if not any(n is None or varies(n) for n in numbers):
        plain = [n / denominator for n in numbers] if denominator > 1 else numbers
        return np.array(plain).astype(dtype).reshape(shape)
    values = np.empty(len(numbers), object)
    for k, number in enumerate(numbers):  # given all at once, NumPy would pin them
        values[k] = number
    return Sizes(values.reshape(shape), dtype, denominator)


def fold_sizes(rule: Rule, node: Node, inputs: Sequence[Any]) -> list[Value] | None:
    """None if the device has to compute it."""
    given = [x for x in inputs if x is not None]
    small = (isinstance(x, Sizes | np.ndarray) and np.prod(x.shape) <= MOST_SIZES for x in given)
    if not any(isinstance(x, Sizes) for x in given) or not all(small):
        return None
    try:
        if node.name in MOVING:
            return _moved(rule, node, inputs)
        result = _computed(node, given)
    except (IndexError, ValueError) as error:
        raise ShapeError(f"It cannot take these sizes: {error}") from error
    return None if result is None or not _is_exact(result) else [result]


def read_for_comparison(node: Node, inputs: list[Any]) -> list[Any]:
    """For a condition that is read anyway. Reading the integers that it compares saves a launch."""
    integers = all(
        hasattr(x, "dtype") and x.dtype.kind == "i" and same(x.shape, ()) for x in inputs
    )
    if node.name not in _COMPARISONS or not integers:
        return inputs
    return [array_of([ops.item(x)], (), x.dtype) if isinstance(x, Tensor) else x for x in inputs]


def _moved(rule: Rule, node: Node, inputs: Sequence[Any]) -> list[Value] | None:
    """The rule moves the elements' numbers in their place."""
    count = len(inputs) if node.name == "Concat" else 1
    data, others = [_fractions(x) for x in inputs[:count]], inputs[count:]
    if None in data or any(isinstance(x, Sizes) for x in others):
        return None
    if node.name in ("Expand", "Tile") and np.prod(others[0]) > MOST_SIZES:
        return None
    numbers: list[Any] = []
    places, denominator = [], max(x.denominator for x in data if x)
    for x in filter(None, data):
        if denominator % x.denominator:
            return None
        places.append(np.arange(len(numbers), len(numbers) + x.values.size).reshape(x.shape))
        factor = denominator // x.denominator
        numbers += [n if factor == 1 else n * factor for n in x.values.flat]
    moved = rule.apply(node, [*places, *others], HOST)
    return [
        array_of([numbers[k] for k in np.ravel(x)], np.shape(x), inputs[0].dtype, denominator)
        for x in (moved if isinstance(moved, list) else [moved])
    ]


def _fractions(x: Array | Sizes) -> Sizes | None:
    if isinstance(x, Sizes):
        return x
    if x.dtype.kind != "f":
        return Sizes(x.astype(object), x.dtype)
    wide = x.astype(float)
    scaled = wide * _LARGEST_DENOMINATOR
    if not np.all((abs(wide) < _EXACT_IN_F32) & (scaled == np.round(scaled))):
        return None
    common = int(np.gcd.reduce(scaled.astype(int).ravel(), initial=_LARGEST_DENOMINATOR))
    whole = np.asarray(scaled.astype(int) // common)
    return Sizes(whole.astype(object), x.dtype, _LARGEST_DENOMINATOR // common)


def _is_exact(x: Array | Sizes) -> bool:
    """Whether its dtype holds it without wrapping or rounding. That becomes a condition."""
    if not isinstance(x, Sizes) or x.dtype in (np.int64, bool):
        return True
    if x.dtype.kind in "iu":
        low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    else:
        low, high = -_EXACT_IN_F32, _EXACT_IN_F32
    return x.dtype.itemsize >= 4 and all(low <= n <= high for n in x.values.flat)


def _truncated(a: int, b: int) -> int:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


def _is_positive(n: int) -> int:
    """1 or 0. A condition on data would trace the model again when a run first fails it."""
    return smaller(larger(n, 0), 1) if depends_on_data(n) else int(n > 0)


def _is_nonzero(n: int) -> int:
    return _is_positive(larger(n, -n)) if depends_on_data(n) else int(n != 0)


_OF_WHOLE_NUMBERS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda n: larger(n, -n),
    "Min": lambda *numbers: reduce(smaller, numbers),
    "Max": lambda *numbers: reduce(larger, numbers),
    "Where": lambda truth, a, b: b + truth * (a - b),
    "Not": lambda truth: 1 - truth,
    "And": smaller,
    "Or": larger,
    "Equal": lambda a, b: 1 - _is_nonzero(a - b),
    "Less": lambda a, b: _is_positive(b - a),
    "LessOrEqual": lambda a, b: _is_positive(b - a + 1),
    "Greater": lambda a, b: _is_positive(a - b),
    "GreaterOrEqual": lambda a, b: _is_positive(a - b + 1),
}
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMin": "Min", "ReduceMax": "Max"}


def _computed(node: Node, inputs: list[Any]) -> Array | Sizes | None:
    name, operands = node.name, [x for x in map(_fractions, inputs) if x]
    if len(operands) < len(inputs) or "broadcast" in node.attributes:
        return None
    a, b, dtype = operands[0], operands[-1], inputs[-1].dtype
    if name in ("Cast", "CastLike", "Floor", "Ceil"):
        if name == "Cast":
            code = node.attributes["to"]
            if code == TensorProto.BFLOAT16:
                return None
            dtype = np.dtype(float) if code == TensorProto.DOUBLE else dtype_of(code, "The result")
        return _rounded(a, name, dtype) if isinstance(inputs[0], Sizes) else None
    if dtype.kind == "f" and name in ("Mul", "Div") and not isinstance(inputs[1], Sizes):
        return _scaled(a, b, name, dtype)
    if any(x.denominator > 1 for x in operands):
        return None
    if (
        name in _REDUCTIONS
        and len(a.shape) == 1
        and not node.attributes.get("noop_with_empty_axes")
    ):
        total = reduce(_OF_WHOLE_NUMBERS[_REDUCTIONS[name]], a.values.flat)
        return array_of([total], (1,) * node.attributes.get("keepdims", 1), a.dtype)
    if name in ("Div", "Mod") and dtype.kind != "f" and not node.attributes.get("fmod"):
        return _each(_truncated if name == "Div" else operator.mod, operands, dtype)
    if name in _OF_WHOLE_NUMBERS:
        return _each(_OF_WHOLE_NUMBERS[name], operands, bool if name in _COMPARISONS else dtype)
    return None


def _each(
    function: Callable[..., Any], operands: list[Sizes], dtype: Any, denominator: int = 1
) -> Array | Sizes:
    arrays = np.broadcast_arrays(*(x.values for x in operands))
    elements = zip(*(x.flat for x in arrays), strict=True)
    numbers = [None if any(n is None for n in each) else function(*each) for each in elements]
    return array_of(numbers, arrays[0].shape, dtype, denominator)


def _rounded(x: Sizes, name: str, dtype: Dtype) -> Array | Sizes | None:
    if dtype.kind == "b":
        return _each(_is_nonzero, [x], dtype)
    if dtype.kind == "f" and name.startswith("Cast"):
        return (
            Sizes(x.values, dtype, x.denominator)
            if x.denominator == 1 or dtype == x.dtype
            else None
        )
    divide = {"Floor": operator.floordiv, "Ceil": ceil_divide}.get(name, _truncated)
    return _each(lambda n: n if x.denominator == 1 else divide(n, x.denominator), [x], dtype)


def _scaled(a: Sizes, b: Sizes, name: str, dtype: Dtype) -> Array | Sizes | None:
    """One rounded quotient of exact numbers never crosses a whole number, but a second step may."""
    if a.denominator & a.denominator - 1:
        return None
    if name == "Mul":
        return _each(operator.mul, [a, b], dtype, a.denominator * b.denominator)
    divisors = {*b.values.flat}
    if len(divisors) != 1 or min(divisors) <= 0:
        return None
    return _each(lambda n, _: n * b.denominator, [a, b], dtype, a.denominator * divisors.pop())
