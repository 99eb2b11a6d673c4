"""`stateful` with the states that models have, and with mistakes."""

import copy
import pickle
from typing import NamedTuple

import numpy as np
import pytest

import devmem
from devmem import Spec, errors, ops

WEIGHTS = np.eye(8, dtype=np.float32)


def full(value, *shape):
    return np.full(shape, value, np.float32)


def appending(x, past):
    return ops.concat([past, x], -1)


@pytest.mark.parametrize("example", [1, 2, 8])
def test_a_batch_follows_the_other_inputs(cpu, example):
    def function(x, h, past):
        return x @ WEIGHTS + h @ WEIGHTS, appending(x, past)

    examples = Spec((example, 8)), Spec((example, 8)), Spec((example, 3))
    step = devmem.compile(function, *examples, device=cpu).stateful({"h": 0, "past": 1})
    for batch in (3, 1, 2):
        step.reset()
        step(full(1, batch, 8)), step(full(2, batch, 8))
        assert np.array_equal(step.state["h"], full(3, batch, 8))
        assert np.array_equal(step.state["past"], full(1, batch, 1) * np.repeat([1, 2], 8))
    with pytest.raises(errors.ShapeError, match="axis 0 of input x is 5"):
        step(full(1, 5, 8))


def test_an_extent_that_is_equal_by_chance_follows_nothing(cpu):
    def function(x, window, gain):
        return x * gain, appending(x, window)[x.shape[0] :], gain + 1

    for length in (1, 4):
        program = devmem.compile(function, Spec(length), Spec(4), Spec(1), device=cpu)
        step = program.stateful({"window": 1, "gain": 2})
        step(full(1, 3))
        assert step(full(2, 2)).numpy().tolist() == [2, 2]
        assert step.state["window"].tolist() == [1, 1, 2, 2]


def test_a_cache_may_grow_and_then_slide(device):
    program = devmem.compile(
        lambda x, past: appending(x, past)[-4:], Spec(1), Spec(2), device=device
    )
    step = program.stateful({"past": 0})
    for k in range(7):
        step(full(k, 1))
        assert step.state["past"].tolist() == [*range(k + 1)][-4:]


def test_a_state_may_be_unchanged_or_a_scalar_and_start_from_a_value(device):
    class Results(NamedTuple):
        y: devmem.Tensor
        memory: devmem.Tensor
        steps: devmem.Tensor

    examples = Spec(3), Spec(3), Spec((), "int32")
    program = devmem.compile(lambda x, m, n: Results(x + m, m, n + 1), *examples, device=device)
    step = program.stateful({"m": "memory", "n": -1})
    step(full(1, 3), m=full(5, 3))
    assert step(full(2, 3)).numpy().tolist() == [7] * 3
    assert step.state["n"] == 2


@pytest.mark.parametrize(
    "fork", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_goes_its_own_way(cpu, fork):
    step = devmem.compile(appending, Spec((2, 1)), Spec((2, 3)), device=cpu).stateful({"past": 0})
    step(full(1, 2, 1)), step(full(2, 2, 1))
    other = fork(step)
    other(full(3, 2, 1)), step(full(4, 2, 1))
    assert other.state["past"].tolist() == [[1, 2, 3]] * 2
    assert step.state["past"].tolist() == [[1, 2, 4]] * 2


@pytest.mark.parametrize(
    "mapping", [{}, ["h"], {"h": [1]}, {"h": None}, {"h": 2}, {"g": 1}, {"*": 1}]
)
def test_a_wrong_mapping_is_refused(cpu, mapping):
    program = devmem.compile(lambda x, h: (x, h + x), Spec(3), Spec(3), device=cpu)
    with pytest.raises(errors.InvalidArgument):
        program.stateful(mapping)


def test_a_state_is_refused_inside_a_program(cpu):
    step = devmem.compile(appending, Spec(1), Spec(3), device=cpu).stateful({"past": 0})
    with pytest.raises(errors.InvalidState, match="part of a program"):
        devmem.compile(lambda x: step(x), Spec(1), device=cpu)
    assert not step.state
