"""Loops, branches, variables and private arrays."""

import numpy as np
from numpy.random import Generator

import devmem
import devmem_shaders as kl
from devmem import Device
from devmem_conformance import case, check
from devmem_conformance.cases._common import sample

_MOST_STEPS = 100


@devmem.kernel
def _iterate(out: kl.Buffer, x: kl.Buffer) -> None:
    i = kl.index()
    number, steps = kl.variable(x[i]), kl.variable(0)
    for _ in kl.loop(_MOST_STEPS):
        kl.break_if(number == 1)
        odd = number % 2 == 1
        with kl.when(odd):
            number.set(3 * number + 1)
        with kl.when(~odd):
            number //= 2
        steps += 1
    out[i, 0] = steps

    total = kl.variable(0)
    for a in kl.loop(i % 5 - 2, i % 7, 2):
        for b in kl.loop(a, 6):
            kl.break_if(a * b > 12)
            total += 10 * a + b
    out[i, 1] = total

    previous, latest = kl.variable(0), kl.variable(1)
    for _ in kl.loop(i % 40):
        older = previous.get()
        previous.set(latest)
        latest += older
    out[i, 2] = previous


def _iterate_on_the_host(i: int, number: int) -> list[int]:
    steps = 0
    while number != 1 and steps < _MOST_STEPS:
        number, steps = 3 * number + 1 if number % 2 else number // 2, steps + 1
    total = 0
    for a in range(i % 5 - 2, i % 7, 2):
        for b in range(a, 6):
            if a * b > 12:
                break
            total += 10 * a + b
    previous, latest = 0, 1
    for _ in range(i % 40):
        previous, latest = latest, previous + latest
    return [steps, total, previous]


@case(quick=True)
def neighbours_take_different_paths(device: Device, rng: Generator) -> None:
    numbers = rng.integers(1, 1000, 301, np.int32)
    out = device.empty((numbers.size, 3), "int32")
    _iterate(out, device.tensor(numbers), grid=numbers.size)
    expected = [_iterate_on_the_host(i, int(number)) for i, number in enumerate(numbers)]
    check.exact(out, np.array(expected, np.int32))


@devmem.kernel
def _sort_rows(out: kl.Buffer, x: kl.Buffer, width: int) -> None:
    row = kl.index()
    values = kl.private_array(x.dtype, width)
    for k in kl.loop(width):
        value, place = x[row, k], kl.variable(k)
        for _ in kl.loop(k):
            kl.break_if(values[place - 1] <= value)
            values[place] = values[place - 1]
            place -= 1
        values[place] = value
    for first in range(0, width, 3):
        out[row, first] = values.load(first, 3)


@case(dtype=["int8", "uint64"])
def private_arrays_are_private(device: Device, rng: Generator, dtype: str) -> None:
    data = sample(rng, (301, 9), dtype)
    out = device.empty(data.shape, dtype)
    _sort_rows(out, device.tensor(data), 9, grid=301)
    check.exact(out, np.sort(data))
