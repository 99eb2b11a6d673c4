"""Integer operations wrap, and are defined for every operand, exactly as in NumPy."""

import operator

import numpy as np
from numpy.random import Generator

import devmem_shaders as kl
from devmem import Device
from devmem_conformance import case, check
from devmem_conformance.cases.kernels._pairs import (
    Expression,
    all_pairs,
    evaluate,
    telling_integers,
)
from devmem_shaders.types import ELEMENT_TYPES

# These are written alike for traced values and for arrays.
_SHARED: dict[str, Expression] = {
    "a + b": operator.add,
    "a - b": operator.sub,
    "a * b": operator.mul,
    "a // b": operator.floordiv,
    "a % b": operator.mod,
    "a << b": operator.lshift,
    "a >> b": operator.rshift,
    "a & b": operator.and_,
    "a | b": operator.or_,
    "a ^ b": operator.xor,
    "a < b": operator.lt,
    "a >= b": operator.ge,
    "a == b": operator.eq,
    "-a": lambda a, b: -a,
    "~a": lambda a, b: ~a,
    "abs(a)": lambda a, b: abs(a),
    "a // 8": lambda a, b: a // 8,
    "a % 8": lambda a, b: a % 8,
    "a % 7": lambda a, b: a % 7,
    "a << 3": lambda a, b: a << 3,
    "a >> 5": lambda a, b: a >> 5,
    "a >> 100": lambda a, b: a >> 100,
    "(a - 3) * 101": lambda a, b: (a - 3) * 101,
    # Compilers that take overflow for impossible get these wrong.
    "a + 1 > a": lambda a, b: a + 1 > a,
    "a * 2 >> 1": lambda a, b: a * 2 >> 1,
    "abs(a) < 0": lambda a, b: abs(a) < 0,
    "(a < b) ^ ~(a != 1)": lambda a, b: (a < b) ^ ~(a != 1),
}
_PAIRED: dict[str, tuple[Expression, Expression]] = {
    "minimum": (kl.minimum, np.minimum),
    "maximum": (kl.maximum, np.maximum),
    "select": (lambda a, b: kl.select(a > b, a, 5), lambda a, b: np.where(a > b, a, 5)),
}
_INTEGERS = {dtype: element for dtype, element in ELEMENT_TYPES.items() if element.is_integer}


@case(
    quick="first",
    form=[
        ("int32", 4),
        ("int32", 1),
        ("uint32", 1),
        ("int8", 4),
        ("uint8", 1),
        ("int16", 1),
        ("uint16", 4),
        ("int64", 2),
        ("uint64", 1),
    ],
)
def arithmetic(device: Device, rng: Generator, form: tuple[str, int]) -> None:
    dtype, lanes = form
    a, b = all_pairs(telling_integers(rng, dtype))
    table = {name: (both, both) for name, both in _SHARED.items()} | _PAIRED
    results = evaluate(device, {name: pair[0] for name, pair in table.items()}, a, b, dtype, lanes)
    for name, (_, meaning) in table.items():
        with np.errstate(all="ignore"):
            check.exact(results[name], meaning(a, b).astype(dtype), name)


def _converter(source: kl.Type, target: kl.Type) -> Expression:
    return lambda a, _: a.cast(source).cast(target)


@case()
def casts_wrap(device: Device, rng: Generator) -> None:
    a = telling_integers(rng, "int64", 256)
    types = _INTEGERS | {np.dtype(bool): kl.boolean}
    routes = {f"{x} to {y}": (x, y) for x in _INTEGERS for y in types}
    casts = {name: _converter(types[x], types[y]) for name, (x, y) in routes.items()}
    for name, result in evaluate(device, casts, a, a, "int64").items():
        source, target = routes[name]
        check.exact(result, a.astype(source).astype(target).astype("int64"), name)


@case()
def casts_to_float_round_to_even(device: Device, rng: Generator) -> None:
    ties = [(2**24 + odd << shift) + nudge for odd in (1, 3) for shift in (0, 6, 7, 20, 38)
            for nudge in (-1, 0, 1)]  # fmt: skip
    a = np.concatenate([telling_integers(rng, "int64", 256), ties, np.negative(ties)])
    casts = {str(dtype): _converter(element, kl.f32) for dtype, element in _INTEGERS.items()}
    for name, result in evaluate(device, casts, a, a, "float32").items():
        check.exact(result, a.astype(name).astype("float32"), f"{name} as float32")
