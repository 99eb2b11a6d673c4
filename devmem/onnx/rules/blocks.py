"""Weights of a few bits, in blocks.

What these rules do to constants happens once. The compiler then keeps the weights packed under the
products and lookups that use them.
"""

from math import prod
from typing import Any

import numpy as np

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.memory.tensor import Tensor
from devmem.onnx.rule import Data, OptionalData, Value, on_device, require, rule
from devmem.onnx.rules.elementwise import cast_to
from devmem.onnx.tensors import NARROW_INTEGERS
from devmem.ops.checks import axis_of
from devmem.ops.quantized.blocks import BLOCK_MULTIPLE
from devmem_shaders.sizes import ceil_divide, round_up

_INT8_ACCURACY = 4
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [
    -1, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.18477343, -0.091050036, 0,
    0.0795803, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004, 0.722956836, 1,
]  # fmt: skip
_LEVELS = {0: np.array([*_FP4, *-_FP4], np.float32), 1: np.array(_NF4, np.float32)}
"""What the codes of bitsandbytes stand for, by `quant_type`."""


@rule("com.microsoft.MatMulNBits")
def matmul_in_blocks(
    x: Data,
    w: Data,
    scales: Data,
    zeros: OptionalData = None,
    groups: OptionalData = None,
    bias: OptionalData = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` is the least precision that x may be given. Only 8 bits gain speed."""
    require(not weight_prepacked, "weights that were packed for a GPU")
    if x.shape[-1:] != (K,):
        raise ShapeError(f"K is {K}, but the input has the shape {x.shape}.")
    blocks = ceil_divide(K, block_size)
    w, scales = w.reshape(N, blocks * block_size * bits // 8), scales.reshape(N, blocks)
    if zeros is not None:
        packed = zeros.dtype == np.uint8
        zeros = (
            _unpacked(zeros.reshape(N, -1), bits, blocks) if packed else zeros.reshape(N, blocks)
        )
    if groups is None:
        rounds = accuracy_level == _INT8_ACCURACY
        y = ops.block_matmul(
            x, w, scales, zeros, bits=bits, block_size=block_size, quantize_x=rounds
        )
    else:  # each value names its block
        own: Any = [
            each if each is None else ops.gather(each, groups[:K], 1) for each in (scales, zeros)
        ]
        y = x @ ops.transpose(ops.dequantize_blocks(w, *own, bits=bits, block_size=1, length=K))
    return y if bias is None else y + bias


@rule("com.microsoft.MatMulBnb4")
def matmul_of_codes(
    x: Data,
    w: Data,
    scales: Data,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """Its blocks cross rows and its levels are uneven, so the weights become floats."""
    if quant_type not in _LEVELS:
        raise InvalidModel(f"quant_type cannot be {quant_type}.")
    codes = ops.stack([w >> 4, w & 15], -1).reshape(2 * w.size)[: N * K]
    levels = ops.gather(on_device(_LEVELS[quant_type]), ops.cast(codes, "int32"))
    factors = ops.gather(scales.reshape(scales.size), ops.arange(N * K) // block_size)
    real = cast_to(levels * cast_to(factors, "float32"), x.dtype).reshape(N, K)
    return x @ (ops.transpose(real) if transB else real)


def _unpacked(packed: Tensor, bits: int, length: int) -> Tensor:
    """A byte for each value."""
    if bits == 8:
        return packed
    values = ops.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
    return values.reshape(*packed.shape[:-1], prod(values.shape[-2:]))[..., :length]


def _packed(values: Tensor, bits: int, signed: bool) -> Tensor:
    per_byte = 8 // bits
    if spare := -values.shape[-1] % per_byte:
        values = ops.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, spare)])
    packed = _unsigned(values[..., ::per_byte], bits, signed)
    for k in range(1, per_byte):
        packed |= _unsigned(values[..., k::per_byte], bits, signed) << k * bits
    return packed


def _kind(x: Value) -> tuple[int, bool]:
    """The bits of its integers, and whether they are signed."""
    return NARROW_INTEGERS.get(x.dtype, (8, x.dtype.kind == "i"))


def _bytes(x: Value) -> Tensor:
    return cast_to(on_device(x.view(np.uint8) if isinstance(x, np.ndarray) else x), "uint8")


def _unsigned(raw: Tensor, bits: int, signed: bool) -> Tensor:
    """Signed values are moved up by half their range."""
    return ops.bitwise_and(raw ^ (1 << bits - 1) * signed, (1 << bits) - 1)


def widened(x: Value) -> Value:
    """Bytes in place of narrower integers."""
    if x.dtype not in NARROW_INTEGERS:
        return x
    bits, signed = _kind(x)
    values = _unsigned(_bytes(x), bits, signed)
    return ops.cast(values, "int8") - (1 << bits - 1) if signed else values


def is_weight_matrix(x: Value, scales: Value) -> bool:
    """Whether it has integers below 8 bits, and a scale for each row or column."""
    return x.dtype in NARROW_INTEGERS and len(x.shape) == 2 and prod(scales.shape) > 1


def dequantized(x: Value, scales: Tensor, zeros: Value | None, axis: int, block: int) -> Tensor:
    """DequantizeLinear with blocks along an axis or, for a matrix, with one scale along it."""
    rank, axis = len(x.shape), axis_of("axis", axis, len(x.shape))
    if not block:
        block, axis = round_up(max(x.shape[1 - axis], 1), BLOCK_MULTIPLE), 1 - axis
    shape = tuple(ceil_divide(n, block) if k == axis else n for k, n in enumerate(x.shape))
    if any(each is not None and prod(each.shape) != prod(shape) for each in (scales, zeros)):
        raise ShapeError(
            f"Blocks of {block} along axis {axis} need parameters of the shape {shape}."
        )
    if x.dtype.itemsize > 1:
        own = ops.arange(x.shape[axis]) // block
        wide = cast_to(on_device(x), "int64")
        if zeros is not None:
            wide -= ops.gather(cast_to(on_device(zeros), "int64").reshape(shape), own, axis)
        factors = ops.gather(cast_to(scales, "float32").reshape(shape), own, axis)
        return ops.cast(wide, "float32") * factors
    bits, signed = _kind(x)
    order = [*(k for k in range(rank) if k != axis), axis]
    points = None if zeros is None else _unsigned(_bytes(zeros), bits, signed).reshape(shape)
    if zeros is None and not signed:
        points = ops.broadcast_to(on_device(np.zeros((), np.uint8)), shape)
    values, factors = (ops.transpose(each, order) for each in (_bytes(x), scales.reshape(shape)))
    points = None if points is None else ops.transpose(points, order)
    options = {"bits": bits, "block_size": block, "length": x.shape[axis]}
    real = ops.dequantize_blocks(_packed(values, bits, signed), factors, points, **options)
    return real if axis == rank - 1 else ops.transpose(real, np.argsort(order).tolist())


@rule("com.microsoft.GatherBlockQuantized")
def gather_in_blocks(
    table: Value,
    indices: Data,
    scales: Data,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    """An index outside the table gives zeros."""
    rank = len(table.shape)
    axis = axis_of("gather_axis", gather_axis, rank)
    if table.dtype != np.uint8:
        real = dequantized(table, scales, zeros, quantize_axis, block_size)
    elif axis_of("quantize_axis", quantize_axis, rank) == rank - 1:
        points = None if zeros is None else _unpacked(on_device(zeros), bits, scales.shape[-1])
        real = ops.dequantize_blocks(
            on_device(table), scales, points, bits=bits, block_size=block_size
        )
    else:
        raise InvalidModel("Bytes must be quantised along their last axis.")
    extent = real.shape[axis]
    inside = ops.clip(indices, -extent, extent - 1)
    found = ops.equal(inside, indices).reshape(*indices.shape, *[1] * (rank - 1 - axis))
    return ops.where(found, ops.gather(real, inside, axis), 0)
