"""Two-dimensional convolution."""

from math import prod

from devmem.launch.expression import Expression
from devmem.launch.layout import CHANNELS_FIRST, CHANNELS_LAST, permuted, split
from devmem.launch.operator import operator
from devmem.launch.primitives import new_result
from devmem.launch.reads import in_window
from devmem.launch.traits import Arguments, Halving, layer
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    TensorLike,
    check_bias,
    check_tensor,
    one_of,
)
from devmem.ops.general.geometry import Pair, checked_geometry
from devmem.ops.neural import winograd
from devmem.ops.neural.grouped import correlate_groups, in_planes, slides
from devmem.ops.quantized.integer_convolution import correlate_fixed_point
from devmem.ops.quantized.integer_product import check_terms
from devmem_shaders.kernels.window import Slide, Window
from devmem_shaders.sizes import same

_SWAP_ROWS_AND_COLUMNS = 0, 2, 1, 3


def conv2d(
    x: Tensor,
    w: TensorLike,
    bias: TensorLike | None = None,
    *,
    strides: Pair = 1,
    pads: Pair = 0,
    dilations: Pair = 1,
    groups: int = 1,
    method: str = "auto",
    layout: str = "nchw",
    frac_bits: int | None = None,
) -> Tensor:
    """Zero-padded correlation of x (N, C, H, W) with w (M, C / groups, kh, kw), plus bias (M).

    `pads` are top, left, bottom and right. With `layout="nhwc"`, x and the result are NHWC.
    With `frac_bits`, all are i8 or i16 and q stands for q / 2**frac_bits: each product is rounded,
    and the sum saturates.
    """
    check_tensor("conv2d: x", x, rank=4, dtypes=FLOATS if frac_bits is None else ("int8", "int16"))
    check_tensor("conv2d: w", w, rank=4, dtypes=[x.dtype])
    check_bias("conv2d", bias, x.dtype, w.shape[:1])
    one_of("conv2d: method", method, ("auto", "gemm", "direct"))
    geometry = checked_geometry("conv2d", x, w, strides, pads, dilations, groups, layout)
    if frac_bits is not None:
        one_of(f"conv2d: frac_bits of {x.dtype}", frac_bits, range(1, 8 * x.dtype.itemsize))
        check_terms("conv2d in fixed point", prod(w.shape[1:]))
        return correlate_fixed_point(x, w, bias, int(frac_bits), *geometry)  # type: ignore[arg-type]
    window, groups, channels_last = geometry
    return correlate(x, w, bias, window, groups, method, channels_last)  # type: ignore[arg-type]


def _halving(arguments: Arguments) -> Halving:
    x, weights, bias = (arguments[name] for name in ("x", "weights", "bias"))
    return layer(x, weights, bias, lambda _: weights.shape[0])


@operator(reads=in_window, halving=_halving, epilogue="epilogue")
def correlate(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    method: str,
    channels_last: bool,
    epilogue: Expression | None = None,
) -> Tensor:
    """The result lies channels-last in memory, except that a depthwise one keeps x's layout."""
    epilogue = epilogue or Expression.result(x.dtype)
    x = x if channels_last else permuted(x, CHANNELS_LAST)
    batch, height, width, _ = x.shape
    shape = batch, window.y.outputs(height), window.x.outputs(width), weights.shape[0]
    filters = permuted(split(weights, 0, groups), (0, 3, 4, 2, 1))
    # Kernels work along rows, so an image of one column is taken as one row.
    is_column = same(width, 1) and same(window.x, Slide())
    axes = _SWAP_ROWS_AND_COLUMNS if is_column else range(4)
    x, filters = permuted(x, axes), permuted(filters, (*axes, 4))
    window = Window(window.x, window.y) if is_column else window
    out = new_result(shape, epilogue.dtype, CHANNELS_FIRST if in_planes(x, filters) else None)
    result = out if channels_last else permuted(out, CHANNELS_FIRST)
    views = [v if channels_last else permuted(v, CHANNELS_LAST) for v in epilogue.views(result)]
    views = [permuted(each, axes) for each in views]
    if (
        method == "auto"
        and not slides(filters)
        and (size := winograd.tile_size(x, weights, views, window))
    ):
        winograd.convolve(views, epilogue, x, weights, bias, window, size)
        return result
    correlate_groups(views, epilogue, x, filters, bias, window)
    return result
