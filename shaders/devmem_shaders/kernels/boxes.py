"""The jobs that sort boxes by score, and suppress those that overlap a better one.

Each class of each image is a line. Its row of `order` holds how many boxes are kept, and then the
boxes' numbers. Kept ones move to the front.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.sorting import (
    PADDING,
    Record,
    bisect,
    key_of,
    packed,
    padding,
    unpacked,
)
from devmem_shaders.kernels.suppression import Candidate

LIMIT, OVERLAP, SCORE = range(3)
"""The words of the options: an i32, and the bits of two f32."""
_END, _DROPPED = -1, -2


@kl.Kernel
def store_option(word: kl.Buffer, option: kl.Buffer | kl.Value) -> None:
    value = option[0] if isinstance(option, kl.Buffer) else option
    word[0] = value.bitcast(kl.i32) if value.type.kind == "f" else kl.saturate(value, kl.i32)


class Scores(NamedTuple):
    scores: kl.Buffer
    order: kl.Buffer
    options: kl.Buffer | None
    """None if there is no threshold."""
    words: int = 1

    def length(self, room: kl.Value) -> kl.Value:
        return room

    def bound(self) -> Record:
        if self.options is None:
            return padding(1)
        return [packed(~key_of(self.options[SCORE].bitcast(kl.f32)), kl.constant(0, kl.i32))]

    def read(self, line: kl.Value, column: kl.Value, lanes: int, count: kl.Value) -> Record:
        score = self.scores.load((line, column), lanes, count=count)
        key = ~key_of(score)
        if self.options is not None:
            key = kl.select(kl.isnan(score), kl.i32.highest, key)
        return [packed(key, column + kl.lane_numbers(lanes))]

    def write(self, line: kl.Value, column: kl.Value, record: Record, count: kl.Value) -> None:
        number = kl.select(record[0] == PADDING, _END, unpacked(record[0])[1])
        self.order.store((line, 1 + column), number, count=count)


def _ordered(a: kl.Value, b: kl.Value) -> tuple[kl.Value, kl.Value]:
    """Cheaper than `minimum` and `maximum`. A NaN still reaches the area."""
    return kl.select(a < b, a, b), kl.select(a < b, b, a)


def _overlap(a: Sequence[kl.Value], b: Sequence[kl.Value], threshold: kl.Value) -> kl.Value:
    """Whether intersection over union exceeds the threshold. A box is its two corners."""
    sides = [_ordered(a[k + 2], b[k + 2])[0] - _ordered(a[k], b[k])[1] for k in range(2)]
    common = sides[0] * sides[1]
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - common
    return (sides[0] > 0.0) & (sides[1] > 0.0) & (common / union > threshold) & ~kl.isnan(union)


class _BoxList(NamedTuple):
    corners: kl.Buffer
    """(rows, 4, boxes)."""
    row: kl.Index
    threshold: kl.Value

    def blocks(self, shape: kl.Value, count: kl.Value) -> kl.Value:
        lanes, found = kl.target().lanes(), kl.variable(False)
        for at in kl.loop(0, kl.minimum(count, self.corners.shape[2]), lanes):
            others = [
                self.corners.load((self.row, k, at), lanes, count=count - at) for k in range(4)
            ]
            found.set(kl.fold_lanes(operator.or_, _overlap(others, [*shape], self.threshold)))
            kl.break_if(found.get())
        return found.get()

    def add(self, shape: kl.Value, number: kl.Value) -> kl.Value:
        for k, coordinate in enumerate(shape):
            self.corners[self.row, k, number] = coordinate
        return number


class Boxes(NamedTuple):
    boxes: kl.Buffer
    order: kl.Buffer
    options: kl.Buffer
    classes: kl.Value
    centred: bool
    corners: kl.Buffer | int
    """A row for each worker's kept boxes, or else how many fit the workgroup's memory."""

    @property
    def shape_type(self) -> kl.Type:
        return kl.f32.with_lanes(4)

    def candidates(self, line: kl.Value, first: kl.Value) -> kl.Value:
        stop = kl.convert(self.order.shape[1] - 1, kl.i32)
        return bisect(first, stop, lambda place: self.order[line, 1 + place] != _END)

    def limit(self) -> kl.Value:
        return self.options[LIMIT]

    def total(self, line: kl.Value) -> tuple[kl.Buffer, tuple[kl.Index, ...]]:
        return self.order, (line, 0)

    def kept(self, worker: kl.Value) -> _BoxList:
        if isinstance(self.corners, int):
            return _BoxList(kl.group_array(kl.f32, 1, 4, self.corners), 0, self._threshold())
        return _BoxList(self.corners, worker, self._threshold())

    def read(self, line: kl.Value, place: kl.Value) -> Candidate:
        number = self.order[line, 1 + place]
        at = line // self.classes, kl.clamp(number, 0, self.boxes.shape[1] - 1), 0
        box = self.boxes.load(at, 4)
        if self.centred:
            corners = box[:2] - box[2:] * 0.5, box[:2] + box[2:] * 0.5
        else:
            corners = _ordered(box[:2], box[2:])

        def keep(place: kl.Value) -> None:
            self.order[line, 1 + kl.clamp(place, 0, self.order.shape[1] - 2)] = number

        return Candidate(kl.join(corners), number >= 0, keep)

    def conflict(self, a: kl.Value, b: kl.Value) -> kl.Value:
        return _overlap([*a], [*b], self._threshold())

    def _threshold(self) -> kl.Value:
        return self.options[OVERLAP].bitcast(kl.f32)


@kl.Kernel
def drop_overlapping(job: Boxes, first: kl.Int, share: kl.Int) -> None:
    """Test each candidate from `first` on against `share` of the boxes that are kept so far."""
    line, part, offset = kl.position()
    total, candidate = job.order[line, 0], job.read(line, first + offset)
    with kl.when(candidate.is_open & (total < job.limit())):
        for place in kl.loop(part * share, kl.minimum(part * share + share, total)):
            overlaps = job.conflict(job.read(line, place).shape, candidate.shape)
            with kl.when(overlaps):
                job.order[line, 1 + first + offset] = _DROPPED
            kl.break_if(overlaps)


@kl.Kernel
def list_kept(
    out: kl.Buffer, order: kl.Buffer, totals: kl.Buffer, classes: kl.Int, share: kl.Int
) -> None:
    """A row (image, class, box) for each kept box. `totals` counts them up to each line's end."""
    line, part = kl.position()
    count = order[line, 0]
    for place in kl.loop(part * share, kl.minimum(part * share + share, count)):
        row = kl.join([line // classes, line % classes, order[line, 1 + place]])
        out.store((totals[line] - count + place, 0), row.cast(out.dtype))
