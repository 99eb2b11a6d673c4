"""Indices that address several axes or say where to write, and selections by masks."""

from typing import Any

import numpy as np
from numpy.random import Generator

from devmem import Device, ops
from devmem.errors import OutOfRange
from devmem_conformance import case, check, selecting
from devmem_conformance.cases._common import sample

_REDUCTIONS = {
    "add": ("add", "float32"),
    "none": ("none", "uint8"),
    "mul": ("mul", "int64"),
    "max": ("max", "bool"),
    "min": ("min", "float32"),
    "halves": ("add", "float16"),
}


@case(kind=_REDUCTIONS, quick="first")
def scatter_takes_duplicates_in_order(device: Device, rng: Generator, kind: Any) -> None:
    reduction, dtype = kind
    x, updates = sample(rng, (4, 3, 21), dtype), sample(rng, (5, 7, 21), dtype)
    indices = rng.integers(-3, 3, (5, 7, 2))
    expected = selecting.scattered(x, (*np.moveaxis(indices, -1, 0),), updates, reduction)
    check.exact(ops.scatter_nd(device.tensor(x), indices, updates, reduction), expected)


@case(dtype=["float32", "int64"])
def a_mean_does_not_overflow(device: Device, dtype: str) -> None:
    top = 2**127 if dtype == "float32" else 2**63 - 1
    x, updates = device.tensor([top, -8, 5], dtype), np.array([top, 1, top, top], dtype)
    expected = np.array([top, -3.5 if dtype == "float32" else -4, 5], dtype)
    check.exact(ops.scatter_elements(x, [0, 1, 0, 0], updates, 0, "mean"), expected)


@case(axis=[0, 2])
def scatter_elements_follows_numpy(device: Device, rng: Generator, axis: int) -> None:
    x, updates = sample(rng, (4, 6, 19)), sample(rng, (3, 5, 18))
    indices = rng.integers(-4, 4, updates.shape, np.int32)
    key = [*np.indices(indices.shape)]
    key[axis] = indices
    expected = selecting.scattered(x, (*key,), updates, "none")
    check.exact(ops.scatter_elements(device.tensor(x), indices, updates, axis), expected)


@case()
def a_sum_for_one_place_outlasts_the_loop_budget(device: Device, rng: Generator) -> None:
    x, updates = sample(rng, 3), sample(rng, 70_001)
    indices = (rng.random(updates.size) < 0.01).astype(np.int32)
    expected = selecting.scattered(x, (indices,), updates, "add")
    check.exact(ops.scatter_elements(device.tensor(x), indices, updates, 0, "add"), expected)


@case()
def scatter_into_a_tensor_larger_than_a_binding(device: Device, rng: Generator) -> None:
    x, updates = sample(rng, (2001, 21)), sample(rng, (35, 21))
    indices = rng.integers(-2001, 2001, (35, 1))
    with device.reopen(max_binding=1 << 16) as limited:
        result = ops.scatter_nd(limited.tensor(x), indices, updates, "add")
        check.exact(result, selecting.scattered(x, (indices[:, 0],), updates, "add"))


@case(quick=True)
def gather_nd_follows_numpy(device: Device, rng: Generator) -> None:
    x, indices = sample(rng, (3, 4, 5, 6)), rng.integers(-3, 3, (3, 7, 2))
    a, b = np.moveaxis(indices, -1, 0)
    check.exact(ops.gather_nd(device.tensor(x), indices), x[a, b])
    check.exact(ops.gather_nd(device.tensor(x), indices, 1), x[np.arange(3)[:, None], a, b])


@case()
def an_index_outside_is_a_fault(device: Device) -> None:
    """Also one that would land inside the tensor, and any index into an empty axis."""
    x, updates = device.tensor(np.zeros((3, 4), np.float32)), np.ones(2, np.float32)
    for index in 4, -5, 2**32:
        indices = np.array([[0, index], [1, 1]])
        with check.raises(OutOfRange, "scatter_nd: an index is outside"):
            ops.scatter_nd(x, indices, updates).numpy()
        with check.raises(OutOfRange, "gather_nd: an index is outside"):
            ops.gather_nd(x, indices).numpy()
    with check.raises(OutOfRange):
        ops.gather_nd(x[:, :0], np.zeros((2, 2), np.int64)).numpy()


@case(dtype=["bool", "float32"], quick="first")
def nonzero_follows_numpy(device: Device, rng: Generator, dtype: str) -> None:
    for shape, share in ((0, 3), 1), ((1, 1), 1), ((7, 9), 0), ((9, 37), 1), ((301, 257), 0.1):
        x = np.where(rng.random(shape) < share, rng.choice([np.nan, -2, 1e-42], shape), -0.0)
        x = x.astype(dtype)
        check.exact(ops.nonzero(device.tensor(x)), np.array(np.nonzero(x), np.int64), f"{shape}")


@case()
def tensors_index_as_in_numpy(device: Device, rng: Generator) -> None:
    x, mask, picks = sample(rng, (4, 5, 6)), rng.random((4, 5)) < 0.5, rng.integers(-4, 4, (2, 3))
    keys: list[Any] = [
        (mask,), (mask & False,), np.s_[1:, mask[0], None], (..., picks), (mask, -1),
        np.s_[picks, ::2, picks[0]], np.s_[:, picks, 2],
    ]  # fmt: skip
    for number, key in enumerate(keys):
        given = tuple(device.tensor(k) if isinstance(k, np.ndarray) else k for k in key)
        check.exact(device.tensor(x)[given], x[key], f"the result for key {number}")
