"""Ranges are covered ahead or refused quickly, and failures with symbols are told apart."""

import gc
import logging
import weakref

import numpy as np
import pytest

import devmem
from devmem import Spec, errors, ops


def ones(*shape):
    return np.ones(shape, np.float32)


def plain_only(x):
    return x + int.__add__(x.shape[0], 0)


@pytest.mark.parametrize("error", [AssertionError, ValueError, errors.ShapeError])
def test_shapes_that_the_function_refuses_are_left_out(cpu, compiles, error):
    def function(x):
        if x.shape[0] < 4 or x.shape[0] % 2:
            raise error(f"not {x.shape}")
        return x + 1

    program = devmem.compile(function, Spec(range(1, 3000)), device=cpu)
    assert [program(ones(n)).shape for n in (4, 2998)] == [(4,), (2998,)]
    assert not compiles
    with pytest.raises(error, match="not"):
        program(ones(5))


def test_sizes_that_are_equal_by_chance_vary_apart(cpu, compiles):
    example = Spec(range(2, 30))
    program = devmem.compile(
        lambda a, b: a + (b if a.shape == b.shape else 5), example, example, device=cpu
    )
    assert [program(ones(5), ones(n)).numpy()[0] for n in (5, 7, 2)] == [2, 6, 6]
    assert not compiles


def test_a_short_range_may_be_pinned_beside_a_long_one(cpu, compiles):
    program = devmem.compile(lambda x: x * len(x), Spec((range(1, 9), range(1, 999))), device=cpu)
    assert [program(ones(n, m)).numpy()[0, 0] for n, m in ((3, 1), (8, 998), (1, 5))] == [3, 8, 1]
    assert not compiles


def test_huge_ranges_that_are_tied_take_no_memory_to_cover(cpu, compiles):
    example = Spec(range(1, 1 << 30), "uint8")
    program = devmem.compile(lambda a, b: a + b, example, example, device=cpu)
    assert program(*[np.ones(77, np.uint8)] * 2).numpy().tolist() == [2] * 77
    assert not compiles


def test_a_function_that_takes_only_ints_covers_what_it_does_not_refuse(cpu, compiles):
    program = devmem.compile(lambda x: plain_only(x).reshape(2, -1), Spec(range(2, 9)), device=cpu)
    assert [program(ones(n)).numpy()[0, 0] for n in (2, 4, 6, 8)] == [3, 5, 7, 9]
    assert not compiles


@pytest.mark.parametrize(
    ("function", "extents", "error", "message"),
    [
        (lambda x: x * len(x), [range(1, 10**6)], errors.LimitExceeded, r"x.shape\[0\] == 9"),
        (plain_only, [range(1, 3000)], errors.LimitExceeded, "symbolic sizes gave TypeError"),
        (lambda a, b: a + b, [range(2, 5), range(7, 9)], errors.ShapeError, "input b is 8"),
        (lambda x: x + ones(99)[: x.shape[0]], [range(2, 200)], errors.ShapeError, "x is 199"),
        (lambda x: x[:, None] * x, [range(2, 10**6)], errors.LimitExceeded, "elements"),
    ],
)
def test_hopeless_ranges_are_refused(cpu, function, extents, error, message):
    with pytest.raises(error, match=message):
        devmem.compile(function, *map(Spec, extents), device=cpu)


def test_ranges_are_never_left_half_covered(cpu, monkeypatch):
    monkeypatch.setattr("devmem.compiler.ranges._MOST_EXECUTABLES", 4)
    with pytest.raises(errors.LimitExceeded, match="over 4 executables"):
        devmem.compile(
            lambda x: x + [0, 1, 2, 3, 4, 5][x.shape[0] % 6], Spec(range(2, 99)), device=cpu
        )


def test_a_timeout_in_a_trace_is_not_taken_for_a_need_of_plain_sizes(cpu):
    def function(x):
        if type(x.shape[0]).__name__ == "Size":
            raise TimeoutError
        return x + 1

    program = devmem.compile(function, Spec(3), device=cpu)
    with pytest.raises(TimeoutError):
        program(ones(4))


def test_a_failure_with_symbols_is_logged(cpu, compiles, monkeypatch):
    assert devmem.compile(plain_only, Spec(3), device=cpu)(ones(4)).numpy()[0] == 5
    assert "TypeError" in compiles[-1].getMessage() and compiles[-1].levelno == logging.INFO
    monkeypatch.setattr("devmem.compiler.family.symbolic_schedule", None)
    assert devmem.compile(ops.relu, Spec(3), device=cpu)(ones(4)).shape == (4,)
    assert compiles[-1].levelno == logging.WARNING


@pytest.mark.parametrize("function", [ops.relu, plain_only, lambda x: x.reshape(2, -1) + 1])
@pytest.mark.parametrize("extent", [2, range(2, 8)])
def test_a_program_goes_without_the_collector(cpu, function, extent):
    gc.disable()
    try:
        program = devmem.compile(function, Spec(extent), device=cpu)
        program(ones(4)), program(ones(6))
        reference = weakref.ref(program)
        del program
        assert reference() is None
    finally:
        gc.enable()


def test_ranges_are_saved_with_their_bands_or_not_at_all(cpu, tmp_path):
    def layers(x):
        return ops.relu(x @ ones(64, 64)) @ ones(64, 64)

    def compiled(device):
        return devmem.compile(
            layers, Spec((range(2, 2000), 64)), device=device, memory_limit=99_000
        )

    compiled(cpu).save(tmp_path / "program")
    loaded = devmem.load(tmp_path / "program", cpu)
    for rows in (2, 777, 1999):
        np.testing.assert_array_equal(loaded(ones(rows, 64)).numpy(), 64 * 64 * ones(rows, 64))
        assert loaded.memory.pool_bytes <= 99_000
    with pytest.raises(errors.LimitExceeded, match=r"could not serve its ranges.*\(1999, 64\)"):
        compiled(cpu.reopen(guarded=True)).save(tmp_path / "other")
