"""The product of `product.py` for GPUs: a workgroup stages both factors in its own memory."""

import devmem_shaders as kl
from devmem_shaders.kernels.extents import extents, remaining
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.product import Pixel, Tile, depth_range
from devmem_shaders.kernels.window import Window

ACROSS = 16
"""Members side by side. Each has one vector of every 64 filters, so that their reads coalesce."""
PANEL = 4 * ACROSS
"""The width of packed panels. It is the same for all tiles, so new sizes need no new packing."""
STAGE = 16
"""Terms of each sum that are staged at a time."""


@kl.Kernel
def product_in_groups(
    out: Output, x: kl.Buffer, packed: kl.Buffer, window: Window, tile: Tile, members: int
) -> None:
    """The splits divide all taps' terms, not only the depth."""
    split, group, down, across = kl.position()
    splits, *_, filters = extents(out.buffer)
    depth, panels, width = extents(x)[-1], extents(packed)[1], ACROSS * tile.filters
    terms, rows = window.taps * depth, members // ACROSS
    height = rows * tile.pixels
    staged_x = kl.group_array(kl.f32, height, STAGE + 4)  # padded against bank conflicts
    staged_weights = kl.group_array(kl.f32, STAGE, width)
    row, column = kl.member() // ACROSS, kl.member() % ACROSS * 4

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
        real = term < terms if terms % STAGE else True
        term = kl.minimum(term, terms - lanes) if terms % STAGE else term
        tap = term // depth if window.taps > 1 else 0
        place, inside = pixel.under(tap)
        return kl.select(inside & real, x.load((group, *place, term - tap * depth), lanes), 0.0)

    def fetch(first: kl.Index) -> list[kl.Value]:
        lanes = 1 if depth % 4 else 4
        fetched = [
            kl.join([fetch_x(pixel, first + at + k, lanes) for k in range(0, 4, lanes)])
            for pixel, (_, at) in zip(sources, x_share, strict=True)
        ]
        for term, at in weight_share:
            real = first + term < terms if terms % STAGE else True
            fetched.append(weights_at(1 + first + term, at, real))
        return fetched

    offsets = [column + PANEL * k for k in range(tile.vectors)]
    bias = [weights_at(0, at, splits == 1 or split == 0) for at in offsets]
    sums = [[kl.variable(vector) for vector in bias] for _ in range(tile.pixels)]
    start, stop = depth_range(split, splits, terms)
    fetched = [kl.variable(value) for value in fetch(start)]
    targets = [(staged_x, at) for at in x_share] + [(staged_weights, at) for at in weight_share]
    for first in kl.loop(start, stop, STAGE):
        for (array, place), variable in zip(targets, fetched, strict=True):
            array.store(place, variable)
        kl.barrier()
        with kl.when(first + STAGE < stop):  # the next stage arrives during this one's arithmetic
            for variable, value in zip(fetched, fetch(first + STAGE), strict=True):
                variable.set(value)
        for term in range(0, STAGE, 4):
            values = [staged_x.load((row + rows * k, term), 4) for k in range(tile.pixels)]
            for lane in range(4):
                weights = [staged_weights.load((term + lane, at), 4) for at in offsets]
                for vectors, value in zip(sums, values, strict=True):
                    for total, weight in zip(vectors, weights, strict=True):
                        total.set(kl.fma(value[lane], weight, total))
        kl.barrier()
    for k, vectors in enumerate(sums):
        pixel = Pixel(down * height + row + rows * k, out.buffer, x, window)
        with kl.when(pixel.exists):
            for offset, total in zip(offsets, vectors, strict=True):
                at = across * width + offset
                count = remaining(filters, at, width)
                out.store((split, group, *pixel.place, at), total.get(), count)
