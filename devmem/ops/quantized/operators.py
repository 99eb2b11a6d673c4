"""Operators on 8-bit integers q that stand for (q - zero) * scale."""

from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from devmem.errors import InvalidArgument, ShapeError
from devmem.launch.expression import Expression
from devmem.launch.layout import broadcast, broadcast_shapes
from devmem.launch.operator import operator
from devmem.launch.primitives import empty
from devmem.launch.reads import in_product
from devmem.launch.traits import ignoring
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    TensorLike,
    axis_of,
    check_shape,
    check_tensor,
    dtype_among,
    integer,
    ranks_from,
    real,
)
from devmem.ops.general.elementwise import evaluate
from devmem.ops.general.geometry import Pair, checked_geometry
from devmem.ops.general.views import reshape
from devmem.ops.quantized import integer_product
from devmem.ops.quantized.integer_convolution import correlate_quantized
from devmem.spec import Dtype, Shape
from devmem_shaders.kernels import rounding
from devmem_shaders.kernels.formula import Apply
from devmem_shaders.sizes import same
from devmem_shaders.types import ELEMENT_TYPES

BYTES = ("uint8", "int8")
_QUANTIZED = (*BYTES, "uint16", "int16")
_I32 = np.dtype("int32")
Zero: TypeAlias = TensorLike | int


def quantize(
    x: Tensor,
    scale: TensorLike | float,
    zero: Zero = 0,
    dtype: DTypeLike = "uint8",
    *,
    axis: int = 1,
) -> Tensor:
    """round(x / scale) + zero, saturated. Vectors of scales and zero points run along `axis`."""
    check_tensor("quantize: x", x, dtypes=FLOATS)
    dtype = dtype_among("quantize: dtype", dtype, _QUANTIZED)
    scale, zero = _scale("quantize: scale", scale), _zero("quantize: zero", zero, dtype)
    operands = x, _along("quantize: scale", scale, x, axis), _along("quantize: zero", zero, x, axis)
    formula = Apply(ELEMENT_TYPES[dtype], (Apply(rounding.quantize, (0, 1, 2)),))
    return evaluate(Expression(formula, operands, dtype))


def dequantize(
    x: Tensor,
    scale: TensorLike | float,
    zero: Zero = 0,
    dtype: DTypeLike = "float32",
    *,
    axis: int = 1,
) -> Tensor:
    """(x - zero) * scale. Vectors of scales and zero points run along `axis`."""
    check_tensor("dequantize: x", x, dtypes=(*_QUANTIZED, "int32"))
    dtype = dtype_among("dequantize: dtype", dtype, FLOATS)
    scale = _along("dequantize: scale", _scale("dequantize: scale", scale), x, axis)
    zero = _along("dequantize: zero", _zero("dequantize: zero", zero, x.dtype), x, axis)
    operands = (x, scale) if isinstance(zero, int) and zero == 0 else (x, scale, zero)
    formula = Apply(rounding.dequantize, tuple(range(len(operands))))
    return evaluate(Expression(formula, operands, dtype))


def quantized_matmul(a: TensorLike, b: TensorLike, a_zero: Zero = 0, b_zero: Zero = 0) -> Tensor:
    """(a - a_zero) @ (b - b_zero), exactly, as i32. Leading axes broadcast.

    `b_zero` may hold one value for each column.
    """
    check_tensor("quantized_matmul: a", a, rank=ranks_from(2), dtypes=BYTES)
    check_tensor("quantized_matmul: b", b, rank=ranks_from(2), dtypes=BYTES)
    return _matmul(a, b, *_matmul_arguments("quantized_matmul", a, b, a_zero, b_zero))  # type: ignore[arg-type]


def gemm_lowp(
    a: TensorLike,
    b: TensorLike,
    *,
    a_zero: int = 0,
    b_zero: int = 0,
    scale: float | None = None,
    out_zero: int | None = None,
    out_offset: int | None = None,
    multiplier: int | None = None,
    shift: int | None = None,
) -> Tensor:
    """The i32 product (a - a_zero) @ (b - b_zero) of u8 matrices, or u8 after an output stage.

    With `scale`, that is round(product * scale) + out_zero. With `out_offset`, `multiplier` or
    `shift`, it is ((product + out_offset) * multiplier) >> shift. Both saturate.
    """
    check_tensor("gemm_lowp: a", a, rank=2, dtypes=["uint8"])
    check_tensor("gemm_lowp: b", b, rank=2, dtypes=["uint8"])
    u8, stage = np.dtype("uint8"), None
    if (out_offset, multiplier, shift) != (None, None, None):
        if (scale, out_zero) != (None, None):
            raise InvalidArgument(
                "gemm_lowp takes one output stage: scale, or multiplier and shift."
            )
        operands = (
            _integer_of("gemm_lowp: out_offset", 0 if out_offset is None else out_offset, _I32),
            _integer_of("gemm_lowp: multiplier", 1 if multiplier is None else multiplier, _I32),
            integer("gemm_lowp: shift", 0 if shift is None else shift, least=0, most=63),
        )
        stage = Expression(Apply(rounding.shift_to_byte, (0, 1, 2, 3)), (None, *operands), u8)
    elif scale is not None:
        zero = _integer_of("gemm_lowp: out_zero", 0 if out_zero is None else out_zero, u8)
        factor = real("gemm_lowp: scale", scale)
        stage = Expression(Apply(rounding.scale_to_byte, (0, 1, 2)), (None, factor, zero), u8)
    elif out_zero is not None:
        raise InvalidArgument("gemm_lowp: out_zero needs a scale.")
    return _matmul(a, b, *_matmul_arguments("gemm_lowp", a, b, a_zero, b_zero), stage)  # type: ignore[arg-type]


def quantized_conv2d(
    x: Tensor,
    w: TensorLike,
    x_zero: Zero = 0,
    w_zero: Zero = 0,
    *,
    strides: Pair = 1,
    pads: Pair = 0,
    dilations: Pair = 1,
    groups: int = 1,
    layout: str = "nchw",
) -> Tensor:
    """`conv2d` of x - x_zero and w - w_zero, exactly, as i32. `w_zero` may differ by filter."""
    name = "quantized_conv2d"
    check_tensor(f"{name}: x", x, rank=4, dtypes=BYTES)
    check_tensor(f"{name}: w", w, rank=4, dtypes=BYTES)
    geometry = checked_geometry(name, x, w, strides, pads, dilations, groups, layout)
    integer_product.check_terms(name, w.shape[1] * w.shape[2] * w.shape[3])
    x_zero = _zero(f"{name}: x_zero", x_zero, x.dtype, 1)
    w_zero = _zero(f"{name}: w_zero", w_zero, w.dtype, w.shape[0])
    return correlate_quantized(x, w, x_zero, w_zero, *geometry)  # type: ignore[arg-type]


@operator(reads=in_product, without_sizes=ignoring("batch"), epilogue="epilogue")
def _matmul(
    a: Tensor,
    b: Tensor,
    a_zero: Tensor | int,
    b_zero: Tensor | int,
    batch: Shape,
    epilogue: Expression | None = None,
) -> Tensor:
    epilogue = epilogue or Expression.result(_I32)
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    out = empty((*batch, rows, columns), epilogue.dtype)
    count = prod(batch)
    shared = same(prod(b.shape[:-2]), 1)
    groups, all_rows = (1, count * rows) if shared else (count, rows)

    def lifted(tensor: Tensor, width: int = columns) -> Tensor:
        return reshape(broadcast(tensor, (*batch, rows, width)), (groups, 1, 1, all_rows, width))

    b = b if shared else broadcast(b, (*batch, depth, columns))
    factors = lifted(a, depth), a_zero, reshape(b, (groups, 1, 1, depth, columns))
    epilogue = epilogue.rearranged(lifted)
    integer_product.multiply_quantized(lifted(out), epilogue, *factors, b_zero)
    return out


def _matmul_arguments(
    name: str, a: TensorLike, b: TensorLike, a_zero: Zero, b_zero: Zero
) -> tuple[Zero, Zero, Shape]:
    try:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ShapeError:
        batch = None
    if batch is None or a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"{name}: cannot multiply the shapes {a.shape} and {b.shape}.")
    integer_product.check_terms(name, a.shape[-1])
    a_zero = _zero(f"{name}: a_zero", a_zero, a.dtype, 1)
    return a_zero, _zero(f"{name}: b_zero", b_zero, b.dtype, b.shape[-1]), batch


def _integer_of(what: str, value: Any, dtype: Dtype) -> int:
    limits = np.iinfo(dtype)
    return integer(what, value, least=limits.min, most=limits.max)


def _zero(what: str, zero: Any, dtype: Dtype, count: int | None = None) -> Zero:
    """One zero point, or a vector of `count`."""
    if not isinstance(zero, Tensor | np.ndarray):
        return _integer_of(what, zero, dtype)
    check_tensor(what, zero, rank=(0, 1), dtypes=[dtype])
    if zero.size != 1 and count is not None:
        check_shape(what, zero, [count])
    return zero


def _scale(what: str, scale: Any) -> TensorLike | float:
    if not isinstance(scale, Tensor | np.ndarray):
        return real(what, scale)
    check_tensor(what, scale, rank=(0, 1), dtypes=FLOATS)
    return scale


def _along(what: str, values: Any, x: Tensor, axis: int) -> Any:
    if not isinstance(values, Tensor | np.ndarray):
        return values
    if values.size == 1:
        return values.reshape(())
    axis = axis_of(what, axis, x.ndim)
    check_shape(what, values, x.shape[axis : axis + 1])
    return values.reshape(values.size, *[1] * (x.ndim - 1 - axis))
