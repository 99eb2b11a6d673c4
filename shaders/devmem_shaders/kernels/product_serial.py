"""The product of `product.py` for processors with scalar control flow.

Padding costs nothing in the loops, which leave out the taps that would read it. A tile whose
outline is known when the kernel is built gets code of its own, and keeps its sums in registers.
Any other block of pixels keeps them in memory, and is covered by tiles of every smaller length.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.extents import divides, is_one, remaining
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.product import (
    CACHE_LINE,
    Packing,
    Tile,
    Weights,
    depth_range,
    weights_at,
)
from devmem_shaders.kernels.window import Slide, Window, runs
from devmem_shaders.sizes import covering_power_of_two
from devmem_shaders.values import mark_optimised, opaque

MOST_BLOCK_PIXELS = 64
_FEW_TILES = 32
_WIDENED = 16
"""The halves of a pixel that are converted at once."""
_SHORT_SUM = 256
"""With fewer terms, a pass through memory is a noticeable part of a tile's time."""
Order = Literal["panels first", "pixels first", "streamed"]
"""What the outer axes of the grid count. Streamed pixels come first too, but not from the cache."""
Sums = list[list[kl.Variable]]


class Block(NamedTuple):
    """The most pixels of one invocation, along each axis. In one row, they fit one tile."""

    images: kl.Index
    rows: kl.Index
    columns: kl.Index

    @property
    def in_one_row(self) -> bool:
        return is_one(self.images) and is_one(self.rows)


class _Span(NamedTuple):
    start: kl.Index
    length: kl.Index

    @classmethod
    def between(cls, start: kl.Index, stop: kl.Index) -> "_Span":
        return cls(start, kl.maximum(stop - start, 0))

    def indices(self) -> Iterator[kl.Index]:
        if is_one(self.length):
            yield self.start
        else:
            yield from kl.loop(self.start, self.start + self.length)


class _Lookahead(NamedTuple):
    """While some tiles reread one stretch of weights, each fetches its share of the next."""

    distance: kl.Index
    """In rows."""
    tile: kl.Index
    step: kl.Index
    """The weights that a tile fetches for each row that it reads."""


class _Panel:
    """One panel of weights, and the sums that take their terms from it."""

    def __init__(
        self,
        out: Output,
        x: kl.Buffer,
        weights: Weights,
        window: Window,
        tile: Tile,
        position: Sequence[kl.Value],
        streams: bool = False,
    ) -> None:
        self.x, self.window, self.tile, self.streams = x, window, tile, streams
        self._out, self._packed = out, weights.packed
        self._split, self._group, self._panel = position
        self.first_filter = self._panel * tile.filters
        """Where its sums go in the output."""
        self._packing = Packing(x, weights)
        self._splits, *_, self._filters = out.buffer.shape
        self._widened = kl.private_array(kl.f32, tile.pixels, _WIDENED)

    def bias(self) -> list[kl.Value]:
        row = weights_at(self._packed, self._start(0), self.tile)
        return self._packing.start(row, self._split, self._splits)

    def source(self, image: kl.Index, y: kl.Index, x: kl.Index) -> kl.Value:
        """The offset of the input under an output pixel's first tap. It may lie in the padding."""
        top, left = (at * s.stride - s.before for at, s in zip((y, x), self.window, strict=True))
        return opaque(self.x.offset((self._group, image, top, left, 0)))

    def accumulate(
        self,
        sums: Sums,
        sources: Sequence[kl.Value],
        taps: tuple[kl.Index, kl.Index],
        lookahead: _Lookahead | None,
    ) -> None:
        """Add one tap's terms."""
        packing, (down, across), x = self._packing, self.window, self.x
        first = packing.first_row(taps[0] * across.size + taps[1])
        shift = opaque(x.offset((0, 0, taps[0] * down.dilation, taps[1] * across.dilation, 0)))
        start, pitch = opaque(self._start(first)), self._packed.strides[2]
        if lookahead:
            distance, tile, step = lookahead
            step = opaque(step)
            ahead = opaque(start + distance * pitch + tile * packing.depth * step)
        for channel, values in self._channels([source + shift for source in sources]):
            row = weights_at(self._packed, start + channel * pitch, self.tile)
            if lookahead:
                self._packed.prefetch(ahead + channel * step)
            if self.streams and sources:  # the next tile's input, bit by bit
                columns = self.tile.pixels * across.stride
                x.prefetch(sources[0] + shift + columns * (x.strides[3] + channel * packing.word))
            for value, totals in zip(values, sums, strict=True):
                for total, weight in zip(totals, row, strict=True):
                    total.set(packing.multiply_add(value, weight, total))

    def _channels(
        self, sources: Sequence[kl.Value]
    ) -> Iterator[tuple[kl.Value, Iterable[kl.Value]]]:
        """Loop over this split's channels, each with the pixels' values, read one by one."""
        x, word, depth = self.x, self._packing.word, self._packing.depth
        start, stop = depth_range(self._split, self._splits, depth)
        if x.dtype != kl.f16 or not is_one(x.strides[-1]):
            for channel in kl.loop(start, stop):
                at = channel * (word * x.strides[-1])
                yield channel, (x.load(source + at, word) for source in sources)
            return
        # Halves are converted in vectors, since one at a time would take as long as their products.
        lanes = max(min(depth, _WIDENED), 1) if isinstance(depth, int) else _WIDENED
        for first in kl.loop(start, stop, _WIDENED):
            moves_back = isinstance(depth, int) and depth % lanes
            at = kl.minimum(first, depth - lanes) if moves_back else first
            count = None if isinstance(depth, int) else depth - first
            for pixel, source in enumerate(sources):
                self._widened.store((pixel, 0), x.load(source + at, lanes, count=count))
            end = lanes if isinstance(depth, int) else kl.minimum(depth - first, lanes)
            for lane in kl.loop(first - at if moves_back else 0, end):
                yield at + lane, (self._widened[pixel, lane] for pixel in range(len(sources)))

    def lookahead(self, distance: kl.Index, tile: kl.Index, tiles: kl.Index) -> _Lookahead | None:
        pitch, width = self._packed.strides[2], self.tile.filters
        in_panels = isinstance(pitch, int) and pitch == width
        if self.streams or not in_panels or (isinstance(tiles, int) and tiles > _FEW_TILES):
            return None
        return _Lookahead(distance, tile, kl.ceil_divide(width, tiles))

    def store(self, pixels: Iterable[tuple[Sequence[kl.Index], Sequence[kl.Value]]]) -> None:
        """Each pixel's place and totals. A long epilogue overlaps the work on a pair of vectors."""
        with self._out.storing(self.tile.lanes) as store:
            for pixel, totals in pixels:
                for k in range(0, len(totals), 2):
                    filter = self.first_filter + k * self.tile.lanes
                    pair = kl.join([*map(self._packing.finish, totals[k : k + 2])])
                    count = remaining(self._filters, filter, self.tile.filters)
                    store((self._split, self._group, *pixel, filter), pair, count)

    def prefetch_result(self, pixel: Sequence[kl.Index]) -> None:
        place = self._split, self._group, *pixel, self.first_filter
        prefetch_run(self._out.buffer, place, self.tile.filters)

    def _start(self, row: kl.Index) -> kl.Value:
        return self._packed.offset((self._group, self._panel, row, 0))


@kl.Kernel
def product_by_rows(
    out: Output,
    x: kl.Buffer,
    weights: Weights,
    window: Window,
    tile: Tile,
    block: Block,
    order: Order,
) -> None:
    """Each position is a block of pixels and a panel. One split, or one group, takes no axis."""
    if isinstance(depth := x.shape[-1], int) and depth >= 16:  # or the outer loops matter too
        mark_optimised()
    axes = iter(kl.position())
    split, group = (
        kl.constant(0, kl.i32) if is_one(n) else next(axes) for n in out.buffer.shape[:2]
    )
    rest = list(axes)
    panels_first = order == "panels first"
    number, row, column = rest if panels_first else (rest[2], rest[0], rest[1])
    panel = _Panel(out, x, weights, window, tile, (split, group, number), order == "streamed")
    size = out.buffer.shape
    counts = [kl.ceil_divide(n, most) for n, most in zip(size[2:5], block, strict=True)]
    place = (0, row) if is_one(counts[0]) else (row // counts[1], row % counts[1])
    box = [
        _Span(at * most, most if divides(most, extent) else kl.minimum(most, extent - at * most))
        for at, most, extent in zip((*place, column), block, size[2:5], strict=True)
    ]
    if not block.in_one_row:
        _sum_in_memory(panel, box, MOST_BLOCK_PIXELS, None)
        return

    _, panels, terms, _ = weights.packed.shape
    tiles, own = prod(counts), row * counts[2] + column
    lookahead = panel.lookahead(terms if panels_first else terms * panels, own, tiles)
    image, y, (first, pixels) = box[0].start, box[1].start, box[2]
    width, out_width, slide = x.shape[3], size[4], window.x
    if isinstance(width, int) and isinstance(out_width, int) and isinstance(slide.before, int):
        starts = range(0, out_width, tile.pixels)
        outlines = [_outline(at, min(tile.pixels, out_width - at), width, slide) for at in starts]
        for run, outline in runs(outlines):
            with kl.when((column >= run.start) & (column < run.stop)):
                # The clamp changes nothing, but shows the analysis that no access leaves its row.
                first = kl.clamp(column, run.start, run.stop - 1) * tile.pixels
                _sum_in_registers(panel, (image, y, first), *outline, lookahead)
        return
    is_irregular: kl.Value | bool = True
    if isinstance(terms, int) and terms <= _SHORT_SUM:
        left = first * slide.stride - slide.before
        reach = (tile.pixels - 1) * slide.stride + slide.span
        is_whole = kl.convert(
            (pixels >= tile.pixels) & (left >= 0) & (left + reach <= width), kl.boolean
        )
        with kl.when(is_whole):
            inside = [list(range(tile.pixels))] * slide.size
            _sum_in_registers(panel, (image, y, first), tile.pixels, inside, lookahead)
        is_irregular = ~is_whole
    with kl.when(is_irregular):
        _sum_in_memory(panel, box, tile.pixels, lookahead)


def prefetch_run(buffer: kl.Buffer, place: tuple[kl.Index, ...], count: int) -> None:
    """So many elements along the last axis."""
    if is_one(buffer.strides[-1]):
        for at in range(0, count, CACHE_LINE // buffer.dtype.nbytes):
            buffer.prefetch(buffer.offset(place) + at)


def multiply_tile(
    out: Output, x: kl.Buffer, packed: kl.Buffer, tile: Tile, group: kl.Value, number: kl.Value
) -> None:
    """Within another kernel: multiply a group of x, which is one whole tile, by one panel.

    `out` holds only that panel's filters.
    """
    zero = kl.constant(0, kl.i32)
    panel = _Panel(out, x, Weights(packed), Window(), tile, (zero, group, number))
    panel.first_filter = zero
    _sum_in_registers(panel, (0, 0, 0), tile.pixels, [list(range(tile.pixels))], None)


def _outline(first: int, pixels: int, width: int, slide: Slide) -> tuple[int, list[list[int]]]:
    """How many pixels a tile has, and for each tap those whose input is not padding."""
    lefts = [at * slide.stride - slide.before for at in range(first, first + pixels)]
    inside = [
        [pixel for pixel, left in enumerate(lefts) if 0 <= left + tap * slide.dilation < width]
        for tap in range(slide.size)
    ]
    return pixels, inside


def _sum_in_registers(
    panel: _Panel,
    first: tuple[kl.Index, kl.Index, kl.Index],
    pixels: int,
    inside_by_tap: list[list[int]],
    lookahead: _Lookahead | None,
) -> None:
    image, y, x = first
    if panel.streams:
        for pixel in range(pixels):
            panel.prefetch_result((image, y, x + pixel))
    bias = panel.bias()
    sums = [[kl.variable(vector) for vector in bias] for _ in range(pixels)]
    ((taps_y, _),) = _passes(panel.window.y, _Span(y, 1), panel.x.shape[2])
    for tap_y in taps_y.indices():
        for taps, inside in runs(inside_by_tap):
            sources = [panel.source(image, y, x + pixel) for pixel in inside]
            for tap_x in _Span(taps.start, len(taps)).indices():
                panel.accumulate([sums[k] for k in inside], sources, (tap_y, tap_x), lookahead)
    panel.store(((image, y, x + k), [total.get() for total in sums[k]]) for k in range(pixels))


def _sum_in_memory(
    panel: _Panel, box: list[_Span], capacity: int, lookahead: _Lookahead | None
) -> None:
    """Each pass adds some taps to the pixels for which none of those is padding."""
    bias, (images, rows, columns) = panel.bias(), box
    type, (_, _, height, width, depth) = bias[0].type, panel.x.shape
    kept = kl.private_array(type.scalar, capacity, len(bias), type.lanes)
    in_one_row = is_one(images.length) and is_one(rows.length)
    in_one_pass = not panel.window.x.is_padded and (in_one_row or not panel.window.y.is_padded)

    def slot(image: kl.Index, y: kl.Index, x: kl.Index) -> Any:
        row = (image - images.start) * rows.length + y - rows.start
        return x - columns.start + (0 if in_one_row else row * columns.length)

    def recall(slot: kl.Index) -> list[kl.Value]:
        return [kept.load((slot, k, 0), type.lanes) for k in range(len(bias))]

    def keep(slot: kl.Index, totals: Sequence[kl.Value]) -> None:
        for k, total in enumerate(totals):
            kept.store((slot, k, 0), total)

    def add_tile(
        taps: tuple[_Span, _Span],
        count: kl.Index,
        sources: Sequence[kl.Value],
        slots: Sequence[kl.Index],
        lookahead: _Lookahead | None,
    ) -> None:
        for length in range(1, len(sources) + 1):
            with kl.when((count >= length) & (count <= length)):  # intervals do not follow `==`
                starts = [bias if in_one_pass else recall(at) for at in slots[:length]]
                sums = [[kl.variable(vector) for vector in start] for start in starts]
                for tap_y in taps[0].indices():
                    for tap_x in taps[1].indices():
                        panel.accumulate(sums, sources[:length], (tap_y, tap_x), lookahead)
                for at, totals in zip(slots, sums, strict=False):
                    keep(at, totals)

    def add_pass(taps: tuple[_Span, _Span], part: list[_Span]) -> None:
        most, count = panel.tile.pixels, prod(span.length for span in part)
        if in_one_row:
            pixels = [(images.start, rows.start, part[2].start + k) for k in range(most)]
            sources = [panel.source(*pixel) for pixel in pixels]
            add_tile(taps, count, sources, [slot(*pixel) for pixel in pixels], lookahead)
            return
        tiles = kl.ceil_divide(count, most)
        share = kl.ceil_divide(count, kl.maximum(tiles, 1))
        distance = depth * taps[0].length * taps[1].length
        for tile in kl.loop(tiles):
            numbers = tile * share + kl.lane_numbers(covering_power_of_two(most))
            place = _unravel(numbers, part)
            sources, slots = (list(each(*place))[:most] for each in (panel.source, slot))
            length = kl.minimum(share, count - tile * share)
            add_tile(taps, length, sources, slots, panel.lookahead(distance, tile, tiles))

    if not in_one_pass:
        for at in kl.loop(prod(span.length for span in box)):
            keep(at, bias)
    for taps_y, part_y in _passes(panel.window.y, rows, height):
        for taps_x, part_x in _passes(panel.window.x, columns, width):
            add_pass((taps_y, taps_x), [images, part_y, part_x])
    panel.store(
        ((image, y, x), recall(slot(image, y, x)))
        for image in images.indices()
        for y in rows.indices()
        for x in columns.indices()
    )


def _passes(slide: Slide, outputs: _Span, extent: kl.Index) -> Iterator[tuple[_Span, _Span]]:
    """Taps along one axis, with the outputs for which they read the input.

    The taps that all outputs share take one pass, and each other tap takes its own.
    """
    if not slide.is_padded:
        yield _Span(0, slide.size), outputs
        return
    if is_one(outputs.length):
        yield _Span.between(*slide.taps_inside(outputs.start, extent)), outputs
        return
    stop = outputs.start + outputs.length
    shared = slide.taps_inside(outputs.start, extent)[0]
    further = kl.maximum(slide.taps_inside(stop - 1, extent)[1] - shared - 1, 0)
    for number in kl.loop(slide.size - further):
        tap = number + kl.select(number > shared, further, 0)
        taps = _Span(tap, 1 + kl.select((number >= shared) & (number <= shared), further, 0))
        shift = tap * slide.dilation - slide.before
        first, last = (kl.ceil_divide(end - shift, slide.stride) for end in (0, extent))
        yield taps, _Span.between(kl.maximum(first, outputs.start), kl.minimum(last, stop))


def _unravel(numbers: kl.Value, box: Sequence[_Span]) -> list[kl.Index]:
    """The pixels with these numbers. Numbers beyond the box give pixels inside it."""
    *outer, (start, length) = box
    length = kl.maximum(length, 1)
    if all(is_one(span.length) for span in outer):
        return [*(span.start for span in outer), start + kl.minimum(numbers, length - 1)]
    return [*_unravel(numbers // length, outer), start + numbers % length]
