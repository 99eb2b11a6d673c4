"""The product of `product.py` for GPUs: a workgroup stages both factors in its own memory."""

from collections.abc import Iterator

import devmem_shaders as kl
from devmem_shaders.builder import current
from devmem_shaders.kernels.extents import divides, is_one, remaining
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.product import (
    Pixel,
    Tile,
    Weights,
    any_nan,
    depth_range,
    sum_without_padding,
)
from devmem_shaders.kernels.window import Window
from devmem_shaders.smaller import ElasticKernel

ACROSS = 16
"""Members side by side. Each has one vector of every 64 filters, so that their reads coalesce."""
PANEL = 4 * ACROSS
"""The width of packed panels. It is the same for all tiles, so new sizes need no new packing."""
STAGE = 16
"""Terms of each sum that are staged at a time."""
SMALL_TILE = Tile(4, 1, 4)
_PITCH = STAGE + 4  # padded against bank conflicts


def stage_bytes(tile: Tile, members: int) -> int:
    return 4 * (members // ACROSS * tile.pixels * _PITCH + STAGE * ACROSS * tile.filters)


def _place_in_block(member: kl.Value) -> tuple[kl.Value, kl.Value]:
    """A member's row and first filter. Four neighbours form a square, for pairs to share reads."""
    square = member // 4
    row, column = square // (ACROSS // 2), square % (ACROSS // 2)
    return 2 * row + member // 2 % 2, (2 * column + member % 2) * 4


@ElasticKernel
def product_in_groups(
    out: Output, x: kl.Buffer, weights: Weights, window: Window, tile: Tile, members: int
) -> None:
    """The splits divide all taps' terms, not only the depth. The panels have a row of biases."""
    (split, group, down, across), packed = kl.position(), weights.packed
    size = current().function.group_size or members
    if size == members:
        # With room for two stages, one is written while the other is read, which saves a barrier.
        stages = min(2, kl.target().group_memory // stage_bytes(tile, members))
        _block(out, x, packed, window, tile, members, stages, kl.position())
        return
    # The driver has refused that, so fewer members cover the same block in small tiles.
    downs = members * tile.pixels // (size * SMALL_TILE.pixels)
    first = across * tile.vectors
    for panel in kl.loop(first, kl.minimum(first + tile.vectors, packed.shape[1])):
        for part in kl.loop(downs):
            place = split, group, down * downs + part, panel
            _block(out, x, packed, window, SMALL_TILE, size, 1, place)


def _block(
    out: Output,
    x: kl.Buffer,
    packed: kl.Buffer,
    window: Window,
    tile: Tile,
    members: int,
    stages: int,
    position: tuple[kl.Value, ...],
) -> None:
    split, group, down, across = position
    splits, *_, filters = out.buffer.shape
    depth, panels, width = x.shape[-1], packed.shape[1], ACROSS * tile.filters
    terms, rows = window.taps * depth, members // ACROSS
    height = rows * tile.pixels
    # A split may be empty if the number of splits or of terms is not built in.
    in_whole_stages = isinstance(splits, int) and isinstance(terms, int) and terms % STAGE == 0
    staged_x = kl.group_array(kl.f32, stages, height, _PITCH)
    staged_weights = kl.group_array(kl.f32, stages, STAGE, width)
    row, column = _place_in_block(kl.member())

    def share(count: int, length: int) -> list[tuple[kl.Value, kl.Value]]:
        """The vectors of a staged array that this member fetches."""
        numbers = (kl.member() + first for first in range(0, count * length // 4, members))
        return [(number // (length // 4), number % (length // 4) * 4) for number in numbers]

    x_share, weight_share = share(height, STAGE), share(STAGE, width)
    sources = [Pixel(down * height + at, out.buffer, x, window) for at, _ in x_share]

    def weights_at(term: kl.Index, at: kl.Value, when: kl.Value | bool) -> kl.Value:
        panel = kl.minimum(across * tile.vectors + at // PANEL, panels - 1)
        return packed.load((group, panel, term, at % PANEL & -4), 4, when=when)

    def fetch_x(pixel: Pixel, term: kl.Value, lanes: int) -> kl.Value:
        real = in_whole_stages or term < terms
        term = term if in_whole_stages else kl.minimum(term, terms - lanes)
        tap = term // depth if window.taps > 1 else 0
        place, inside = pixel.under(tap)
        return x.load((group, *place, term - tap * depth), lanes, when=inside & real)

    def fetch(first: kl.Index) -> list[kl.Value]:
        lanes = 4 if divides(4, depth) else 1
        fetched = [
            kl.join([fetch_x(pixel, first + at + k, lanes) for k in range(0, 4, lanes)])
            for pixel, (_, at) in zip(sources, x_share, strict=True)
        ]
        for term, at in weight_share:
            real = in_whole_stages or first + term < terms
            fetched.append(weights_at(1 + first + term, at, real))
        return fetched

    offsets = [column + PANEL * k for k in range(tile.vectors)]

    def row_of_weights(number: kl.Index, when: kl.Value | bool = True) -> list[kl.Value]:
        return [weights_at(number, at, when) for at in offsets]

    is_first = is_one(splits) or split == 0
    bias = row_of_weights(0, is_first)
    sums = [[kl.variable(vector) for vector in bias] for _ in range(tile.pixels)]
    start, stop = depth_range(split, splits, terms)
    fetched = [kl.variable(value) for value in fetch(start)]
    targets = [(staged_x, at) for at in x_share] + [(staged_weights, at) for at in weight_share]

    def factors(stage: kl.Index) -> Iterator[kl.Value]:
        """For each term of a stage: this member's pixels, then its filters."""
        for term in range(0, STAGE, 4):
            values = [staged_x.load((stage, row + rows * k, term), 4) for k in range(tile.pixels)]
            for lane in range(4):
                weights = [staged_weights.load((stage, term + lane, at), 4) for at in offsets]
                yield kl.join([*(value[lane] for value in values), *weights])

    def accumulate(term: kl.Value) -> None:
        for pixel, vectors in enumerate(sums):
            for total, at in zip(vectors, range(tile.pixels, term.lanes, 4), strict=True):
                total.set(kl.fma(term[pixel], term[at : at + 4], total))

    # A stage's last term is put off, so that there is work while the next stage's first is read.
    pending = kl.variable(0.0, kl.f32.with_lanes(tile.pixels + tile.filters))
    for first in kl.loop(start, stop, STAGE):
        stage = first // STAGE % stages
        for (array, place), variable in zip(targets, fetched, strict=True):
            array.store((stage, *place), variable)
        with kl.when(first + STAGE < stop):  # the next stage arrives during this one's arithmetic
            for variable, value in zip(fetched, fetch(first + STAGE), strict=True):
                variable.set(value)
        kl.barrier()
        previous = pending.get()
        for term in factors(stage):
            accumulate(previous)
            previous = term
        pending.set(previous)
        if stages == 1:
            kl.barrier()
    accumulate(pending.get())

    def own_pixel(k: int) -> Pixel:
        return Pixel(down * height + row + rows * k, out.buffer, x, window)

    if window.is_padded:
        with kl.when(any_nan(sums), rare=True):
            pixels = [own_pixel(k) for k in range(tile.pixels)]
            own_terms = ((term // depth, term % depth) for term in kl.loop(start, stop))
            again = sums, row_of_weights(0, is_first), pixels, x, group, own_terms
            sum_without_padding(*again, lambda term: row_of_weights(1 + term))
    for k, vectors in enumerate(sums):
        pixel = own_pixel(k)
        with kl.when(pixel.exists):
            for offset, total in zip(offsets, vectors, strict=True):
                at = across * width + offset
                count = remaining(filters, at, width)
                out.store((split, group, *pixel.place, at), total.get(), count)
