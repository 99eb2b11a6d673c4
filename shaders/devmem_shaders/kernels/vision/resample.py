"""Resampling by tables: each output is a weighted sum over a box of the source.

`resample_by_gathers` works on every device. The others are for speed: on a 1080p image and one
AVX-512 core, each was 2.4 to 4 times as fast as the next best at the ratios that it serves.
The kernel of `resize` takes any axes and strides, but has no integer sums and was 2.7 times slower.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import devmem_shaders as kl
from devmem_shaders.kernels.blends import Bounds
from devmem_shaders.kernels.vision.stencil import cover, store_in_row
from devmem_shaders.values import opaque

LINE = 4096
"""Elements of a source row that one position may cover in `resample_by_lines`."""
_ROUNDER = 1.5 * 2**23
"""Adding this to an f32 rounds it, and leaves the integer in the low bits."""


class Axis(NamedTuple):
    table: kl.Buffer
    """Row 0 has each output's first source index. The other rows have the weights, tap by tap."""
    taps: kl.Index
    """0 copies the first source element, without a weight."""


class Arithmetic(NamedTuple):
    total: kl.Type
    shift: int
    """Fractional bits that are rounded off at the end."""
    finite: bool
    """Whether no pixel can be infinite or NaN."""
    fill: kl.Value | None
    """A constant border, which makes up whatever the weights lack."""

    def start(self, pixels: kl.Value) -> kl.Value:
        pixels = pixels.cast(self.total)
        return pixels if self.fill is None else pixels - self.fill.cast(self.total)

    def finish(self, total: kl.Value, element: kl.Type) -> kl.Value:
        if self.fill is not None:
            total += self.fill.cast(self.total) * (1 << self.shift)
        if self.shift:
            total = total + (1 << self.shift - 1) >> self.shift
        if self.total.kind == "f" and element.kind != "f":
            total = (total + _ROUNDER).bitcast(kl.i32)
        return total.cast(element)


@kl.Kernel
def resample_by_gathers(
    image: kl.Buffer,
    out: kl.Buffer,
    rows: Axis,
    columns: Axis,
    bounds: Bounds,
    arithmetic: Arithmetic,
    channels: kl.Int,
) -> None:
    """Each position gathers four neighbouring elements. Tables are padded to whole vectors."""
    y, part = kl.position()
    x = part * 4
    top, left = bounds.clamped(rows.table[0, y], y), columns.table.load((0, x), 4)
    last = image.shape[1] - 1

    def gather(row: kl.Value, at: kl.Value) -> kl.Value:
        return arithmetic.start(kl.join([image[row, kl.clamp(k, 0, last)] for k in at]))

    def along_row(dy: kl.Index) -> kl.Value:
        return _blend(columns, x, 4, lambda dx: gather(top + dy, left + dx * channels), arithmetic)

    total = _blend(rows, y, 1, along_row, arithmetic, 4)
    store_in_row(out, y, x, arithmetic.finish(total, out.dtype))


@kl.Kernel
def resample_by_lines(
    image: kl.Buffer,
    out: kl.Buffer,
    rows: Axis,
    columns: Axis,
    bounds: Bounds,
    arithmetic: Arithmetic,
    channels: kl.Int,
    span: kl.Int,
    window: int,
) -> None:
    """Each position blends its source rows into a line, then makes `span` outputs from that.

    All the taps of a vector of outputs lie within `window` vectors of the line. At 0, they
    lie too far apart, and are read one by one. A source row has at least one vector.
    """
    y, part = kl.position()
    lanes = kl.target().lanes(arithmetic.total.nbytes)
    first = part * span
    end = kl.minimum(first + span, out.shape[1])
    top, width = opaque(bounds.clamped(rows.table[0, y], y)), image.shape[1]
    # Within a pixel the channels may start anywhere, so allow for a whole pixel on each side.
    start = opaque(kl.clamp(columns.table[0, first] - channels, 0, width - lanes))
    stop = columns.table[0, end - 1] + (kl.maximum(columns.taps, 1) + 1) * channels
    stop = opaque(kl.clamp(stop, start + lanes, kl.minimum(width, start + LINE)))
    line = kl.private_array(arithmetic.total, LINE + (window + 2) * lanes)

    def source(x: kl.Value, dy: kl.Index) -> kl.Value:
        return arithmetic.start(image.load((top + dy, x), lanes))

    for x in cover(start, stop, lanes):
        line.store(x - start, _blend(rows, y, 1, partial(source, x), arithmetic, lanes))

    def pick(left: list[kl.Value], dx: kl.Index) -> kl.Value:
        return kl.join([line[k + (dx * channels - start)] for k in left])

    def pick_nearby(left: kl.Value, vectors: list[kl.Value], dx: kl.Index) -> kl.Value:
        at = left + dx * channels
        picked = kl.permute(vectors[0], at)
        for k, vector in enumerate(vectors[1:], 1):
            picked = kl.select(at >= k * lanes, kl.permute(vector, at), picked)
        return picked

    for x in kl.loop(first, end, lanes):
        if window:
            left = columns.table.load((0, x), lanes)
            base = kl.maximum(left[0] - (channels - 1), start)
            vectors = [line.load(base - start + k * lanes, lanes) for k in range(window)]
            tap = partial(pick_nearby, left - base, vectors)
        else:
            tap = partial(pick, [columns.table[0, x + k] for k in range(lanes)])
        total = _blend(columns, x, lanes, tap, arithmetic)
        store_in_row(out, y, x, arithmetic.finish(total, out.dtype))


@kl.Kernel
def resample_by_pixels(
    image: kl.Buffer,
    out: kl.Buffer,
    rows: Axis,
    columns: Axis,
    bounds: Bounds,
    arithmetic: Arithmetic,
    channels: int,
    lanes: int,
    span: int,
    mask: kl.Int,
) -> None:
    """For taps that lie far apart. Each pixel's are one load, and `lanes` holds whole pixels.

    A position makes `span` elements, in whole vectors. The columns' taps are a constant number.
    """
    y, part = kl.position()
    top = bounds.clamped(rows.table[0, y], y)
    covered = max(cast(int, columns.taps), 1) * channels

    def pick(taps: kl.Value, dx: kl.Index) -> kl.Value:
        return arithmetic.start(
            taps[[k for k in range(taps.lanes) if k % covered // channels == dx]]
        )

    def along_row(x: kl.Value, lefts: list[kl.Value], dy: kl.Index) -> kl.Value:
        taps = kl.join([image.load((top + dy, left), covered) for left in lefts])
        return _blend(columns, x, lanes, partial(pick, taps), arithmetic)

    for x in kl.loop(part * span, kl.minimum((part + 1) * span, out.shape[1]), lanes):
        # The mask changes no column. It bounds what is read, for less than a clamp costs.
        lefts = [columns.table[0, x + k] & mask for k in range(0, lanes, channels)]
        total = _blend(rows, y, 1, partial(along_row, x, lefts), arithmetic, lanes)
        store_in_row(out, y, x, arithmetic.finish(total, out.dtype))


@kl.Kernel
def halve(
    image: kl.Buffer, out: kl.Buffer, total: kl.Type, channels: int, lanes: int, span: int
) -> None:
    """Each position makes `span` means of 2x2 pixels, `lanes` at a time. Halves round up."""
    y, part = kl.position()
    left = [k for k in range(2 * lanes) if k // channels % 2 == 0]

    def mean(x: kl.Value, count: kl.Value | None) -> kl.Value:
        upper, lower = (image.load((2 * y + k, 2 * x), 2 * lanes, count=count) for k in range(2))
        sums = upper.cast(total) + lower.cast(total)
        return (sums[left] + sums[[k + channels for k in left]] + 2 >> 2).cast(out.dtype)

    for x in kl.loop(part * span, kl.minimum((part + 1) * span, out.shape[1]), lanes):
        room = out.shape[1] - x
        with kl.when(room >= lanes):
            out.store((y, x), mean(x, None))
        with kl.when(room < lanes):
            store_in_row(out, y, x, mean(x, 2 * room))


def _blend(
    axis: Axis,
    at: kl.Value,
    weights: int,
    tap: Callable[[kl.Index], kl.Value],
    arithmetic: Arithmetic,
    lanes: int = 0,
) -> kl.Value:
    """The weighted sum of an axis' taps, with one weight for all `lanes` or one for each."""
    if isinstance(axis.taps, int) and axis.taps == 0:
        return tap(0)
    total = kl.variable(0, arithmetic.total.with_lanes(lanes or weights))
    for k in range(axis.taps) if isinstance(axis.taps, int) else kl.loop(axis.taps):
        weight = axis.table.load((k + 1, at), weights)
        real = arithmetic.total.kind == "f"
        weight = weight.bitcast(kl.f32) if real else weight.cast(arithmetic.total)
        term = tap(k) * weight
        total += term if arithmetic.finite else kl.select(weight == 0.0, 0.0, term)
    return total.get()
