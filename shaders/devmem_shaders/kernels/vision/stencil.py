"""The one kernel behind every filter: weighted sums over a window that slides across an image.

Each sum is taken in two passes. Columns of taps turn the rows around an output row into *lines*,
and rows of taps slide along those. A separable filter has one line; any other has one for each
row of its window. Lines stay in a core's cache or an invocation's registers, never in the pool.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import NamedTuple, TypeAlias

import devmem_shaders as kl
from devmem_shaders.kernels.vision.borders import Border, outside
from devmem_shaders.sizes import round_up

Taps: TypeAlias = tuple[int, ...]
Finish: TypeAlias = Callable[[list[kl.Value]], list[kl.Value]]
"""Turns a window's sums into one value for each output."""
_Reader: TypeAlias = Callable[[int, int], kl.Value]
"""Gives a vector from the line with this number, so many elements right of the current place."""


@dataclass(frozen=True)
class Stencil:
    columns: tuple[Taps, ...]
    """The vertical taps of each line."""
    sums: tuple[tuple[Taps, ...], ...]
    """For each sum, its horizontal taps on each line."""
    step: int = 1
    """Only every so many rows and columns are computed."""

    @property
    def radii(self) -> tuple[int, int]:
        return len(self.columns[0]) // 2, len(self.sums[0][0]) // 2


class Layout(NamedTuple):
    channels: int
    lanes: int
    """Sums of one kind that are computed at once."""
    span: int
    """Sums of one kind that an invocation computes."""
    line: kl.Type
    total: kl.Type


@dataclass(frozen=True)
class Quotient:
    """Finishes sums by dividing them and saturating."""

    element: kl.Type
    divisor: int = 1
    rounding: str = "truncate"

    def __call__(self, sums: list[kl.Value]) -> list[kl.Value]:
        quotients = [divide(total, self.divisor, self.rounding) for total in sums]
        return [kl.saturate(quotient, self.element) for quotient in quotients]


def divide(total: kl.Value, divisor: int, rounding: str) -> kl.Value:
    """`rounding` is "truncate", or says where halves go: "up" or "even"."""
    if divisor == 1:
        return total
    if rounding == "truncate":
        negative = total.type.kind == "i" and total < 0
        return kl.select(negative, total + (divisor - 1), total) // divisor
    if rounding == "up" or divisor % 2:
        return (total + divisor // 2) // divisor
    return (total + (total // divisor & 1) + (divisor // 2 - 1)) // divisor


@kl.Kernel
def stencil(
    image: kl.Buffer,
    outs: tuple[kl.Buffer, ...],
    taps: Stencil,
    border: Border,
    layout: Layout,
    finish: Finish,
) -> None:
    """The grid is the outputs' rows by their spans. `finish` may merge a pixel's channels."""
    y, part = kl.position()
    rows = _Rows(image, y * taps.step, taps, border, layout)
    sweep = _lines_in_cache if kl.target().serial else _lines_in_registers
    for vector, read in sweep(rows, part):
        sums = [_slide(read, kernel, taps.step, layout) for kernel in taps.sums]
        for out, value in zip(outs, finish(sums), strict=True):
            store_in_row(out, y, vector * value.lanes, value)


def store_in_row(out: kl.Buffer, y: kl.Value, x: kl.Value, value: kl.Value) -> None:
    """Store the lanes that lie inside the row."""
    room = out.shape[1] - x
    if not kl.target().serial:
        for k in range(0, value.lanes, 4):
            out.store((y, x + k), value[k : k + 4], count=room - k)
        return
    with kl.when(room >= value.lanes):
        out.store((y, x), value)
    with kl.when(room < value.lanes):
        out.store((y, x), value, count=room)


def cover(start: kl.Value, stop: kl.Value, lanes: int) -> Iterator[kl.Value]:
    """Whole vectors over a range that is empty or holds one. The last overlaps the one before."""
    yield from kl.loop(start, stop - lanes, lanes)
    with kl.when(stop > start):
        yield stop - lanes


class _Rows:
    """The rows of the image around one output row, and the vertical pass over them."""

    def __init__(
        self, image: kl.Buffer, centre: kl.Value, taps: Stencil, border: Border, layout: Layout
    ) -> None:
        self.image, self.taps, self.border, self.layout = image, taps, border, layout
        self.height, self.width = image.shape
        self.halo = taps.radii[1] * layout.channels
        self.wanted = [centre + k for k in range(-taps.radii[0], taps.radii[0] + 1)]
        self.are_inside = (self.wanted[0] >= 0) & (self.wanted[-1] < self.height)

    def located(self) -> list[kl.Value]:
        rows = [kl.variable(row) for row in self.wanted]
        with kl.when(~self.are_inside):
            for row in rows:
                row.set(self.border.locate(row.get(), self.height))
        # The clamp changes no row. It tells the launch which part of the image is read.
        return [kl.clamp(row, self.wanted[0], self.wanted[-1]) for row in rows]

    def lines(self, rows: Sequence[kl.Value], x: kl.Value, lanes: int) -> list[kl.Value]:
        pixels = [self.image.load((row, x), lanes) for row in rows]
        if rows is not self.wanted:
            beyond = (outside(row, self.height) for row in self.wanted)
            pixels = list(map(self.border.filled, pixels, beyond))
        wide = [vector.cast(self.layout.line) for vector in pixels]
        zero = kl.constant(0, wide[0].type)
        return [_weighted(list(zip(taps, wide, strict=True)), zero) for taps in self.taps.columns]

    def bordered_lines(self, rows: Sequence[kl.Value], x: kl.Value) -> list[kl.Value]:
        """One element of each line, from inside the image or not."""
        channels = self.layout.channels
        pixel = self.border.locate(x // channels, self.width // channels)
        lines = self.lines(rows, pixel * channels + x % channels, 1)
        pairs = zip(lines, self.taps.columns, strict=True)
        return [self.border.filled(line, outside(x, self.width), sum(taps)) for line, taps in pairs]


def _lines_in_cache(rows: _Rows, part: kl.Value) -> Iterator[tuple[kl.Value, _Reader]]:
    """Write the lines of a long span to private memory, then yield each vector's number."""
    layout, step, halo = rows.layout, rows.taps.step, rows.halo
    lanes = kl.target().lanes(layout.line.nbytes)
    margin = round_up(halo, lanes)  # keeps the stores aligned
    length = layout.span * step
    lines = kl.private_array(layout.line, len(rows.taps.columns), length + 2 * margin)
    first = part * length
    end = kl.minimum(first + length, rows.width)
    located = rows.located()

    def keep(x: kl.Value, values: list[kl.Value]) -> None:
        for number, value in enumerate(values):
            lines.store((number, x - first + margin), value)

    start, stop = kl.maximum(first - margin, 0), kl.minimum(end + margin, rows.width)
    stop = kl.select(stop - start < lanes, start, stop)
    for x in cover(start, stop, lanes):
        keep(x, rows.lines(located, x, lanes))
    left = kl.maximum(start - (first - halo), 0)
    for k in kl.loop(2 * halo + lanes):  # the few elements that no vector covered
        x = kl.select(k < left, start - left, stop - left) + k
        kl.break_if(x >= end + halo)
        keep(x, rows.bordered_lines(located, x))

    def read(x: kl.Value, number: int, shift: int) -> kl.Value:
        return lines.load((number, x + (margin + shift)), layout.lanes * step)

    stride = layout.lanes * step
    for vector in kl.loop(kl.minimum(kl.ceil_divide(end - first, stride), length // stride)):
        yield part * (length // stride) + vector, partial(read, vector * stride)


def _lines_in_registers(rows: _Rows, part: kl.Value) -> Iterator[tuple[kl.Value, _Reader]]:
    """Compute just the lines under one vector. Away from the edges, that reads whole words."""
    halo, length = rows.halo, rows.layout.lanes * rows.taps.step
    margin = round_up(halo, 4)
    first = part * length
    vector = rows.layout.line.with_lanes(length + 2 * halo)
    lines = [kl.variable(0, vector) for _ in rows.taps.columns]
    inside = (first >= margin) & (first + length + margin <= rows.width) & rows.are_inside
    with kl.when(inside):
        values = rows.lines(rows.wanted, first - margin, length + 2 * margin)
        for line, value in zip(lines, values, strict=True):
            line.set(value[margin - halo : margin + length + halo])
    with kl.when(~inside):
        located = rows.located()
        for k in kl.loop(vector.lanes):  # a loop keeps this rare path short
            for line, value in zip(lines, rows.bordered_lines(located, first - halo + k)):  # noqa: B905
                line.set(kl.join([line[1:], value]))
    whole = [line.get() for line in lines]
    yield part, lambda number, shift: whole[number][halo + shift : halo + shift + length]


def _slide(read: _Reader, kernel: tuple[Taps, ...], step: int, layout: Layout) -> kl.Value:
    """The horizontal pass."""
    channels = layout.channels
    terms = [
        (tap, read(number, (k - len(taps) // 2) * channels).cast(layout.total))
        for number, taps in enumerate(kernel)
        for k, tap in enumerate(taps)
        if tap
    ]
    total = _weighted(terms, kl.constant(0, layout.total.with_lanes(layout.lanes * step)))
    return total[[k for k in range(total.lanes) if k // channels % step == 0]]


def _weighted(terms: Sequence[tuple[int, kl.Value]], zero: kl.Value) -> kl.Value:
    """The sum of products, with one multiplication for all taps of equal magnitude."""
    total = zero
    for weight in sorted({abs(tap) for tap, _ in terms} - {0}):
        group = reduce(add, (value for tap, value in terms if tap == weight), zero)
        for tap, value in terms:
            if tap == -weight:
                group -= value
        total += group * zero.type.wrap(weight)
    return total
