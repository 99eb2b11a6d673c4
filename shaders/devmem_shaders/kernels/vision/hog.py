"""Histograms of oriented gradients: from pixels to normalised blocks, and to windows' scores.

In the last two steps, a vector's lanes are neighbouring blocks or windows. Lanes beyond the image
work on the zeros that pad their rows, and nothing uses what they find.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.borders import Border, outside
from devmem_shaders.kernels.vision.hits import append
from devmem_shaders.sizes import covering_power_of_two

_CHAINS = 4
"""Independent sums in a score, which hide the latency of each addition."""


class HogGradient(NamedTuple):
    gamma: bool
    signed: bool

    @property
    def period(self) -> float:
        return math.tau if self.signed else math.pi

    def difference(self, before: kl.Value, after: kl.Value) -> kl.Value:
        a, b = (pixels.cast(kl.i32).cast(kl.f32) for pixels in (before, after))
        # Normalising would magnify what a device's rough roots might leave of a flat region.
        return kl.select(a == b, 0.0, kl.sqrt(b) - kl.sqrt(a)) if self.gamma else b - a

    def polar(self, around: Sequence[Sequence[kl.Value]]) -> tuple[kl.Value, kl.Value]:
        """Magnitude and angle, from each channel's left, right, upper and lower neighbours."""
        strongest: list[kl.Value] = []
        for left, right, above, below in around:
            gx, gy = self.difference(left, right), self.difference(above, below)
            # Sorted, so that swapped derivatives tie even where a product is fused into the sum.
            steep = abs(gy) > abs(gx)
            major, minor = kl.select(steep, gy, gx), kl.select(steep, gx, gy)
            found = [major * major + minor * minor, gx, gy]
            pairs = zip(found, strongest, strict=False)
            strongest = [kl.select(found[0] > strongest[0], *pair) for pair in pairs] or found
        square, gx, gy = strongest
        angle = kl.atan2(gy, gx)
        angle = kl.select(angle < 0.0, angle + self.period, angle)
        return kl.sqrt(square), kl.select(angle < self.period, angle, 0.0)


@kl.Kernel
def polar_gradient(
    image: kl.Buffer,
    planes: tuple[kl.Buffer, kl.Buffer],
    gradient: HogGradient,
    border: Border,
    channels: int,
    span: int,
) -> None:
    """Each position finds the magnitude and angle of `span` pixels of a row."""
    y, part = kl.position()
    height, width = image.shape[0], image.shape[1] // channels
    first = part * span
    # The clamp changes no row. It tells the launch which part of the image is read.
    above, below = (kl.clamp(border.locate(y + k, height), y - 1, y + 1) for k in (-1, 1))

    def visit(x: kl.Value, left: kl.Value, right: kl.Value, lanes: int, read: int) -> None:
        places = (y, left), (y, right), (above, x), (below, x)
        beyond = x == 0, x + lanes == width, outside(y - 1, height), outside(y + 1, height)
        pixels = [image.load((row, column * channels), read) for row, column in places]
        pixels = list(map(border.filled, pixels, beyond))
        around = [[each[k::channels][:lanes] for each in pixels] for k in range(channels)]
        for plane, value in zip(planes, gradient.polar(around), strict=True):
            plane.store((y, x), value)

    def visit_pixel(x: kl.Value) -> None:
        left, right = (kl.clamp(border.locate(x + k, width), x - 1, x + 1) for k in (-1, 1))
        visit(x, left, right, 1, channels)

    if span == 1:
        visit_pixel(first)
        return
    lanes = kl.target().lanes()
    read = covering_power_of_two(lanes * channels)  # a whole register is quicker to take apart
    end = kl.minimum(first + span, width)
    start = kl.maximum(first, 1)
    stop = kl.minimum(end, width - 1 - kl.ceil_divide(read, channels) + lanes)
    stop = kl.select(stop - start < lanes, start, stop)
    for x in kl.loop(start, stop, lanes):
        x = kl.minimum(x, stop - lanes)  # the last vector overlaps the one before
        visit(x, x - 1, x + 1, lanes, read)
    for k in kl.loop(start - first + end - stop):  # the few pixels that no vector covered
        x = kl.select(k < start - first, first, first + stop - start) + k
        visit_pixel(kl.clamp(x, first, end - 1))
    with kl.when(end == width):
        for plane in planes:
            _pad(plane, (y,), width, lanes)


def _pad(out: kl.Buffer, row: tuple[kl.Value, ...], start: kl.Index, lanes: int) -> None:
    for x in kl.loop(start, out.shape[-1], lanes):
        out.store((*row, x), kl.constant(0.0, kl.f32.with_lanes(lanes)), count=out.shape[-1] - x)


class HogBlock(NamedTuple):
    """How the pixels of a block become its values."""

    stride: tuple[int, int]
    cell_rows: int
    column_weights: tuple[tuple[float, ...], ...]
    """Of each column of pixels, toward each column of cells."""
    bins: int
    period: float
    norm: str
    clip: float

    def votes(self, magnitude: kl.Value, angle: kl.Value) -> list[kl.Value]:
        """A pixel's share for each bin."""
        if self.bins == 1:
            return [magnitude]
        place = kl.fma(angle, self.bins / self.period, -0.5)
        lower = kl.floor(place)
        rest = magnitude * (place - lower)
        lower = kl.select(lower < 0.0, self.bins - 1.0, lower)
        is_lower = [lower == float(k) for k in range(self.bins)]
        return [
            kl.select(is_lower[k], magnitude - rest, kl.select(is_lower[k - 1], rest, 0.0))
            for k in range(self.bins)
        ]

    def normalised(self, values: Sequence[kl.Value]) -> list[kl.Value]:
        total = reduce(add, values) if self.norm == "l1" else _sum_of_squares(values)
        gain = 1.0 / (kl.sqrt(total) + 0.1 * len(values))
        if self.norm == "l2hys":
            values = [kl.minimum(value * gain, self.clip) for value in values]
            gain = 1.0 / (kl.sqrt(_sum_of_squares(values)) + 0.001)
        return [value * gain for value in values]


@kl.Kernel
def block_histograms(
    planes: tuple[kl.Buffer, kl.Buffer],
    row_weights: kl.Buffer,
    out: kl.Buffer,
    columns: kl.Int,
    block: HogBlock,
    lanes: int,
) -> None:
    """Each position makes `lanes` blocks of `out`, which is (row, value, column).

    The weights are separable, so a row of pixels is summed for each column of cells first.
    """
    row, part = kl.position()
    top, left = row * block.stride[0], part * lanes * block.stride[1]
    width, across = len(block.column_weights), len(block.column_weights[0])
    height, down = row_weights.shape[0], block.cell_rows
    totals = {
        (i, j, k): kl.variable(0.0, kl.f32.with_lanes(lanes))
        for i in range(across)
        for j in range(down)
        for k in range(block.bins)
    }
    for y in kl.loop(height):
        pixels = (_columns(plane, top + y, left, width, block.stride[1], lanes) for plane in planes)
        sums: dict[tuple[int, int], kl.Value] = {}
        for weights, magnitude, angle in zip(block.column_weights, *pixels, strict=True):
            for k, vote in enumerate(block.votes(magnitude, angle)):
                for i, weight in enumerate(weights):
                    if (i, k) not in sums:
                        sums[i, k] = vote * weight
                    elif weight:
                        sums[i, k] = kl.fma(vote, weight, sums[i, k])
        shares = [row_weights[y, j] for j in range(down)]
        for (i, j, k), total in totals.items():
            total.set(kl.fma(sums[i, k], shares[j], total))
    for k, value in enumerate(block.normalised([total.get() for total in totals.values()])):
        out.store((row, k, part * lanes), value)
    with kl.when(lanes > 1 and (part + 1) * lanes >= columns):
        for plane in kl.loop(len(totals)):
            _pad(out, (row, plane), (part + 1) * lanes, lanes)


def _columns(
    plane: kl.Buffer, y: kl.Value, left: kl.Value, width: int, stride: int, lanes: int
) -> list[kl.Value]:
    """For each of a block's `width` columns, that pixel of `lanes` blocks."""
    if lanes == 1:
        return [v for x in range(0, width, 4) for v in plane.load((y, left + x), min(width - x, 4))]
    columns: list[kl.Value] = []
    for x in range(0, width, stride):
        columns += _deinterleaved(
            [plane.load((y, left + (x + k * lanes)), lanes) for k in range(stride)]
        )
    return columns[:width]


def _deinterleaved(vectors: list[kl.Value]) -> list[kl.Value]:
    """Of n vectors, result k takes lanes k, k + n, ... Halving needs the fewest shuffles."""
    count, lanes = len(vectors), vectors[0].lanes
    if count % 2:
        return [kl.shuffle(vectors, range(k, count * lanes, count)) for k in range(count)]
    pairs = [vectors[k : k + 2] for k in range(0, count, 2)]
    halves = (
        _deinterleaved([kl.shuffle(pair, range(k, 2 * lanes, 2)) for pair in pairs]) for k in (0, 1)
    )
    return [vector for pair in zip(*halves, strict=True) for vector in pair]


class Scan(NamedTuple):
    """One model's windows on one image."""

    down: kl.Value
    """The blocks of a window."""
    across: kl.Value
    row_step: kl.Value
    """The blocks from one window to the next."""
    column_step: kl.Index
    columns: kl.Value
    """The windows in a row."""
    spans: kl.Buffer | tuple[tuple[kl.Value, kl.Value], ...]
    """The start and extent of the box for each column of windows, then for each row.

    An image that was not shrunk has no table, but the stride and the extent across, and down.
    """
    model: kl.Value
    bias: kl.Value
    threshold: kl.Value

    def span(self, axis: int, number: kl.Value) -> tuple[kl.Value, ...]:
        if isinstance(self.spans, kl.Buffer):
            return tuple(self.spans.load((axis * self.columns + number, 0), 2))
        stride, extent = self.spans[axis]
        return number * stride, extent


@kl.Kernel
def score_windows(
    blocks: kl.Buffer, weights: kl.Buffer, hits: kl.Buffer, scan: Scan, values: int, lanes: int
) -> None:
    """Each position scores `lanes` windows, and appends its hits. Lanes need a constant step."""
    row, part = kl.position()
    first = part * lanes
    step = scan.column_step if isinstance(scan.column_step, int) else 1
    totals = [kl.variable(0.0, kl.f32.with_lanes(lanes)) for _ in range(_CHAINS)]
    for i in kl.loop(scan.down):
        for j in kl.loop(scan.across):
            y, x = row * scan.row_step + i, first * scan.column_step + j
            start = (j * scan.down + i) * values
            for k in range(values):
                value = blocks.load((y, k, x), lanes * step)[::step]
                totals[k % _CHAINS].set(kl.fma(value, weights[start + k], totals[k % _CHAINS]))
    scores = kl.private_array(kl.f32, lanes)
    scores.store(0, sum(totals, scan.bias))
    for lane in kl.loop(kl.minimum(lanes, scan.columns - first)):
        score = scores[lane]
        with kl.when((score >= scan.threshold) & ~kl.isnan(score)):
            (x, width), (y, height) = scan.span(0, first + lane), scan.span(1, row)
            append(hits, [x, y, width, height, scan.model, score.bitcast(kl.i32)])


def _sum_of_squares(values: Sequence[kl.Value]) -> kl.Value:
    return reduce(add, (value * value for value in values))
