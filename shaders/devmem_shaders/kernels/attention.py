"""Attention that never stores its scores: keys come in blocks, and the softmax is kept running.

    q        (..., heads, queries, depth)
    k        (..., heads / group, keys, depth)
    v        (..., heads / group, keys, width)
    scoring  a formula of a product, and of tensors (..., heads, queries, keys)
    out      (..., heads, queries, width)

All are read where they lie, with any strides. If the keys are split, the grid and `out` have a
first axis more, and a row of `out` holds its weighted sums, then its peak and its total weight.
"""

import math
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple, cast

import devmem_shaders as kl
from devmem_shaders.kernels.elementwise import transposed
from devmem_shaders.kernels.extents import is_one, remaining
from devmem_shaders.kernels.formula import Input, Output, evaluate
from devmem_shaders.sizes import round_up

_LOWEST = -3.4028234663852886e38
"""Where a peak starts, so that a score of minus infinity lies infinitely far below it."""
_NEGLIGIBLE = 90.0
"""A score this far below the peak has a weight of exactly 0."""


class Zeroed(Enum):
    """Which rows get weights of 0, where a softmax gives NaN."""

    NONE = auto()
    HIDDEN = auto()
    """Those whose scores are all minus infinity."""
    UNDEFINED = auto()
    """Also those with a score that is NaN or infinity."""


class Problem(NamedTuple):
    q: kl.Buffer | None
    """None if bindings are scarce. Each row of `out` then starts as its query."""
    k: kl.Buffer
    v: kl.Buffer
    scoring: Input
    scale: kl.Value
    """Of the queries."""
    group: int
    zeroed: Zeroed
    diagonal: kl.Index | None
    """Query i sees the keys up to i + diagonal."""
    span: kl.Index | None = None
    """The keys of each split."""

    @property
    def scores(self) -> Input:
        """`scoring`, with traced values for the floats that are built in."""
        formula, operands = self.scoring
        return Input(
            formula, (*(kl.constant(x, kl.f32) if isinstance(x, float) else x for x in operands),)
        )


class Tiling(NamedTuple):
    lanes: int
    vectors: int
    """Of queries in `attend_in_tiles`, and of values in `attend_by_rows`."""
    sums: int
    """How many keys, or columns of the values, a tile of queries takes at once."""
    block: int
    """Keys between two updates of the softmax."""

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


class _Head:
    """The head and the keys of this invocation."""

    def __init__(self, out: Output, problem: Problem) -> None:
        *outer, self.number = kl.position()
        self.in_out = tuple(outer)
        self._keys = problem.k.shape[-2]
        self.start: kl.Index = 0
        self.stop = self._keys
        if problem.span is not None:
            self.start = outer.pop(0) * problem.span
            self.stop = kl.minimum(self.start + problem.span, self._keys)
        self.in_scores = tuple(outer)
        self.q, self.in_q = (
            (out.buffer, self.in_out) if problem.q is None else (problem.q, (*outer,))
        )
        self.in_kv = (*outer[:-1], outer[-1] // problem.group)

    def key(self, number: kl.Value) -> tuple[kl.Index, ...]:
        """The place of a key's row. The last one stands in for those beyond it."""
        return *self.in_kv, kl.minimum(number, self._keys - 1)


class _Softmax:
    """The highest score so far, and the total weight relative to it."""

    def __init__(self, problem: Problem, peaks: int, totals: int) -> None:
        self.peak = kl.variable(_LOWEST, kl.f32.with_lanes(peaks))
        self.total = kl.variable(0.0, kl.f32.with_lanes(totals))
        with kl.when(problem.k.shape[-2] == 0):  # a sum over no keys is 0, and not 0 / 0
            self.total.set(1.0)
        self._zeroed = problem.zeroed

    def weigh(self, scores: kl.Buffer, count: kl.Index, highest: kl.Value) -> kl.Value:
        """Turn `count` rows of scores into weights. Return the factor for the earlier sums."""
        peak = kl.maximum(self.peak, highest)
        factor = kl.exp_of_negative(self.peak - peak)
        total = kl.variable(0.0, self.total.type)
        for row in kl.loop(_rolled(count)):
            weight = kl.exp_of_negative(scores.load((row, 0), total.lanes) - peak)
            total += weight
            scores.store((row, 0), _usable(weight, self._zeroed))
        self.total.set(kl.fma(self.total, factor, total))
        self.peak.set(peak)
        return _usable(factor, self._zeroed)


def _usable(weight: kl.Value, zeroed: Zeroed) -> kl.Value:
    """The total remembers a NaN. The sums then show only whether the values were finite."""
    return kl.select(kl.isnan(weight), 0.0, weight) if zeroed is Zeroed.UNDEFINED else weight


def _mean(sums: kl.Value, total: kl.Value, zeroed: Zeroed) -> kl.Value:
    undefined = (total == 0.0) | kl.isnan(total) if zeroed is Zeroed.UNDEFINED else total == 0.0
    # A weight of 0 still makes NaN of a value that is not finite.
    otherwise = math.nan if zeroed is Zeroed.NONE else kl.select(_is_finite(sums), 0.0, math.nan)
    return kl.select(undefined, otherwise, sums * (1.0 / total))


def _is_finite(x: kl.Value) -> kl.Value:
    return x.bitcast(kl.i32) & 0x7F800000 != 0x7F800000


def _visible(scores: kl.Value, row: kl.Value, key: kl.Value, problem: Problem) -> kl.Value:
    if problem.diagonal is None:
        return scores
    return kl.select(key <= row + problem.diagonal, scores, -math.inf)


def _columns(x: kl.Buffer) -> int:
    return cast(int, x.shape[-1])


def _zeros(count: int, lanes: int) -> list[kl.Variable]:
    return [kl.variable(0.0, kl.f32.with_lanes(lanes)) for _ in range(count)]


def _cleared_array(rows: int, lanes: int) -> kl.Buffer:
    array = kl.private_array(kl.f32, rows, lanes)
    for row in kl.loop(_rolled(rows)):
        array.store((row, 0), kl.constant(0.0, kl.f32.with_lanes(lanes)))
    return array


def _rolled(stop: kl.Index) -> kl.Index:
    """The same bound, but hidden from Mesa, which takes seconds to build loops that it unrolls."""
    return kl.maximum(stop - kl.position()[0], stop) if kl.target().emulated else stop


def _runs(extent: int, step: int) -> Iterator[tuple[kl.Index, int]]:
    """The start and the length of each run of `step`. A shorter last one gets code of its own."""
    whole = extent - extent % step
    for start in kl.loop(0, _rolled(whole), step) if whole else ():
        yield start, step
    if whole < extent:
        yield whole, extent - whole


class _Tile:
    """Queries that lie along the lanes, so that keys and values need no packing."""

    def __init__(self, out: Output, problem: Problem, tiling: Tiling) -> None:
        self.problem, self.tiling, self.head = problem, tiling, _Head(out, problem)
        self.top = self.head.number * tiling.width
        self._rows = out.buffer.shape[-2]

    def staged(
        self,
        x: kl.Buffer,
        outer: tuple[kl.Index, ...],
        start: kl.Index,
        count: kl.Index,
        most: int,
        convert: Callable[[kl.Value], kl.Value],
    ) -> kl.Buffer:
        """The tile's rows of x as the columns of an array: `count` elements from `start` on."""
        lanes, width = self.tiling.lanes, self.tiling.width
        element = convert(kl.constant(0, x.value_type)).type
        array = kl.private_array(element, round_up(most, lanes), width)
        for left in kl.loop(0, _rolled(width), lanes):
            rows = [kl.minimum(self.top + left + k, self._rows - 1) for k in range(lanes)]
            for at in kl.loop(0, _rolled(count), lanes):
                rest = remaining(count, at, lanes) if isinstance(count, int) else count - at
                places = [(*outer, row, start + at) for row in rows]
                vectors = [convert(x.load(place, lanes, count=rest)) for place in places]
                for k, vector in enumerate(transposed(vectors)):
                    array.store((at + k, left), vector)
        return array

    def reader(self, x: kl.Buffer, first: kl.Value, count: kl.Value) -> Callable[..., kl.Value]:
        """Reads a block of keys or values. A core converts halves once, and not at each use."""
        lanes, columns = self.tiling.lanes, _columns(x)
        if x.dtype == kl.f32 or not kl.target().serial:
            return lambda key, at, n: x.load((*self.head.key(first + key), at), n)
        array = kl.private_array(kl.f32, self.tiling.block, round_up(columns, lanes))
        for key in kl.loop(kl.ceil_divide(count, self.tiling.sums) * self.tiling.sums):
            for at, length in _runs(columns, lanes):
                array.store(
                    (key, at), x.load((*self.head.key(first + key), at), lanes, count=length)
                )
        return lambda key, at, n: array.load((key, at), n)

    def multiply(self, scores: kl.Buffer, q: kl.Buffer, first: kl.Value, count: kl.Value) -> None:
        width, read = self.tiling.width, self.reader(self.problem.k, first, count)
        for key in kl.loop(0, _rolled(count), self.tiling.sums):
            sums = _zeros(self.tiling.sums, width)
            for at, length in _runs(_columns(self.problem.k), 1 if kl.target().serial else 4):
                queries = [q.load((at + k, 0), width) for k in range(length)]
                for number, total in enumerate(sums):
                    for element, query in zip(read(key + number, at, length), queries, strict=True):
                        total.set(kl.fma(element, query, total))
            for number, total in enumerate(sums):
                scores.store((key + number, 0), total.get())

    def score(self, scores: kl.Buffer, first: kl.Value, count: kl.Value) -> kl.Value:
        """Apply the formula to the products, and return each query's highest score."""
        (formula, operands), width = self.problem.scores, self.tiling.width
        readers = [self._operand(each, scores, first, count) for each in operands]
        highest = kl.variable(-math.inf, kl.f32.with_lanes(width))
        for key in kl.loop(_rolled(count)):
            value = evaluate(formula, [read(key) for read in readers], width)
            value = _visible(value, self.top + kl.lane_numbers(width), first + key, self.problem)
            scores.store((key, 0), value)
            highest.set(kl.maximum(highest, value))
        return highest.get()

    def _operand(
        self, x: kl.Buffer | kl.Number | None, scores: kl.Buffer, first: kl.Value, count: kl.Value
    ) -> Callable[[kl.Value], kl.Number]:
        width, outer = self.tiling.width, self.head.in_scores
        if x is None:
            return lambda key: scores.load((key, 0), width)
        if not isinstance(x, kl.Buffer):
            return lambda key: x
        by_query, by_key = (not isinstance(step, int) or step != 0 for step in x.strides[-2:])
        if not by_query:
            return lambda key: x[(*outer, 0, first + key)]
        if not by_key:
            rows = kl.minimum(self.top + kl.lane_numbers(width), self._rows - 1)
            column = x.gather((*outer, rows, 0))
            return lambda key: column
        element = kl.i32 if x.value_type.bits < 32 else x.value_type
        array = self.staged(x, outer, first, count, self.tiling.block, lambda y: y.cast(element))
        return lambda key: array.load((key, 0), width).cast(x.value_type)

    def accumulate(
        self,
        sums: kl.Buffer,
        factor: kl.Value,
        weights: kl.Buffer,
        first: kl.Value,
        count: kl.Value,
    ) -> None:
        width, read = self.tiling.width, self.reader(self.problem.v, first, count)
        for at, length in _runs(_columns(self.problem.v), self.tiling.sums):
            totals = _zeros(length, width)
            for key in kl.loop(_rolled(count)):
                weight, step = weights.load((key, 0), width), 1 if kl.target().serial else 4
                parts = [read(key, at + k, min(step, length - k)) for k in range(0, length, step)]
                for total, value in zip(totals, [x for part in parts for x in part], strict=True):
                    total.set(kl.fma(value, weight, total))
            for k, total in enumerate(totals):
                sums.store((at + k, 0), kl.fma(sums.load((at + k, 0), width), factor, total))

    def matters(self, weightless: kl.Value, first: kl.Value, count: kl.Value) -> kl.Value:
        """A block without weight matters too, if one of its values is not finite."""
        v, lanes = self.problem.v, self.tiling.lanes
        bits = kl.variable(0, kl.i32.with_lanes(lanes))
        with kl.when(weightless):
            for key in kl.loop(_rolled(count)):
                for at, length in _runs(_columns(v), lanes):
                    values = v.load((*self.head.key(first + key), at), lanes, count=length)
                    bits.set(kl.maximum(bits, abs(values).bitcast(kl.i32)))
        return ~weightless | ~_is_finite(kl.fold_lanes(kl.maximum, bits.get()))

    def store(self, out: Output, sums: kl.Buffer, columns: int) -> None:
        lanes = self.tiling.lanes
        for left in kl.loop(0, _rolled(self.tiling.width), lanes):
            for at in kl.loop(0, _rolled(columns), lanes):
                rows = transposed([sums.load((at + k, left), lanes) for k in range(lanes)])
                for k, vector in enumerate(rows):
                    row = self.top + left + k
                    with kl.when(row < self._rows):
                        out.store(
                            (*self.head.in_out, row, at), vector, remaining(columns, at, lanes)
                        )


@kl.Kernel
def attend_in_tiles(out: Output, problem: Problem, tiling: Tiling) -> None:
    tile, width = _Tile(out, problem, tiling), tiling.width
    depth, columns = _columns(problem.k), _columns(problem.v)
    stored = columns if problem.span is None else columns + 2
    queries = tile.staged(tile.head.q, tile.head.in_q, 0, depth, depth, lambda x: x * problem.scale)
    sums = _cleared_array(round_up(stored, tiling.lanes), width)
    scores = kl.private_array(kl.f32, tiling.block, width)
    softmax = _Softmax(problem, width, width)
    masked = any(isinstance(each, kl.Buffer) for each in problem.scoring.operands)
    for first in kl.loop(tile.head.start, tile.head.stop, tiling.block):
        count = kl.minimum(first + tiling.block, tile.head.stop) - first
        count = kl.minimum(count, tiling.block)  # for the analysis
        needed: kl.Value | bool = True
        if problem.diagonal is not None:
            needed = tile.matters(first >= tile.top + width + problem.diagonal, first, count)
        with kl.when(needed):
            tile.multiply(scores, queries, first, count)
            highest, needed = tile.score(scores, first, count), True
            if masked and kl.target().serial:
                below = (highest < softmax.peak - _NEGLIGIBLE).cast(kl.i32)
                needed = tile.matters(kl.fold_lanes(kl.minimum, below) != 0, first, count)
            with kl.when(needed):
                tile.accumulate(sums, softmax.weigh(scores, count, highest), scores, first, count)
    if problem.span is None:
        total = softmax.total.get()
        for at in kl.loop(_rolled(columns)):
            sums.store((at, 0), _mean(sums.load((at, 0), width), total, problem.zeroed))
    else:
        sums.store((columns, 0), softmax.peak.get())
        sums.store((columns + 1, 0), softmax.total.get())
    tile.store(out, sums, stored)


@kl.Kernel
def attend_by_rows(out: Output, problem: Problem, tiling: Tiling, top: kl.Index) -> None:
    """One query from row `top` on at each position."""
    head, (lanes, _, _, block), width = _Head(out, problem), tiling, tiling.width
    q, k, v = head.q, problem.k, problem.v
    row, depth, columns = top + head.number, _columns(k), _columns(v)
    query = kl.private_array(kl.f32, round_up(depth, lanes))
    for at, length in _runs(depth, lanes):
        query.store(at, q.load((*head.in_q, row, at), lanes, count=length) * problem.scale)
    sums = _cleared_array(kl.ceil_divide(columns, width), width)
    scores = kl.private_array(kl.f32, block // lanes, lanes)
    softmax = _Softmax(problem, 1, lanes)
    for first in kl.loop(head.start, head.stop, block):
        count = kl.minimum(head.stop - first, block)
        highest = kl.variable(-math.inf, kl.f32.with_lanes(lanes))
        for number in kl.loop(_rolled(kl.ceil_divide(count, lanes))):
            key = first + number * lanes
            products = _products(query, k, head, key, lanes)
            place, keys = (*head.in_scores, row, key), key + kl.lane_numbers(lanes)
            value = problem.scores.load(place, lanes, head.stop - key, products)
            value = kl.select(keys < head.stop, _visible(value, row, keys, problem), -math.inf)
            scores.store((number, 0), value)
            highest.set(kl.maximum(highest, value))
        peak = kl.fold_lanes(kl.maximum, highest.get())
        factor = softmax.weigh(scores, kl.ceil_divide(count, lanes), peak)
        for at, length in _runs(columns, width):
            (total,) = _zeros(1, width)
            for key in kl.loop(_rolled(count)):
                values = v.load((*head.key(first + key), at), width, count=length)
                total.set(kl.fma(values, scores[key], total))
            sums.store(at, kl.fma(sums.load(at, width), factor, total))
    weight = kl.fold_lanes(kl.Value.__add__, softmax.total.get())
    for at, length in _runs(columns, width):
        value = sums.load(at, width)
        value = _mean(value, weight, problem.zeroed) if problem.span is None else value
        out.store((*head.in_out, row, at), value, length)
    if problem.span is not None:
        out.store((*head.in_out, row, columns), kl.join([softmax.peak.get(), weight]))


def _products(query: kl.Buffer, k: kl.Buffer, head: _Head, key: kl.Value, lanes: int) -> kl.Value:
    """Of the query with `lanes` keys. Vectors are loaded along whichever axis of k is dense."""
    if is_one(k.strides[-2]) and not is_one(k.strides[-1]):
        (total,) = _zeros(1, lanes)
        for at in kl.loop(_rolled(_columns(k))):
            column = k.load(k.offset((*head.in_kv, key, at)), lanes, count=head.stop - key)
            total.set(kl.fma(column, query[at], total))
        return total.get()
    totals = _zeros(lanes, lanes)
    for start, length in _runs(_columns(k), lanes):
        part = query.load(start, lanes)
        for j, total in enumerate(totals):
            total.set(kl.fma(k.load((*head.key(key + j), start), lanes, count=length), part, total))
    return _lane_sums(totals)


def _lane_sums(vectors: list[kl.Variable]) -> kl.Value:
    """Lane j of the result is the sum of the lanes of vector j."""
    values, lanes = [vector.get() for vector in vectors], len(vectors)
    while len(values) > 1:
        pairs = [values[j : j + 2] for j in range(0, len(values), 2)]
        values = [
            kl.shuffle(pair, range(0, 2 * lanes, 2)) + kl.shuffle(pair, range(1, 2 * lanes, 2))
            for pair in pairs
        ]
    return values[0]


@kl.Kernel
def join_splits(out: Output, partial: kl.Buffer, zeroed: Zeroed, lanes: int) -> None:
    *row, part = kl.position()
    splits, columns, at = partial.shape[0], _columns(out.buffer), part * lanes
    count = remaining(columns, at, lanes)
    peak, total, sums = kl.variable(_LOWEST), kl.variable(0.0), *_zeros(1, lanes)
    for split in kl.loop(splits):
        peak.set(kl.maximum(peak, partial[(split, *row, columns)]))
    for split in kl.loop(splits):
        factor = kl.exp_of_negative(partial[(split, *row, columns)] - peak)
        total += partial[(split, *row, columns + 1)] * factor
        sums += partial.load((split, *row, at), lanes, count=count) * _usable(factor, zeroed)
    out.store((*row, at), _mean(sums.get(), total.get(), zeroed), count)


@kl.Kernel
def rotate_pairs(
    out: kl.Buffer, x: kl.Buffer, cos: kl.Buffer, sin: kl.Buffer, interleaved: bool, lanes: int
) -> None:
    """One row at each position. `cos` and `sin` have a value for each element, or for each pair."""
    row, half = kl.position(), _columns(x) // 2

    def pairs(source: kl.Buffer, at: kl.Index, count: int) -> tuple[kl.Value, kl.Value]:
        if _columns(source) == half:
            return (source.load((*row, at), lanes, count=count),) * 2
        if interleaved:
            both = source.load((*row, 2 * at), 2 * lanes, count=2 * count)
            return both[0::2], both[1::2]
        first, second = (source.load((*row, at + k), lanes, count=count) for k in (0, half))
        return first, second

    for at, count in _runs(half, lanes):
        (a, b), cosines, sines = (pairs(each, at, count) for each in (x, cos, sin))
        turned = a * cosines[0] - b * sines[0], b * cosines[1] + a * sines[1]
        if interleaved:
            order = [k // 2 + k % 2 * lanes for k in range(2 * lanes)]
            out.store((*row, 2 * at), kl.shuffle(turned, order), count=2 * count)
        else:
            out.store((*row, at), turned[0], count=count)
            out.store((*row, at + half), turned[1], count=count)


@kl.Kernel
def check_positions(
    out: kl.Buffer, starts: kl.Buffer, flag: kl.Buffer, lowest: kl.Value, highest: kl.Value
) -> None:
    out[kl.index()] = start = starts[kl.index()]
    with kl.when((start < lowest) | (start > highest), rare=True):
        flag[0] = 1
