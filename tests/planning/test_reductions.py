"""The easier problems that the search is also given: merged buffers, and windows of time."""

import dataclasses
import random

import pytest
from planning.oracles import assert_valid, small_problem

from benchmarks.planning import POOL, refilled_pool, sliced_pool
from devmem.memory.planning import Buffer, Plan, find_fault, plan
from devmem.memory.planning.merge import Merger
from devmem.memory.planning.problem import Problem
from devmem.memory.planning.search import Search
from devmem.memory.planning.sweep import Sweep


def problem_of(buffers):
    return Problem.of(buffers, [buffer.offset for buffer in buffers])


def finish(attempt):
    while True:
        try:
            next(attempt)
        except StopIteration as stop:
            return stop.value


def assert_within(buffers, offsets, capacity):
    offsets = tuple(offsets.tolist())
    size = max(offset + buffer.size for buffer, offset in zip(buffers, offsets, strict=True))
    assert_valid(buffers, Plan(tuple(buffers), offsets, size, 0, optimal=False))
    assert size <= capacity


def test_a_long_problem_that_is_always_full_is_solved():
    buffers = refilled_pool(1000, 1)

    result = plan(buffers, time_limit=600)

    assert find_fault(buffers, result.offsets) is None
    assert result.size == POOL


@pytest.mark.parametrize("seed", range(3))
def test_a_sweep_keeps_alignments_gaps_and_fixed_offsets(seed):
    chance, buffers = random.Random(seed), []
    for shift in range(0, 150, 3):
        options = {"fixed": int(shift % 12 == 0), "gaps": "prefix", "alignments": (1, 2, 3)}
        for buffer in small_problem(chance, **options):
            moved, *gaps = (
                {"lower": x.lower + shift, "upper": x.upper + shift} for x in (buffer, *buffer.gaps)
            )
            gaps = [dataclasses.replace(x, **at) for x, at in zip(buffer.gaps, gaps, strict=True)]
            buffers.append(dataclasses.replace(buffer, **moved, gaps=gaps))
    buffers = [buffer for buffer in buffers if [*buffer.pieces()]]
    capacity = plan(buffers, time_limit=0).size

    offsets = finish(Sweep(problem_of(buffers)).attempt(capacity, 1))

    assert_within(buffers, offsets, capacity)


def test_merging_undoes_straight_cuts():
    merged = Merger(problem_of(sliced_pool(20, 0))).problem
    assert merged.size.tolist() == [POOL]


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_of_merged_buffers_holds_for_the_buffers(seed):
    buffers = small_problem(random.Random(seed), count=30, alignments=(1, 2, 3))
    merger = Merger(problem_of(buffers))
    capacity = int(merger.problem.size.sum() + merger.problem.alignment.sum())

    offsets = finish(merger.attempt(Search(merger.problem).attempt, capacity, 1))

    assert len(merger.problem) < len(buffers)
    assert_within(buffers, offsets, capacity)


def test_a_merged_problem_that_cannot_fit_proves_nothing():
    # Merging pads the upper one of these too.
    merger = Merger(problem_of([Buffer(0, 1, 3, 4)] * 2))
    assert finish(merger.attempt(Search(merger.problem).attempt, 7, 1)) is None
