"""Applies many expressions to pairs of numbers in one build, and compares each with its meaning."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike

import devmem
import devmem_shaders as kl
from devmem import Device
from devmem_conformance.cases._common import Array, sample

Expression: TypeAlias = Callable[[Any, Any], Any]


@devmem.kernel
def _apply_all(
    out: kl.Buffer, a: kl.Buffer, b: kl.Buffer, expressions: tuple[Expression, ...], lanes: int
) -> None:
    i = kl.index() * lanes
    x, y = a.load(i, lanes), b.load(i, lanes)
    for row, expression in enumerate(expressions):
        out[row, i] = expression(x, y).cast(out.value_type)


def evaluate(
    device: Device,
    expressions: Mapping[str, Expression],
    a: Array,
    b: Array,
    dtype: DTypeLike,
    lanes: int = 1,
) -> dict[str, Array]:
    """Each expression of a and b, cast to `dtype`. The length must be a multiple of `lanes`."""
    out = device.empty((len(expressions), a.size), dtype)
    operands = device.tensor(a), device.tensor(b)
    _apply_all(out, *operands, tuple(expressions.values()), lanes, grid=a.size // lanes)
    return dict(zip(expressions, out.numpy(), strict=True))


def all_pairs(values: Array) -> tuple[Array, Array]:
    return np.repeat(values, values.size), np.tile(values, values.size)


def telling_integers(rng: Generator, dtype: DTypeLike, count: int = 64) -> Array:
    """The ends of the type and of narrower ones, shift counts around its width, and random ones."""
    bits = 8 * np.dtype(dtype).itemsize
    powers = [1 << k for k in (7, 8, 15, 16, 24, 31, 32, 63) if k < bits]
    small = [0, 1, 2, 3, 7, bits - 1, bits, bits + 1, -1, -2, -3, -7]
    chosen = [*small, *(n + k for n in powers for k in (-1, 0, 1)), *(-n for n in powers)]
    wrapped = np.array([n % (1 << 64) for n in chosen], np.uint64).astype(dtype)
    drawn = sample(rng, count - len(chosen), dtype)
    return np.concatenate([wrapped, drawn >> rng.integers(0, bits // 2, drawn.size).astype(dtype)])
