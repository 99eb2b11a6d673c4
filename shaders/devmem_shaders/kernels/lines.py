"""Kernels that work on lines: the elements of a tensor that differ only in one index.

Vectors run along the lines, in tensors of shape (..., lines, length), or else across neighbouring
lines, in tensors of shape (..., length, lines).
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias, cast

import devmem_shaders as kl
from devmem_shaders.kernels.formula import Input, Output

Place: TypeAlias = tuple[kl.Index, ...]
Term: TypeAlias = Callable[[Place, kl.Index | None], kl.Value]
"""Takes a place and a count of lanes, and returns the vector there."""


class Reduction(NamedTuple):
    combine: Callable[[kl.Value, kl.Value], kl.Value]
    neutral: float

    def start(self, type: kl.Type) -> kl.Value:
        """The neutral element. An integer type's ends stand in for the infinities."""
        neutral = self.neutral
        if type.is_integer:
            neutral = min(max(neutral, type.lowest), type.highest)
        return kl.constant(neutral, type)


SUM = Reduction(operator.add, 0)
PRODUCT = Reduction(operator.mul, 1)
MAXIMUM = Reduction(kl.maximum, -math.inf)
MINIMUM = Reduction(kl.minimum, math.inf)


def index_if_equal(x: kl.Value, extreme: kl.Value, index: kl.Value, other: kl.Value) -> kl.Value:
    """`index` where x is the line's extreme, else `other`. A NaN counts as the extreme."""
    found = (x == extreme) | kl.isnan(x) if x.type.kind == "f" else x == extreme
    return kl.select(found, index, other)


class LineTeam(NamedTuple):
    """The invocations that work on the same lines, and how they divide them."""

    along: bool
    lanes: int
    ragged: bool
    """Whether the last vector is partly empty."""
    members: int = 1
    """Invocations that work on the same lines. More than one need a workgroup."""
    teams: int = 1
    """How many such teams a workgroup has."""
    fewer_lanes: int = 0
    """For lines that turn out to be no longer than this, if their length varies."""

    def for_length(self, length: kl.Value) -> Iterator["LineTeam"]:
        """In a kernel: a branch for each width of vector."""
        if not self.fewer_lanes:
            yield self
            return
        with kl.when(length <= self.fewer_lanes):
            yield self._replace(lanes=self.fewer_lanes)
        with kl.when(length > self.fewer_lanes):
            yield self

    @property
    def lines(self) -> int:
        return 1 if self.along else self.lanes

    @property
    def stride(self) -> int:
        """Elements of a line that the team covers in one step."""
        return self.members * (self.lanes if self.along else 1)

    @property
    def group(self) -> int | None:
        return self.members * self.teams if self.members > 1 else None


class LineShare:
    """One invocation's share of `length` elements of its team's lines, from `start` on."""

    def __init__(
        self, team: LineTeam, position: Place, lines: kl.Index, start: kl.Index, length: kl.Index
    ) -> None:
        *self._outer, number = position
        self._team, self._start, self._length = team, start, length
        self._turn: kl.Index = 0
        self._exists: kl.Value | bool = True
        if team.members > 1:
            # Neighbours in a workgroup read neighbouring memory.
            self._spacing = 1 if team.along else team.teams
            self._turn = kl.member() // self._spacing % team.members
            own = kl.member() // team.members if team.along else kl.member() % team.teams
            wanted = number * team.teams + own
            # Spare teams repeat the last one's work, since all must reach the barriers.
            number = kl.minimum(wanted, (lines - 1) // team.lines)
            self._exists = number == wanted
        self._line = number * team.lines
        self.count = lines - self._line if team.ragged and not team.along else None

    def place(self, index: kl.Index) -> Place:
        last = (self._line, index) if self._team.along else (index, self._line)
        return *self._outer, *last

    def steps(self) -> Iterator[tuple[Place, kl.Index | None]]:
        """The place and the count of each of this invocation's vectors."""
        team = self._team
        width = team.lanes if team.along else 1
        whole = self._length & -width
        for at in kl.loop(self._turn * width, whole, team.stride):
            yield self.place(self._start + at), self.count
        if team.along and team.ragged:
            with kl.when((self._turn == 0) & (whole < self._length)):
                yield self.place(self._start + whole), self._length - whole

    def reduce(self, reduction: Reduction, term: Term, keep: kl.Buffer | None = None) -> kl.Value:
        """Combine the terms of each line. Every member gets the result, and `keep` stores them."""
        team = self._team
        type = term(self.place(self._start), 0).type  # this load is unused, so it is dropped
        total = kl.variable(reduction.start(type))
        for place, count in self.steps():
            value = term(place, count)
            if keep is not None:
                keep.store(place, value, count=count)
            if team.along and count is not None:
                value = kl.select(kl.lane_numbers(team.lanes) < count, value, reduction.start(type))
            total.set(reduction.combine(total.get(), value))
        own = kl.fold_lanes(reduction.combine, total.get()) if team.along else total.get()
        return self._combine_members(reduction, own) if team.members > 1 else own

    def store_result(self, out: Output, index: kl.Index, result: kl.Value) -> None:
        with kl.when(self._exists & (self._turn == 0)):
            out.store(self.place(index), result, self.count)

    def store_each(self, out: Output, value: Term) -> None:
        with kl.when(self._exists):
            for place, count in self.steps():
                out.store(place, value(place, count), count)

    def _combine_members(self, reduction: Reduction, own: kl.Value) -> kl.Value:
        """A tree in workgroup memory that joins up to four members at each level."""
        team, member = self._team, kl.member()
        shared = kl.group_array(own.type.scalar, team.members * team.teams, own.lanes)
        shared.store((member, 0), own)
        active = team.members
        while active > 1:
            kl.barrier()
            joined = min(active, 4)
            active //= joined
            with kl.when(self._turn < active):
                rows = [member + k * active * self._spacing for k in range(joined)]
                parts = [shared.load((row, 0), own.lanes) for row in rows]
                shared.store((member, 0), functools.reduce(reduction.combine, parts))
        kl.barrier()
        return shared.load((member - self._turn * self._spacing, 0), own.lanes)


@kl.Kernel
def reduce_lines(
    out: Output,
    x: Input,
    reduction: Reduction,
    team: LineTeam,
    lines: kl.Int,
    length: kl.Int,
    span: kl.Int,
) -> None:
    """Element k of a line of `out` combines elements from k * span to (k + 1) * span of x's.

    Among x's operands, None stands for the element's index in its line.
    """

    def term(lanes: int, place: Place, count: kl.Index | None) -> kl.Value:
        index = place[-1] + kl.lane_numbers(lanes) if team.along else place[-2]
        return x.load(place, lanes, count, kl.convert(index, kl.i32.with_lanes(lanes)))

    for each in team.for_length(length):
        share, part = _share_of_part(each, lines, length, span)
        share.store_result(out, part, share.reduce(reduction, functools.partial(term, each.lanes)))


def _share_of_part(
    team: LineTeam, lines: kl.Value, length: kl.Value, span: kl.Value
) -> tuple[LineShare, kl.Value]:
    *outer, part, number = kl.position()
    start = part * (span & -4)  # tells the compiler that it is a multiple of four
    return LineShare(team, (*outer, number), lines, start, kl.minimum(span, length - start)), part


class Statistic(NamedTuple):
    reduction: Reduction
    term: Callable[..., kl.Value]
    """Takes an element, the line's length, the parameter and the earlier statistics."""


class Normalization(NamedTuple):
    statistics: tuple[Statistic, ...]
    finish: Callable[..., kl.Value]
    """Takes an element, the line's length, the parameter and all the statistics."""
    finish_term: Callable[..., kl.Value] | None = None
    """Like `finish`, but takes the last statistic's term, where computing that again is costly."""


@kl.Kernel
def normalize_lines(
    out: Output,
    normalization: Normalization,
    team: LineTeam,
    lines: kl.Int,
    length: kl.Int,
    parameter: kl.Float,
) -> None:
    """Find each line's statistics and apply them, while the line is still in the cache.

    The lines are out's last operand, since a program may write a result over those.
    """
    for each in team.for_length(length):
        share = LineShare(each, kl.position(), lines, 0, length)
        _normalize(out, normalization, share, each.lanes, [length.cast(kl.f32), parameter])


def _normalize(
    out: Output, normalization: Normalization, share: LineShare, lanes: int, known: list[kl.Value]
) -> None:
    x = cast(kl.Buffer, out.operands[-1])

    def of_elements(function: Callable[..., kl.Value], source: kl.Buffer = x) -> Term:
        return lambda place, count: function(source.load(place, lanes, count=count), *known)

    *earlier, last = normalization.statistics
    for reduction, term in earlier:
        known.append(share.reduce(reduction, of_elements(term)))
    if normalization.finish_term and kl.target().serial and out.buffer.dtype == kl.f32:
        known.append(share.reduce(last.reduction, of_elements(last.term), keep=out.buffer))
        share.store_each(out, of_elements(normalization.finish_term, out.buffer))
    else:
        known.append(share.reduce(last.reduction, of_elements(last.term)))
        share.store_each(out, of_elements(normalization.finish))


@kl.Kernel
def scan_lines(
    out: kl.Buffer,
    x: kl.Buffer,
    totals: kl.Buffer | None,
    team: LineTeam,
    lines: kl.Int,
    length: kl.Int,
    span: kl.Int,
    reduction: Reduction,
) -> None:
    """Running sums, `span` elements at a position. `totals` has them at the end of each span."""
    share, part = _share_of_part(team, lines, length, span)
    carry = kl.variable(reduction.start(x.value_type.with_lanes(team.lines)))
    if totals is not None:
        place = share.place(kl.maximum(part - 1, 0))
        with kl.when(part > 0):
            carry.set(totals.load(place, team.lines, count=share.count))
    for place, count in share.steps():
        sums = x.load(place, team.lanes, count=count)
        for level in range(team.lanes.bit_length() - 1 if team.along else 0):
            first = team.lanes - (1 << level)
            moved = kl.shuffle([reduction.start(sums.type), sums], range(first, first + team.lanes))
            sums = reduction.combine(sums, moved)
        out.store(place, reduction.combine(sums, carry), count=count)
        carry.set(reduction.combine(carry, sums[-1] if team.along else sums))
