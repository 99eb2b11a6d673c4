"""Winograd's transforms for 3x3 windows: a tile of m by m outputs from (m + 2)**2 products.

The polynomials are evaluated at 0, at pairs of opposite points, and at infinity. Transformed
tensors are (batch * tiles down, tiles across, (m + 2)**2, channels).
"""

from collections.abc import Callable, Sequence

import numpy as np

import devmem_shaders as kl
from devmem_shaders.kernels.extents import extents, remaining
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.window import Window

# For each tile size, the positive points. These lose less accuracy than the usual 1 and 2.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}
Row = Sequence[kl.Value]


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
def winograd_filters(out: kl.Buffer, weights: kl.Buffer, size: int) -> None:
    """From (filters, depth, 3, 3) to ((size + 2)**2, depth, filters)."""
    channel, filter = kl.position()

    def write(y: int, x: int, value: kl.Value) -> None:
        out[y * (size + 2) + x, channel, filter] = value

    _both_axes(_transform_filter, lambda y, x: weights[filter, channel, y, x], 3, size, write)


@kl.Kernel
def winograd_input(out: kl.Buffer, x: kl.Buffer, window: Window, size: int, lanes: int) -> None:
    row, across, part = kl.position()
    batch, height, width, depth = extents(x)
    down = extents(out)[0] // batch
    top, left = row % down * size - window.y.before, across * size - window.x.before
    channel, count = part * lanes, remaining(depth, part * lanes, lanes)

    def read(dy: int, dx: int) -> kl.Value:
        y, at = kl.clamp(top + dy, 0, height - 1), kl.clamp(left + dx, 0, width - 1)
        value = x.load((row // down, y, at, channel), lanes, count=count)
        return kl.select((y == top + dy) & (at == left + dx), value, 0.0)

    def write(y: int, at: int, value: kl.Value) -> None:
        out.store((row, across, y * (size + 2) + at, channel), value, count=count)

    _both_axes(_transform_input, read, size + 2, size, write)


@kl.Kernel
def winograd_output(
    out: Output, products: kl.Buffer, bias: kl.Buffer | None, size: int, lanes: int
) -> None:
    row, across, part = kl.position()
    batch, height, width, filters = extents(out.buffer)
    down = extents(products)[0] // batch
    top, left = row % down * size, across * size
    channel, count = part * lanes, remaining(filters, part * lanes, lanes)
    shift = None if bias is None else bias.load(channel, lanes, count=count)

    def read(y: int, x: int) -> kl.Value:
        return products.load((row, across, y * (size + 2) + x, channel), lanes, count=count)

    def write(dy: int, dx: int, value: kl.Value) -> None:
        in_rows = dy <= (height - 1) % size or top + dy < height
        in_columns = dx <= (width - 1) % size or left + dx < width
        with kl.when(in_rows & in_columns):
            place = row // down, top + dy, left + dx, channel
            out.store(place, value if shift is None else value + shift, count)

    _both_axes(_transform_output, read, size + 2, size, write)
