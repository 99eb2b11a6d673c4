"""Evenly spaced numbers."""

from typing import Any

import numpy as np

from devmem import Device, ops
from devmem.errors import DtypeError, InvalidArgument
from devmem_conformance import case, check


@case()
def arange_counts_as_numpy_does(device: Device) -> None:
    whole: list[Any] = [(0,), (5000,), (7, -90, -4), (3, 1), (-(2**62), 2**62, 2**60 + 1)]
    for numbers in whole:
        check.exact(ops.arange(*numbers, device=device), np.array(range(*numbers), np.int64))
    check.exact(ops.arange(255, 0, -5, "uint8", device=device), np.arange(255, 0, -5, dtype="u1"))
    fractional: list[Any] = [(1, 1.3, 0.1), (2.5, -30, -0.25), (4.0,)]
    for numbers in fractional:
        check.close(ops.arange(*numbers, device=device), np.arange(*numbers))


@case()
def arange_refuses_what_it_cannot_count(device: Device) -> None:
    with check.raises(DtypeError, "299 is not a value of uint8"):
        ops.arange(300, dtype="uint8", device=device)
    with check.raises(InvalidArgument, "step"):
        ops.arange(0, 3, 0, device=device)
