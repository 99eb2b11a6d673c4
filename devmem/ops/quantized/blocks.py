"""Weights of 2, 4 or 8 bits, in blocks that each have a scale and a zero point."""

from math import prod
from typing import Any

import numpy as np

import devmem_shaders as kl
from devmem.errors import ShapeError
from devmem.launch.assignment import assign
from devmem.launch.expression import Expression
from devmem.launch.layout import narrowed, reshaped, swapped
from devmem.launch.operator import composite, operator
from devmem.launch.primitives import empty, launch, target
from devmem.launch.reads import Reads, Use, not_local, require_first
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    TensorLike,
    check_shape,
    check_tensor,
    integer,
    one_of,
    ranks_from,
)
from devmem_shaders.dot_products import unsigned_dot
from devmem_shaders.kernels import blocks as kernels
from devmem_shaders.kernels.blocks import Format
from devmem_shaders.kernels.product import Tile
from devmem_shaders.sizes import capped, ceil_divide, pinned
from devmem_shaders.types import ELEMENT_TYPES

BLOCK_MULTIPLE = 16
"""A product's blocks are whole words, whatever the bits."""
_LONGEST_BLOCK_OF_BYTES = 256
"""Longer blocks of inputs would be rounded too coarsely."""


def dequantize_blocks(
    w: Tensor,
    scales: TensorLike,
    zeros: TensorLike | None = None,
    *,
    bits: int = 4,
    block_size: int = 32,
    length: int | None = None,
) -> Tensor:
    """(value - zero) * scale, in the scales' dtype, for the first `length` values of each row.

    w is (..., bytes) of uint8, and a byte holds 8 / `bits` values, the first in its lowest bits.
    `scales` and `zeros` are (..., blocks). Zero points are uint8 or floats, and 2**(bits - 1) by
    default. A program that multiplies by the result, or gathers its rows, never stores it.
    """
    name = "dequantize_blocks"
    check_tensor(f"{name}: w", w, rank=ranks_from(1))
    held = w.shape[-1] * 8 // one_of(f"{name}: bits", bits, (2, 4, 8))
    length = integer(f"{name}: length", held if length is None else length, least=0)
    block = integer(f"{name}: block_size", block_size, least=1)
    _check(name, w, scales, zeros, int(bits), block, length)
    return unpacked(w, scales, zeros, int(bits), block, length)  # type: ignore[arg-type]


@composite
def block_matmul(
    x: Tensor,
    w: TensorLike,
    scales: TensorLike,
    zeros: TensorLike | None = None,
    *,
    bits: int = 4,
    block_size: int = 32,
    quantize_x: bool = False,
) -> Tensor:
    """x (..., K) times the transpose of `dequantize_blocks(w, scales, zeros)`, which is (N, K).

    `block_size` is a multiple of 16. With `quantize_x`, a processor that has dot products of bytes
    first rounds x to 8 bits, in steps of 1 / 127 of each block's largest magnitude.
    """
    name = "block_matmul"
    check_tensor(f"{name}: x", x, rank=ranks_from(1), dtypes=FLOATS)
    check_tensor(f"{name}: w", w, rank=2)
    bits = int(one_of(f"{name}: bits", bits, (2, 4, 8)))
    block = integer(f"{name}: block_size", block_size, least=1)
    if block % BLOCK_MULTIPLE:
        raise ShapeError(f"{name}: block_size must be a multiple of {BLOCK_MULTIPLE}, not {block}.")
    _check(name, w, scales, zeros, bits, block, x.shape[-1])
    return block_product(x, w, scales, zeros, bits, block, bool(quantize_x))  # type: ignore[arg-type]


def _check(name: str, w: Any, scales: Any, zeros: Any, bits: int, block: int, length: int) -> None:
    check_tensor(f"{name}: w", w, dtypes=["uint8"])
    if w.shape[-1] * 8 < length * bits:
        raise ShapeError(
            f"{name}: rows of {w.shape[-1]} bytes lack {length} values of {bits} bits."
        )
    shape = (*w.shape[:-1], ceil_divide(length, block))
    check_tensor(f"{name}: scales", scales, dtypes=FLOATS)
    check_shape(f"{name}: scales", scales, shape)
    if zeros is not None:
        check_tensor(f"{name}: zeros", zeros, dtypes=["uint8", *FLOATS])
        check_shape(f"{name}: zeros", zeros, shape)


def _format(scales: Tensor, zeros: Tensor | None, bits: int, block: int) -> Format:
    zero = None if zeros is None else ELEMENT_TYPES[zeros.dtype]
    return Format(bits, block, pinned(scales.shape[-1]), ELEMENT_TYPES[scales.dtype], zero)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


@operator
def unpacked(
    w: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block: int, length: int
) -> Tensor:
    out, lanes = empty((*w.shape[:-1], length), scales.dtype), target().lanes()
    matrices = [None if x is None else kl.shaped(_as_rows(x)) for x in (out, w, scales, zeros)]
    grid = prod(w.shape[:-1]), ceil_divide(length, lanes)
    launch(kernels.unpack_blocks, grid, *matrices, _format(scales, zeros, bits, block), lanes)
    return out


def _reads_of_product(use: Use) -> Reads:
    require_first(use)
    if use.axis == use.operand.ndim - 1:
        raise not_local("sums along a tiled axis")
    return Reads(use.axis)


@operator(reads=_reads_of_product, epilogue="epilogue")
def block_product(
    x: Tensor,
    w: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    block: int,
    quantize_x: bool,
    epilogue: Expression | None = None,
) -> Tensor:
    epilogue = epilogue or Expression.result(x.dtype)
    format, columns = _format(scales, zeros, bits, block), pinned(w.shape[0])
    out, rows = empty((*x.shape[:-1], columns), epilogue.dtype), _as_rows(x)
    if not columns or not format.blocks:
        assign(out, epilogue.inline(None, Expression.number("block_matmul", 0, x.dtype)))
        return out
    views = [reshaped(each, (rows.shape[0], columns)) for each in epilogue.views(out)]
    matrices = [each for each in views if each is not None]
    if len(matrices) < len(views):  # an operand broadcasts along some of the rows' axes
        wide = Expression.result(np.dtype("float32"))
        plain = block_product(x, w, scales, zeros, bits, block, quantize_x, wide)
        assign(out, epilogue.inline(None, Expression.of(plain)))
        return out
    tile = _tile(rows.shape[0], columns)
    inputs = (
        _in_bytes(rows, format) if quantize_x and _has_dot(format) else _in_floats(rows, format)
    )
    packed = _pack(w, scales, zeros, format, tile)
    grid = packed.shape[0], ceil_divide(rows.shape[0], tile.pixels)
    output = epilogue.output(matrices, kl.shaped)
    launch(kernels.product_of_blocks, grid, output, *inputs, kl.fixed(packed), format, tile)
    return out


def _tile(rows: int, columns: int) -> Tile:
    """Each sum takes two registers: one for the block, and one for the whole row."""
    machine = target()
    lanes = machine.lanes()
    vectors = min(4 if machine.emulated else 2, ceil_divide(columns, lanes))
    if machine.serial:
        return Tile(6 if machine.registers >= 32 else 4, vectors, lanes)
    return Tile(max(capped(rows, 8 if machine.emulated else 4), 1), vectors, lanes)


def _has_dot(format: Format) -> bool:
    """Other processors multiply floats as fast as bytes."""
    fast = unsigned_dot(target(), format.bits) is not None
    return fast and format.block <= _LONGEST_BLOCK_OF_BYTES and format.block.bit_count() == 1


def _in_bytes(x: Tensor, format: Format) -> tuple[Any, Any]:
    values = kl.shaped(empty((x.shape[0], format.blocks * format.block), "int8"))
    factors = kl.shaped(empty((x.shape[0], format.blocks, 2), "float32"))
    zero = None if format.zero else format.middle
    launch(kernels.quantize_rows, x.shape[:1], values, factors, kl.shaped(x), format.block, zero)
    return values, factors


def _in_floats(x: Tensor, format: Format) -> tuple[Any, None]:
    """Rows of whole blocks, in f32 on a core, which would convert a half at each use."""
    depth, whole = pinned(x.shape[1]), format.blocks * format.block
    if depth < whole or (x.dtype != np.float32 and target().serial):
        source, x = x, empty((x.shape[0], whole), "float32")
        assign(narrowed(x, 1, range(depth)), source)
        assign(narrowed(x, 1, range(depth, whole)), Expression.number("block_matmul", 0, x.dtype))
    return kl.shaped(x), None


def _pack(w: Tensor, scales: Tensor, zeros: Tensor | None, format: Format, tile: Tile) -> Tensor:
    packed = empty((ceil_divide(w.shape[0], tile.filters), format.rows, tile.filters), "int32")
    parts = (
        (kernels.pack_fields, scales, range(format.first_zero), ()),
        (kernels.pack_fields, zeros, range(format.first_zero, format.first_value), ()),
        (kernels.pack_values, w, range(format.first_value, format.rows), (format.bits,)),
    )
    for kernel, source, rows, options in parts:
        if source is not None:
            operands = narrowed(packed, 1, rows), swapped(source), *options, tile.lanes
            launch(kernel, (packed.shape[0], len(rows), tile.vectors), *operands)
    return packed
