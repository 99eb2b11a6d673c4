"""A merge sort of records, which may keep only the first few of each line.

A record is a few i64 words, compared in turn. Each word is a vector, with a record in each lane.
A job says where records come from, and what becomes of the sorted ones.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import devmem_shaders as kl

Record: TypeAlias = list[kl.Value]
PADDING = kl.i64.highest
"""Every word of the record that comes after all others."""


class Job(Protocol):
    @property
    def words(self) -> int: ...

    def length(self, room: kl.Value) -> kl.Value:
        """How many records a line has, if it has room for so many."""

    def bound(self) -> Record:
        """Records that do not come before this one are replaced by padding."""

    def read(self, line: kl.Value, column: kl.Value, lanes: int, count: kl.Value) -> Record: ...

    def write(self, line: kl.Value, column: kl.Value, record: Record, count: kl.Value) -> None: ...


def key_of(x: kl.Value) -> kl.Value:
    """An i32 or i64 that sorts as x does. Both zeros are equal, and NaN is the largest float."""
    if x.type.kind == "f":
        bits = x.bitcast(kl.i32)
        magnitude = kl.minimum(bits & 0x7FFFFFFF, 0x7F800001)
        return kl.select((bits < 0) & (magnitude <= 0x7F800000), -magnitude, magnitude)
    signed = kl.i64 if x.type.bits == 64 else kl.i32
    wraps = x.type.kind == "u" and x.type.bits >= 32
    return x.cast(signed) ^ signed.lowest if wraps else x.cast(signed)


def float_of(key: kl.Value) -> kl.Value:
    return kl.select(key < 0, -key | kl.i32.lowest, key).bitcast(kl.f32)


def packed(high: kl.Value, low: kl.Value) -> kl.Value:
    """A word that sorts by one i32, and then by another."""
    return high.cast(kl.i64) << 32 | (low ^ kl.i32.lowest).cast(kl.u32).cast(kl.i64)


def unpacked(word: kl.Value) -> tuple[kl.Value, kl.Value]:
    return (word >> 32).cast(kl.i32), word.cast(kl.i32) ^ kl.i32.lowest


def padding(words: int, lanes: int = 1) -> Record:
    return [kl.constant(PADDING, kl.i64.with_lanes(lanes))] * words


def bisect(start: kl.Value, stop: kl.Value, holds: Callable[[kl.Value], kl.Value]) -> kl.Value:
    """The first index at which a condition no longer holds, or `stop`."""
    low, high = kl.variable(start), kl.variable(stop)
    for _ in kl.loop(32):
        kl.break_if(low >= high)
        middle = kl.clamp(low + (high - low >> 1), start, stop)
        is_early = holds(middle)
        low.set(kl.select(is_early, middle + 1, low))
        high.set(kl.select(is_early, high, middle))
    return kl.clamp(low.get(), start, stop)


class Elements(NamedTuple):
    """The job of sorting the rows of a matrix. Equal elements keep their order."""

    x: kl.Buffer
    values: kl.Buffer | None
    indices: kl.Buffer | None
    descending: bool
    words: int
    """Two for elements of 64 bits."""

    def length(self, room: kl.Value) -> kl.Value:
        return room

    def bound(self) -> Record:
        return padding(self.words)

    def read(self, line: kl.Value, column: kl.Value, lanes: int, count: kl.Value) -> Record:
        key = key_of(self.x.load((line, column), lanes, count=count))
        key, index = ~key if self.descending else key, column + kl.lane_numbers(lanes)
        return [packed(key, index)] if self.words == 1 else [key, packed(index, index)]

    def write(self, line: kl.Value, column: kl.Value, record: Record, count: kl.Value) -> None:
        index = kl.clamp(unpacked(record[-1])[1], 0, self.x.shape[1] - 1)
        if self.values is not None:
            self.values.store((line, column), self.x.gather((line, index)), count=count)
        if self.indices is not None:
            self.indices.store((line, column), index.cast(self.indices.dtype), count=count)


class _Row(NamedTuple):
    """Records in a tensor of shape (rows, words, records)."""

    buffer: kl.Buffer
    row: kl.Value
    words: int

    def load(self, column: kl.Value, stop: kl.Value, lanes: int) -> Record:
        """With padding from `stop` on."""
        count, column = stop - column, self._inside(column)
        return [
            kl.select(
                kl.lane_numbers(lanes) < count,
                self.buffer.load((self.row, k, column), lanes, count=count),
                PADDING,
            )
            for k in range(self.words)
        ]

    def store(self, column: kl.Value, record: Record, count: kl.Value | None = None) -> None:
        for k, word in enumerate(record):
            self.buffer.store((self.row, k, self._inside(column)), word, count=count)

    def _inside(self, column: kl.Value) -> kl.Value:
        """Lets interval analysis see which row is touched, where bindings are small."""
        return column if kl.target().serial else kl.clamp(column, 0, self.buffer.shape[2] - 1)


def _precedes(a: Record, b: Record) -> kl.Value:
    result = a[-1] < b[-1]
    for left, right in zip(a[-2::-1], b[-2::-1], strict=True):
        result = (left < right) | (left == right) & result
    return result


def _chosen(condition: kl.Value, a: Record, b: Record) -> Record:
    return [kl.select(condition, left, right) for left, right in zip(a, b, strict=True)]


def _exchanged(record: Record, mask: int) -> Record:
    """Order each pair of lanes whose numbers differ by `mask`."""
    lanes = range(record[0].lanes)
    other = [word[[lane ^ mask for lane in lanes]] for word in record]
    if len(record) == 1:
        first, last = [kl.minimum(record[0], other[0])], [kl.maximum(record[0], other[0])]
    else:
        is_first = _precedes(record, other)
        first, last = _chosen(is_first, record, other), _chosen(is_first, other, record)
    picks = [lane + len(lanes) * (lane > lane ^ mask) for lane in lanes]
    return [kl.shuffle(pair, picks) for pair in zip(first, last, strict=True)]


def _bitonic_sorted(record: Record, size: int) -> Record:
    """Sort each `size` lanes, which rise and then fall."""
    return _bitonic_sorted(_exchanged(record, size // 2), size // 2) if size > 1 else record


def _lanes_sorted(record: Record) -> Record:
    for level in range(1, record[0].lanes.bit_length()):
        record = _bitonic_sorted(_exchanged(record, (1 << level) - 1), 1 << level - 1)
    return record


def _take_first(
    source: _Row, heads: list[kl.Variable], stops: list[kl.Value], lanes: int
) -> Record:
    """The next vector of the merger of two runs, whose heads move on."""
    a, b = (source.load(head.get(), stop, lanes) for head, stop in zip(heads, stops, strict=True))
    b = [word[::-1] for word in b]
    takes_b = _precedes(b, a)
    taken = kl.fold_lanes(operator.add, takes_b.cast(kl.i32))
    heads[0] += lanes - taken
    heads[1] += taken
    return _bitonic_sorted(_chosen(takes_b, b, a), lanes)


class Spans(NamedTuple):
    lines: kl.Value
    share: kl.Value
    """The lines of one position."""
    room: kl.Value
    """The most records in a line."""
    span: kl.Value
    """The records of a line that one position sorts."""
    keep: kl.Value
    levels: int
    """Enough merges for a span."""
    lanes: int


class _Sorter:
    """One invocation's records. They move between two rows of scratch."""

    def __init__(self, scratch: kl.Buffer, number: kl.Value, words: int, spans: Spans) -> None:
        self._scratch, self._number, self._words, self._lanes = scratch, number, words, spans.lanes
        self._side, self._count = kl.variable(0), kl.variable(0)
        self._most = kl.minimum(spans.span, scratch.shape[2])

    @property
    def count(self) -> kl.Value:
        return kl.clamp(self._count.get(), 0, self._most)

    def row(self, other: int = 0) -> _Row:
        return _Row(self._scratch, 2 * self._number + (self._side + other & 1), self._words)

    def offer(self, record: Record, count: kl.Value, bound: Record) -> None:
        """Append those of the first `count` lanes that precede the bound."""
        may_precede = unpacked(record[0])[0] <= unpacked(bound[0])[0]  # half the work, for most
        with kl.when(kl.fold_lanes(operator.or_, may_precede)):
            exists, row = kl.lane_numbers(self._lanes) < count, self.row()
            wanted = _precedes(record, bound) & exists
            takes_all = kl.fold_lanes(operator.and_, wanted | ~exists)
            with kl.when(takes_all):
                row.store(self._count.get(), record)
                self._count += kl.minimum(count, self._lanes)
            with kl.when(~takes_all):
                # Without branches, which would be mispredicted.
                for lane, step in enumerate(wanted.cast(kl.i32)):
                    row.store(self._count.get(), [word[lane] for word in record])
                    self._count += step

    def sort(self, keep: kl.Value, levels: int) -> None:
        lanes, count = self._lanes, self.count
        if lanes > 1:
            row = self.row()
            for column in kl.loop(0, count, lanes):
                row.store(column, _lanes_sorted(row.load(column, count, lanes)))
        heads, stops = [kl.variable(0), kl.variable(0)], [kl.variable(0), kl.variable(0)]
        for level in kl.loop(levels):
            run = lanes << level
            kl.break_if(run >= count)
            source, target = self.row(), self.row(1)
            # One loop for all pairs of runs has a bound that interval analysis can see.
            stop = kl.minimum(count, kl.select(2 * run < count, count, keep))
            for column in kl.loop(0, stop, lanes):
                with kl.when(column & 2 * run - 1 == 0):
                    for k in range(2):
                        heads[k].set(column + k * run)
                        stops[k].set(kl.minimum(column + (k + 1) * run, count))
                target.store(column, _take_first(source, heads, [x.get() for x in stops], lanes))
            self._side ^= 1
        self._count.set(kl.minimum(count, keep))


@kl.Kernel
def sort_spans(job: Job, runs: kl.Buffer | None, scratch: kl.Buffer, spans: Spans) -> None:
    """Put the first `keep` records of each span side by side in `runs`, or else finish the job.

    On a serial target the scratch may be shorter than a span. When it is full, it is sorted and
    cut to `keep` records, and from then on only records that precede the last of those enter.
    """
    part, worker = kl.position()
    lanes, keep, start = spans.lanes, spans.keep, part * spans.span
    length = kl.clamp(job.length(spans.room) - start, 0, spans.span)
    number = part * kl.ceil_divide(spans.lines, spans.share) + worker
    first = worker * spans.share
    for line in kl.loop(first, kl.minimum(first + spans.share, spans.lines)):
        sorter = _Sorter(scratch, number, job.words, spans)
        bound, done = [kl.variable(word) for word in job.bound()], kl.variable(0)
        for _ in kl.loop(length if kl.target().serial else 1):
            for column in kl.loop(kl.maximum(done.get(), 0), length, lanes):
                kl.break_if(sorter.count > scratch.shape[2] - 2 * lanes)
                record = job.read(line, start + column, lanes, length - column)
                sorter.offer(record, length - column, [word.get() for word in bound])
                done.set(column + lanes)
            sorter.sort(keep, spans.levels)
            kl.break_if(done >= length)
            for word, last in zip(bound, sorter.row().load(keep - 1, keep, 1), strict=True):
                word.set(last)
        stop = kl.minimum(length, keep)
        for column in kl.loop(0, sorter.count, lanes):
            record = sorter.row().load(column, sorter.count, lanes)
            _put(job, runs, line, part * keep + column, record, stop - column)
        for column in kl.loop(sorter.count + (lanes - 1) & -lanes, stop, lanes):
            record = padding(job.words, lanes)
            _put(job, runs, line, part * keep + column, record, stop - column)


def _put(
    job: Job,
    runs: kl.Buffer | None,
    line: kl.Value,
    column: kl.Value,
    record: Record,
    count: kl.Value,
) -> None:
    if runs is None:
        job.write(line, column, record, count)
    else:
        _Row(runs, line, job.words).store(column, record, count)


@kl.Kernel
def merge_runs(
    job: Job,
    merged: kl.Buffer | None,
    runs: kl.Buffer,
    room: kl.Int,
    span: kl.Int,
    keep: kl.Int,
    share: int,
) -> None:
    """Merge pairs of runs, each the first `keep` records of a span, or else finish the job.

    A position makes `share` records, after it has found by bisection where they start.
    """
    line, pair, part = kl.position()
    source, width = _Row(runs, line, job.words), kl.minimum(span, keep)
    starts = [(2 * pair + k) * width for k in range(2)]
    lengths = [kl.clamp(job.length(room) - (2 * pair + k) * span, 0, width) for k in range(2)]
    stops = [start + length for start, length in zip(starts, lengths, strict=True)]
    first, stop = part * share, kl.minimum(lengths[0] + lengths[1], keep)

    def is_taken(index: kl.Value) -> kl.Value:
        a = source.load(starts[0] + index, stops[0], 1)
        return ~_precedes(source.load(starts[1] + first - 1 - index, stops[1], 1), a)

    with kl.when(first < stop):
        taken = bisect(kl.maximum(first - lengths[1], 0), kl.minimum(first, lengths[0]), is_taken)
        heads = [kl.variable(starts[0] + taken), kl.variable(starts[1] + first - taken)]
        for column in kl.loop(first, kl.minimum(first + share, stop)):
            record = _take_first(source, heads, stops, 1)
            _put(
                job, merged, line, pair * kl.minimum(2 * span, keep) + column, record, stop - column
            )
