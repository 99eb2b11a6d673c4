"""3x3 convolutions with fewer multiplications, where the weights are transformed only once."""

from collections.abc import Sequence

import numpy as np

import devmem_shaders as kl
from devmem.graph.operator import (
    affords,
    as_before,
    choose,
    empty,
    is_constant,
    launch,
    target,
)
from devmem.ops import product
from devmem.ops.expression import Expression
from devmem.ops.layout import narrowed, permuted, split, view
from devmem.tensor import Tensor
from devmem_shaders.kernels.window import Window
from devmem_shaders.kernels.winograd import winograd_filters, winograd_input, winograd_output
from devmem_shaders.sizes import ceil_divide

_FEWEST_CHANNELS = 32
"""With fewer, the transforms cost more than they save."""
_MOST_WEIGHT_BYTES = 32 << 20
"""Transformed weights beyond this cost much memory, and come too slowly from it to gain much."""


def tile_size(x: Tensor, weights: Tensor, out: Tensor, window: Window) -> int | None:
    """The best size of tile for tensors in NHWC, or None where summing directly is better."""
    machine, (batch, height, width, filters) = target(), out.shape
    plain = all((slide.size, slide.stride, slide.dilation) == (3, 1, 1) for slide in window)
    wide = min(filters, weights.shape[1]) >= _FEWEST_CHANNELS and weights.shape[1] == x.shape[3]
    if not (plain and wide and x.dtype == weights.dtype == np.float32 and is_constant(weights)):
        return None
    # Transformed weights are larger, so enough tiles must share each read of them.
    fewest_tiles = 32 if machine.serial else 12 if machine.emulated else 1024
    tiles = {n: batch * ceil_divide(height, n) * ceil_divide(width, n) for n in (4, 2)}
    scratch = {n: tiles[n] * (n + 2) ** 2 * (x.shape[3] + filters) * 4 for n in tiles}
    compact = (n for n in tiles if (n + 2) ** 2 * weights.nbytes // 9 <= _MOST_WEIGHT_BYTES)
    sizes = (n for n in compact if tiles[n] >= fewest_tiles and affords(scratch[n]))
    return as_before(weights.shape, choose("Winograd tile", next(sizes, None), (4, 2, None)))


def convolve(
    views: Sequence[Tensor],
    epilogue: Expression,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: Window,
    size: int,
) -> None:
    batch, height, width, filters = views[0].shape
    depth, points, lanes = x.shape[3], (size + 2) ** 2, target().lanes()
    tiles = batch * ceil_divide(height, size), ceil_divide(width, size)
    transformed = empty((points, depth, filters), "float32")
    launch(winograd_filters, (depth, filters), transformed, weights, size)
    inputs, products = _tiles(tiles, points, depth), _tiles(tiles, points, filters)
    operands = kl.fixed(inputs), kl.fixed(x), window
    launch(winograd_input, (*tiles, ceil_divide(depth, lanes)), *operands, size, lanes)
    product.multiply(
        [_by_point(products)],
        Expression.result(x.dtype),
        _by_point(inputs),
        view(transformed, (points, 1, 1, depth, filters), (depth * filters, 0, 0, filters, 1)),
    )
    output, grid = epilogue.output(views, kl.fixed), (*tiles, ceil_divide(filters, lanes))
    launch(winograd_output, grid, output, kl.fixed(products), bias, size, lanes)


def _tiles(tiles: tuple[int, int], points: int, channels: int) -> Tensor:
    """Tile after tile, so that bands of rows are contiguous.

    A cache line between tiles keeps their equal points out of the same cache set.
    """
    padded = empty((*tiles, points * channels + 16), "float32")
    return split(narrowed(padded, 2, range(points * channels)), 2, points)


def _by_point(tiles: Tensor) -> Tensor:
    return split(permuted(tiles, (2, 0, 1, 3)), 1, 1)
