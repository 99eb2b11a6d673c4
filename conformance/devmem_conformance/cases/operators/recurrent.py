"""Recurrent layers, and reversing sequences."""

from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, errors, ops
from devmem_conformance import case, check
from devmem_conformance.cases._common import Array, sample
from devmem_conformance.cases._recurrent import layer

_GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def _weights(rng: Generator, kind: str, directions: int, inputs: int, units: int) -> list[Array]:
    """Small enough that a step shrinks the errors of the step before."""
    width = _GATES[kind] * units
    w, r = (sample(rng, (directions, width, n)) / (2 * n**0.5) for n in (inputs, units))
    return [w, r, sample(rng, (directions, 2 * width)) / 4]


def _compare(results: Any, expected: list[Array]) -> None:
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        check.close(result, wanted, f"result {number}")


@case(
    problem={
        "lstm": ("lstm", 20, {"clip": 1.5}),
        "gru": ("gru", 7, {}),
        "linear gru": ("gru", 36, {"linear_before_reset": True}),
        "rnn": ("rnn", 5, {"activations": [("leaky_relu", 0.3), ("scaled_tanh", 0.5, 2.0)]}),
    },
    quick="first",
)
def both_directions_of_unequal_lengths(device: Device, rng: Generator, problem: Any) -> None:
    kind, units, options = problem
    x, lengths = sample(rng, (6, 5, 9)), np.array([6, 0, 3, 1, 5], np.int32)
    states = [sample(rng, (2, 5, units)) for _ in range(1 + (kind == "lstm"))]
    peepholes = [sample(rng, (2, 3 * units))] if kind == "lstm" else []
    operands: Any = [*_weights(rng, kind, 2, 9, units), lengths, *states, *peepholes]
    function, options = getattr(ops, kind), options | {"direction": "bidirectional"}
    with device.reopen(bindings=4) as small:
        _compare(function(small.tensor(x), *operands, **options), layer(x, *operands, **options))


@case()
def one_sequence_of_halves_backwards(device: Device, rng: Generator) -> None:
    x = sample(rng, (1, 9, 3), "float16")
    w, r, _ = (each.astype("float16") for each in _weights(rng, "lstm", 1, 3, 16))
    options: dict[str, Any] = {"direction": "reverse", "input_forget": True}
    y, *states = layer(x.swapaxes(0, 1), w, r, **options)
    program = devmem.compile(
        lambda x: ops.lstm(x, w, r, batch_first=True, **options), x, device=device
    )
    _compare(program(x), [y.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in states)])


@case()
def a_sequence_beyond_the_loop_budget_and_a_binding(device: Device, rng: Generator) -> None:
    x, (w, r, bias) = sample(rng, (3000, 1, 2)), _weights(rng, "gru", 1, 2, 33)
    expected = layer(x, w, r, bias, direction="reverse")
    with device.reopen(max_binding=1 << 20) as limited:
        _compare(ops.gru(limited.tensor(x), w, r, bias, direction="reverse"), expected)


@case()
def one_step_of_a_large_layer(device: Device, rng: Generator) -> None:
    x, hidden, memory = sample(rng, (1, 1, 4)), *sample(rng, (2, 1, 1, 260))
    operands: Any = [*_weights(rng, "lstm", 1, 4, 260), None, hidden, memory]
    _compare(ops.lstm(device.tensor(x), *operands), layer(x, *operands))


@case()
def no_steps_keep_the_state(device: Device, rng: Generator) -> None:
    hidden, (w, r, bias) = sample(rng, (1, 2, 4)), _weights(rng, "rnn", 1, 3, 4)
    y, last = ops.rnn(device.empty((0, 2, 3), "float32"), w, r, bias, None, hidden)
    check.equal(y.shape, (0, 1, 2, 4), "the shape of all states")
    check.exact(last, hidden)


@case()
def sequences_are_reversed_up_to_their_lengths(device: Device, rng: Generator) -> None:
    x, lengths = sample(rng, (4, 5, 3), "int16"), np.array([5, 0, 2, 3])
    expected = x.copy()
    for row, length in zip(expected, lengths, strict=True):
        row[:length] = row[:length][::-1]
    data = device.tensor(x)
    check.exact(ops.reverse_sequence(data, lengths, time_axis=1, batch_axis=0), expected)
    for wrong in (-1, 6):
        lengths[2] = wrong
        with check.raises(errors.OutOfRange, "a length is negative, or more than"):
            ops.reverse_sequence(data, lengths, time_axis=1, batch_axis=0).numpy()
