"""The limits that a device declares hold, and work beyond them is split or refused."""

from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
import devmem_shaders as kl
from devmem import Device, errors
from devmem.vendor import MAX_WORDS
from devmem_conformance import case, check, require
from devmem_conformance.cases._common import sample

_MESA_BINDING = 128 << 20


@devmem.kernel
def _add_row_above(out: kl.Buffer, x: kl.Buffer) -> None:
    row, column = kl.position()
    out[row, column] = x[row, column] + x[kl.maximum(row - 1, 0), x.shape[1] - 1 - column]


@case(limits={"bindings": {"max_binding": 8192}, "groups": {"max_groups": 3}})
def launches_are_cut_into_windows(device: Device, rng: Generator, limits: dict[str, Any]) -> None:
    data = sample(rng, (203, 301), "uint8")
    with device.reopen(**limits) as small:
        out = small.empty(data.shape, "uint8")
        _add_row_above(out, small.tensor(data), grid=data.shape)
        check.exact(out, data + np.vstack([data[:1], data[:-1]])[:, ::-1])


@devmem.kernel
def _mark(marks: kl.Buffer, x: kl.Buffer, stride: kl.Int) -> None:
    i = kl.index()
    x[i * stride] += marks[i]


@case()
def an_operand_beyond_128_mib_is_reached(device: Device, rng: Generator) -> None:
    stride, count = 1 << 18, 135
    nbytes = 4 * stride * count
    require(nbytes <= device.limits.max_allocation, f"allocations beyond {_MESA_BINDING:,} bytes")
    start, marks = sample(rng, count, "int32"), sample(rng, count, "int32")
    with device.reopen() as own:
        x = own.empty(stride * count, "int32")
        places = [x.region.subregion(4 * stride * k, 4) for k in range(count)]
        for place, value in zip(places, start, strict=True):
            place.write(value.tobytes())
        _mark(own.tensor(marks), x, stride, grid=count)
        check.exact(np.concatenate([place.read() for place in places]).view("i4"), start + marks)


@devmem.kernel
def _count_visits(visits: kl.Buffer) -> None:
    visits.atomic_add(kl.index() % visits.shape[0], 1)


@case()
def every_workgroup_of_a_long_row_runs(device: Device) -> None:
    """More than the 65,535 that many interfaces allow along one axis."""
    visits = device.tensor(np.zeros(1001, np.int32))
    _count_visits(visits, grid=1001 * 70, group=1)
    check.exact(visits, np.full(1001, 70, np.int32))


@devmem.kernel
def _hash_rows(out: kl.Buffer, x: kl.Buffer) -> None:
    row, state = kl.index(), kl.variable(0, kl.u32)
    for k in kl.loop(x.shape[1]):
        state.set(state * 31 + x[row, k])
    out[row] = state


@case(quick=True)
def loops_run_to_their_end_or_are_refused(device: Device, rng: Generator) -> None:
    budget = device.target.loop_budget
    length = 200_001 if budget is None else min(budget - 2, 200_001) | 1
    data, out = sample(rng, (3, length), "uint32"), device.empty(3, "uint32")
    _hash_rows(out, device.tensor(data), grid=3)
    powers = np.append(np.uint32(1), np.full(length - 1, 31).cumprod(dtype=np.uint32))
    check.exact(out, (data * powers[::-1]).sum(1, np.uint32), f"a hash of {length:,} elements")
    with device.reopen(loop_budget=1000) as small, check.raises(errors.LimitExceeded, "loops"):
        _hash_rows(small.empty(3, "uint32"), small.empty((3, 1001), "uint32"), grid=3)


@devmem.kernel
def _weighted_sum(
    out: kl.Buffer, tensors: tuple[kl.Buffer, ...], numbers: tuple[kl.Value, ...]
) -> None:
    i = kl.index()
    terms = [*(x[i] for x in tensors), *numbers]
    out[i] = sum((k + 1) * term for k, term in enumerate(terms))


@case()
def all_declared_bindings_and_words_arrive(device: Device, rng: Generator) -> None:
    bindings = min(device.target.bindings, 24)
    # Each tensor takes a word, and the grid two, or three on a serial target.
    words = MAX_WORDS - bindings - 2 - device.target.serial
    data, numbers = sample(rng, (bindings - 1, 50), "int32"), sample(rng, words, "int32")
    out = device.empty(50, "int32")
    _weighted_sum(out, tuple(map(device.tensor, data)), tuple(map(kl.runtime, numbers)), grid=50)
    terms = np.vstack([data, np.tile(numbers[:, None], 50)])
    check.exact(out, np.arange(1, len(terms) + 1, dtype=np.int32) @ terms)


@case(quick=True)
def what_cannot_be_split_is_refused(device: Device) -> None:
    with device.reopen(bindings=4, max_binding=8192) as small:
        x = small.empty(50, "int32")
        with check.raises(errors.KernelError, "5 tensors"):
            _weighted_sum(x, tuple(small.empty(50, "int32") for _ in range(4)), (), grid=50)
        with check.raises(errors.KernelError, "workgroup"):
            _count_visits(x, grid=1, group=1 << 20)
        with check.raises(errors.LimitExceeded, "binds at most"):
            _hash_rows(small.empty(3, "uint32"), small.empty((3, 3001), "uint32"), grid=3)
