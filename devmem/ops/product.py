"""Schedules the sums of products behind convolutions and matrix products."""

from collections.abc import Sequence
from math import prod

import devmem_shaders as kl
from devmem.graph.operator import empty, launch, target
from devmem.ops.expression import Expression
from devmem.ops.layout import broadcast, reshaped
from devmem.tensor import Tensor
from devmem_shaders.kernels import product as kernels
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.product import Tile
from devmem_shaders.kernels.window import Window

_LONGEST_SUM = 1 << 15
"""Longer sums are split: they would lose accuracy, and outrun a loop budget."""
_CACHED_WEIGHT_BYTES = 512 << 10


def multiply(
    views: Sequence[Tensor],
    epilogue: Expression,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    window: Window = Window(),
) -> None:
    """Inside an operator: correlate, and store through the epilogue.

    `views` are the epilogue's, each (groups, batch, height, width, filters). `x` is (groups,
    batch, height, width, depth), `filters` (groups, window height, window width, depth, filters)
    and `bias` (groups, filters). All may have any strides.
    """
    if views[0].size == 0:
        return
    if window == Window():
        x, *views = _in_one_row([x, *views])
    out, depth = views[0], x.shape[-1]
    tile = _tile(out)
    packed = _pack(filters, bias, tile.filters)
    splits = _splits(depth, window.taps)
    final = epilogue.output([broadcast(each, (1, *out.shape)) for each in views], kl.fixed)
    if splits == 1:
        _launch(final, 1, out, x, packed, window, tile)
        return
    partial = kl.fixed(empty((splits, *out.shape), "float32"))
    _launch(Output(partial, 0, (None,)), splits, out, x, packed, window, tile)
    lanes = target().lanes()
    launch(kernels.sum_splits, (*out.shape[:-1], -(-out.shape[-1] // lanes)), final, partial, lanes)


def _in_one_row(tensors: list[Tensor]) -> list[Tensor]:
    """Pixels that need no neighbours fill tiles better as one long row."""
    rows = [reshaped(x, (x.shape[0], 1, 1, prod(x.shape[1:4]), x.shape[4])) for x in tensors]
    return tensors if any(row is None for row in rows) else [row for row in rows if row is not None]


def _tile(out: Tensor) -> Tile:
    machine, (_, batch, height, width, filters) = target(), out.shape
    lanes = machine.lanes()
    if machine.serial:
        vectors = min(2, -(-filters // lanes))
        return Tile(
            _even_share(width, min(14, (machine.registers - 2) // vectors - 1)), vectors, lanes
        )
    side = 16 if machine.emulated else 4
    return Tile(_even_share(batch * height * width, side), min(side // 4, -(-filters // 4)), lanes)


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return -(-total // -(-total // most))


def _splits(depth: int, taps: int) -> int:
    wanted = max(1, -(-depth * taps // _LONGEST_SUM))
    return max(1, -(-depth // max(1, kernels.split_depth(depth, wanted))))


def _pack(filters: Tensor, bias: Tensor | None, width: int) -> Tensor:
    """Panels of `width` filters, each of which a tile reads from start to end."""
    shared = filters.strides[0] == 0 and (bias is None or bias.strides[0] == 0)
    groups, *taps_and_depth, total = filters.shape
    shape = (-(-total // width), 1 + prod(taps_and_depth), width)
    packed = empty((1 if shared else groups, *shape), filters.dtype)
    lanes = target().lanes()
    launch(kernels.pack_filters, (*packed.shape[:3], width // lanes), packed, filters, bias, lanes)
    return broadcast(packed, (groups, *shape))


def _launch(
    output: Output, splits: int, out: Tensor, x: Tensor, packed: Tensor, window: Window, tile: Tile
) -> None:
    groups, batch, height, width, filters = out.shape
    operands = output, kl.fixed(x), kl.fixed(packed), window, tile
    across = -(-filters // tile.filters)
    if target().serial:
        # Whichever of the weights and the input stays in the cache is the one read repeatedly.
        panels_first = packed.nbytes // groups > _CACHED_WEIGHT_BYTES
        tiles = batch * height, -(-width // tile.pixels)
        grid = (across, *tiles) if panels_first else (*tiles, across)
        launch(kernels.product_by_rows, (splits, groups, *grid), *operands, panels_first)
    else:
        step = 4 if x.shape[-1] % 4 == 0 else 1
        down = -(-batch * height * width // tile.pixels)
        launch(kernels.product_in_registers, (splits, groups, across, down), *operands, step)
