"""Schedules the sums of products behind convolutions and matrix products."""

from collections.abc import Sequence
from functools import reduce
from math import gcd, prod
from typing import NamedTuple

import devmem_shaders as kl
from devmem.launch.expression import Expression
from devmem.launch.layout import broadcast, permuted, picked, reshaped, split
from devmem.launch.primitives import affords, choose, empty, is_constant, launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.general import pairs
from devmem_shaders.kernels import product as kernels
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.product import Tile, Weights
from devmem_shaders.kernels.product_serial import MOST_BLOCK_PIXELS, Block, Order, product_by_rows
from devmem_shaders.kernels.product_shared import (
    ACROSS,
    PANEL,
    SMALL_TILE,
    product_in_groups,
    stage_bytes,
)
from devmem_shaders.kernels.window import Window
from devmem_shaders.sizes import (
    at_most,
    capped,
    ceil_divide,
    example,
    is_multiple,
    larger,
    round_up,
    same,
    smaller,
    varies,
)

LONGEST_SUM = 5120
"""Longer sums are split. After one outlier, their roundings would add up to the error bound."""
_CACHED_WEIGHT_BYTES = 512 << 10
_CACHED_PIXEL_BYTES = 4 << 20
_MOST_UNPACKED_BYTES = 128 << 10
"""Rows that span more leave the cache between tiles, unless they are packed."""
_MOST_SPLITS_FOR_SPEED = 32
_MOST_PARTIAL_BYTES = 3 << 20
_MOST_SCATTERED_PIXELS = 8
"""Where their distances are not built in, each pixel of a tile needs a register for its address."""
_DEEP = 64
"""With so many terms a tap, and four times as many in all, finding a tile's pixels is cheap."""


class ProductPlan(NamedTuple):
    tile: Tile
    """Tiles that are not a workgroup's may be shortened, to share the pixels evenly."""
    panel_width: int
    splits: int
    members: int | None = None
    """The size of a workgroup that shares its factors."""
    step: int = 1
    """What the length of a tile is a multiple of."""


class Panels(NamedTuple):
    packed: Tensor
    has_bias_row: bool = True


def multiply(
    views: Sequence[Tensor],
    epilogue: Expression,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    window: Window = Window(),
    *,
    in_whole_rows: bool = False,
) -> Tensor | None:
    """Inside an operator: correlate, store through the epilogue, and return the packed filters.

    `views` are the epilogue's, each (groups, batch, height, width, filters). `x` is (groups,
    batch, height, width, depth), `filters` (groups, window height, window width, depth, filters)
    and `bias` (groups, filters). All may have any strides. With `in_whole_rows`, no tile holds
    parts of two rows, which a band would have to carry both of.
    """
    if same(views[0].size, 0):
        return None
    plan = _plan(views[0], x.shape[-1], window.taps)
    if same(window, Window()):
        width, most = x.shape[3], plan.tile.pixels
        if not (in_whole_rows and target().serial) or varies(width):
            x, *views = in_one_row([x, *views])
        elif width <= most:
            x, *views = in_one_row([x, *views])
            plan = plan._replace(step=width)
    out = views[0]
    weights = _panels(filters, bias, plan.panel_width)
    final = epilogue.output([broadcast(each, (1, *out.shape)) for each in views], kl.shaped)
    if same(plan.splits, 1):
        if pairs.suit(out, x, weights.packed):
            pairs.multiply(final, out, x, weights.packed, window)
        else:
            launch_product(final, out, x, weights, window, plan)
        return weights.packed
    # Pixel after pixel, as the result is, so that bands of rows are contiguous.
    partial = kl.shaped(empty((plan.splits, *out.shape), "float32", (2, 3, 4, 0, 1, 5)))
    launch_product(Output(partial, 0, (None,)), out, x, weights, window, plan)
    lanes = target().lanes()
    grid = *out.shape[:-1], ceil_divide(out.shape[-1], lanes)
    launch(kernels.sum_splits, grid, final, partial, lanes)
    return weights.packed


def pack_for_tiles(filters: Tensor) -> tuple[Tile, Tensor]:
    """On a serial target: the largest tile and the panels that `multiply` would use."""
    vectors = panel_vectors(filters.shape[-1])
    tile = Tile(pixels_in_registers(vectors), vectors, target().lanes())
    return tile, _pack(filters, None, tile.filters)


def in_one_row(tensors: list[Tensor]) -> list[Tensor]:
    """Pixels that need no neighbours fill tiles better as one long row."""
    rows = [reshaped(x, (x.shape[0], 1, 1, prod(x.shape[1:4]), x.shape[4])) for x in tensors]
    return tensors if any(row is None for row in rows) else [row for row in rows if row is not None]


def pixels_in_registers(vectors: int) -> int:
    """The most pixels whose sums, of so many vectors each, leave registers for the factors."""
    spare = 2 if target().multiply_add else 5  # SSE's code also loads four pixels ahead
    return min(14, (target().registers - spare) // vectors - 1)


def vectors_in_a_tile() -> int:
    """Many narrow registers take a squarer tile, which needs fewer loads for its arithmetic."""
    machine = target()
    return 4 if machine.serial and machine.vector_bytes == 16 and machine.registers >= 32 else 2


def panel_vectors(filters: int) -> int:
    """A tile's vectors on a serial target: the usual number, unless more leave fewer unused."""
    usual, needed = vectors_in_a_tile(), ceil_divide(filters, target().lanes())
    if varies(needed) or target().registers < 32:
        return capped(needed, usual)
    return min(min(usual, needed), 3, 5, key=lambda vectors: round_up(needed, vectors))


def _plan(out: Tensor, depth: int, taps: int) -> ProductPlan:
    """The panels' width depends on the filters alone, so that new sizes need no new packing."""
    machine, (groups, batch, height, width, filters) = target(), out.shape
    lanes, pixels = machine.lanes(), batch * height * width
    needed = 1 if depth * taps <= LONGEST_SUM else ceil_divide(depth * taps, LONGEST_SUM)
    widest = capped(ceil_divide(filters, lanes), 4)
    if machine.serial:
        vectors = choose("vectors", panel_vectors(filters), range(1, widest + 1))
        tile = Tile(pixels_in_registers(vectors), vectors, lanes)
        return ProductPlan(tile, tile.filters, _splits(depth, needed))
    if machine.emulated:  # a load costs as much as dozens of multiplications, and a spill little
        tile = Tile(16, widest, lanes)
        return ProductPlan(tile, tile.filters, _splits(depth, needed))

    def busy(workers: int, wanted: int, terms: int) -> int:
        """How many splits keep the device busy, as long as each has enough terms to sum."""
        room = _MOST_PARTIAL_BYTES // larger(4 * out.size, 1)
        limits = wanted // larger(workers, 1), terms // 64, room, _MOST_SPLITS_FOR_SPEED
        splits = reduce(smaller, limits) * out.dtype.itemsize // 4  # partial sums stay f32
        while example(splits) > max(example(needed), 1) and not affords(4 * out.size * splits):
            splits //= 2
        return larger(needed, splits) if example(splits) > 1 else needed

    members, wide = _members(), varies(filters) or filters >= 16
    shared = members and example(pixels) >= 8 and wide and not same(depth, 0)
    # Bands advance by whole workgroups, so each holds many pixels. A tight limit rules that out.
    if not shared or not affords(4 * filters * capped(pixels, 64)):
        tile, width = Tile(4, 1, lanes), PANEL if wide else round_up(filters, lanes)
        invocations = groups * ceil_divide(pixels, tile.pixels) * ceil_divide(filters, lanes)
        return ProductPlan(
            tile, width, _splits(depth, busy(invocations, 256 * machine.units, depth))
        )

    def workgroups(tile: Tile) -> int:
        down = ceil_divide(pixels, members // ACROSS * tile.pixels)
        return groups * down * ceil_divide(filters, ACROSS * tile.filters)

    def is_filled(tile: Tile) -> bool:
        return example(workgroups(tile)) >= machine.units and example(filters) > 32 * tile.vectors

    tiles = [Tile(8, 2, lanes), Tile(8, 1, lanes)]
    tiles = [each for each in tiles if stage_bytes(each, members) <= machine.group_memory]
    tile = choose("tile", next(filter(is_filled, tiles), SMALL_TILE), [*tiles, SMALL_TILE])
    splits = _splits(depth * taps, busy(workgroups(tile), 2 * machine.units, depth * taps))
    return ProductPlan(tile, PANEL, splits, members)


def _members() -> int:
    """The largest workgroup that the device has room for, or 0."""
    machine = target()
    largest = machine.group_size if machine.group_size > 1 else 128  # at 1, workgroups are emulated
    sizes = (k for k in (256, 128, 64, 32) if stage_bytes(SMALL_TILE, k) <= machine.group_memory)
    return next((size for size in sizes if size <= largest), 0)


def _splits(terms: int, wanted: int) -> int:
    """Return about the wanted number of splits. None is empty, unless sizes vary."""
    if varies(terms) or varies(wanted):
        return wanted
    return ceil_divide(terms, kernels.split_depth(terms, wanted)) if wanted > 1 and terms else 1


def _panels(filters: Tensor, bias: Tensor | None, width: int) -> Panels:
    """Panels of `width` filters. A small matrix that changes on every run is read where it lies."""
    _, *window, depth, total = filters.shape
    is_matrix = window == [1, 1] and bias is None and same(filters.strides[-1], 1)
    if target().serial and is_matrix and is_multiple(total, width) and not is_constant(filters):
        span, most = depth * filters.strides[-2] * filters.dtype.itemsize, filters.device.limits
        if 0 < example(span) <= _MOST_UNPACKED_BYTES and span <= most.max_binding // 2:
            matrices = picked(picked(filters, 1, 0), 1, 0)
            return Panels(permuted(split(matrices, 2, total // width), (0, 2, 1, 3)), False)
    return Panels(_pack(filters, bias, width))


def _pack(filters: Tensor, bias: Tensor | None, width: int) -> Tensor:
    """A tile reads each panel from start to end."""
    shared = same(filters.strides[0], 0) and (bias is None or same(bias.strides[0], 0))
    groups, *taps_and_depth, total = filters.shape
    shape = (ceil_divide(total, width), 1 + prod(taps_and_depth), width)
    packed = empty((1 if shared else groups, *shape), filters.dtype)
    pack_into(packed, filters, bias, width if target().serial else target().lanes())
    return broadcast(packed, (groups, *shape))


def pack_into(packed: Tensor, filters: Tensor, bias: Tensor | None, lanes: int) -> None:
    """Packing that runs once takes few lanes: that is built sooner, and serves every width."""
    width, operands = packed.shape[-1], [packed, filters]
    if not is_constant(filters):
        operands = [*map(kl.shaped, operands)]
    elif target().serial:
        lanes = gcd(lanes, target().lanes() if same(filters.strides[-1], 1) else 4)
    parts = [width // lanes] if lanes < width else []  # a last axis of 1 would slow a serial target
    launch(kernels.pack_filters, (*packed.shape[:3], *parts), *operands, bias, lanes)


def launch_product(
    output: Output, out: Tensor, x: Tensor, panels: Panels, window: Window, plan: ProductPlan
) -> None:
    groups, batch, height, width, filters = out.shape
    tile, pixels, packed = plan.tile, batch * height * width, panels.packed
    weights = Weights(kl.shaped(packed), panels.has_bias_row)
    operands = output, kl.shaped(x), weights, window.shaped()
    grid: tuple[int, ...]
    if plan.members:
        down = ceil_divide(pixels, plan.members // ACROSS * tile.pixels)
        grid = plan.splits, groups, down, ceil_divide(packed.shape[1], tile.vectors)
        launch(product_in_groups, grid, *operands, tile, plan.members, group=plan.members)
    elif target().serial:
        tile, block = _blocks(out, x, window.taps, tile, plan.step)
        images, rows, columns = map(ceil_divide, (batch, height, width), block)
        blocks, across = (images * rows, columns), packed.shape[1]
        order = _order(out, x, packed)
        grid = (across, *blocks) if order == "panels first" else (*blocks, across)
        arguments = *operands, tile, Block(*map(kl.shaped, block)), order
        outer = [n for n in (plan.splits, groups) if not same(n, 1)]  # each takes two words
        launch(product_by_rows, (*outer, *grid), *arguments)
    else:
        tile = tile._replace(pixels=capped(_share(pixels, tile.pixels), tile.pixels))
        down, across = ceil_divide(pixels, tile.pixels), ceil_divide(filters, tile.filters)
        step = 4 if is_multiple(x.shape[-1], 4) and x.dtype.kind == "f" else 1
        grid = plan.splits, groups, down, across
        launch(kernels.product_in_registers, grid, *operands, tile, step)


def _order(out: Tensor, x: Tensor, packed: Tensor) -> Order:
    """Whichever of the weights and the input stays in the cache is the one read repeatedly."""
    if example(prod(packed.shape[1:])) * packed.dtype.itemsize > _CACHED_WEIGHT_BYTES:
        return "panels first"
    is_dense = same(x.strides[3:], (x.shape[4], 1))
    is_large = example(x.nbytes + out.nbytes) > _CACHED_PIXEL_BYTES * example(x.shape[0])
    return "streamed" if is_dense and is_large else "pixels first"


def _blocks(
    out: Tensor, x: Tensor, taps: int, tile: Tile, step: int
) -> tuple[Tile, tuple[int, int, int]]:
    """The tile, and the images, rows and columns of an invocation.

    Tiles span rows if those are short, or if they may be and it costs little.
    """
    _, batch, height, width, _ = out.shape
    short = example(width) < min(tile.pixels, _MOST_SCATTERED_PIXELS) * 2 // 3
    is_deep = at_most(_DEEP, x.shape[-1]) and at_most(4 * _DEEP, taps * x.shape[-1])
    spans_rows = short or (varies(width) and is_deep)
    scattered = capped(batch * height * width, min(tile.pixels, _MOST_SCATTERED_PIXELS))
    if spans_rows:
        columns = _share(width, MOST_BLOCK_PIXELS)
        rows = _share(height, MOST_BLOCK_PIXELS // columns)
        images = _share(batch, MOST_BLOCK_PIXELS // (rows * columns))
        if not same((images, rows), (1, 1)):  # a block in one row is a single tile
            return tile._replace(pixels=scattered), (images, rows, columns)
    most = scattered if varies(x.strides[3]) else tile.pixels
    columns = _share(width // step, max(most // step, 1)) * step
    return tile._replace(pixels=capped(columns, most)), (1, 1, columns)


def _share(total: int, most: int) -> int:
    """`even_share`, with divisors that need no condition to be positive."""
    if same(total, 1):
        return 1
    return larger(ceil_divide(total, larger(ceil_divide(total, larger(most, 1)), 1)), 1)
