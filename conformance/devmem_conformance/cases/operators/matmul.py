"""Batched and one-row matrix products."""

from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, ops
from devmem_conformance import case, check
from devmem_conformance.cases._common import sample
from devmem_conformance.cases._products import matrix_product


@case(
    shapes={
        "batches": ((2, 1, 5, 9), (3, 9, 7)),
        "whole panels": ((3, 17, 9), (3, 9, 64)),
        "one row": ((1, 70), (70, 37)),
        "one column": ((3, 5, 70), (70,)),
        "very long": ((300_001,), (300_001,)),
    },
    quick="first",
)
def matmul_broadcasts(device: Device, rng: Generator, shapes: Any) -> None:
    a, b = (sample(rng, shape) for shape in shapes)
    check.dot(device.tensor(a) @ device.tensor(b), *matrix_product(a, b))


@case()
def matmul_of_integers_wraps(device: Device, rng: Generator) -> None:
    a, b = sample(rng, (5, 9), "int32"), sample(rng, (9, 7), "int32")
    check.exact(device.tensor(a) @ b, a @ b)


@case()
def one_row_needs_no_temporary(device: Device, rng: Generator) -> None:
    x, w, bias = (sample(rng, shape, "float16") for shape in [(1, 60), (37, 60), (37,)])
    program = devmem.compile(
        lambda x, w: ops.relu(ops.fully_connected(x, w, bias)), x, w, device=device
    )
    expected, magnitude = matrix_product(x, w.T, bias)
    check.dot(program(x, w), np.maximum(expected, 0), magnitude)
    check.equal(program.memory.pool_bytes, 0, "the pool's size")
