"""Operators that read feature maps between their pixels, at places that come from data."""

from collections.abc import Sequence
from math import prod
from typing import Any

import devmem_shaders as kl
from devmem.errors import LimitExceeded, ShapeError
from devmem.launch.assignment import copy
from devmem.launch.expression import passing
from devmem.launch.layout import CHANNELS_FIRST, expanded, permuted, swapped, vector_lanes, view
from devmem.launch.operator import operator
from devmem.launch.primitives import affords, empty, launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    INTEGERS,
    check_shape,
    check_tensor,
    integer,
    integers,
    one_of,
    ranks_from,
    real,
)
from devmem.ops.general.bounds import upper_bound
from devmem.ops.general.indexing import binding_parts, extents_of
from devmem.ops.general.scatter import row_numbers
from devmem.ops.general.sorting import as_matrix
from devmem.spec import dense_strides
from devmem_shaders.kernels import sampling as kernels
from devmem_shaders.kernels.sampling import SPARE_SAMPLES
from devmem_shaders.sizes import at_most, ceil_divide, example, larger, same, smaller

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_MOST_TAPS = 64
_MOST_SAMPLES = 1024
_FEWEST_CHANNELS = 4
"""That are worth a vector."""


def _channels_last(x: Tensor, reads: int) -> Tensor:
    """A view with the channels as its last axis, of a copy if so many reads repay one."""
    moved = permuted(x, [0, *range(2, x.ndim), 1])
    repays = at_most(_FEWEST_CHANNELS, x.shape[1]) and example(reads) >= example(x.size) // 2
    copies = not same(moved.strides[-1], 1) and repays and affords(example(x.nbytes))
    return copy(moved) if copies else moved


def _check_pixels(name: str, x: Tensor) -> None:
    if any(extent < 1 for extent in x.shape[2:]):
        raise ShapeError(f"{name}: x of shape {x.shape} has no pixels to sample.")


@operator
def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding: str = "zeros",
    *,
    align_corners: bool = False,
) -> Tensor:
    """Sample x (N, C, *space) at the points of `grid` (N, *points, axes), into (N, C, *points).

    A point lists its coordinates from the last axis to the first. -1 and 1 are the outer edges of
    the outermost pixels, or their centres with `align_corners`. `mode` is "nearest", "linear" or
    "cubic". `padding` is "zeros", "border" or "reflection".
    """
    one_of("grid_sample: mode", mode, _TAPS)
    one_of("grid_sample: padding", padding, ("zeros", "border", "reflection"))
    check_tensor(
        "grid_sample: x", x, rank=ranks_from(3), dtypes=() if mode == "nearest" else FLOATS
    )
    check_tensor("grid_sample: the grid", grid, rank=x.ndim, dtypes=FLOATS)
    (images, channels, *space), points = x.shape, grid.shape[1:-1]
    check_shape("grid_sample: the grid", grid, (images, *points, len(space)))
    _check_pixels("grid_sample", x)
    if (taps := _TAPS[mode] ** len(space)) > _MOST_TAPS:
        raise LimitExceeded(
            f"grid_sample: the mode {mode!r} takes no more than three spatial axes."
        )
    count, rows = prod(points), as_matrix(grid, grid.ndim - 1)
    places = view(rows, (images, len(space), count), (rows.strides[0] * count, *rows.strides[::-1]))
    source = _channels_last(x, images * channels * count * taps)
    by_channel = same(source.strides[-1], 1) and at_most(_FEWEST_CHANNELS, channels)
    # Each lane of each tap is a load of its own in the code, unless vectors run along channels.
    most = target().lanes(max(x.dtype.itemsize, 4))
    lanes = vector_lanes(channels, most) if by_channel else min(most, _MOST_TAPS // taps)
    shape = images, channels, *points
    out = empty(shape, x.dtype, [0, *range(2, x.ndim), 1] if by_channel else None)
    flat = view(out, (images, channels, count), (*out.strides[:2], channels if by_channel else 1))
    share = 16 * lanes if by_channel else 16
    boxes = images, ceil_divide(channels, share), count if by_channel else ceil_divide(count, lanes)
    views = [swapped(flat) if by_channel else flat, source, places]
    wrap = passing(views, len(boxes), x.ndim)
    sampling = kernels.Sampling(mode, padding, bool(align_corners))
    launch(kernels.sample_grid, boxes, *map(wrap, views), sampling, lanes, by_channel, share)
    return out


def affine_grid(theta: Tensor, size: Sequence[int], *, align_corners: bool = False) -> Tensor:
    """The grid (N, *size, axes) with which `grid_sample` applies affine maps (N, axes, axes + 1).

    `size` has two or three extents.
    """
    check_tensor("affine_grid: theta", theta, rank=3, dtypes=FLOATS)
    extents = extents_of("affine_grid: size", size)
    if (rank := len(extents)) not in (2, 3) or theta.shape[1:] != (rank, rank + 1):
        raise ShapeError(f"affine_grid: theta of shape {theta.shape} does not fit the size {size}.")
    return _affine_grid(theta, extents, bool(align_corners))


@operator
def _affine_grid(theta: Tensor, extents: Sequence[int], align_corners: bool) -> Tensor:
    (*outer, width), (images, rank, _) = extents, theta.shape
    out, lanes = empty((images, *extents, rank), theta.dtype), target().lanes()
    shape = images, *outer, width * rank
    rows, boxes = view(out, shape, dense_strides(shape)), (*shape[:-1], ceil_divide(width, lanes))
    launch(kernels.fill_affine_grid, boxes, rows, theta, align_corners, lanes)
    return out


@operator
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    size: int | Sequence[int] = 1,
    *,
    scale: float = 1.0,
    samples: int = 0,
    mode: str = "average",
    half_pixel: bool = True,
) -> Tensor:
    """Pool regions of x (N, C, H, W) into bins: (regions, C, *size).

    `regions` has rows (x1, y1, x2, y2), which `scale` turns into pixels, and `images` says which
    image each is of. A bin has `samples` bilinear samples along each axis, or with 0 about one in
    each pixel. `mode` is "average", or "max" for the largest weighted pixel of any sample.
    """
    check_tensor("roi_align: x", x, rank=4, dtypes=FLOATS)
    check_tensor("roi_align: the regions", regions, rank=2, dtypes=FLOATS)
    check_tensor("roi_align: the images", images, rank=1, dtypes=INTEGERS)
    check_shape("roi_align: the regions", regions, (images.size, 4))
    _check_pixels("roi_align", x)
    bins = integers("roi_align: size", size, 2, least=1)
    samples = integer("roi_align: samples", samples, least=0, most=_MOST_SAMPLES)
    is_maximum = one_of("roi_align: mode", mode, ("average", "max")) == "max"
    factor: Any = kl.runtime(real("roi_align: scale", scale))
    pooling = kernels.Pooling(factor, samples, bool(half_pixel), is_maximum)
    channels, machine = x.shape[1], target()
    out = empty((images.size, *bins, channels), x.dtype)
    numbers = row_numbers("roi_align", x, expanded(images, [0]), [0], [1], [0], from_end=False)
    source = _channels_last(x, out.size * 4 * (samples or 2) ** 2)
    registers = 4 if machine.serial and same(source.strides[-1], 1) else 1
    lanes = vector_lanes(channels, registers * machine.lanes())
    rows, columns = (samples or extent + SPARE_SAMPLES for extent in x.shape[2:])
    share, skips = rows, range(1)
    if machine.loop_budget:  # which the samples of one large bin may exceed
        share = max((machine.loop_budget - 8) // (upper_bound(columns, 256, 2) + 3), 1)
        skips = range(0, upper_bound(rows, 256, 2), share)
    for skip in skips:
        boxes = (
            images.size * smaller(larger(rows - skip, 0), 1),
            ceil_divide(channels, lanes),
            *bins,
        )
        for first, part in binding_parts(source, 0):
            tensors = out, part, regions, numbers
            launch(kernels.align_regions, boxes, *tensors, pooling, lanes, first, skip, share)
    return permuted(out, CHANNELS_FIRST)
