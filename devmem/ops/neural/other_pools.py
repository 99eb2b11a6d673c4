"""Pooling by a norm, the places of maxima, and pooling of regions."""

from collections.abc import Sequence

import devmem_shaders as kl
from devmem.errors import OutOfRange, ShapeError
from devmem.launch.layout import CHANNELS_FIRST, CHANNELS_LAST, permuted, picked, vector_lanes
from devmem.launch.operator import composite, operator
from devmem.launch.primitives import empty, fault_flag, launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    NUMBERS,
    TensorLike,
    check_shape,
    check_tensor,
    integers,
    positive,
    slides_of,
)
from devmem.ops.general import reductions
from devmem.ops.general.arithmetic import sqrt
from devmem.ops.general.elementwise import cast_to
from devmem.ops.neural.grouped import with_bindable_pixels
from devmem.ops.neural.pooling import POOLED_RANKS, Extents, checked_pool, max_pool
from devmem_shaders.kernels import taps as kernels
from devmem_shaders.kernels.slide import Pooling
from devmem_shaders.kernels.window import Slide
from devmem_shaders.sizes import ceil_divide, larger


def lp_pool(
    x: Tensor,
    size: Extents,
    *,
    p: float = 2,
    strides: Extents = 1,
    pads: Extents = 0,
    dilations: Extents = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """sum(|x|**p) ** (1 / p) over each window."""
    check_tensor("lp_pool: x", x, rank=POOLED_RANKS, dtypes=FLOATS)
    return _norms(x, positive("lp_pool: p", p), size, strides, pads, dilations, ceil_mode)


@composite
def _norms(
    x: Tensor, p: float, size: Extents, strides: Extents, pads: Extents, gaps: Extents, ceil: bool
) -> Tensor:
    terms = abs(cast_to(x, "float32")) ** p
    sums = checked_pool("lp_pool", Pooling("sum"), terms, size, strides, pads, gaps, ceil, "nchw")
    return cast_to(sqrt(sums) if p == 2 else sums ** (1 / p), x.dtype)


def max_pool_with_indices(
    x: Tensor,
    size: Extents,
    *,
    strides: Extents = 1,
    pads: Extents = 0,
    dilations: Extents = 1,
    ceil_mode: bool = False,
    column_major: bool = False,
) -> tuple[Tensor, Tensor]:
    """`max_pool`, and the int64 index in x flattened of each window's first largest value.

    With `column_major`, the index counts the spatial axes of x in reverse order.
    """
    check_tensor("max_pool_with_indices: x", x, rank=POOLED_RANKS, dtypes=NUMBERS)
    maxima = max_pool(x, size, strides=strides, pads=pads, dilations=dilations, ceil_mode=ceil_mode)
    slides = slides_of("max_pool_with_indices", x.ndim - 2, size, strides, pads, dilations)
    return maxima, locate_maxima(x, maxima, slides, bool(column_major))


@operator
def locate_maxima(x: Tensor, maxima: Tensor, slides: Sequence[Slide], transposed: bool) -> Tensor:
    out = empty(maxima.shape, "int64")
    operands = map(kl.shaped, (out, x, maxima))
    launch(kernels.locate_maxima, out.shape, *operands, tuple(slides), transposed)
    return out


def max_roi_pool(x: Tensor, regions: TensorLike, size: Extents, *, scale: float = 1.0) -> Tensor:
    """The maximum in each of the `size` bins of each region of x (N, C, H, W): (R, C, *size).

    A row of `regions` has an index into the batch, and then left, top, right and bottom, which
    are scaled and rounded to pixels. A bin outside x gives 0.
    """
    name = "max_roi_pool"
    check_tensor(f"{name}: x", x, rank=4, dtypes=FLOATS)
    check_tensor(f"{name}: regions", regions, rank=2, dtypes=[x.dtype])
    check_shape(f"{name}: regions", regions, (regions.shape[0], 5))
    if x.shape[0] < 1:
        raise ShapeError(f"{name}: x of shape {x.shape} has no image for a region.")
    bins = integers(f"{name}: size", size, 2, least=1)
    return pool_regions(x, regions, bins, positive(f"{name}: scale", scale))  # type: ignore[arg-type]


@operator
def pool_regions(x: Tensor, regions: Tensor, bins: Sequence[int], scale: float) -> Tensor:
    """A bin may be the whole image, so a loop budget splits that into parts of some rows."""
    pixels = with_bindable_pixels(permuted(x, CHANNELS_LAST))
    (_, height, width, channels), budget = pixels.shape, target().loop_budget
    rows, parts = height, 1
    if budget and height * (width + 2) >= budget:
        rows = larger((budget - 1) // (width + 2), 1)
        parts = ceil_divide(height, rows)
    out = empty((parts, regions.shape[0], *bins, channels), x.dtype)
    lanes = vector_lanes(channels, target().lanes())
    problem = "max_roi_pool: a region's index is outside the batch."
    flag = fault_flag(OutOfRange, problem, tells_value=True)
    grid = *out.shape[:-1], ceil_divide(channels, lanes)
    operands = map(kl.shaped, (out, pixels, regions))
    launch(kernels.pool_regions, grid, *operands, flag, scale, rows, lanes)
    return permuted(picked(out, 0, 0) if rows is height else reductions.max(out, 0), CHANNELS_FIRST)
