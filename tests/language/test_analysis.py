"""Interval analysis never promises less than a kernel does, and is tight where that matters."""

import operator

import numpy as np
import pytest

import devmem_shaders as kl
from devmem_shaders.analysis import Analysis
from devmem_shaders.types import ELEMENT_TYPES

NAMES = "add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift"
CONSTANTS = 0, 1, 2, 3, 7, 16, 31, 40, 1000, -1, -4, -5, 2**30, 2**31 - 1, -(2**31)


def cast(value, dtype):
    if isinstance(value, np.ndarray):
        return value.astype(dtype)
    return value.cast(ELEMENT_TYPES[np.dtype(dtype)])


def random_index(seed, library, leaves, depth=3):
    """The same expression of `leaves` for the same seed, whether `library` is NumPy or ours."""
    rng = np.random.default_rng(seed)
    select = np.where if library is np else kl.select

    def grow(depth):
        if depth == 0:
            return leaves[rng.integers(len(leaves))]
        a, kind = grow(depth - 1), rng.integers(16)
        b = grow(rng.integers(depth)) if rng.random() < 0.5 else int(rng.choice(CONSTANTS))
        if kind < len(NAMES):
            return getattr(operator, NAMES[kind])(a, b)
        if kind < 12:
            return (library.minimum, library.maximum)[kind - 10](a, b)
        if kind == 12:
            return select((a < b) | ~(a <= leaves[0]) & (a >= 0), -a, b)
        if kind == 13:
            wide = cast(a, "int64")
            return select(wide + 2**60 <= 2**60 + 1, cast(wide * 3, "int32"), b)
        return cast(cast(a, rng.choice(["int8", "uint16", "uint32", "int64"])), "int32")

    return grow(depth)


def analysed(function, *arguments, rank):
    kernel = kl.Kernel(function)
    call = kernel.bind(arguments)
    return Analysis(kernel.trace(call, rank, None, kl.Target())), call.words


def random_problems(count):
    """A seed, a box, a run-time argument, and those as arrays with a value for each position."""
    rng = np.random.default_rng(0)
    for seed in range(count):
        box = [range(start, start + rng.integers(1, 9)) for start in rng.integers(0, 20, 2)]
        word = int(rng.integers(-9, 40))
        yield seed, box, word, [x.astype(np.int32) for x in np.meshgrid(*box, [word])]


def test_footprints_hold_every_index(cpu):
    tensor, tight = cpu.empty((2, 2), "int32"), 0
    for seed, box, word, leaves in random_problems(1000):

        def store(x, word: kl.Int, seed):
            x[random_index(seed, kl, [*kl.position(), word])] = 0

        analysis, words = analysed(store, tensor, word, seed, rank=2)
        ((first, last),) = analysis.footprints([box], words).values()
        with np.errstate(all="ignore"):
            indices = random_index(seed, np, leaves)
        may_overflow = first[0] < -(2**31) or last[0] >= 2**31  # which an index must not
        assert may_overflow or first[0] <= indices.min() <= indices.max() <= last[0], seed
        tight += (first[0], last[0]) == (indices.min(), indices.max())
    assert tight > 200  # "anything" would always be true


@pytest.mark.parametrize(("pitch", "last"), [(1, 22 + 9), (2, 22 + 16 + 3)])
def test_a_footprint_ends_with_the_count(cpu, pitch, last):
    """The count says nothing of an index that advances by another step."""

    def copy(x, depth: kl.Int):
        for at in kl.loop(0, depth, 4):
            place = kl.index() * 11 + at * pitch
            x.store(place, x.load(0, 4), count=depth - at)

    analysis, words = analysed(copy, cpu.empty((2, 2), "int32"), 10, rank=1)
    ((_, found),) = analysis.footprints([[range(3)]], words).values()
    assert found[0] == last


def test_effort_covers_every_iteration(cpu):
    tensor = cpu.empty(1, "int32")

    def bounds(seed, library, leaves):
        start, length, limit = (random_index((seed, k), library, leaves, 1) for k in range(3))
        return library.maximum(start, leaves[2]) if seed % 2 else start, library.minimum(
            start + length, limit
        )

    for seed, box, word, leaves in random_problems(500):

        def count(x, word: kl.Int, seed):
            for _ in kl.loop(*bounds(seed, kl, [*kl.position(), word]), 1 + seed % 3):
                x[0] += 1

        analysis, words = analysed(count, tensor, word, seed, rank=2)
        with np.errstate(all="ignore"):
            start, stop = bounds(seed, np, leaves)
        longest = -(-(stop.astype(np.int64) - start).max() // (1 + seed % 3))
        assert analysis.effort(box, words).iterations > longest, seed


@pytest.mark.parametrize("share", [100, kl.runtime(100)])
def test_a_loop_over_one_share_counts_only_that_share(cpu, share):
    def sum_share(x, share):
        part = kl.index()
        for k in kl.loop(part * share, kl.minimum((part + 1) * share, x.shape[0])):
            x[part] += x[k]

    analysis, words = analysed(sum_share, cpu.empty(99_999, "int32"), share, rank=1)
    assert analysis.effort([range(1000)], words).iterations == 101
