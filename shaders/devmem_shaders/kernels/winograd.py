"""Winograd's transforms for 3x3 windows: a tile of m by m outputs from (m + 2)**2 products.

The polynomials are evaluated at 0, at pairs of opposite points, and at infinity. Transformed
tensors are (batch * tiles down, tiles across, (m + 2)**2 * channels and a tail). The tail starts
with a flag that marks a direct tile: one that `winograd_error.py` expects to be too inexact. Such a
tile holds its inputs as they are, and then its outputs as `winograd_direct` sums them.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np

import devmem_shaders as kl
from devmem_shaders.kernels.extents import extents, remaining
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.product import Tile
from devmem_shaders.kernels.product_serial import multiply_tile, prefetch_run
from devmem_shaders.kernels.window import Window
from devmem_shaders.kernels.winograd_error import ErrorEstimate, Team
from devmem_shaders.sizes import round_up

# For each tile size, the positive points. These lose less accuracy than the usual 1 and 2.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}
MIDDLE_TAPS = (0, 1), (1, 0), (1, 1), (1, 2), (2, 1)
"""The taps whose weights the transform mixes. The corners pass through it, and need no copy."""
TAIL = 16
"""A cache line between tiles keeps their equal points out of the same cache set."""
Row = Sequence[kl.Value]


class Tiles(NamedTuple):
    """How the outputs are covered: the tiles' size, and their rows in each image."""

    size: int
    down: kl.Index
    shift: kl.Index = 0
    """How far above an image its first tiles start."""


class Image(NamedTuple):
    """The padding before the input, and its size."""

    top: kl.Index
    left: kl.Index
    height: kl.Index
    width: kl.Index


class _Tile:
    """A tile's first output, and its place in the transformed tensors."""

    def __init__(
        self,
        tiles: Tiles,
        row: kl.Value,
        across: kl.Value,
        slot: tuple[kl.Index, kl.Index],
        first_filter: kl.Index = 0,
    ) -> None:
        self.first_filter = first_filter
        """The one that its products start with."""
        self.size, self.side, self._slot = tiles.size, tiles.size + 2, slot
        self.image, self.x = row // tiles.down, across * self.size
        self.y = row % tiles.down * self.size - tiles.shift
        self.is_shifted = not (isinstance(tiles.shift, int) and tiles.shift == 0)

    def pitch(self, transformed: kl.Buffer) -> kl.Index:
        """From one point to the next."""
        return (transformed.shape[2] - TAIL) // self.side**2

    def place(
        self, transformed: kl.Buffer, point: kl.Index, channel: kl.Index
    ) -> tuple[kl.Index, ...]:
        return *self._slot, channel + point * self.pitch(transformed)

    def is_direct(self, transformed: kl.Buffer) -> kl.Value:
        """It reads a vector, since one scalar access makes shaders bind the tensor as scalars."""
        return transformed.load((*self._slot, transformed.shape[2] - TAIL), 4)[0] > 0.0

    def set_direct(self, transformed: kl.Buffer, direct: kl.Value) -> None:
        flag = kl.join([kl.select(direct, 1.0, 0.0)] * 4)
        transformed.store((*self._slot, transformed.shape[2] - TAIL), flag)


def _vanishing(points: Sequence[float]) -> list[float]:
    """The coefficients, in x**2 and from the constant on, of the polynomial with these roots."""
    return [float(c) for c in np.polynomial.polynomial.polyfromroots([p * p for p in points])]


def _combine(coefficients: Sequence[float], values: Row) -> kl.Value:
    *terms, (factor, total) = zip(coefficients, values, strict=False)
    total = total if factor == 1 else total * factor
    for factor, value in terms:
        total = total + value if factor == 1 else kl.fma(value, factor, total)
    return total


def _transform_input(d: Row, points: Sequence[float]) -> Row:
    result = [_combine(_vanishing(points), d[0::2])]
    for point in points:
        others = _vanishing([p for p in points if p != point])
        even, odd = _combine(others, d[2::2]), _combine(others, d[1::2])
        result += [_combine((point, 1), (odd, even)), _combine((-point, 1), (odd, even))]
    return [*result, _combine(_vanishing(points), d[1::2])]


def _transform_filter(g: Row, points: Sequence[float]) -> Row:
    result = [g[0] * (1 / _vanishing(points)[0])]
    for point in points:
        norm = 2 * point**2 * float(np.prod([point**2 - p**2 for p in points if p != point]))
        result += [_combine([p**k / norm for k in range(3)], g) for p in (point, -point)]
    return [*result, g[2]]


def _transform_output(m: Row, points: Sequence[float]) -> Row:
    pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
    by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
    result = [_combine([p**k for p in points], by_parity[k % 2]) for k in range(len(m) - 2)]
    return [result[0] + m[0], *result[1:-1], result[-1] + m[-1]]


def _both_axes(
    transform: Callable[[Row, Sequence[float]], Row],
    read: Callable[[int, int], kl.Value],
    side: int,
    size: int,
    write: Callable[[int, int, kl.Value], None],
) -> None:
    columns = [transform([read(y, x) for y in range(side)], POINTS[size]) for x in range(side)]
    for y, row in enumerate(zip(*columns, strict=True)):
        for x, value in enumerate(transform(row, POINTS[size])):
            write(y, x, value)


@kl.Kernel
def winograd_filters(out: kl.Buffer, middles: kl.Buffer, weights: kl.Buffer, size: int) -> None:
    """From (filters, depth, 3, 3) to ((size + 2)**2, depth, filters) and (depth, 5, filters)."""
    channel, filter = kl.position()
    taps = {(y, x): weights[filter, channel, y, x] for y, x in product(range(3), repeat=2)}

    def write(y: int, x: int, value: kl.Value) -> None:
        out[y * (size + 2) + x, channel, filter] = value

    _both_axes(_transform_filter, lambda y, x: taps[y, x], 3, size, write)
    for k, tap in enumerate(MIDDLE_TAPS):
        middles[channel, k, filter] = taps[tap]


def _tile_at_position(tiles: Tiles) -> _Tile:
    row, across, *_ = kl.position()
    return _Tile(tiles, row, across, (row, across))


@kl.Kernel
def winograd_input(
    out: kl.Buffer,
    x: kl.Buffer,
    shares: kl.Buffer,
    limits: kl.Buffer,
    window: Window,
    tiles: Tiles,
    team: Team,
) -> None:
    """Each position is a tile, since the choice of a direct sum depends on all its channels."""
    _transform_inputs(_tile_at_position(tiles), out, x, shares, limits, window, team)


@kl.Kernel
def winograd_direct(
    out: kl.Buffer,
    inputs: kl.Buffer,
    packed: kl.Buffer,
    middles: kl.Buffer,
    image: Image,
    tiles: Tiles,
    lanes: int,
) -> None:
    """Replace the products of direct tiles by their outputs.

    `packed` holds the transformed weights, as the product kernels take them.
    """
    tile, part = _tile_at_position(tiles), kl.position()[2]
    direct = tile.is_direct(inputs)
    with kl.when(part == 0):
        tile.set_direct(out, direct)
    with kl.when(direct, rare=True):
        _sum_directly(tile, out, inputs, packed, middles, image, part * lanes, lanes)


@kl.Kernel
def winograd_output(
    out: Output, products: kl.Buffer, bias: kl.Buffer | None, tiles: Tiles, lanes: int
) -> None:
    tile, filter = _tile_at_position(tiles), kl.position()[2] * lanes
    _transform_outputs(tile, out, products, bias, tile.is_direct(products), filter, lanes)


def kept_floats(size: int, channels: int, lanes: int) -> int:
    """What `winograd_in_one` keeps of a tile's inputs, or of its products."""
    return (size + 2) ** 2 * round_up(channels, lanes) + TAIL


@kl.Kernel
def winograd_in_one(
    out: Output,
    x: kl.Buffer,
    packed: kl.Buffer,
    middles: kl.Buffer,
    shares: kl.Buffer,
    limits: kl.Buffer,
    bias: kl.Buffer | None,
    window: Window,
    tiles: Tiles,
    block: Tile,
) -> None:
    """All steps for a block of tiles, which stay in a core's cache. For scalar control flow.

    The grid is the blocks, or the rows of tiles and the blocks of each.
    """
    batch, _, width, _ = out.buffer.shape
    (depth, _, filters), (points, panels, *_) = extents(middles), extents(packed)
    columns, lanes = kl.ceil_divide(width, tiles.size), block.lanes
    *own_row, place = kl.position()
    first, total = place * block.pixels, columns if own_row else batch * tiles.down * columns
    inputs, products = (
        kl.private_array(kl.f32, 1, block.pixels, kept_floats(tiles.size, channels, lanes))
        for channels in (depth, block.filters)
    )
    image = Image(window.y.before, window.x.before, *x.shape[1:3])

    def tile(k: kl.Index, first_filter: kl.Index = 0) -> _Tile:
        number = kl.minimum(first + k, total - 1)  # the last block repeats the last tile
        row, across = (own_row[0], number) if own_row else (number // columns, number % columns)
        return _Tile(tiles, row, across, (0, k), first_filter)

    def by_point(kept: kl.Buffer, channels: int, splits: int) -> kl.Buffer:
        shape = *[1] * splits, points, 1, 1, block.pixels, channels
        strides = *[0] * splits, round_up(channels, lanes), 0, 0, kept.strides[1], 1
        return kl.Buffer(kept.memory, kept.dtype, shape, strides)

    def prefetch(step: kl.Value, first_filter: kl.Value) -> None:
        """A share of this panel's outputs and of the next block's inputs, if the row goes on."""
        length = block.pixels * tiles.size
        for row in range(tiles.size):
            y = start.y + row
            for at in kl.loop(start.x + step % points, start.x + length, points):
                prefetch_run(out.buffer, (start.image, y, at, first_filter), block.filters)
            for at in kl.loop(start.x + step, start.x + length, points * panels):
                prefetch_run(x, (start.image, y + 2 - image.top, at + length, 0), depth)

    for k in kl.loop(block.pixels):
        _transform_inputs(tile(k), inputs, x, shares, limits, window, Team(1, lanes))
    sums, start = Output(by_point(products, block.filters, 1), 0, (None,)), tile(0)
    for panel in kl.loop(panels):
        first_filter = panel * block.filters
        for point in kl.loop(points):
            prefetch(panel * points + point, first_filter)  # the products leave memory idle
            multiply_tile(sums, by_point(inputs, depth, 0), packed, block, point, panel)
        for k in kl.loop(kl.minimum(total - first, block.pixels)):
            own = tile(k, first_filter)
            direct, first_vector = own.is_direct(inputs), panel * block.vectors
            stop = kl.minimum(first_vector + block.vectors, kl.ceil_divide(filters, lanes))
            for vector in kl.loop(first_vector, stop):
                filter = vector * lanes
                with kl.when(direct, rare=True):
                    _sum_directly(own, products, inputs, packed, middles, image, filter, lanes)
                _transform_outputs(own, out, products, bias, direct, filter, lanes)


def _transform_inputs(
    tile: _Tile,
    out: kl.Buffer,
    x: kl.Buffer,
    shares: kl.Buffer,
    limits: kl.Buffer,
    window: Window,
    team: Team,
) -> None:
    (_, height, width, _), depth, side = x.shape, extents(x)[3], tile.side
    top, left = tile.y - window.y.before, tile.x - window.x.before
    inner_top, inner_left = kl.clamp(top, 0, height - side), kl.clamp(left, 0, width - side)

    def load(y: kl.Value, at: kl.Value, channel: kl.Value) -> kl.Value:
        count = remaining(depth, channel, team.lanes)
        return x.load((tile.image, y, at, channel), team.lanes, count=count)

    def read_inner(dy: kl.Index, dx: kl.Index, channel: kl.Value) -> kl.Value:
        return load(inner_top + dy, inner_left + dx, channel)

    def read_padded(dy: kl.Index, dx: kl.Index, channel: kl.Value) -> kl.Value:
        y, at = kl.clamp(top + dy, 0, height - 1), kl.clamp(left + dx, 0, width - 1)
        return kl.select((y == top + dy) & (at == left + dx), load(y, at, channel), 0.0)

    def write(y: kl.Index, at: kl.Index, value: kl.Value, channel: kl.Value) -> None:
        count = remaining(tile.pitch(out), channel, team.lanes)
        out.store(tile.place(out, y * side + at, channel), value, count=count)

    def transform(read: Callable[..., kl.Value]) -> None:
        for channel in team.vectors(depth):
            observed = estimate.observe(partial(read, channel=channel))
            _both_axes(_transform_input, observed, side, tile.size, partial(write, channel=channel))
            count = remaining(depth, channel, team.lanes)
            estimate.add(shares.load(channel, team.lanes, count=count))

    estimate = ErrorEstimate(tile.size, depth, team)
    # Code without masks and clamps pays for the estimate. A small tile's costs little anyway.
    has_room = (height >= side) & (width >= side)
    if kl.target().serial and tile.size == 4 and has_room is not False:
        is_inner = (top >= 0) & (top <= height - side) & (left >= 0) & (left <= width - side)
        with kl.when(is_inner):
            transform(read_inner)
        with kl.when(~is_inner):
            transform(read_padded)
    else:
        transform(read_padded)
    rows = -tile.y if tile.is_shifted else 0, window.y.outputs(height) - tile.y
    direct = estimate.exceeds(limits, rows, window.x.outputs(width) - tile.x)
    with kl.when(team.is_first):
        tile.set_direct(out, direct)
    with kl.when(direct, rare=True):
        for channel in team.vectors(depth):
            for point in kl.loop(side * side):
                y, at = point // side, point % side
                write(y, at, read_padded(y, at, channel), channel)


def _sum_directly(
    tile: _Tile,
    out: kl.Buffer,
    inputs: kl.Buffer,
    packed: kl.Buffer,
    middles: kl.Buffer,
    image: Image,
    filter: kl.Value,
    lanes: int,
) -> None:
    """The outputs take the first points' places, row after row."""
    (depth, _, filters), size, side = middles.shape, tile.size, tile.side
    panel, at = filter // packed.shape[3], filter % packed.shape[3]

    def weight(y: int, x: int, channel: kl.Value) -> kl.Value:
        if (y, x) in MIDDLE_TAPS:
            place = channel, MIDDLE_TAPS.index((y, x)), filter
            return middles.load(place, lanes, count=filters - filter)
        point = (y * side + x) // 2 * (side - 1)
        scale = _vanishing(POINTS[size])[0] ** [y, x].count(0)
        return packed.load((point, panel, 1 + channel, at), lanes) * scale

    def are_inside(first: kl.Value, count: int, extent: kl.Index) -> list[kl.Value]:
        return [(first + k >= 0) & (first + k < extent) for k in range(count)]

    in_columns = are_inside(tile.x - image.left, side, image.width)
    for top in kl.loop(size):
        in_rows = are_inside(tile.y - image.top + top, 3, image.height)
        zero = kl.constant(0.0, kl.f32.with_lanes(lanes))
        sums = [[kl.variable(zero) for _ in range(size)] for _ in range(3)]
        for channel in kl.loop(depth):
            for y, totals in enumerate(sums):
                weights = [weight(y, x, channel) for x in range(3)]
                points = [(top + y) * side + x for x in range(side)]
                values = [inputs[tile.place(inputs, point, channel)] for point in points]
                for (k, total), x in product(enumerate(totals), range(3)):
                    added = kl.fma(values[k + x], weights[x], total)
                    is_input = in_rows[y] & in_columns[k + x]
                    total.set(kl.select(is_input, added, total))
        for k, (upper, middle, lower) in enumerate(zip(*sums, strict=True)):
            place = tile.place(out, top * size + k, filter - tile.first_filter)
            out.store(place, upper + middle + lower, count=filters - filter)


def _transform_outputs(
    tile: _Tile,
    out: Output,
    products: kl.Buffer,
    bias: kl.Buffer | None,
    direct: kl.Value,
    filter: kl.Value,
    lanes: int,
) -> None:
    size, (_, height, width, filters) = tile.size, out.buffer.shape
    count = remaining(filters, filter, lanes)
    shift = None if bias is None else bias.load(filter, lanes, count=count)

    @cache
    def read(point: int) -> kl.Value:
        kept = remaining(tile.pitch(products), filter, lanes)
        return products.load(
            tile.place(products, point, filter - tile.first_filter), lanes, count=kept
        )

    def write(dy: int, dx: int, transformed: kl.Value) -> None:
        value = kl.select(direct, read(dy * size + dx), transformed)
        y, in_rows = _output_at(tile.y, dy, height, size, tile.is_shifted)
        x, in_columns = _output_at(tile.x, dx, width, size)
        with kl.when(in_rows & in_columns):
            store((tile.image, y, x, filter), value if shift is None else value + shift, count)

    with out.storing(lanes) as store:
        _both_axes(_transform_output, lambda y, x: read(y * tile.side + x), tile.side, size, write)


def _output_at(
    first: kl.Value, offset: int, extent: kl.Index, size: int, is_shifted: bool = False
) -> tuple[kl.Value, kl.Value | bool]:
    """Along one axis: the index of a tile's output, and whether the image has it.

    The bounds change no index that is stored to, but show the analysis where the stores end.
    """
    at = first + offset
    if is_shifted:
        return kl.clamp(at, 0, extent - 1), (at >= 0) & (at < extent)
    if offset <= ((extent - 1) % size if isinstance(extent, int) else 0):
        return at, True
    return kl.minimum(at, extent - 1), at < extent
