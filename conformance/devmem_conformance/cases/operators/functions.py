"""Elementwise operators: their values everywhere, broadcasting, and every dtype."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, Tensor, ops
from devmem_conformance import case, check
from devmem_conformance.cases._common import Array, sample

_SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.0,
    -2.0,
    2.5,
    3.0,
    -3.0,
    math.inf,
    -math.inf,
    math.nan,
]
_erf = np.vectorize(math.erf)


def _softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(x, 0))


def _truncate_divide(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b)


_REFERENCES: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _erf,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.where(x < 0, x * 0.01, x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "celu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: 1.05070102 * np.where(x > 0, x, 1.67326319 * np.expm1(x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "hard_sigmoid": lambda x: np.clip(x * 0.2 + 0.5, 0, 1),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "softplus": _softplus,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "mish": lambda x: x * np.tanh(_softplus(x)),
    "truncate_divide": _truncate_divide,
}
"""Where NumPy has no function of the same name."""


def _compare(
    device: Device, names: str, inputs: Iterable[Array], judge: Callable[..., None]
) -> None:
    """Row k of one program's result is function k's, so that a few fused kernels serve them all."""
    functions, arrays = names.split(), list(inputs)

    def by_row(row: Tensor, *operands: Tensor) -> Tensor:
        result: Tensor = getattr(ops, functions[0])(*operands)
        for k, name in enumerate(functions[1:], 1):
            result = ops.where(row == k, getattr(ops, name)(*operands), result)
        return result

    numbers = np.arange(len(functions), dtype=np.int32)[:, None]
    stacked = np.broadcast_arrays(numbers, *arrays)
    results = devmem.compile(by_row, *stacked, device=device)(*stacked).numpy()
    for name, result in zip(functions, results, strict=True):
        with np.errstate(all="ignore"):
            wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
            expected = (_REFERENCES.get(name) or getattr(np, name))(*wide)
            dtype = bool if expected.dtype == bool else arrays[0].dtype
            judge(result, expected.astype(dtype), name)


def _floats(rng: Generator) -> Array:
    """Special values, ordinary ones, and every magnitude."""
    magnitudes = rng.choice([-1, 1], 1500) * 10 ** rng.uniform(-30, 30, 1500)
    ordinary = rng.standard_normal(3000) * rng.choice([0.5, 3, 30], 3000)
    return np.concatenate([_SPECIAL, ordinary, magnitudes]).astype(np.float32)


def _pairs(first: Array, second: Array, special: Any) -> list[Array]:
    """Every pair of special values, followed by the given ones."""
    grids = np.meshgrid(*[np.array(special, first.dtype)] * 2)
    return [np.append(grid, rest) for grid, rest in zip(grids, (first, second), strict=True)]


@case(
    names={
        "activations": "relu leaky_relu sigmoid hard_sigmoid silu hard_swish gelu tanh erf",
        "exponential": "exp expm1 log log1p elu selu celu softplus softsign mish",
        "circular": "sin cos tan arcsin arccos arctan",
        "hyperbolic": "sinh cosh arcsinh arccosh arctanh sqrt rsqrt reciprocal square",
    },
    quick="first",
)
def functions_are_accurate(device: Device, rng: Generator, names: str) -> None:
    _compare(device, names, [_floats(rng)], check.close)


@case(
    names={
        "rounding": "floor ceil round trunc abs sign negative",
        "classes": "isnan isinf isfinite",
    }
)
def functions_are_exact(device: Device, rng: Generator, names: str) -> None:
    _compare(device, names, [_floats(rng)], check.exact)


@case(
    names={
        "arithmetic": "add subtract multiply minimum maximum fmod remainder",
        "comparisons": "equal not_equal less less_equal greater greater_equal",
    },
    quick="first",
)
def float_pairs_are_exact(device: Device, rng: Generator, names: str) -> None:
    a, b = _floats(rng), rng.permutation(_floats(rng))
    normal = ~(np.abs(a.astype(np.float64) * b) < 1e-37)  # devices may flush denormals to zero
    _compare(device, names, _pairs(a[normal], b[normal], _SPECIAL), check.exact)


@case()
def float_pairs_are_accurate(device: Device, rng: Generator) -> None:
    a, b = (sample(rng, [4000]) * 8 for _ in range(2))
    b[:1000] = np.round(b[:1000])
    _compare(device, "divide power arctan2 floor_divide", _pairs(a, b, _SPECIAL), check.close)


@case(dtype=["int32", "uint8", "int64"])
def integer_pairs_are_exact(device: Device, rng: Generator, dtype: str) -> None:
    limits = np.iinfo(dtype)
    special = [0, 1, 2, 7, limits.max, *([-1, -7, limits.min + 1] if limits.min else [])]
    a, b = (
        sample(rng, [300], dtype),
        sample(rng, [300], dtype) >> rng.integers(0, limits.bits, 300, dtype),
    )
    names = "floor_divide remainder fmod truncate_divide bitwise_xor left_shift right_shift minimum"
    _compare(device, names, _pairs(a, b, special), check.exact)


@case()
def whole_powers_are_exact(device: Device) -> None:
    bases, exponents = np.mgrid[-5:6, 0:11].astype(np.int32)
    check.exact(device.tensor(bases) ** exponents, bases**exponents)
    check.exact(
        device.tensor(bases) ** (-1 - exponents), bases ** (1 + exponents) * (abs(bases) == 1)
    )
    floats = device.tensor(bases, "float32") ** exponents.astype(np.float32)
    check.exact(floats, (bases**exponents).astype(np.float32))


@case(quick=True)
def empty_and_scalar_operands_broadcast(device: Device, rng: Generator) -> None:
    shapes = [((3, 1, 37), (5, 1)), ((2, 1, 4101), (3, 1)), ((0, 1, 5), (3, 1)), ((), ())]
    for first, second in shapes:
        a, b = sample(rng, first), sample(rng, second)
        check.exact(device.tensor(a) - device.tensor(b), a - b, f"{first} - {second}")


@case()
def python_operators_mean_what_numpy_means(device: Device, rng: Generator) -> None:
    def formula(a: Any, b: Any) -> Any:
        mask = ((a > b) & ~(b >= 3)) | ((a == 4) ^ (a != b))
        where = ops.where if isinstance(a, Tensor) else np.where
        return where(mask, 7 - abs(-a) // 3, (a % 5 << 2) ** 2 >> 1)

    a, b = rng.integers(-9, 9, (2, 99), np.int32)
    check.exact(devmem.compile(formula, a, b, device=device)(a, b), formula(a, b))


@case()
def clip_and_prelu_take_tensors(device: Device, rng: Generator) -> None:
    x, slopes, high = sample(rng, (2, 5, 9)), sample(rng, (5, 1)), np.array(0.75, np.float32)
    x[0, 0, 0] = np.nan
    program = devmem.compile(
        lambda x: ops.clip(ops.leaky_relu(x, slopes), -0.5, high), x, device=device
    )
    check.exact(program(x), np.clip(np.where(x < 0, x * slopes, x), -0.5, high))


@case(dtype=["float32", "uint8"], quick="first")
def transposes_move_every_element(device: Device, rng: Generator, dtype: str) -> None:
    for shape in [(2, 37, 19), (3, 50, 3), (2, 3, 41)]:
        x = sample(rng, shape, dtype)
        check.exact(ops.transpose(device.tensor(x), (0, 2, 1)), x.transpose(0, 2, 1), str(shape))


@case()
def a_square_is_not_transposed_over_itself(device: Device, rng: Generator) -> None:
    x = sample(rng, (2, 37, 37))
    program = devmem.compile(lambda x: ops.transpose(-x, (0, 2, 1)), x, device=device)
    check.exact(program(x), -x.transpose(0, 2, 1))


@case()
def eight_axes_in_any_layout(device: Device, rng: Generator) -> None:
    a, b, c = sample(rng, (2, 3) * 4), sample(rng, (3, 2) * 4), sample(rng, (1, 3) * 4)
    program = devmem.compile(
        lambda a, b: operator.sub(a, ops.transpose(b)) * c, a, b, device=device
    )
    check.exact(program(a, b), (a - b.T) * c)
