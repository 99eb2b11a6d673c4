"""Memory that a program can reach under two names."""

import numpy as np
import pytest
from probes import NUMBERS, increment

import devmem
from devmem.errors import InvalidArgument


def test_a_read_only_view_of_a_changing_array_is_copied_when_traced(cpu):
    weights = np.ones(256, np.int32)
    view = np.broadcast_to(weights, (1, 256))
    program = devmem.compile(lambda x: x * view, NUMBERS, device=cpu)
    weights[:] = 2
    assert np.array_equal(program(NUMBERS).numpy()[0], NUMBERS)


def test_an_input_that_is_written_may_not_overlap_another(cpu):
    def update(state, x):
        doubled = x * 2
        increment(state, state, grid=state.size)
        return doubled + x

    program = devmem.compile(update, NUMBERS, NUMBERS, device=cpu)
    both = cpu.tensor(np.tile(NUMBERS, 2)).region
    first, middle, last = (both.subregion(at, 1024).view(256, "int32") for at in (0, 512, 1024))
    for other in (first, middle):
        with pytest.raises(InvalidArgument, match="shares memory with input 1"):
            program(first, other)
    assert np.array_equal(program(first, last).numpy(), 3 * NUMBERS)
    assert np.array_equal(first.numpy(), NUMBERS + 1)


def test_an_array_that_shows_a_written_input_keeps_its_elements(cpu):
    def update(state, x):
        increment(state, state, grid=state.size)
        return x * 2

    state = cpu.tensor(NUMBERS)
    program = devmem.compile(update, state, state)
    assert np.array_equal(program(state, state.numpy(copy=False)).numpy(), 2 * NUMBERS)


def test_the_cpu_reads_arrays_without_a_copy(cpu):
    with cpu.reopen(guarded=False) as own:
        program = devmem.compile(lambda a, b: a - b, NUMBERS, NUMBERS, device=own)
        for k in range(3):
            assert np.array_equal(program(NUMBERS * k, NUMBERS).numpy(), NUMBERS * (k - 1))
        assert own.stats().peak == NUMBERS.nbytes
