"""Sizes that depend on data, branches and loops give what Python gives, from one trace."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
import devmem_shaders as kl
from devmem import Device, Spec, Tensor, ops
from devmem.errors import LimitExceeded, LimitTooSmall, OutOfDeviceMemory, OutOfRange, ShapeError
from devmem_conformance import case, check
from devmem_conformance.cases._common import sample


def _counted(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[[], int]]:
    """The function, and how often it has been traced."""
    calls = iter(range(1 << 30))  # which a program's snapshot cannot put back

    def counting(*inputs: Tensor) -> Any:
        next(calls)
        return function(*inputs)

    return counting, lambda: (1 << 30) - calls.__length_hint__()  # type: ignore[attr-defined]


@case(quick=True)
def any_number_of_selected_rows_takes_one_trace(device: Device, rng: Generator) -> None:
    weights = sample(rng, (6, 5))

    def detect(rows: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, int]:
        kept = rows[scores > 0]
        return ops.relu(kept @ weights), ops.sum(kept, 0), kept.shape[0]

    function, traces = _counted(detect)
    program = devmem.compile(function, Spec((40, 6)), Spec(40), device=device)
    before, rows = traces(), sample(rng, (40, 6))
    for count in (5, 0, 40, 1, 17, 0):
        scores = rng.permutation(np.where(np.arange(40) < count, 1, -1).astype(np.float32))
        features, total, length = program(rows, scores)
        check.close(features, np.maximum(rows[scores > 0] @ weights, 0))
        check.close(total, rows[scores > 0].sum(0))
        check.equal(length, count, "the number of rows")
    check.equal(traces(), before, "the number of traces")


@case()
def a_detector_may_find_nothing(device: Device, rng: Generator) -> None:
    def detect(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        kept = ops.non_max_suppression(boxes[None], scores[None, None], None, 0.5, 0.0)[:, 2]
        return boxes[kept], ops.sort(scores[kept])

    function, traces = _counted(detect)
    program = devmem.compile(function, Spec((20, 4)), Spec(20), device=device)
    apart = (2 * np.arange(20)[:, None] + [0, 0, 1, 1]).astype(np.float32)
    before = traces()
    for count in (0, 20, 1, 0):
        scores = rng.permutation(count - 0.5 - np.arange(20, dtype=np.float32))
        boxes, rising = program(apart, scores)
        check.exact(boxes, apart[np.argsort(-scores)[:count]])
        check.exact(rising, np.sort(scores[scores > 0]))
    check.equal(traces(), before, "the number of traces")


@case()
def many_counts_may_wait_together(device: Device, rng: Generator) -> None:
    def function(x: Tensor) -> Tensor:
        return ops.concat([x[k][x[k] > 0] for k in range(6)])

    program = devmem.compile(function, Spec((6, 9)), device=device)
    for x in (sample(rng, (6, 9)), np.zeros((6, 9), np.float32), sample(rng, (6, 9))):
        check.exact(program(x), x[x > 0])


@case()
def small_tensors_pass_through_several_reads(device: Device, rng: Generator) -> None:
    def function(x: Tensor) -> Any:
        parts = [x + k for k in range(5)]
        kept = ops.concat([part[part > 2] for part in parts])
        kept = kept[kept < 3]
        return kept, ops.stack([part * kept.shape[0] for part in parts[::-1]]), parts[0]

    program = devmem.compile(function, Spec((3, 5)), device=device)
    for x in (sample(rng, (3, 5)), np.full((3, 5), -9, np.float32)):
        parts = np.stack([x + k for k in range(5)])
        kept, scaled, first = program(x)
        check.exact(kept, expected := parts[(parts > 2) & (parts < 3)])
        check.close(scaled, parts[::-1] * len(expected))
        check.exact(first, x)


@case()
def an_operator_waits_for_the_condition_that_guards_it(device: Device) -> None:
    def function(x: Tensor, index: Tensor) -> Tensor:
        return x[index] if ops.item(index) < 10 else x[0]

    x = np.arange(1, 11, dtype=np.float32)
    program = devmem.compile(function, x, Spec((), "int32"), device=device)
    for index in (3, 10, 9, 1000):
        check.exact(program(x, np.array(index, "i4")), np.array(x[index if index < 10 else 0]))


@case()
def python_may_branch_on_a_size_that_is_read(device: Device) -> None:
    def function(x: Tensor, n: Tensor) -> Tensor:
        length = ops.item(n)
        return (x * 2)[:length] if length < 3 else (x + 1).reshape(length, -1)

    program, x = devmem.compile(function, Spec(12), Spec((), "int32"), device=device), np.arange(12)
    for n in (2, 4, 1, 6, 0, 4):
        expected = (x * 2)[:n] if n < 3 else (x + 1).reshape(n, -1)
        check.exact(program(x.astype("f4"), np.array(n, "i4")), expected.astype("f4"))
    with check.raises(ShapeError, "Cannot reshape"):
        program(x.astype("f4"), np.array(5, "i4"))


@case(quick=True)
def a_program_holds_both_branches(device: Device, rng: Generator) -> None:
    def choose(x: Tensor) -> Any:
        doubled = x * 2
        chosen = ops.cond(ops.sum(x) > 0, lambda y: y[:3] + doubled[:3], lambda y: -y, x)
        return chosen + 1

    function, traces = _counted(choose)
    program, x = devmem.compile(function, Spec(8), device=device), abs(sample(rng, 8))
    before = traces()
    for sign in (1, -1, 1):
        for result in (program(sign * x), choose(device.tensor(sign * x))):
            check.close(result, 3 * x[:3] + 1 if sign > 0 else x + 1)
    check.equal(traces(), before, "the number of traces")


@case()
def branches_may_differ_in_rank(device: Device) -> None:
    def function(x: Tensor) -> Any:
        return ops.cond(x[0] > 0, lambda: x.reshape(2, 2), lambda: x * 3)

    program = devmem.compile(function, Spec(4), device=device)
    for first in (1, -1, 1):
        x = np.array([first, 2, 3, 4], np.float32)
        check.exact(program(x), x.reshape(2, 2) if first > 0 else x * 3)


@case(quick=True)
def a_loop_may_grow_its_state_or_make_no_trip(device: Device) -> None:
    def collatz(start: Tensor) -> Tensor:
        def following(path: Tensor) -> Tensor:
            n = path[-1:]
            return ops.concat([path, ops.where(n % 2 == 0, n // 2, 3 * n + 1)])

        return ops.while_loop(lambda path: path[-1] != 1, following, start)[0]

    program = devmem.compile(collatz, Spec(1, "int32"), device=device)
    for start in (6, 1, 7, 2):
        path = [start]
        while path[-1] != 1:
            path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
        check.exact(program(np.array([start], "i4")), np.array(path, "i4"))
    check.exact(collatz(device.tensor(np.array([4], "i4"))), np.array([4, 2, 1], "i4"))


@case()
def a_scan_takes_any_length(device: Device, rng: Generator) -> None:
    def smooth(x: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        return ops.scan(lambda mean, row: ((mean + row) / 2, mean * row), first, x)

    program, first = devmem.compile(smooth, Spec((4, 3)), Spec(3), device=device), sample(rng, 3)
    for length in (4, 9, 0, 1, 16, 37):
        x, mean = sample(rng, (length, 3)), first
        products = np.zeros_like(x)
        for k, row in enumerate(x):
            mean, products[k] = (mean + row) / 2, mean * row
        for last, stacked in (program(x, first), smooth(device.tensor(x), device.tensor(first))):
            check.close(last, mean)
            check.close(stacked, products)


@case()
def a_kernel_writes_once_though_a_run_starts_again(device: Device) -> None:
    @devmem.kernel
    def count(total: kl.Buffer) -> None:
        total[0] = total[0] + 1

    def function(total: Tensor) -> Tensor:
        count(total, grid=1)
        return total * 10 if ops.item(total) % 2 else total + 0

    program, total = devmem.compile(function, Spec(1, "int32"), device=device), np.zeros(1, "i4")
    held = device.tensor(total)
    for calls in range(1, 5):
        check.exact(program(held), total + calls * (10 if calls % 2 else 1))


@case()
def the_memory_limit_counts_what_passes_between_segments(device: Device) -> None:
    def function(x: Tensor) -> Tensor:
        squares = x * x
        return ops.sum(squares[: ops.item(ops.argmax(squares))])

    x = np.arange(4096, dtype=np.float32) / 4096
    program = devmem.compile(function, x, device=device, memory_limit=40_000)
    check.close(program(x), (x * x)[:-1].sum())
    check.that(x.nbytes <= program.memory.pool_bytes <= 40_000, f"{program.memory}")
    with check.raises(LimitTooSmall):
        devmem.compile(function, x, device=device, memory_limit=10_000)(x)


@case()
def an_absurd_size_is_refused_and_the_device_goes_on(device: Device) -> None:
    program = devmem.compile(lambda n: ops.arange(ops.item(n)), Spec((), "int64"), device=device)
    with check.raises(LimitExceeded):
        program(np.array(1 << 40))
    with device.reopen(memory=1 << 20, max_allocation=1 << 20) as small:
        limited = devmem.compile(lambda n: ops.arange(ops.item(n)), Spec((), "int64"), device=small)
        with check.raises(OutOfDeviceMemory):
            limited(np.array(1 << 24))
        check.exact(limited(np.array(3)), np.arange(3))
    with check.raises(OutOfRange, "not from 0 to 4"):
        devmem.compile(lambda n: ops.item(n, most=4), Spec((), "int64"), device=device)(np.array(5))
    check.exact(program(np.array(3)), np.arange(3))
