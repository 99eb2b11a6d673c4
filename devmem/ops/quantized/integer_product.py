"""Schedules the integer sums of products behind quantised and fixed-point operators.

Tensors have the axes that `product.multiply` gives them: x is (groups, batch, height, width,
depth), filters are (groups, window height, window width, depth, filters), and the epilogue's
views are (groups, batch, height, width, filters).
"""

from collections.abc import Sequence
from math import prod

import numpy as np

import devmem_shaders as kl
from devmem.errors import LimitExceeded
from devmem.launch.assignment import assign, copy, dense
from devmem.launch.expression import Expression
from devmem.launch.layout import broadcast, permuted, view
from devmem.launch.primitives import constant, empty, launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.general.elementwise import cast
from devmem.ops.general.product import (
    Panels,
    ProductPlan,
    in_one_row,
    launch_product,
    pixels_in_registers,
    vectors_in_a_tile,
)
from devmem.spec import Dtype
from devmem_shaders.kernels import integer_product as kernels
from devmem_shaders.kernels.formula import Apply
from devmem_shaders.kernels.product import Tile
from devmem_shaders.kernels.rounding import saturating_sum
from devmem_shaders.kernels.window import Slide, Window
from devmem_shaders.sizes import (
    capped,
    ceil_divide,
    covering_power_of_two,
    is_multiple,
    round_up,
    same,
)
from devmem_shaders.types import ELEMENT_TYPES

MOST_TERMS = 33_025
"""The sum of this many products of two bytes always fits an i32."""
_I32 = np.dtype("int32")
_SWAP_GROUPS_AND_FILTERS = (4, 1, 2, 3, 0)


def check_terms(name: str, terms: int) -> None:
    if terms > MOST_TERMS:
        raise LimitExceeded(f"{name} sums at most {MOST_TERMS:,} products, not {terms:,}.")


def multiply_quantized(
    out: Tensor,
    epilogue: Expression,
    x: Tensor,
    x_zero: Tensor | int,
    filters: Tensor,
    filter_zeros: Tensor | int,
    window: Window = Window(),
) -> None:
    """The sums of (x - x_zero) * (filter - its zero), through an epilogue that broadcasts to `out`.

    The kernels multiply the stored values, and the zero points come in afterwards: by the sums of
    the filters, which are constant, and by the sums of the windows, unless the filters' zero is 0.
    """
    if same(out.size, 0):
        return
    groups, height, width, depth, count = filters.shape
    if same(depth, 0):
        assign(out, epilogue.inline(None, Expression.of(constant(0, _I32))))
        return
    depthwise = same((depth, count), (1, 1)) and not same(groups, 1)
    x_type = x.dtype if depthwise else _best_for_dot_products(x.dtype)
    shift = _centre(x_type) - _centre(x.dtype)
    # After a ReLU the zero point is 0, and products of bytes can skip the padding as floats do.
    skips_padding = not depthwise and isinstance(x_zero, int) and x_zero + shift == 0
    x_zero = x_zero if isinstance(x_zero, Tensor) else constant(x_zero, x.dtype)
    staged = _staged(x, x_zero, Window() if skips_padding else window, x_type, depthwise=depthwise)
    window = window if skips_padding else window.unpadded()
    x_zero = cast(x_zero, _I32) + shift
    weights = filters if depthwise else _pack(filters)
    moved = 0 if depthwise else _centre(filters.dtype)
    run = _sum_terms if depthwise else _sum_bytes
    symmetric = isinstance(filter_zeros, int) and filter_zeros == moved
    if symmetric and skips_padding:
        run(out, epilogue, staged, weights, window)
        return

    def sums(shape: Sequence[int], x: Tensor, weights: Tensor, window: Window) -> Tensor:
        result = empty(shape, _I32, (1, 2, 3, 0, 4))
        run(result, Expression.result(_I32), x, weights, window)
        return result

    ones = dense(broadcast(constant(1, x_type), staged.shape[-1:]))
    ones = broadcast(ones, (groups, 1, height, width, ones.size))
    filter_sums = sums((groups, 1, 1, 1, count), ones, weights, Window(Slide(height), Slide(width)))
    if symmetric:
        exact = Expression(Apply("subtract", (0, 1)), (None, filter_sums * x_zero), _I32)
    else:
        zeros = constant(filter_zeros, _I32) if isinstance(filter_zeros, int) else filter_zeros
        zeros = cast(zeros, _I32) - moved
        offsets = (filter_sums - zeros * (height * width * depth)) * x_zero
        ones = broadcast(constant(1, "int8"), (groups, height, width, depth, 1))
        shape = (*out.shape[:-1], 1)
        ones = ones if depthwise else _pack(ones)
        formula = Apply("subtract", (Apply("subtract", (0, 1)), Apply("multiply", (2, 3))))
        exact = Expression(formula, (None, offsets, sums(shape, staged, ones, window), zeros), _I32)
    if 3 + len(exact.tensors) + len(epilogue.tensors) <= target().bindings:
        run(out, epilogue.inline(None, exact), staged, weights, window)
        return
    offsets, *rest = exact.tensors
    total = sums(out.shape, staged, weights, window) - offsets
    assign(out, epilogue.inline(None, Expression.of(total - rest[0] * rest[1] if rest else total)))


def multiply_fixed_point(
    out: Tensor, x: Tensor, filters: Tensor, bias: Tensor | None, window: Window, frac_bits: int
) -> None:
    """Each product is rounded; their exact sum and the bias saturate into `out`."""
    if same(out.size, 0):
        return
    accumulator = kl.i32 if x.dtype.itemsize == 1 else kl.i64
    operands = None, constant(0, x.dtype) if bias is None else bias
    epilogue = Expression(Apply(saturating_sum(ELEMENT_TYPES[x.dtype]), (0, 1)), operands, x.dtype)
    depthwise = filters.shape[3:] == (1, 1)
    staged = _staged(x, constant(0, x.dtype), window, x.dtype, depthwise=depthwise)
    _sum_terms(out, epilogue, staged, filters, window, frac_bits, accumulator)


def _centre(dtype: Dtype) -> int:
    return 128 if dtype == np.uint8 else 0


def _best_for_dot_products(dtype: Dtype) -> Dtype:
    return np.dtype(
        {"vnni": "uint8", "sdot": "int8", "smull": "int8"}.get(target().byte_dot or "", dtype)
    )


def _staged(x: Tensor, zero: Tensor, window: Window, dtype: Dtype, *, depthwise: bool) -> Tensor:
    """x as the kernels read it: padded, channels last, and in whole words unless depthwise."""
    if depthwise:
        x = permuted(x, _SWAP_GROUPS_AND_FILTERS)
    groups, batch, height, width, depth = x.shape
    if not _is_dense(x) and capped(depth, 16) == 16:
        x = copy(x)  # it transposes in tiles, where staging would gather
    shape = (
        groups,
        batch,
        height + window.y.before + window.y.after,
        width + window.x.before + window.x.after,
        depth if depthwise else round_up(depth, 4),
    )
    if not (same(shape, x.shape) and dtype == x.dtype and _is_dense(x)):
        source, x = x, empty(shape, dtype)
        lanes = max(4, covering_power_of_two(capped(depth, target().lanes(dtype.itemsize))))
        lanes = lanes if _is_dense(source) else min(lanes, 16)
        parts, span = (1, shape[3]) if target().serial else (shape[3], 1)
        grid = (*shape[:3], parts, ceil_divide(shape[4], lanes))
        operands = kl.shaped(x), kl.shaped(source), view(zero, [1], [0])
        launch(kernels.stage_input, grid, *operands, window.shaped(), lanes, kl.shaped(span))
    return permuted(x, _SWAP_GROUPS_AND_FILTERS) if depthwise else x


def _is_dense(x: Tensor) -> bool:
    """Along its last axis."""
    return same(x.strides[-1], 1) or same(x.shape[-1], 1)


def _largest_tile() -> Tile:
    machine, vectors = target(), vectors_in_a_tile()
    if machine.emulated:
        pixels = 8
    elif machine.byte_dot in ("vnni", "sdot"):
        pixels = pixels_in_registers(vectors)
    elif machine.byte_dot == "smull":
        pixels = 3  # each sum takes two registers
    else:  # the widened operands need registers too
        pixels = 4
    return Tile(pixels, vectors, machine.lanes())


def _pack(filters: Tensor) -> Tensor:
    groups, height, width, depth, count = filters.shape
    _, vectors, lanes = _largest_tile()
    vectors = capped(ceil_divide(count, lanes), vectors)
    panel_width = vectors * lanes
    shape = (ceil_divide(count, panel_width), height * width, ceil_divide(depth, 4), panel_width)
    packed = empty((1 if same(filters.strides[0], 0) else groups, *shape), _I32)
    launch(kernels.pack_bytes, (*packed.shape[:4], vectors), packed, filters, lanes)
    rows = packed.reshape(packed.shape[0], shape[0], shape[1] * shape[2], panel_width)
    return broadcast(rows, (groups, *rows.shape[1:]))


def _sum_bytes(
    out: Tensor, epilogue: Expression, x: Tensor, packed: Tensor, window: Window
) -> None:
    views = epilogue.views(out)
    if same(window, Window()):
        x, *views = in_one_row([x, *views])
    out, panel_width, (most, _, lanes) = views[0], packed.shape[-1], _largest_tile()
    plan = ProductPlan(Tile(most, panel_width // lanes, lanes), panel_width, splits=1)
    output = epilogue.output([broadcast(each, (1, *out.shape)) for each in views], kl.shaped)
    launch_product(output, out, x, Panels(packed, has_bias_row=False), window, plan)


def _sum_terms(
    out: Tensor,
    epilogue: Expression,
    x: Tensor,
    filters: Tensor,
    window: Window,
    shift: int = 0,
    accumulator: kl.Type = kl.i32,
) -> None:
    views = epilogue.views(out)
    if same(filters.shape[3:], (1, 1)):  # depthwise: the lanes run along the groups
        x, filters, *views = (permuted(t, _SWAP_GROUPS_AND_FILTERS) for t in (x, filters, *views))
        x = view(x, (*x.shape[:4], 1, x.shape[4]), (*x.strides[:4], 0, x.strides[4]))
    else:
        x = view(x, (*x.shape, 1), (*x.strides, 0))
    groups, height, width, depth, count = filters.shape
    filters = dense(filters).reshape(groups, height * width, depth, count)
    pixels = prod(out.shape[1:4])
    in_a_row = (n for n in (8, 7) if target().serial and is_multiple(out.shape[3], n))
    tile = Tile(next(in_a_row, capped(pixels, 4)), 1, target().lanes())
    grid = groups, ceil_divide(pixels, tile.pixels), ceil_divide(count, tile.lanes)
    operands = epilogue.output(views, kl.shaped), kl.shaped(x), kl.shaped(filters)
    launch(kernels.product_of_terms, grid, *operands, window.unpadded(), tile, shift, accumulator)
