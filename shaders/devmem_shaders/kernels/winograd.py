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
from devmem_shaders.kernels.extents import extents, is_one, remaining
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.window import Window
from devmem_shaders.kernels.winograd_error import ErrorEstimate, Team

# For each tile size, the positive points. These lose less accuracy than the usual 1 and 2.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}
MIDDLE_TAPS = (0, 1), (1, 0), (1, 1), (1, 2), (2, 1)
"""The taps whose weights the transform mixes. The corners pass through it, and need no copy."""
TAIL = 16
"""A cache line between tiles keeps their equal points out of the same cache set."""
Row = Sequence[kl.Value]


class Image(NamedTuple):
    """The input's size, and the padding before it."""

    height: kl.Value
    width: kl.Value
    top: kl.Value
    left: kl.Value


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


def _image_and_row(row: kl.Value, batch: kl.Index, down: kl.Index) -> tuple[kl.Index, kl.Value]:
    """The image that a row of tiles lies in, and its number there."""
    return (0, row) if is_one(batch) else (row // down, row % down)


def _flag(tiles: kl.Buffer, row: kl.Value, across: kl.Value) -> kl.Value:
    """It is a vector, since one scalar access makes shaders bind the whole tensor as scalars."""
    return tiles.load((row, across, tiles.shape[2] - TAIL), 4)[0] > 0.0


def _set_flag(tiles: kl.Buffer, row: kl.Value, across: kl.Value, direct: kl.Value) -> None:
    tiles.store((row, across, tiles.shape[2] - TAIL), kl.join([kl.select(direct, 1.0, 0.0)] * 4))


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


@kl.Kernel
def winograd_input(
    out: kl.Buffer,
    x: kl.Buffer,
    shares: kl.Buffer,
    limits: kl.Buffer,
    window: Window,
    size: int,
    team: Team,
) -> None:
    """Each position is a tile, since the choice of a direct sum depends on all its channels."""
    row, across = kl.position()
    (batch, height, width, _), depth, side = x.shape, extents(x)[3], size + 2
    image, down = _image_and_row(row, batch, out.shape[0] // batch)
    first_y, first_x = down * size, across * size
    top, left = first_y - window.y.before, first_x - window.x.before

    inner_top, inner_left = kl.clamp(top, 0, height - side), kl.clamp(left, 0, width - side)

    def load(y: kl.Value, at: kl.Value, channel: kl.Value) -> kl.Value:
        count = remaining(depth, channel, team.lanes)
        return x.load((image, y, at, channel), team.lanes, count=count)

    def read_inner(dy: kl.Index, dx: kl.Index, channel: kl.Value) -> kl.Value:
        return load(inner_top + dy, inner_left + dx, channel)

    def read_padded(dy: kl.Index, dx: kl.Index, channel: kl.Value) -> kl.Value:
        y, at = kl.clamp(top + dy, 0, height - 1), kl.clamp(left + dx, 0, width - 1)
        return kl.select((y == top + dy) & (at == left + dx), load(y, at, channel), 0.0)

    def write(y: kl.Index, at: kl.Index, value: kl.Value, channel: kl.Value) -> None:
        place = row, across, channel + (y * side + at) * depth
        out.store(place, value, count=remaining(depth, channel, team.lanes))

    def transform(read: Callable[..., kl.Value]) -> None:
        for channel in team.vectors(depth):
            observed = estimate.observe(partial(read, channel=channel))
            _both_axes(_transform_input, observed, side, size, partial(write, channel=channel))
            count = remaining(depth, channel, team.lanes)
            estimate.add(shares.load(channel, team.lanes, count=count))

    estimate = ErrorEstimate(size, depth, team)
    # Code without masks and clamps pays for the estimate. A small tile's costs little anyway.
    has_room = (height >= side) & (width >= side)
    if kl.target().serial and size == 4 and has_room is not False:
        is_inner = (inner_top == top) & (inner_left == left) & has_room
        with kl.when(is_inner):
            transform(read_inner)
        with kl.when(~is_inner):
            transform(read_padded)
    else:
        transform(read_padded)
    outputs_left = window.y.outputs(height) - first_y, window.x.outputs(width) - first_x
    direct = estimate.exceeds(limits, *outputs_left)
    with kl.when(team.is_first):
        _set_flag(out, row, across, direct)
    with kl.when(direct, rare=True):
        for channel in team.vectors(depth):
            for point in kl.loop(side * side):
                y, at = point // side, point % side
                write(y, at, read_padded(y, at, channel), channel)


@kl.Kernel
def winograd_direct(
    out: kl.Buffer,
    inputs: kl.Buffer,
    packed: kl.Buffer,
    middles: kl.Buffer,
    image: Image,
    down: kl.Value,
    size: int,
    lanes: int,
) -> None:
    """Replace the products of direct tiles by their outputs, row after row.

    `packed` holds the transformed weights, as the product kernels take them. An image has `down`
    rows of tiles.
    """
    row, across, part = kl.position()
    (depth, _, filters), side = middles.shape, size + 2
    filter, direct = part * lanes, _flag(inputs, row, across)
    panel, at = filter // packed.shape[3], filter % packed.shape[3]

    def weight(y: int, x: int, channel: kl.Value) -> kl.Value:
        if (y, x) in MIDDLE_TAPS:
            place = channel, MIDDLE_TAPS.index((y, x)), filter
            return middles.load(place, lanes, count=filters - filter)
        point = (y * side + x) // 2 * (side - 1)
        scale = _vanishing(POINTS[size])[0] ** [y, x].count(0)
        return packed.load((point, panel, 1 + channel, at), lanes) * scale

    with kl.when(part == 0):
        _set_flag(out, row, across, direct)
    with kl.when(direct, rare=True):
        columns = [across * size - image.left + x for x in range(side)]
        in_columns = [(x >= 0) & (x < image.width) for x in columns]
        for top in kl.loop(size):
            rows = [row % down * size - image.top + top + y for y in range(3)]
            in_rows = [(y >= 0) & (y < image.height) for y in rows]
            zero = kl.constant(0.0, kl.f32.with_lanes(lanes))
            sums = [[kl.variable(zero) for _ in range(size)] for _ in range(3)]
            for channel in kl.loop(depth):
                for y, totals in enumerate(sums):
                    weights = [weight(y, x, channel) for x in range(3)]
                    first = (top + y) * side * depth + channel
                    values = [inputs[row, across, first + x * depth] for x in range(side)]
                    for (k, total), x in product(enumerate(totals), range(3)):
                        added = kl.fma(values[k + x], weights[x], total)
                        total.set(kl.select(in_rows[y] & in_columns[k + x], added, total))
            for k, (upper, middle, lower) in enumerate(zip(*sums, strict=True)):
                place = row, across, (top * size + k) * filters + filter
                out.store(place, upper + middle + lower, count=filters - filter)


@kl.Kernel
def winograd_output(
    out: Output, products: kl.Buffer, bias: kl.Buffer | None, size: int, lanes: int
) -> None:
    row, across, part = kl.position()
    batch, height, width, filters = out.buffer.shape
    image, down = _image_and_row(row, batch, products.shape[0] // batch)
    top, left = down * size, across * size
    channel, count = part * lanes, remaining(filters, part * lanes, lanes)
    shift = None if bias is None else bias.load(channel, lanes, count=count)
    direct = _flag(products, row, across)

    @cache
    def read(point: int) -> kl.Value:
        return products.load((row, across, channel + point * filters), lanes, count=count)

    def is_inside(first: kl.Value, offset: int, extent: kl.Index) -> kl.Value | bool:
        in_every_tile = offset <= ((extent - 1) % size if isinstance(extent, int) else 0)
        return in_every_tile or first + offset < extent

    def write(dy: int, dx: int, transformed: kl.Value) -> None:
        value = kl.select(direct, read(dy * size + dx), transformed)
        with kl.when(is_inside(top, dy, height) & is_inside(left, dx, width)):
            place = image, top + dy, left + dx, channel
            store(place, value if shift is None else value + shift, count)

    with out.storing(lanes) as store:
        _both_axes(_transform_output, lambda y, x: read(y * (size + 2) + x), size + 2, size, write)
