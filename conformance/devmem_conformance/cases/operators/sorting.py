"""Sorting, and what is built on it: the largest few, distinct values and suppression."""

import numpy as np
from numpy.random import Generator

from devmem import Device, ops
from devmem_conformance import case, check, selecting
from devmem_conformance.cases._common import Array, sample


def _with_ties(rng: Generator, shape: tuple[int, ...], dtype: str) -> Array:
    pool = sample(rng, 1 + shape[-1] // 3, dtype)
    if pool.dtype.kind == "f":
        pool = np.append(pool, np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], dtype))
    elif pool.dtype.kind != "b":
        pool = np.append(pool, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))
    return np.asarray(rng.choice(pool, shape))


@case(dtype=["float32", "uint64", "int8"], quick="first")
def top_k_is_stable(device: Device, rng: Generator, dtype: str) -> None:
    """NaN is largest, and both zeros are equal."""
    for length, k in (0, 0), (1, 1), (17, 0), (33, 33), (700, 3), (1500, 100), (1100, 1100):
        x = _with_ties(rng, (3, length), dtype)
        x[2] = np.sort(x[2])  # each element displaces an earlier one
        values, indices = ops.top_k(device.tensor(x), k)
        expected = selecting.order(x, descending=True)[:, :k]
        check.exact(indices, expected, f"the indices of {k} among {length}")
        bits = np.take_along_axis(x, expected, 1).view(np.uint8)
        check.exact(values.numpy().view(np.uint8), bits, f"the bits of {k} among {length}")


@case()
def sort_takes_any_axis(device: Device, rng: Generator) -> None:
    x = _with_ties(rng, (3, 37, 21), "float16")
    check.exact(ops.sort(device.tensor(x), 1), np.sort(x, 1))
    check.exact(ops.argsort(device.tensor(x), 1), selecting.order(x, 1))


@case()
def a_sort_outlasts_the_loop_budget(device: Device, rng: Generator) -> None:
    x = sample(rng, (1, 70_001))
    indices = ops.top_k(device.tensor(x), x.size)[1]
    check.exact(indices, selecting.order(x, descending=True))


@case(axis=[None, 1])
def unique_follows_numpy(device: Device, rng: Generator, axis: int | None) -> None:
    x = rng.integers(-1, 1, (1, 45, 3)) if axis else _with_ties(rng, (3, 45), "float32")
    values, first, inverse, counts = np.unique(x, True, True, True, axis)
    expected = values, first, inverse.ravel(), counts
    for result, wanted in zip(ops.unique(device.tensor(x), axis), expected, strict=True):
        check.exact(result, wanted)
    order = np.argsort(first)
    expected = values.take(order, axis), first[order], np.argsort(order)[expected[2]], counts[order]
    results = ops.unique(device.tensor(x), axis, sorted=False)
    for result, wanted in zip(results, expected, strict=True):
        check.exact(result, wanted, "an unsorted result")


def _boxes(rng: Generator, images: int, count: int, room: int) -> Array:
    """Whole corners make every overlap exact, and some are at the threshold. Some are flipped."""
    first = rng.integers(0, room, (images, count, 2))
    return np.concatenate([first, first + rng.integers(-6, 7, first.shape)], -1, dtype=np.float32)


@case(quick=True)
def suppression_is_greedy(device: Device, rng: Generator) -> None:
    for images, count, limit, least in (2, 90, 99, -9), (2, 90, 7, 0), (2, 90, 7, 9), (1, 0, 3, 0):
        boxes, scores = _boxes(rng, images, count, 9), sample(rng, (images, 3, count)).round(1)
        result = ops.non_max_suppression(device.tensor(boxes), scores, limit, 0.25, least)
        check.exact(result, selecting.kept_boxes(boxes, scores, limit, 0.25, least))


@case()
def suppression_takes_centres_and_tensors(device: Device, rng: Generator) -> None:
    boxes, scores = _boxes(rng, 1, 2600, 90), sample(rng, (1, 2, 2600))
    first, second = boxes[..., :2], boxes[..., 2:]
    centred = device.tensor(np.concatenate([(first + second) / 2, abs(second - first)], -1))
    for limit in 2**40, 1100, -1:
        most, overlap = device.tensor([limit], "int64"), device.tensor(0.125, "float32")
        least = device.tensor([-1.5], "float32")
        result = ops.non_max_suppression(centred, scores, most, overlap, least, centred=True)
        check.exact(result, selecting.kept_boxes(boxes, scores, limit, 0.125, -1.5))
