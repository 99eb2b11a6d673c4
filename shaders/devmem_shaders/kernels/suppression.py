"""Greedy suppression: of candidates in order, keep those that conflict with no kept one."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import devmem_shaders as kl

TEAM = 32
"""Candidates that a workgroup decides at once: one for each bit of a word."""
TEAM_ITERATIONS = 2 * TEAM + 4
"""The loop iterations that deciding one team takes, besides those of the job."""


class Kept(Protocol):
    """The candidates that this launch has kept, as vectors of their coordinates."""

    def blocks(self, shape: kl.Value, count: kl.Value) -> kl.Value:
        """Whether one of the `count` that were added conflicts with this one."""

    def add(self, shape: kl.Value, number: kl.Value) -> kl.Value:
        """Return an i32 that is known only when other members can see the addition."""


class Candidate(NamedTuple):
    shape: kl.Value
    """A vector of its coordinates."""
    is_open: kl.Value
    keep: Callable[[kl.Value], None]
    """Writes it to this place among the line's results."""


class Job(Protocol):
    @property
    def shape_type(self) -> kl.Type: ...

    def candidates(self, line: kl.Value, first: kl.Value) -> kl.Value:
        """How many the line has."""

    def limit(self) -> kl.Value:
        """How many of a line may be kept."""

    def total(self, line: kl.Value) -> tuple[kl.Buffer, tuple[kl.Index, ...]]:
        """Where the number of the line's kept candidates is stored."""

    def kept(self, worker: kl.Value) -> Kept: ...

    def read(self, line: kl.Value, place: kl.Value) -> Candidate: ...

    def conflict(self, a: kl.Value, b: kl.Value) -> kl.Value: ...


@kl.Kernel
def suppress_in_turn(job: Job, lines: kl.Int, share: kl.Int) -> None:
    """Each position takes `share` whole lines."""
    worker = kl.index()
    kept, limit = job.kept(worker), job.limit()
    for line in kl.loop(worker * share, kl.minimum(worker * share + share, lines)):
        total = kl.variable(0)
        for place in kl.loop(job.candidates(line, kl.constant(0, kl.i32))):
            kl.break_if(total >= limit)
            candidate = job.read(line, place)
            with kl.when(~kept.blocks(candidate.shape, total.get())):
                candidate.keep(total.get())
                kept.add(candidate.shape, total.get())
                total += 1
        totals, at = job.total(line)
        totals[at] = total


@kl.Kernel
def suppress_in_teams(job: Job, first: kl.Int, most: kl.Int) -> None:
    """Decide `most` candidates of each line, from `first` on.

    Each decision depends on those before, so one workgroup takes the candidates in order, a team
    at a time: first against those kept from earlier teams, then against each other.
    """
    line, me = kl.index(), kl.member()
    lanes = job.shape_type.lanes
    shapes = kl.group_array(job.shape_type.scalar, TEAM, lanes)
    rivals, shared = kl.group_array(kl.i32, TEAM), kl.group_array(kl.i32, TEAM)
    totals, at = job.total(line)
    with kl.when(me == 0):
        shared[0] = totals.load(at, when=first > 0)
        shared[1] = kl.select(shared[0] < job.limit(), job.candidates(line, first), 0)
    kl.barrier()
    earlier, count = shared[0], kl.maximum(shared[1], 0)
    total, kept = kl.variable(earlier), job.kept(line)
    for start in kl.loop(first, kl.minimum(first + most, count), TEAM):
        shape, is_open, keep = job.read(line, kl.minimum(start + me, count - 1))
        is_free = is_open & (start + me < count) & ~kept.blocks(shape, total - earlier)
        shapes.store((me, 0), shape)
        kl.barrier()
        near = kl.variable(0)
        for k in kl.loop(TEAM):
            near |= (job.conflict(shapes.load((k, 0), lanes), shape) & (k < me)).cast(kl.i32) << k
        rivals[me] = kl.select(is_free, near, 1 << me)  # one that is not free suppresses itself
        kl.barrier()
        winners, place, limit = kl.variable(0), kl.variable(0), job.limit()
        for k in kl.loop(TEAM):
            wins = ((rivals[k] & (winners | 1 << k) == 0) & (total < limit)).cast(kl.i32)
            place.set(kl.select(k == me, total, place))
            winners |= wins << k
            total += wins
        with kl.when(winners >> me & 1 != 0):
            keep(place.get())
            shared[me] = kept.add(shape, place - earlier)  # barriers order only workgroup memory
        kl.barrier()
    with kl.when(me == 0):
        totals[at] = total
