"""Lanes that are chosen at run time."""

import numpy as np
from numpy.random import Generator

import devmem
import devmem_shaders as kl
from devmem import Device
from devmem_conformance import case, check
from devmem_conformance.cases._common import sample


@devmem.kernel
def _permute(out: kl.Buffer, x: kl.Buffer, numbers: kl.Buffer, lanes: int, picks: int) -> None:
    i = kl.index()
    out[i, 0] = kl.permute(x.load((i, 0), lanes), numbers.load((i, 0), picks))


@case(form=[("float32", 16, 16), ("uint8", 8, 4), ("int64", 2, 1)])
def lane_numbers_wrap_around(device: Device, rng: Generator, form: tuple[str, int, int]) -> None:
    dtype, lanes, picks = form
    x, numbers = sample(rng, (50, lanes), dtype), sample(rng, (50, picks), "int32")
    out = device.empty(numbers.shape, dtype)
    _permute(out, device.tensor(x), device.tensor(numbers), lanes, picks, grid=50)
    check.exact(out, np.take_along_axis(x, numbers % lanes, 1))
