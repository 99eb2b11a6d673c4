"""Einstein's summation, determinants, running products and bits."""

from typing import Any

import numpy as np
from numpy.random import Generator

from devmem import Device, ops
from devmem_conformance import case, check
from devmem_conformance.cases._common import sample


@case(
    problem={
        "attention": ("...qhd,...khd->...hqk", (2, 5, 3, 4), (1, 6, 3, 4)),
        "diagonal, sum and chain": ("iijs,jK,Kl", (3, 3, 4, 2), (4, 5), (5, 2)),
    }
)
def einsum_is_numpys(device: Device, rng: Generator, problem: Any) -> None:
    equation, *shapes = problem
    operands = [sample(rng, shape) for shape in shapes]
    expected = np.einsum(equation, *operands, dtype=float)
    result = ops.einsum(equation, device.tensor(operands[0]), *operands[1:])
    check.dot(result, expected, np.einsum(equation, *map(abs, operands)))


@case()
def determinants_exchange_rows(device: Device, rng: Generator) -> None:
    x = np.eye(6, dtype="f4")[rng.permutation(6)] + sample(rng, (2, 3, 6, 6)) / 8
    x[0, 0], x[0, 1, :, 2], x[0, 2, 4, 4] = np.eye(6)[::-1], 0, np.nan
    with np.errstate(invalid="ignore"):
        check.close(ops.det(device.tensor(x)), np.linalg.det(x.astype(float)))


@case()
def running_products_wrap(device: Device, rng: Generator) -> None:
    x = sample(rng, (2, 9000), "int32") | 1
    check.exact(ops.cumprod(device.tensor(x), 1), np.cumprod(x, 1, np.int32))


@case()
def bits_of_halves_are_kept(device: Device) -> None:
    bits = np.arange(1 << 16, dtype=np.uint16)
    halves = ops.bitcast(device.tensor(bits), "float16")
    check.exact(ops.bitcast(halves, "int16"), bits.view(np.int16))
    check.exact(halves, bits.view(np.float16))
