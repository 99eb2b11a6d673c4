"""Operators whose form or meaning changed before opset 9.

onnx's version converter is no help: it drops some of these attributes, and keeps their node.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.memory.tensor import Tensor
from devmem.onnx.rule import RULES, Data, Int, Library, Value, on_device, require, rule
from devmem.onnx.rules import elementwise, neural, resizing, shapes
from devmem.ops.checks import axis_of


def _aligned(a: Value, b: Value, axis: int) -> Value:
    """b, reshaped to broadcast along the axes of a that start at `axis`."""
    if np.prod(b.shape) == 1:
        return shapes.reshaped(b, ())
    axis += len(a.shape) if axis < 0 else 0
    matched = a.shape[axis : axis + len(b.shape)]
    if axis < 0 or len(matched) < len(b.shape) or any(map(_differ, b.shape, matched)):
        raise ShapeError(f"The shape {b.shape} does not match {a.shape} from axis {axis} on.")
    return shapes.reshaped(b, (*b.shape, *[1] * (len(a.shape) - axis - len(b.shape))))


def _differ(extent: int, wanted: int) -> bool:
    return extent not in (1, wanted)


def _binary(
    modern: Callable[..., Value],
    a: Value,
    b: Value,
    *,
    axis: int | None = None,
    broadcast: int = 0,
    lib: Library,
) -> Value:
    return modern(a, _aligned(a, b, axis) if broadcast and axis is not None else b, lib=lib)


for _name in ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"):
    rule(_name, until=6)(partial(_binary, RULES[_name][-1].function))


@rule("PRelu", until=6)
def prelu(x: Data, slope: Value) -> Tensor:
    """A vector holds a slope for each channel."""
    by_channel = len(slope.shape) == 1 and x.ndim > 1
    return ops.leaky_relu(x, on_device(_aligned(x, slope, 1) if by_channel else slope))


@rule("Gemm", until=6)
def gemm(
    a: Value,
    b: Value,
    c: Data,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    broadcast: int = 0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    return neural.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


@rule("BatchNormalization", until=8)
def batch_norm(
    x: Data,
    *statistics: Data,
    epsilon: float = 1e-5,
    is_test: int = 1,
    momentum: float = 0.9,
    spatial: int = 1,
    outputs: Sequence[bool],
) -> Tensor:
    """Unless `spatial`, each position of each channel may have its own statistics."""
    features = x
    if not spatial and statistics[0].ndim > 1:
        features = x.reshape(x.shape[0], statistics[0].size)
        statistics = tuple(each.reshape(each.size) for each in statistics)
    options: Any = {"epsilon": epsilon, "training_mode": not is_test, "outputs": outputs}
    y = neural.batch_norm(features, *statistics, **options)
    return y if features is x else y.reshape(x.shape)


@rule("Dropout", until=9)
def dropout(x: Value, *, is_test: int = 1, ratio: float = 0.5) -> Value:
    require(is_test or ratio == 0, "training")
    return x


@rule("Cast", until=5)
def cast(x: Value, *, to: str, lib: Library) -> Value:
    if to.upper() not in TensorProto.DataType.keys():  # noqa: SIM118  (it is no dict)
        raise InvalidModel(f"to cannot be {to!r}.")
    return elementwise.cast(x, to=TensorProto.DataType.Value(to.upper()), lib=lib)


@rule("Pad", until=1)
def pad(x: Data, *, paddings: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    return shapes.pad(x, paddings, value, mode=mode)


rule("Concat", until=3)(partial(shapes.concat, axis=1))
rule("Selu", until=5)(partial(elementwise.selu, alpha=1.6732, gamma=1.0507))


@rule("Tile", until=5)
def tile(x: Data, tiles: Int, axis: Int, *, lib: Library) -> Tensor:
    axis = axis_of("Tile", int(axis), x.ndim)
    return lib.tile(x, [int(tiles) if k == axis else 1 for k in range(x.ndim)])


@rule("Upsample", until=6)
def upsample(x: Data, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Tensor:
    scales = np.array([1, 1, height_scale, width_scale])
    return resizing.upsample(x, scales, mode=mode.replace("bilinear", "linear"))
