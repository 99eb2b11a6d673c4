"""Reductions, running sums, and the normalisations that are built on them."""

from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, ops
from devmem_conformance import case, check
from devmem_conformance.cases import _neural as neural
from devmem_conformance.cases._common import sample

_LINES = {"along": ((5, 3, 133), 2), "across": ((3, 133, 21), 1)}


@case(layout={**_LINES, "scattered": ((3, 5, 7, 9), (0, 2)), "all": ((7, 19), None)}, quick="first")
def sums_cover_any_axes(device: Device, rng: Generator, layout: Any) -> None:
    shape, axis = layout
    x = sample(rng, shape)
    expected, magnitude = (each.sum(axis, np.float64) for each in (x, abs(x)))
    check.dot(ops.sum(device.tensor(x), axis), expected, magnitude)


@case(layout={"along": ((3_000_001,), 0), "across": ((200_001, 5), 0)})
def long_sums_stay_accurate(device: Device, layout: Any) -> None:
    """Equal terms round the same way each time, which is the worst case."""
    x = np.full(layout[0], 0.1, np.float32)
    check.close(ops.sum(device.tensor(x), layout[1]), x.sum(layout[1], np.float64))


@case()
def halves_are_summed_in_f32(device: Device) -> None:
    x = np.full((3, 40_001), 100, np.float16)
    check.exact(ops.mean(device.tensor(x), 1, keepdims=True), x[:, :1])


@case(layout=_LINES)
def extremes_keep_nan_and_infinities(device: Device, rng: Generator, layout: Any) -> None:
    shape, axis = layout
    x = np.round(sample(rng, shape))  # with ties
    lines = np.moveaxis(x, axis, -1)
    lines[0, 0, [70, 132]], lines[0, 1], lines[1, 1, 5] = np.nan, -np.inf, np.inf
    check.exact(ops.max(device.tensor(x), axis), x.max(axis))
    check.exact(ops.argmax(device.tensor(x), axis), x.argmax(axis))


@case()
def integers_and_booleans_reduce_exactly(device: Device, rng: Generator) -> None:
    x, small = sample(rng, (5, 37), "int64"), sample(rng, (37, 5), "int8")
    check.exact(ops.prod(device.tensor(x | 1), 1), (x | 1).prod(1))
    check.exact(
        ops.argmin(device.tensor(small // 32), 0, last=True), 36 - (small // 32)[::-1].argmin(0)
    )
    check.exact(ops.all(device.tensor(small > -120), 0), (small > -120).all(0))


@case()
def empty_reductions_give_the_neutral_element(device: Device) -> None:
    x = device.tensor(np.zeros((3, 0), np.float32))
    check.exact(ops.sum(x, 1), np.zeros(3, np.float32))
    check.exact(ops.min(x, 1), np.full(3, np.inf, np.float32))
    check.exact(ops.sum(x, 0), np.zeros(0, np.float32))
    check.exact(ops.softmax(x), np.zeros((3, 0), np.float32))
    check.exact(ops.cumsum(x, 1), np.zeros((3, 0), np.float32))
    with check.raises(devmem.Error, "is empty"):
        ops.argmax(x, 1)


@case(layout={"along": ((3, 70_001), 1), "across": ((1101, 7), 0)})
def running_sums_cross_spans(device: Device, rng: Generator, layout: Any) -> None:
    shape, axis = layout
    x = sample(rng, shape, "int32")
    check.exact(ops.cumsum(device.tensor(x), axis), x.cumsum(axis, np.int32))


@case()
def running_sums_go_backwards(device: Device, rng: Generator) -> None:
    x = sample(rng, (3, 13))
    expected = x[:, ::-1].cumsum(1, np.float64)[:, ::-1] - x
    check.close(ops.cumsum(device.tensor(x), -1, exclusive=True, reverse=True), expected)


@case(layout={**_LINES, "long": ((3, 1, 300_001), 2)}, quick="first")
def softmax_survives_extreme_values(device: Device, rng: Generator, layout: Any) -> None:
    shape, axis = layout
    x = sample(rng, shape) * 3
    lines = np.moveaxis(x, axis, -1)
    lines[0, 0] += 1e4
    lines[1, 0, ::2], lines[2, -1, 7] = -np.inf, np.nan
    expected = np.exp(neural.log_softmax(x, axis, 0.75))
    check.within(ops.softmax(device.tensor(x), axis, 0.75), expected, 1e-5 * expected)


@case()
def log_softmax_of_halves(device: Device, rng: Generator) -> None:
    x = sample(rng, (7, 50), "float16") * 20
    check.close(ops.log_softmax(device.tensor(x)), neural.log_softmax(x, -1))


@case(layout={"rows": ((3, 5, 96), -1), "scattered": ((6, 3, 8), (0, 2))})
def layer_norm_centres_before_squaring(device: Device, rng: Generator, layout: Any) -> None:
    shape, axis = layout
    x, scale, bias = sample(rng, shape) + 10, sample(rng, shape[-1:]), sample(rng, shape[-1:])
    expected = neural.layer_norm(x, axis) * scale + bias
    with device.reopen(bindings=4) as limited:
        check.close(ops.layer_norm(limited.tensor(x), scale, bias, axis=axis), expected)


@case()
def l2_normalize_maps_zero_to_zero(device: Device, rng: Generator) -> None:
    x = sample(rng, (5, 33))
    x[2] = 0
    squares = np.square(x, dtype=np.float64).sum(1, keepdims=True)
    check.close(ops.l2_normalize(device.tensor(x)), x / np.sqrt(np.where(squares, squares, 1)))
    check.close(ops.l2_normalize(device.tensor(x), 1, 33.0), x / np.sqrt(np.maximum(squares, 33)))


@case()
def lines_longer_than_a_binding(device: Device, rng: Generator) -> None:
    x = sample(rng, (3, 1, 300_001))
    with device.reopen(max_binding=1 << 20) as limited:
        expected = np.exp(neural.log_softmax(x, 2))
        check.within(ops.softmax(limited.tensor(x)), expected, 1e-5 * expected)


@case(shape=[(40, 2001), (3, 30_001)])
def columns_that_span_several_bindings(device: Device, rng: Generator, shape: Any) -> None:
    """In the second shape, a binding does not even hold two elements of a column."""
    x = sample(rng, shape, "int32")
    with device.reopen(max_binding=1 << 16) as limited:
        check.exact(ops.sum(limited.tensor(x), 0), x.sum(0, np.int32))
        check.exact(ops.cumsum(limited.tensor(x), 0), x.cumsum(0, np.int32))
