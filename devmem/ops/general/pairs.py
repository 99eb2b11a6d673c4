"""Schedules the products that add their terms in pairs, with a third fewer multiplications."""

from math import prod

import devmem_shaders as kl
from devmem.launch.primitives import affords, choose, empty, is_constant, launch, streams, target
from devmem.memory.tensor import Tensor
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.pair_error import FilterFigures, filter_figures, row_floats
from devmem_shaders.kernels.product import Tile
from devmem_shaders.kernels.product_paired import Share, product_in_pairs
from devmem_shaders.kernels.window import Window
from devmem_shaders.module import MAX_PRIVATE_BYTES
from devmem_shaders.sizes import ceil_divide, even_share, example, larger, same, varies

_FEWEST_FILTERS, _FEWEST_TERMS, _FEWEST_WEIGHTS, _FEWEST_PIXELS = 96, 96, 96 * 192, 32
"""With fewer, scaling the pixels or reading the weights takes what the pairs would save."""
_FEWEST_VARYING_PIXELS = 128
"""A smaller example suggests calls with so few pixels that pairs would lose."""
_SHORTEST_TILE = 6
_CHUNK_BYTES = 3072
"""Of one filter. A core's cache then holds two panels' chunks, and the pixels."""
_CACHED_BYTES = 640 << 10
_MOST_SHARE_BYTES, _MOST_STREAMED_BYTES = 5 << 20, 2 << 20
"""The weights of one invocation. Each share scales the pixels again, and is streamed whole."""
_BLOCK_PIXELS = 40
"""They share each read of weights that are not in the cache, or each conversion of halves."""
_MANY_INVOCATIONS = 8
"""For each core. With so many, it matters little if the cores get unequal numbers."""


def suit(out: Tensor, x: Tensor, packed: Tensor) -> bool:
    """For the operands of `product.launch_product`, in one split."""
    (groups, *pixels, filters), depth = out.shape, x.shape[-1]
    if not (target().separate_adders and is_constant(packed) and same(groups, 1)):
        return False
    tile = _largest_tile(packed)
    if varies(filters) or varies(depth) or not same(x.strides[-1], 1):
        return False
    if tile.pixels < _SHORTEST_TILE or depth < tile.lanes or filters < _FEWEST_FILTERS:
        return False
    fewest = _FEWEST_VARYING_PIXELS if varies(prod(pixels)) else _FEWEST_PIXELS
    terms = _chunk(packed, depth)
    pays = (
        terms >= max(_FEWEST_TERMS, _FEWEST_WEIGHTS / filters) and example(prod(pixels)) >= fewest
    )
    # Bands advance by whole invocations.
    held = _most_tiles(packed) * tile.pixels * (depth + filters) * x.dtype.itemsize
    return pays and choose("pairs", True, [False]) and affords(held)


def multiply(output: Output, out: Tensor, x: Tensor, packed: Tensor, window: Window) -> None:
    pixels, (_, panels, rows, _), tile = prod(out.shape[:-1]), packed.shape, _largest_tile(packed)
    terms = _chunk(packed, x.shape[-1])
    chunks = (rows - 1) // terms
    figures = empty((panels, chunks, len(FilterFigures._fields), tile.filters), "float32")
    launch(filter_figures, (panels, chunks), figures, packed, kl.runtime(out.shape[-1]), tile)

    tiles = larger(ceil_divide(pixels, tile.pixels), 1)
    length, in_block = larger(ceil_divide(pixels, tiles), 1), _most_tiles(packed)
    if not varies(pixels):
        tile, in_block = tile._replace(pixels=length), even_share(tiles, in_block)
    blocks = ceil_divide(pixels, in_block * length)
    parts = ceil_divide(packed.nbytes, _MOST_STREAMED_BYTES if streams() else _MOST_SHARE_BYTES)
    if chunks > 1:  # the sums wait in private memory, beside the pixels and any widened weights
        floats = MAX_PRIVATE_BYTES // 4 - 1024 - terms * tile.filters * (packed.dtype != "float32")
        room = floats // (in_block * tile.pixels) - row_floats(terms, tile.lanes)
        parts = max(parts, ceil_divide(panels, room // tile.filters))
    in_part = ceil_divide(panels, _balanced(parts, example(blocks)))
    share = Share(in_block, kl.shaped(length), in_part, packed.nbytes > _CACHED_BYTES)
    operands = output, kl.shaped(x), (kl.fixed(packed), kl.fixed(figures)), window.shaped()
    launch(product_in_pairs, (ceil_divide(panels, in_part), blocks), *operands, tile, share)


def _largest_tile(packed: Tensor) -> Tile:
    """Its sums leave registers for three rows of weights, three inputs and two sums of a pair."""
    machine = target()
    vectors = packed.shape[-1] // machine.lanes()
    return Tile(((machine.registers - 5) // vectors - 3) // 2 * 2, vectors, machine.lanes())


def _most_tiles(packed: Tensor) -> int:
    are_at_hand = packed.nbytes <= _CACHED_BYTES and packed.dtype == "float32"
    return 1 if are_at_hand else _BLOCK_PIXELS // _largest_tile(packed).pixels


def _chunk(packed: Tensor, depth: int) -> int:
    """The most terms that divide the sum evenly, into whole taps or into parts of one."""
    terms, most = packed.shape[2] - 1, _CHUNK_BYTES // (4 if packed.dtype == "float32" else 6)
    return next(n for n in range(most, 0, -1) if terms % n == 0 and 0 in (n % depth, depth % n))


def _balanced(parts: int, blocks: int) -> int:
    """At least so many parts of the panels, which give all cores about as much to do."""
    units = target().units
    while parts * blocks % units and parts * blocks < _MANY_INVOCATIONS * units:
        parts += 1
    return parts
