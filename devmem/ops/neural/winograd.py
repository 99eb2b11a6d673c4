"""3x3 convolutions with fewer multiplications, where the weights are transformed only once."""

from collections.abc import Sequence

import numpy as np

import devmem_shaders as kl
from devmem.launch.expression import Expression
from devmem.launch.layout import narrowed, permuted, split, view
from devmem.launch.primitives import (
    affords,
    choose,
    empty,
    is_constant,
    launch,
    sticky_choice,
    target,
)
from devmem.memory.tensor import Tensor
from devmem.ops.general import product
from devmem.ops.neural.grouped import with_bindable_pixels
from devmem_shaders.kernels import winograd as kernels
from devmem_shaders.kernels.window import Window
from devmem_shaders.kernels.winograd_error import LIMITS, Team, channel_shares, error_limits
from devmem_shaders.sizes import ceil_divide, example

_FEWEST_CHANNELS = 32
"""With fewer, the transforms cost more than they save."""
_MOST_CHANNELS = product.LONGEST_SUM // 3
"""A direct tile adds up three taps of every channel in one sum."""
_LARGEST_TEAM = 16
_MOST_WEIGHT_BYTES = 32 << 20
"""Transformed weights beyond this cost much memory, and come too slowly from it to gain much."""


def tile_size(x: Tensor, weights: Tensor, out: Tensor, window: Window) -> int | None:
    """The best size of tile for tensors in NHWC, or None where summing directly is better."""
    machine, (batch, height, width, filters) = target(), out.shape
    plain = all((slide.size, slide.stride, slide.dilation) == (3, 1, 1) for slide in window)
    wide = min(filters, weights.shape[1]) >= _FEWEST_CHANNELS and weights.shape[1] == x.shape[3]
    wide &= weights.shape[1] <= _MOST_CHANNELS
    if not (plain and wide and x.dtype == weights.dtype == np.float32 and is_constant(weights)):
        return None
    # Transformed weights are larger, so enough tiles must share each read of them.
    fewest_tiles = 32 if machine.serial else 12 if machine.emulated else 1024
    tiles = {n: batch * ceil_divide(height, n) * ceil_divide(width, n) for n in (4, 2)}
    scratch = {n: tiles[n] * (n + 2) ** 2 * (x.shape[3] + filters) * 4 for n in tiles}
    # A direct tile binds all the transformed weights, with their padding.
    room = min(_MOST_WEIGHT_BYTES, x.device.limits.max_binding // 3)
    compact = (n for n in tiles if (n + 2) ** 2 * weights.nbytes // 9 <= room)
    sizes = (n for n in compact if example(tiles[n]) >= fewest_tiles and affords(scratch[n]))
    return sticky_choice(weights.shape, choose("Winograd tile", next(sizes, None), (4, 2, None)))


def convolve(
    views: Sequence[Tensor],
    epilogue: Expression,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: Window,
    size: int,
) -> None:
    x, (batch, height, width, filters) = with_bindable_pixels(x), views[0].shape
    depth, points, lanes = x.shape[3], (size + 2) ** 2, target().lanes()
    tiles = batch * ceil_divide(height, size), ceil_divide(width, size)
    transformed = empty((points, depth, filters), "float32")
    middles = empty((depth, len(kernels.MIDDLE_TAPS), filters), "float32")
    launch(kernels.winograd_filters, (depth, filters), transformed, middles, weights, size)
    inputs, products = (
        empty((*tiles, points * n + kernels.TAIL), "float32") for n in (depth, filters)
    )
    machine = target()
    team = Team(1 if machine.emulated else min(machine.lockstep, _LARGEST_TEAM), lanes)
    operands = map(kl.shaped, (inputs, x, *_error_tables(weights, bias)))
    group = team.members if team.members > 1 else None
    launch(kernels.winograd_input, tiles, *operands, window.shaped(), size, team, group=group)
    packed = product.multiply(
        [_by_point(products, points)],
        Expression.result(x.dtype),
        _by_point(inputs, points),
        view(transformed, (points, 1, 1, depth, filters), (depth * filters, 0, 0, filters, 1)),
        in_whole_rows=True,
    )
    output, grid = epilogue.output(views, kl.shaped), (*tiles, ceil_divide(filters, lanes))
    image = kernels.Image(*map(kl.runtime, (*x.shape[1:3], window.y.before, window.x.before)))
    down = kl.runtime(ceil_divide(height, size))
    launch(
        kernels.winograd_direct, grid, products, inputs, packed, middles, image, down, size, lanes
    )
    launch(kernels.winograd_output, grid, output, kl.shaped(products), bias, size, lanes)


def _error_tables(weights: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    filters, depth = weights.shape[:2]
    shares, limits = empty((depth,), "float32"), empty((LIMITS, filters), "float32")
    known_bias = bias if bias is not None and is_constant(bias) else None
    launch(channel_shares, (depth,), shares, weights)
    launch(error_limits, (filters,), limits, weights, known_bias, shares)
    return shares, limits


def _by_point(tiles: Tensor, points: int) -> Tensor:
    """In memory, tile follows tile, so that bands of rows are contiguous."""
    without_tail = narrowed(tiles, 2, range(tiles.shape[2] - kernels.TAIL))
    return split(permuted(split(without_tail, 2, points), (2, 0, 1, 3)), 1, 1)
