"""The product of `product.py` for processors whose adders would idle beside their multipliers.

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two products belong to a pixel alone and to a filter alone, so a pair of terms costs two
additions and one multiply-add. A sum is taken in chunks. Each term of a chunk's first third is
paired with one of the second, and the last third stays plain, which keeps adders and multipliers
equally busy. Where `pair_error.py` finds pairs too inexact, a tile sums a chunk plainly.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from math import prod
from operator import add, and_
from typing import Literal, NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.extents import extents, remaining
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.pair_error import FilterFigures, ScaledRows, vectors
from devmem_shaders.kernels.product import (
    CACHE_LINE,
    Pixel,
    Tile,
    any_nan,
    sum_without_padding,
    weights_at,
)
from devmem_shaders.kernels.product_serial import prefetch_run
from devmem_shaders.kernels.window import Window


class Share(NamedTuple):
    """What one invocation computes."""

    tiles: int
    length: kl.Index
    """The pixels of a tile, which may be fewer than it has room for."""
    panels: int
    prefetches: bool
    """Whether the weights come from beyond the core's own cache."""


class _Span(NamedTuple):
    """A tile's place among the invocation's tiles, and among the pixels."""

    number: kl.Value
    first: kl.Value
    pixels: kl.Value


class _Invocation:
    def __init__(
        self,
        out: Output,
        x: kl.Buffer,
        tables: tuple[kl.Buffer, kl.Buffer],
        window: Window,
        tile: Tile,
        share: Share,
    ) -> None:
        self._out, self._x, self._window, self._tile, self._share = out, x, window, tile, share
        (self._packed, self._figures), (part, block) = tables, kl.position()
        self._first = block * (share.tiles * share.length)
        self._left = prod(out.buffer.shape[2:5]) - self._first
        self._count = kl.minimum(kl.ceil_divide(self._left, share.length), share.tiles)
        panels, self.chunks, *_ = extents(self._figures)
        self._terms = (extents(self._packed)[2] - 1) // self.chunks
        self.panels = part * share.panels, kl.minimum(part * share.panels + share.panels, panels)
        self._rows = ScaledRows(self._terms, share.tiles, tile)
        kept = (share.panels, share.tiles) if self.chunks > 1 else (1, 1)
        self._totals = kl.private_array(kl.f32, *kept, tile.pixels, tile.filters)
        self._widened = kl.private_array(kl.f32, self._terms // 3, 3, tile.filters)

    def tiles(self) -> Iterator[_Span]:
        length = self._share.length
        for k in kl.loop(self._count):
            yield _Span(k, self._first + k * length, kl.minimum(self._left - k * length, length))

    def gather(self, chunk: kl.Value) -> None:
        """Fill and scale the rows. A chunk is some whole taps, or a part of one."""
        rows, lanes, depth = self._rows, self._tile.lanes, extents(self._x)[-1]
        run, noise = min(depth, self._terms), rows.zero()
        panels, *_, width = extents(self._figures)
        for panel in kl.loop(panels):  # all of them, so that no result depends on the shares
            noise += reduce(add, [each.noise for each in self._filters(panel, chunk)])
        mean_noise = kl.fold_lanes(add, noise.get()) / (panels * width)
        for panel in kl.loop(*self.panels) if self._share.prefetches else []:
            prefetch_run(self._packed, (0, panel, 0, 0), width)
            prefetch_run(self._figures, (panel, chunk, 0, 0), len(FilterFigures._fields) * width)
        for span in self.tiles():
            for row in kl.loop(span.pixels):
                pixel, magnitudes = self._pixel(span, row), rows.zero()
                for start in kl.loop(0, self._terms, run):
                    term = chunk * self._terms + start
                    place, inside = pixel.under(term // depth if self._window.taps > 1 else 0)
                    for at, count in vectors(run, lanes):
                        channel = at + (term % depth if run < depth else 0)
                        value = self._x.load((0, *place, channel), lanes, count=count)
                        value = kl.select(inside, value, 0.0)
                        rows.values.store((span.number, row, start + at), value)
                        magnitudes += abs(value)
                rows.measure(span.number, row, magnitudes.get())
            rows.scale(span.number, span.pixels, mean_noise)

    def add_panel(self, panel: kl.Value, chunk: kl.Value) -> None:
        most, are_halves = self._tile.pixels, self._packed.dtype != kl.f32
        is_fixed = isinstance(self._share.length, int)
        for span in self.tiles():
            suit = [self._rows.suit(span.number, each) for each in self._filters(panel, chunk)]
            is_accurate = kl.fold_lanes(and_, reduce(and_, suit))
            with kl.when(~is_accurate, rare=True):
                for pixels in _branches(span.pixels, [most] if is_fixed else [2, most]):
                    self._add(panel, chunk, span, pixels, "plain")
            # Converting halves takes the adders' time, so only the first tile does it.
            reuses = (span.number > 0) & (span.pixels > most - 2) & are_halves
            if are_halves:
                with kl.when(is_accurate & reuses):
                    self._add(panel, chunk, span, most, "widened pairs")
            with kl.when(is_accurate & ~reuses):
                for pixels in _branches(span.pixels, [most] if is_fixed else range(2, most + 1, 2)):
                    self._add(panel, chunk, span, pixels, "pairs")
            with kl.when(chunk >= self.chunks - 1):
                self._store(panel, span)

    def _add(
        self,
        panel: kl.Value,
        chunk: kl.Value,
        span: _Span,
        pixels: int,
        method: Literal["plain", "pairs", "widened pairs"],
    ) -> None:
        rows, third, first = self._rows, self._terms // 3, 1 + chunk * self._terms
        sums = [[rows.zero() for _ in range(self._tile.vectors)] for _ in range(pixels)]
        is_long = pixels == self._tile.pixels
        ahead, step = self._lookahead(panel, chunk, span)
        line = CACHE_LINE // self._packed.dtype.nbytes
        for k in kl.loop(third):
            if self._share.prefetches:
                for at in (range if isinstance(step, int) else kl.loop)(0, step, line):
                    self._packed.prefetch(ahead + k * step + at)
            if method == "widened pairs":
                weights = [self._vectors(self._widened, k, n) for n in range(3)]
            else:
                weights = [self._weights(panel, first + k + n * third) for n in range(3)]
            if method != "widened pairs" and self._packed.dtype != kl.f32 and is_long:
                for n, row in enumerate(weights):
                    self._keep(self._widened, (k, n), row)
            for pixel, totals in enumerate(sums):
                x0, x1, x2 = (rows.values[span.number, pixel, k + n * third] for n in range(3))
                for total, w0, w1, w2 in zip(totals, *weights, strict=True):
                    terms = [(x0, w0), (x1, w1)] if method == "plain" else [(x0 + w1, x1 + w0)]
                    for a, b in (*terms, (x2, w2)):
                        total.set(kl.fma(a, b, total))
        for pixel, totals in enumerate(sums):
            for term in range(3 * third, self._terms):
                for total, weight in zip(totals, self._weights(panel, first + term), strict=True):
                    total.set(kl.fma(rows.values[span.number, pixel, term], weight, total))
            values = [total.get() for total in totals]
            if method != "plain":
                filters, own = self._filters(panel, chunk), rows.own[span.number, pixel]
                values = [x - each.own - own for x, each in zip(values, filters, strict=True)]
            place, before = self._kept(panel, span, pixel), self._weights(panel, 0)
            if self.chunks > 1:
                kept = self._vectors(self._totals, *place)
                before = [kl.select(chunk > 0, a, b) for a, b in zip(kept, before, strict=True)]
            factor = rows.inverse_scales[span.number, pixel]
            values = [kl.fma(x, factor, start) for x, start in zip(values, before, strict=True)]
            self._keep(self._totals, place, values)

    def _lookahead(
        self, panel: kl.Value, chunk: kl.Value, span: _Span
    ) -> tuple[kl.Value, kl.Index]:
        """A tile's share of the next chunk of weights: its start, and what each step fetches."""
        is_last = panel + 1 >= self.panels[1]
        panel = kl.select(is_last, self.panels[0], panel + 1)
        row = 1 + (chunk + is_last.cast(kl.i32)) * self._terms
        tiles = self._share.tiles if isinstance(self._share.length, int) else self._count
        step = kl.ceil_divide(3 * self._tile.filters, tiles)
        start = self._packed.offset((0, panel, row, 0)) + span.number * (self._terms // 3) * step
        return start, step

    def _store(self, panel: kl.Value, span: _Span) -> None:
        tile, x, window = self._tile, self._x, self._window
        with self._out.storing(tile.lanes) as store:
            for row in kl.loop(span.pixels):
                pixel, kept = self._pixel(span, row), self._kept(panel, span, row)
                totals = [*map(kl.variable, self._vectors(self._totals, *kept))]
                if window.is_padded:
                    with kl.when(any_nan([totals]), rare=True):
                        bias, terms = self._weights(panel, 0), self._taps_and_channels()
                        sum_without_padding(
                            [totals], bias, [pixel], x, 0, terms,
                            lambda term: self._weights(panel, 1 + term),
                        )  # fmt: skip
                for k in range(0, tile.vectors, 2):
                    filter = panel * tile.filters + k * tile.lanes
                    count = remaining(self._out.buffer.shape[-1], filter, tile.filters)
                    pair = kl.join([total.get() for total in totals[k : k + 2]])
                    store((0, 0, *pixel.place, filter), pair, count)

    def _taps_and_channels(self) -> Iterator[tuple[kl.Value, kl.Value]]:
        for tap in kl.loop(self._window.taps):
            for channel in kl.loop(self._x.shape[-1]):
                yield tap, channel

    def _pixel(self, span: _Span, row: kl.Value) -> Pixel:
        return Pixel(span.first + row, self._out.buffer, self._x, self._window)

    def _kept(self, panel: kl.Value, span: _Span, row: kl.Index) -> tuple[kl.Index, ...]:
        """The place of a pixel's totals."""
        return (panel - self.panels[0], span.number, row) if self.chunks > 1 else (0, 0, row)

    def _weights(self, panel: kl.Value, row: kl.Index) -> list[kl.Value]:
        return weights_at(self._packed, self._packed.offset((0, panel, row, 0)), self._tile)

    def _filters(self, panel: kl.Value, chunk: kl.Value) -> list[FilterFigures]:
        count = len(FilterFigures._fields)
        fields = [self._vectors(self._figures, panel, chunk, k) for k in range(count)]
        return [*map(FilterFigures, *fields)]

    def _vectors(self, array: kl.Buffer, *place: kl.Index) -> list[kl.Value]:
        lanes = self._tile.lanes
        return [array.load((*place, k * lanes), lanes) for k in range(self._tile.vectors)]

    def _keep(self, array: kl.Buffer, place: Sequence[kl.Index], row: list[kl.Value]) -> None:
        for k, vector in enumerate(row):
            array.store((*place, k * self._tile.lanes), vector)


@kl.Kernel
def product_in_pairs(
    out: Output,
    x: kl.Buffer,
    tables: tuple[kl.Buffer, kl.Buffer],
    window: Window,
    tile: Tile,
    share: Share,
) -> None:
    """For one group and one split. The tables are the packed filters and their figures."""
    invocation = _Invocation(out, x, tables, window, tile, share)
    for chunk in kl.loop(invocation.chunks):
        invocation.gather(chunk)
        for panel in kl.loop(*invocation.panels):
            invocation.add_panel(panel, chunk)


def _branches(pixels: kl.Value, lengths: Sequence[int]) -> Iterator[int]:
    """A branch for the shortest of these lengths that holds the pixels."""
    for shorter, length in pairwise((0, *lengths)):
        with kl.when((pixels > shorter) & (pixels <= length)):
            yield length
