"""Windows that keep channels apart: pooling, and convolutions with one or few channels a group.

`x` and `out` are (..., height, width, channels), and vectors run along the channels. In a planar
tile they are (..., channels, height, width), and vectors run along the rows. Any extent may be a
run-time value.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Literal, NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.extents import divides, remaining
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.lines import MAXIMUM, SUM, Reduction
from devmem_shaders.kernels.window import Window, runs
from devmem_shaders.sizes import covering_power_of_two


class Patch(NamedTuple):
    """What one invocation computes: neighbours in a row of the output, of one vector's channels.

    A planar patch is one vector of pixels instead.
    """

    pixels: int
    lanes: int
    planar: bool = False

    @property
    def channels(self) -> int:
        return 1 if self.planar else self.lanes


class Pooling(NamedTuple):
    kind: Literal["max", "mean", "padded mean", "sum", "sum of squares"]
    depth: int = 1
    filters: int = 1

    @property
    def reduction(self) -> Reduction:
        return MAXIMUM if self.kind == "max" else SUM

    def start(self, type: kl.Type, block: kl.Value, patch: Patch) -> kl.Value:
        return self.reduction.start(type)

    def step(self, tap: kl.Index, block: kl.Value, patch: Patch) -> Step:
        if self.kind == "sum of squares":
            return lambda total, value: kl.fma(value, value, total)
        return self.reduction.combine

    def finish(
        self, total: kl.Value, at: Iterable[kl.Value], window: Window, size: Iterable[kl.Index]
    ) -> kl.Value:
        if self.kind not in ("mean", "padded mean"):
            return total
        taps = kl.constant(1, kl.i32)
        for position, slide, extent in zip(at, window, size, strict=True):
            if self.kind == "padded mean":
                slide, extent = slide._replace(before=0), slide.before + extent + slide.after
            first, last = slide.taps_inside(position, extent)
            taps = taps * kl.maximum(last - first, 0)
        return total / kl.maximum(taps, 1).cast(kl.f32)  # a window may hold only padding


class Filters(NamedTuple):
    packed: kl.Buffer
    """(1, patches, 1 + taps * depth, channels of a patch): the bias, then the weights."""
    depth: int
    """Input channels in a group."""
    filters: int
    """Output channels in a group. They divide the lanes, or the lanes divide them."""

    @property
    def reduction(self) -> Reduction:
        return SUM

    def start(self, type: kl.Type, block: kl.Value, patch: Patch) -> kl.Value:
        return kl.convert(self.packed.load((0, block, 0, 0), patch.channels), type)

    def step(self, tap: kl.Index, block: kl.Value, patch: Patch) -> Step:
        rows = [1 + tap * self.depth + k for k in range(self.depth)]
        weights = [self.packed.load((0, block, row, 0), patch.channels) for row in rows]
        spread = 1 if patch.planar else self.filters

        def step(total: kl.Value, value: kl.Value) -> kl.Value:
            for k, weight in enumerate(weights):
                sources = [lane // spread * self.depth + k for lane in range(total.lanes)]
                total = kl.fma(value[sources], weight, total)
            return total

        return step

    def finish(
        self, total: kl.Value, at: Iterable[kl.Value], window: Window, size: Iterable[kl.Index]
    ) -> kl.Value:
        return total


Step = Callable[[kl.Value, kl.Value], kl.Value]


class _Outline(NamedTuple):
    """A tile's pixels, and the columns under it that are input and not padding."""

    pixels: kl.Index
    start: kl.Index
    stop: kl.Index


class _Tile:
    """An invocation's place in the tensors."""

    def __init__(
        self, out: Output, x: kl.Buffer, fold: Pooling | Filters, window: Window, patch: Patch
    ) -> None:
        self._out, self._x, self._fold, self._window, self._patch = out, x, fold, window, patch
        axes = (-2, -1, -3) if patch.planar else (-3, -2, -1)
        # A last axis of 1 may be left out of the grid.
        position = (*kl.position(), kl.constant(0, kl.i32))[: len(x.shape)]
        self._image = position[:-3]
        self._y, self.column, self.block = (position[k] for k in axes)
        self.height, self.width, self._inputs = (x.shape[k] for k in axes)
        _, self.out_width, self._outputs = (out.buffer.shape[k] for k in axes)
        self.type = x.value_type.with_lanes(patch.lanes)
        self.first = self.column * patch.pixels
        self.left = self.first * window.x.stride - window.x.before

    def start(self, vectors: int) -> list[kl.Variable]:
        first = self._fold.start(self.type, self.block, self._patch)
        return [kl.variable(first) for _ in range(vectors)]

    def reach(self, pixels: int) -> int:
        """The columns under so many pixels."""
        return (pixels - 1) * self._window.x.stride + self._window.x.span

    def outlines(self) -> Iterable[_Outline]:
        """A branch for each kind of tile. If the width varies, only the left edge is built in."""
        slide, step = self._window.x, self._patch.pixels
        width, out_width, whole = self.width, self.out_width, self.reach(step)

        def start(first: int) -> int:
            return min(max(slide.before - first * slide.stride, 0), whole)

        has_left_edge = isinstance(slide.before, int)
        if has_left_edge and isinstance(width, int) and isinstance(out_width, int):

            def outline(first: int) -> _Outline:
                pixels, left = min(step, out_width - first), first * slide.stride - slide.before
                return _Outline(pixels, start(first), min(self.reach(pixels), width - left))

            for columns, kind in runs([*map(outline, range(0, out_width, step))]):
                with kl.when((self.column >= columns.start) & (self.column < columns.stop)):
                    yield kind
            return
        pixels, stop = kl.minimum(out_width - self.first, step), width - self.left
        padded = range(0, kl.ceil_divide(slide.before, slide.stride) if has_left_edge else 0, step)
        for columns, at in runs([*map(start, padded)]):
            with kl.when((self.column >= columns.start) & (self.column < columns.stop)):
                yield _Outline(pixels, at, stop)
        with kl.when(self.column >= len(padded)):
            first = 0 if has_left_edge else -self.left
            is_whole = (pixels >= step) & (first <= 0) & (stop >= whole)
            with kl.when(is_whole):
                yield _Outline(step, 0, whole)
            with kl.when(~is_whole):
                yield _Outline(pixels, first, stop)

    def rows(self) -> Iterable[tuple[kl.Value, kl.Value]]:
        """The number of each row's first tap, and the row of the input."""
        slide = self._window.y
        for tap in kl.loop(*slide.taps_inside(self._y, self.height)):
            y = self._y * slide.stride - slide.before + tap * slide.dilation
            yield tap * self._window.x.size, y

    def pixel(self, y: kl.Value, column: kl.Value) -> kl.Value:
        """The channels of one pixel that this tile's groups read."""
        depth, filters = self._fold.depth, self._fold.filters
        first = self.block * self._patch.channels // filters * depth
        lanes = max(self._patch.channels // filters, 1) * depth
        if self._patch.channels % filters == 0:
            first = self.block * lanes
        count = remaining(self._inputs, first, lanes)
        return self._x.load(self._place(y, column, first), lanes, count=count)

    def row(self, y: kl.Value, column: kl.Value, lanes: int, count: kl.Index) -> kl.Value:
        """Neighbouring pixels of a plane."""
        place = self._place(y, column, self.block // self._fold.filters)
        return self._x.load(place, lanes, count=count)

    def scattered(self, y: kl.Value, columns: kl.Value) -> kl.Value:
        """Any pixels of a plane's row."""
        return self._x.gather(self._place(y, columns, self.block // self._fold.filters))

    def store(self, totals: Sequence[kl.Value], pixels: kl.Index) -> None:
        """A total for each pixel, of which so many exist, or a planar tile's one vector."""
        patch, channel = self._patch, self.block * self._patch.channels
        count = pixels if patch.planar else remaining(self._outputs, channel, patch.lanes)
        with self._out.storing(patch.lanes) as store:
            for pixel, total in enumerate(totals):
                with kl.when(pixel == 0 or pixel < pixels):
                    at = self.first + pixel
                    each = self._y, at + kl.lane_numbers(patch.lanes) if patch.planar else at
                    size = self.height, self.width
                    value = self._fold.finish(total, each, self._window, size)
                    store(self._place(self._y, at, channel), value, count)

    def _place(self, y: kl.Value, column: kl.Value, channel: kl.Value) -> tuple[kl.Value, ...]:
        return *self._image, *((channel, y, column) if self._patch.planar else (y, column, channel))


def _both(a: kl.Value | bool, b: kl.Value | bool) -> kl.Value | bool:
    return a is not False and b is not False and (b if a is True else a & b)


@kl.Kernel
def slide_unrolled(
    out: Output, x: kl.Buffer, fold: Pooling | Filters, window: Window, patch: Patch
) -> None:
    """For scalar control flow and narrow windows. Tiles at a row's ends get code of their own."""
    tile, slide = _Tile(out, x, fold, window, patch), window.x
    for pixels, start, stop in tile.outlines():
        totals = tile.start(pixels if isinstance(pixels, int) else patch.pixels)
        uses = defaultdict(list)
        for pixel, tap in product(range(len(totals)), range(slide.size)):
            uses[pixel * slide.stride + tap * slide.dilation].append((totals[pixel], tap))
        for first_tap, y in tile.rows():
            steps = [fold.step(first_tap + tap, tile.block, patch) for tap in range(slide.size)]
            for shift in sorted(uses):
                if (inside := _both(shift >= start, shift < stop)) is not False:
                    with kl.when(inside):
                        value = tile.pixel(y, tile.left + shift)
                        for total, tap in uses[shift]:
                            total.set(steps[tap](total.get(), value))
        tile.store([total.get() for total in totals], pixels)


@kl.Kernel
def slide_planes(
    out: Output, x: kl.Buffer, fold: Pooling | Filters, window: Window, patch: Patch
) -> None:
    """For scalar control flow. Wide vectors are folded downward, and then across by shuffles.

    The padding on the left is built in.
    """
    tile, slide = _Tile(out, x, fold, window, patch), window.x
    for pixels, start, stop in tile.outlines():
        assert isinstance(start, int)
        inside = range(start, stop if isinstance(stop, int) else tile.reach(patch.pixels))
        count = len(inside) if isinstance(stop, int) else kl.minimum(stop - start, len(inside))
        lanes = max(covering_power_of_two(len(inside)), 2)  # other widths shuffle lane by lane
        neutral = fold.reduction.start(tile.type.with_lanes(lanes))
        # Without weights, every column of the window gives the same result.
        columns = [
            kl.variable(neutral) for _ in range(1 if isinstance(fold, Pooling) else slide.size)
        ]
        for first_tap, y in tile.rows():
            row = tile.row(y, tile.left + inside.start, lanes, count)
            for tap, column in enumerate(columns):
                column.set(fold.step(first_tap + tap, tile.block, patch)(column.get(), row))
        if not isinstance(count, int):
            for column in columns:
                column.set(kl.select(kl.lane_numbers(lanes) < count, column, neutral))
        terms = [] if isinstance(fold, Pooling) else [fold.start(tile.type, tile.block, patch)]
        for tap in range(slide.size):
            wanted = [tap * slide.dilation + lane * slide.stride for lane in range(patch.lanes)]
            picks = [at - inside.start if at in inside else lanes for at in wanted]
            terms.append(kl.shuffle([columns[tap % len(columns)].get(), neutral], picks))
        tile.store([functools.reduce(fold.reduction.combine, terms)], pixels)


@kl.Kernel
def slide_wide_planes(
    out: Output, x: kl.Buffer, fold: Pooling | Filters, window: Window, patch: Patch, lanes: int
) -> None:
    """For scalar control flow and any window. Each tap reads its own vectors, of `lanes` each."""
    tile, slide = _Tile(out, x, fold, window, patch), window.x
    (total,), offsets = tile.start(1), kl.lane_numbers(lanes) * slide.stride
    for first_tap, y in tile.rows():
        for tap in kl.loop(slide.size):
            values, are_inside = [], []
            for first in range(0, patch.lanes, lanes):
                left = tile.left + first * slide.stride + tap * slide.dilation
                columns = left + offsets
                are_inside.append((columns >= 0) & (columns < tile.width))
                if slide.stride == 1:
                    start = kl.clamp(left, 0, tile.width - 1)
                    row = tile.row(y, start, lanes, tile.width - start)
                    values.append(kl.permute(row, columns - start))
                else:
                    values.append(tile.scattered(y, kl.clamp(columns, 0, tile.width - 1)))
            updated = fold.step(first_tap + tap, tile.block, patch)(total.get(), kl.join(values))
            total.set(kl.select(kl.join(are_inside), updated, total))
    tile.store([total.get()], tile.out_width - tile.first)


@kl.Kernel
def slide_masked(
    out: Output, x: kl.Buffer, fold: Pooling | Filters, window: Window, patch: Patch, unroll: bool
) -> None:
    """For invocations in lockstep, whose planar tiles have one lane, and for wide windows."""
    tile, slide = _Tile(out, x, fold, window, patch), window.x
    totals = tile.start(patch.pixels)
    for first_tap, y in tile.rows():
        loaded: dict[int, kl.Value] = {}
        for tap in range(slide.size) if unroll else kl.loop(slide.size):
            step = fold.step(first_tap + tap, tile.block, patch)
            for k, total in enumerate(totals):
                shift = k * slide.stride + tap * slide.dilation
                column = kl.clamp(tile.left + shift, 0, tile.width - 1)
                key = shift if isinstance(shift, int) else k
                if key not in loaded:
                    loaded[key] = tile.pixel(y, column)
                updated = step(total.get(), loaded[key])
                total.set(kl.select(column == tile.left + shift, updated, total))
    whole = divides(patch.pixels, tile.out_width)
    pixels = patch.pixels if whole else tile.out_width - tile.first
    tile.store([total.get() for total in totals], pixels)
