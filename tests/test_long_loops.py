"""A loop can be interrupted, and its memory depends neither on its trips nor on the calls."""

import gc
import itertools
import sys
import tracemalloc
from copy import copy

import numpy as np
import pytest

import devmem
from devmem import Spec, ops
from devmem.errors import LimitTooSmall, OutOfRange, ShapeError
from devmem.ops.general.control import ENDLESS, loop
from devmem.runtime.flow_runner import FlowRunner


def counted(x, index, trips):
    """Nothing in its body is read, and its gather may fault."""
    return loop(lambda _, state, rows: (None, [state[0][index] + 1], []), ops.item(trips), [x])[0][
        0
    ]


def until(x, index, trips):
    return ops.while_loop(lambda y: y[0] < trips, lambda y: y[index] + 1, x)[0]


X, INDEX = np.zeros(4, np.int64), np.arange(4)


@pytest.mark.parametrize("function", [counted, until])
def test_an_interrupt_ends_a_loop_that_never_does(device, function, monkeypatch):
    program = devmem.compile(function, X, INDEX, Spec((), "int64"), device=device)
    program(X, INDEX, np.array(20))
    gc.collect()
    in_use, runs, run = device.stats().in_use, itertools.count(), FlowRunner.run
    waits, wait = [0], device.connection.wait

    def interrupted(*arguments):
        if next(runs) == 100:
            raise KeyboardInterrupt  # a background job ignores the signal itself
        return run(*arguments)

    monkeypatch.setattr(FlowRunner, "run", interrupted)
    monkeypatch.setattr(
        device.connection, "wait", lambda x: (waits.append(next(copy(runs))), wait(x))
    )
    with pytest.raises(KeyboardInterrupt):
        program(X, INDEX, np.array(ENDLESS))
    if function is counted:  # the other one reads in each trip
        assert max(np.diff([*waits, 100])) <= 16, "the queue grew without a wait"
    gc.collect()
    assert device.stats().in_use == in_use
    np.testing.assert_array_equal(program(X, INDEX, np.array(3)).numpy(), X + 3)


@pytest.mark.parametrize("function", [counted, until])
def test_memory_grows_with_neither_trips_nor_calls(device, function, monkeypatch):
    """Up to 256 unread runs' flags follow a tensor, so the first trips do add some."""
    runs, run, samples = itertools.count(), FlowRunner.run, []

    def sampled(*arguments):
        if next(runs) in (400, 1424):
            own.synchronize()  # a driver's thread may be any number of calls behind
            gc.collect()
            # Python's cache of attributes keeps up to 4,096 of the names that NumPy's C code makes.
            getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
            samples.append((tracemalloc.get_traced_memory()[0], own.stats().peak))
        return run(*arguments)

    monkeypatch.setattr(FlowRunner, "run", sampled)
    monkeypatch.setattr("devmem.compiler.bodies._MOST_BRIEF_NODES", 0)  # a run for each trip
    with device.reopen() as own:
        program = devmem.compile(function, X, INDEX, Spec((), "int64"), device=own)
        for trips, calls in ((1430, 1), (3, 360)):
            runs, samples = itertools.count(), []
            tracemalloc.start()
            for _ in range(calls):
                result = program(X, INDEX, np.array(trips)).numpy()
            tracemalloc.stop()
            np.testing.assert_array_equal(result, X + trips)
            (host, on_device), (later_host, later_on_device) = samples
            assert later_host < host + 32_000
            assert later_on_device == on_device
        with pytest.raises(OutOfRange):
            program(X, INDEX + 1, np.array(100)).numpy()


def spread(x, n):
    """A large pool first, and then as much to hold as the data asks for."""
    first = ops.sum(ops.sum((x * x + 1) @ x, 0))
    held = ops.arange(ops.item(n), dtype="float32") + first
    return ops.cond(held[0] > 0, lambda: ops.max(held), lambda: first)


def test_the_limit_and_the_report_count_what_callers_hold(device):
    x, limit = np.eye(64, dtype=np.float32), 100_000
    with device.reopen() as own:
        program = devmem.compile(spread, x, Spec((), "int64"), device=own, memory_limit=limit)
        for n in (10, 20_000, 23_000, 10, 23_000):
            expected = n - 1 + 64 * 65
            np.testing.assert_allclose(program(x, np.array(n)).numpy(), expected, 1e-4)
            own.allocator.reset_peaks()
            program(x, np.array(n))
            memory = program.memory
            assert 4 * n < memory.pool_bytes <= limit
            assert own.stats().peak <= limit + memory.total_bytes - memory.pool_bytes
        with pytest.raises(LimitTooSmall) as caught:
            program(x, np.array(30_000))
        assert caught.value.smallest >= 120_000


def test_the_report_covers_a_run(device):
    def function(x):
        return ops.sum(ops.scan(lambda total, row: (total + row, row * total), x[0], x)[1], 0)

    x = np.ones((50, 1024), np.float32)
    with device.reopen() as own:
        program, given = devmem.compile(function, x, device=own), own.tensor(x)
        program(given)
        own.allocator.reset_peaks()
        program(given)
        reported = program.memory.total_bytes - program.memory.staging_bytes
        assert 0.97 * reported <= own.stats().peak <= reported


def weighted(x):
    def trip(number, state, rows):
        total = state[0] + rows[0] * x[number // 2] + number
        return None, [total], {"total": total, "row": rows[0][:1]}

    return loop(trip, x.shape[0], [x[0] * 0], [x])


def test_brief_trips_are_started_together(cpu, monkeypatch, tmp_path):
    runs, run = [], FlowRunner.run
    monkeypatch.setattr(FlowRunner, "run", lambda *given: (runs.append(1), run(*given))[1])
    devmem.compile(weighted, Spec((range(2, 99), 3), "int64"), device=cpu).save(tmp_path / "a")
    program = devmem.load(tmp_path / "a", cpu)
    for length in (15, 16, 17, 50):
        x, numbers = np.arange(3 * length).reshape(-1, 3), np.arange(length)
        runs.clear()
        (last,), stacked = program(x)
        totals = np.cumsum(x * x[numbers // 2] + numbers[:, None], 0)
        np.testing.assert_equal([last.numpy(), stacked["total"].numpy()], [totals[-1], totals])
        np.testing.assert_equal(stacked["row"].numpy(), x[:, :1])
        assert len(runs) == 1 + sum(divmod(length, 16))


def test_trips_that_are_started_together_keep_their_errors(cpu):
    def function(x, n):
        return loop(lambda k, state, _: (None, state, x[: 1 + k // 20]), ops.item(n), [])[1]

    program = devmem.compile(function, X, Spec((), "int64"), device=cpu)
    assert program(X, np.array(20)).shape == (20, 1)
    with pytest.raises(ShapeError, match=r"shapes \(1,\) and \(2,\) to stack"):
        program(X, np.array(40))
