"""Seeded random numbers. A seed gives the same ones on every run, and the same bits everywhere."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

import devmem_shaders as kl
from devmem.errors import InvalidArgument, ShapeError
from devmem.launch.assignment import sweep_of
from devmem.launch.expression import Expression
from devmem.launch.operator import composite, operator
from devmem.launch.primitives import empty, launch
from devmem.memory.device import Device
from devmem.memory.tensor import Tensor
from devmem.ops.checks import FLOATS, INTEGERS, check_tensor, dtype_among, integer, real
from devmem.ops.general.elementwise import cast, evaluate
from devmem.ops.general.ranges import device_for
from devmem.ops.general.reductions import cumsum, max
from devmem.spec import Dtype, Shape, checked_dtype, checked_shape
from devmem_shaders.kernels import random as kernels

Seed: TypeAlias = int | Tensor
"""64 bits. A tensor of one integer lets each call of a program bring its own."""
_F32 = np.dtype("float32")
_FULL_WEIGHT = 2.0**31


def random_bits(
    shape: int | Sequence[int], seed: Seed = 0, *, device: Device | str | None = None
) -> Tensor:
    """uint32. Element k is the first word of Threefry-2x32-20 of the counter (k, 0)."""
    key, result = _key("random_bits", seed, device), Expression.result(np.dtype("uint32"))
    return draw(key, checked_shape(shape), kernels.bits, result)


def random_uniform(
    shape: int | Sequence[int],
    seed: Seed = 0,
    *,
    low: float = 0.0,
    high: float = 1.0,
    dtype: DTypeLike = "float32",
    device: Device | str | None = None,
) -> Tensor:
    """Floats from `low` up to, but without, `high`."""
    name = "random_uniform"
    dtype = dtype_among(f"{name}: dtype", dtype, FLOATS)
    low, high = real(f"{name}: low", low), real(f"{name}: high", high)
    if not -(largest := float(np.finfo(dtype).max)) <= low <= high <= largest:
        raise InvalidArgument(f"{name}: {low} to {high} is not a range of finite {dtype} values.")
    ends = np.array([low, high], dtype)
    # Rounding could reach the upper end.
    epilogue = Expression.result(dtype).then(_between, low, high, float(np.nextafter(*ends[::-1])))
    return draw(_key(name, seed, device), checked_shape(shape), kernels.uniform, epilogue)


def _between(share: kl.Value, low: kl.Value, high: kl.Value, last: kl.Value) -> kl.Value:
    return kl.minimum(kl.maximum(kl.fma(share, high, (1.0 - share) * low), low), last)


def random_normal(
    shape: int | Sequence[int],
    seed: Seed = 0,
    *,
    mean: float = 0.0,
    scale: float = 1.0,
    dtype: DTypeLike = "float32",
    device: Device | str | None = None,
) -> Tensor:
    """Normally distributed floats, whose standard deviation is `scale`."""
    name = "random_normal"
    result = Expression.result(dtype_among(f"{name}: dtype", dtype, FLOATS))
    epilogue = result.then(kl.fma, real(f"{name}: scale", scale), real(f"{name}: mean", mean))
    return draw(_key(name, seed, device), checked_shape(shape), kernels.normal, epilogue)


def bernoulli(p: Tensor, seed: Seed = 0, *, dtype: DTypeLike = "bool") -> Tensor:
    """1 with the probability that each element of p gives, and otherwise 0."""
    check_tensor("bernoulli: p", p, dtypes=FLOATS)
    return _bernoulli(p, _key("bernoulli", seed, getattr(p, "device", None)), checked_dtype(dtype))


@composite
def _bernoulli(p: Tensor, key: Tensor, dtype: Dtype) -> Tensor:
    shares = draw(key, p.shape, kernels.uniform, Expression.result(_F32))
    return evaluate(Expression.of(shares).then("less", p).cast(dtype))


def multinomial(
    logits: Tensor, samples: int = 1, seed: Seed = 0, *, dtype: DTypeLike = "int32"
) -> Tensor:
    """For each row of logits (N, classes), so many classes with the softmax's probabilities."""
    name = "multinomial"
    check_tensor(f"{name}: logits", logits, rank=2, dtypes=FLOATS)
    if logits.shape[1] < 1:
        raise ShapeError(f"{name}: logits of shape {logits.shape} have no classes.")
    samples = integer(f"{name}: samples", samples, least=0)
    dtype = dtype_among(f"{name}: dtype", dtype, ("int32", "int64"))
    return draw_classes(logits, _key(name, seed, getattr(logits, "device", None)), samples, dtype)


@operator
def draw_classes(logits: Tensor, key: Tensor, samples: int, dtype: Dtype) -> Tensor:
    """The weights are integers, whose running sums never rise at a class of weight 0."""
    out = empty((logits.shape[0], samples), dtype)
    weights = Expression.of(logits).then(_weight, max(logits, 1, keepdims=True))
    totals = cumsum(cast(evaluate(weights.cast(np.dtype("uint32"))), "uint64"), 1)
    launch(kernels.draw_classes, out.shape, kl.general(out), kl.shaped(totals), key)
    return out


def _weight(logit: kl.Value, largest: kl.Value) -> kl.Value:
    share = kl.select(logit == largest, 1.0, kl.exp_of_negative(logit - largest))
    return kl.round(share * _FULL_WEIGHT)


def _key(name: str, seed: Any, device: Device | str | None) -> Tensor:
    if isinstance(seed, Tensor):
        check_tensor(f"{name}: the seed", seed, rank=0, dtypes=INTEGERS)
        return seed
    number = integer(f"{name}: the seed", seed, least=0, most=2**64 - 1)
    return device_for(device).tensor(np.array(number, np.uint64))


@operator
def draw(
    key: Tensor, shape: Shape, distribution: kernels.Distribution, formula: Expression
) -> Tensor:
    out = empty((math.prod(shape),), formula.dtype)
    grid, sweep = sweep_of([out])
    launch(kernels.draw, grid, formula.output([out], kl.general), key, distribution, sweep)
    return out.reshape(shape)
