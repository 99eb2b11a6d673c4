"""3x3 convolutions with fewer multiplications, where the weights are transformed only once."""

from collections.abc import Sequence

import devmem_shaders as kl
from devmem.launch.expression import Expression
from devmem.launch.layout import expanded, narrowed, permuted, split
from devmem.launch.primitives import (
    affords,
    choose,
    empty,
    is_constant,
    launch,
    place_in_bands,
    sticky_choice,
    target,
)
from devmem.memory.tensor import Tensor
from devmem.ops.general import product
from devmem.ops.general.slide import with_dense_channels
from devmem.ops.neural.grouped import with_bindable_pixels
from devmem_shaders.kernels import winograd as kernels
from devmem_shaders.kernels.window import Window
from devmem_shaders.kernels.winograd_error import LIMITS, Team, channel_shares, error_limits
from devmem_shaders.module import MAX_PRIVATE_BYTES
from devmem_shaders.sizes import ceil_divide, even_share, example, round_up, same, varies

_FEWEST_CHANNELS = 32
"""With fewer, the transforms cost more than they save, unless they stay in the cache."""
_FEWEST_IN_ONE = 12
_MOST_CHANNELS = product.LONGEST_SUM // 3
"""A direct tile adds up three taps of every channel in one sum."""
_LARGEST_TEAM = 16
_MOST_WEIGHT_BYTES = 32 << 20
"""Transformed weights beyond this cost much memory, and come too slowly from it to gain much."""
_MOST_CACHED_BYTES, _MOST_STREAMED_BYTES, _LONG_BLOCK = 768 << 10, 5 << 19, 9
"""Each block of the single kernel reads all the transformed weights. Only a long one has the time
to take them from the last level of the cache."""
_MOST_BYTES_IN_ONE = 6 << 20
"""Up to here it still beats a direct sum, so it serves where a limit leaves no room for scratch."""
_SHARES_IN_ONE = {4: 2, 2: 8}
"""By tile size: it asks for this part of the scratch, so that limits take large tiles first."""
_SHORT_BLOCK = 5
_BINDINGS_IN_ONE = 6
"""Besides those of the epilogue."""


def tile_size(x: Tensor, weights: Tensor, views: Sequence[Tensor], window: Window) -> int | None:
    """The best size of tile for tensors in NHWC, or None where summing directly is better."""
    machine, (batch, height, width, filters), depth = target(), views[0].shape, weights.shape[1]
    plain = all((slide.size, slide.stride, slide.dilation) == (3, 1, 1) for slide in window)
    if not (plain and depth == x.shape[3] and depth <= _MOST_CHANNELS and is_constant(weights)):
        return None
    is_wide = min(filters, depth) >= _FEWEST_CHANNELS
    if not (is_wide or (depth >= _FEWEST_IN_ONE and _is_faster_in_one(depth, views, 4))):
        return None
    # Transformed weights are larger, so enough tiles must share each read of them.
    fewest_tiles = 32 if machine.serial else 12 if machine.emulated else 1024
    tiles = {size: _tile_count(views[0], size) for size in (4, 2)}
    # A direct tile binds all the transformed weights, with their padding.
    room = min(_MOST_WEIGHT_BYTES, x.device.limits.max_binding // 3)

    # A serial target leaves out the taps over padding, which are most of a tiny image's.
    taps = batch * (3 * height - 2) * (3 * width - 2)

    def pays(size: int) -> bool:
        points = (size + 2) ** 2
        nbytes = 4 * points * depth * filters
        # Halves are meant to save memory, so large transformed weights must serve a large image.
        is_dear = weights.dtype.itemsize == 2 and nbytes > _MOST_STREAMED_BYTES
        if nbytes > room or example(tiles[size]) < fewest_tiles * (4 if is_dear else 1):
            return False
        return not machine.serial or 3 * points * example(tiles[size]) <= 2 * example(taps)

    def fits(size: int) -> bool:
        # One kernel needs no scratch, but bands still hold a row of tiles for each such layer.
        share = _SHARES_IN_ONE[size] if _longest_block(depth, views, size) else 1
        return affords(_scratch(depth, views, size) // share)

    # A narrow layer takes small tiles only in place of large ones that a limit rules out.
    sizes = filter(pays, tiles) if is_wide or pays(4) else ()
    best = next(filter(fits, sizes), None)
    return sticky_choice(weights.shape, choose("Winograd tile", best, (4, 2, None)))


def _scratch(depth: int, views: Sequence[Tensor], size: int) -> int:
    """The bytes of all tiles' transformed inputs and products."""
    return 4 * (size + 2) ** 2 * _tile_count(views[0], size) * (depth + views[0].shape[3])


def _tile_count(out: Tensor, size: int) -> int:
    batch, height, width, _ = out.shape
    return batch * ceil_divide(height, size) * ceil_divide(width, size)


def _weight_bytes(depth: int, views: Sequence[Tensor], size: int) -> int:
    return 4 * (size + 2) ** 2 * depth * round_up(views[0].shape[3], target().lanes())


def _longest_block(depth: int, views: Sequence[Tensor], size: int) -> int:
    """The most tiles that one kernel can take through all steps at once, or 0."""
    machine = target()
    if not machine.serial or _BINDINGS_IN_ONE + len(views) > machine.bindings:
        return 0
    lanes, vectors = machine.lanes(), product.panel_vectors(views[0].shape[3])
    kept = sum(kernels.kept_floats(size, channels, lanes) for channels in (depth, vectors * lanes))
    most = min(MAX_PRIVATE_BYTES // (4 * kept), product.pixels_in_registers(vectors))
    return most if most > 3 and _weight_bytes(depth, views, size) <= _MOST_BYTES_IN_ONE else 0


def _is_faster_in_one(depth: int, views: Sequence[Tensor], size: int) -> bool:
    most, tiles = _longest_block(depth, views, size), example(_tile_count(views[0], size))
    are_long = min(most, tiles // target().units) >= _LONG_BLOCK
    room = _MOST_STREAMED_BYTES if are_long else _MOST_CACHED_BYTES
    return most > 0 and _weight_bytes(depth, views, size) <= room


def convolve(
    views: Sequence[Tensor],
    epilogue: Expression,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: Window,
    size: int,
) -> None:
    """Whatever the dtype, all that is transformed is f32: halves would be too inexact."""
    x, (batch, height, width, filters) = (
        with_bindable_pixels(with_dense_channels(x)),
        views[0].shape,
    )
    machine, depth, points, lanes = target(), x.shape[3], (size + 2) ** 2, target().lanes()
    down, across = ceil_divide(height, size), ceil_divide(width, size)
    grid, tiles = (batch * down, across), kernels.Tiles(size, kl.shaped(down))
    transformed = empty((points, depth, filters), "float32")
    middles = empty((depth, len(kernels.MIDDLE_TAPS), filters), weights.dtype)
    launch(kernels.winograd_filters, (depth, filters), transformed, middles, weights, size)
    factors = expanded(transformed, (1, 2))
    estimates = [*map(kl.shaped, _error_tables(weights, bias))]
    output = epilogue.output(views, kl.shaped)
    most, place = _longest_block(depth, views, size), None
    scratch = 0 if _is_faster_in_one(depth, views, size) else _scratch(depth, views, size)
    if most and example(across) >= _SHORT_BLOCK:
        place = place_in_bands(example(height), x.nbytes + views[0].nbytes + scratch // 2)
    if most and (place is not None or same(scratch, 0) or not affords(scratch)):
        tile, panels = product.pack_for_tiles(factors)
        tiles, blocks, most = _blocks(views[0], tiles, min(most, tile.pixels), place)
        tables = kl.shaped(panels), kl.shaped(middles), *estimates
        arguments = output, kl.shaped(x), *tables, bias, window.shaped(), tiles
        launch(kernels.winograd_in_one, blocks, *arguments, tile._replace(pixels=most))
        return

    inputs, products = (
        empty((*grid, points * n + kernels.TAIL), "float32") for n in (depth, filters)
    )
    team = Team(1 if machine.emulated else min(machine.lockstep, _LARGEST_TEAM), lanes)
    operands = kl.shaped(inputs), kl.shaped(x), *estimates
    group = team.members if team.members > 1 else None
    launch(kernels.winograd_input, grid, *operands, window.shaped(), tiles, team, group=group)
    sums, terms = _by_point(products, points), _by_point(inputs, points)
    packed = product.multiply(
        [sums], Expression.result(sums.dtype), terms, factors, in_whole_rows=True
    )
    by_filter = *grid, ceil_divide(filters, lanes)
    # All layers share one build of this rare work.
    image = kernels.Image(*map(kl.runtime, (window.y.before, window.x.before, *x.shape[1:3])))
    general = image, tiles._replace(down=kl.runtime(down)), lanes
    launch(kernels.winograd_direct, by_filter, products, inputs, packed, middles, *general)
    launch(kernels.winograd_output, by_filter, output, kl.shaped(products), bias, tiles, lanes)


def _blocks(
    out: Tensor, tiles: kernels.Tiles, most: int, place: int | None
) -> tuple[kernels.Tiles, list[int], int]:
    """The tiles of the single kernel, its grid, and the length of a block.

    In narrow bands, a block stays in its row, and each layer's tiles start one row higher than
    those of the layer before. A row of tiles then needs no more than the same row of that layer.
    """
    (batch, height, width, _), size = out.shape, tiles.size
    if place is None:
        rows, total, least = [], _tile_count(out, size), 1
    else:
        down = ceil_divide(height + place % size, size)
        tiles = kernels.Tiles(size, kl.runtime(down), kl.runtime(place % size))
        rows, total, least = [batch * down], ceil_divide(width, size), _SHORT_BLOCK
    if not varies(total):  # each core gets as many blocks, of one length
        most = even_share(max(ceil_divide(total, target().units), least), most)
    return tiles, [*rows, ceil_divide(total, most)], most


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
