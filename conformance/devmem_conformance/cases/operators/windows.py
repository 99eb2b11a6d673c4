"""Pooling, local normalisation, and convolutions that are depthwise, transposed or local."""

from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, ops
from devmem_conformance import case, check
from devmem_conformance.cases import _neural as neural
from devmem_conformance.cases._common import sample
from devmem_conformance.cases._neural import in_layout
from devmem_conformance.cases._products import correlation

_LAYOUTS = ["nhwc", "nchw"]


@case(layout=_LAYOUTS, quick="first")
def max_pool_ignores_padding_and_keeps_nan(device: Device, rng: Generator, layout: str) -> None:
    x = sample(rng, (2, 19, 9, 37)) - 5
    x[0, 3, 4, 5], x[1, 18, 8, 36], x[1, 0, :3, :3] = np.nan, np.inf, -np.inf
    geometry: dict[str, Any] = {"strides": 2, "pads": (1, 1, 0, 2), "dilations": (1, 2)}
    expected = neural.windows(x, 3, **geometry, fill=-np.inf).max((4, 5)).astype(x.dtype)
    check.exact(in_layout(device, layout, lambda x: ops.max_pool(x, 3, **geometry), x), expected)


@case(padded=[False, True])
def average_pool_counts_taps(device: Device, rng: Generator, padded: bool) -> None:
    """`ceil_mode` adds a row of outputs here, whose overhang never counts."""
    x = sample(rng, (1, 5, 8, 21), "float16" if padded else "float32")
    margins = [(0, 0), (0, 0), (1, 1), (1, 1)]
    full = np.pad(x, margins, constant_values=0 if padded else np.nan)
    expected = np.nanmean(neural.windows(full, 3, 2, (0, 0, 1, 0), fill=np.nan), (4, 5))
    options: dict[str, Any] = {
        "strides": 2,
        "pads": 1,
        "ceil_mode": True,
        "count_include_pad": padded,
    }
    layout = "nhwc" if padded else "nchw"
    check.close(in_layout(device, layout, lambda x: ops.average_pool(x, 3, **options), x), expected)


@case()
def wide_windows_of_bytes(device: Device, rng: Generator) -> None:
    x = sample(rng, (2, 3, 70), "int8")
    expected = neural.windows(x, 19, 7, 9, fill=-128).max(3).astype(x.dtype)
    check.exact(ops.max_pool(device.tensor(x), 19, strides=7, pads=9), expected)


@case()
def global_average_pool_of_channels_last(device: Device, rng: Generator) -> None:
    x = sample(rng, (2, 72, 7, 7))
    expected = x.mean((2, 3), np.float64, keepdims=True)
    check.close(in_layout(device, "nhwc", ops.global_average_pool, x), expected)


@case(
    problem={
        "depthwise": ("nhwc", "float32", 21, (21, 1, 3, 3), {"pads": (1, 1, 1, 1)}),
        "planar": ("nchw", "float32", 3, (6, 1, 3, 5), {"pads": (2, 2, 2, 2), "strides": (1, 2)}),
        "halves": ("nhwc", "float16", 8, (16, 1, 2, 3), {"dilations": (2, 2), "strides": (2, 2)}),
        "wide planes": ("nchw", "float32", 2, (2, 1, 2, 21), {"pads": (1, 10, 0, 13)}),
        "wide": ("nchw", "float32", 17, (17, 1, 1, 18), {"pads": (0, 9, 0, 3), "strides": (1, 2)}),
        "fours": ("nhwc", "float32", 5, (20, 4, 3, 3), {"pads": (1, 0, 0, 1)}),
    },
    quick="first",
)
def small_groups_convolve(device: Device, rng: Generator, problem: Any) -> None:
    layout, dtype, groups, shape, geometry = problem
    x = sample(rng, (2, groups * shape[1], 7, 19), dtype)
    w, bias = sample(rng, shape, dtype), sample(rng, shape[:1], dtype)
    x[0, 1, 3, 4] = np.nan  # it must stay in its own group
    expected, magnitude = correlation(x, w, bias, groups=groups, **geometry)
    result = in_layout(
        device, layout, lambda x: ops.relu(ops.conv2d(x, w, bias, groups=groups, **geometry)), x
    )
    check.dot(result, np.maximum(expected, 0), magnitude)


@case()
def transposed_convolution_has_phases_without_taps(device: Device, rng: Generator) -> None:
    x, w, bias = sample(rng, (2, 6, 4, 5)), sample(rng, (6, 5, 3, 2)), sample(rng, (10,))
    geometry: dict[str, Any] = {
        "strides": (2, 2), "pads": (1, 0, 0, 1), "dilations": (1, 2), "output_padding": (1, 0),
    }  # fmt: skip
    expected = neural.conv_transpose2d(x, w, bias, 2, **geometry)
    magnitude = neural.conv_transpose2d(abs(x), abs(w), abs(bias), 2, **geometry)
    check.dot(
        ops.conv_transpose2d(device.tensor(x), w, bias, groups=2, **geometry), expected, magnitude
    )


@case(pads={"cropped": (1, 2, 0, 1), "whole": (0, 0, 0, 0)})
def transposed_convolution_to_few_channels(device: Device, rng: Generator, pads: Any) -> None:
    x, w, bias = sample(rng, (2, 6, 4, 5)), sample(rng, (6, 2, 4, 3)), sample(rng, (2,))
    x[1, 2, 3, 0] = np.nan
    geometry: dict[str, Any] = {"strides": (2, 3), "pads": pads}
    expected = neural.conv_transpose2d(x, w, bias, **geometry)
    magnitude = neural.conv_transpose2d(abs(x), abs(w), abs(bias), **geometry)
    check.dot(ops.conv_transpose2d(device.tensor(x), w, bias, **geometry), expected, magnitude)


@case()
def an_image_of_one_column_convolves(device: Device, rng: Generator) -> None:
    x, geometry = sample(rng, (2, 6, 37, 1)), {"pads": (2, 0, 1, 0), "strides": (2, 1)}
    for groups in (1, 6):
        w, options = sample(rng, (6, 6 // groups, 5, 1)), dict[str, Any](geometry, groups=groups)
        check.dot(ops.conv2d(device.tensor(x), w, **options), *correlation(x, w, **options))


@case()
def locally_connected_has_filters_for_each_position(device: Device, rng: Generator) -> None:
    x, w, bias = sample(rng, (2, 3, 6, 5)), sample(rng, (3, 3, 7, 3, 3, 2)), sample(rng, (3, 3, 7))
    terms = np.einsum("nchwyx,hwmcyx->nmhwcyx", neural.windows(x, (3, 2), 2, 1), w)
    expected = terms.sum((4, 5, 6)) + bias.transpose(2, 0, 1)
    result = ops.locally_connected(device.tensor(x), w, bias, strides=2, pads=1)  # type: ignore[arg-type]
    check.dot(result, expected, abs(terms).sum((4, 5, 6)))


@case(problem={"cross_map": ("cross_map", "nhwc"), "in_map_2d": ("in_map_2d", "nchw")})
def local_response_norm_clips_its_window(device: Device, rng: Generator, problem: Any) -> None:
    mode, layout = problem
    x = sample(rng, (2, 19, 4, 7))
    size = (5, 1, 1) if mode == "cross_map" else (1, 5, 5)
    squares = neural.windows(x[None], size, 1, [n // 2 for n in size * 2]) ** 2
    expected = x / (2 + 0.7 * squares.mean((5, 6, 7))[0]) ** 0.75
    result = in_layout(
        device, layout, lambda x: ops.local_response_norm(x, 5, alpha=0.7, bias=2, mode=mode), x
    )
    check.close(result, expected)


@case()
def windows_over_a_tensor_larger_than_a_binding(device: Device, rng: Generator) -> None:
    x = sample(rng, (1, 150, 90, 8))
    expected = neural.windows(x.transpose(0, 3, 1, 2), 3, 1, 1, fill=-np.inf).max((4, 5))
    with device.reopen(max_binding=1 << 16) as limited:
        result = ops.max_pool(limited.tensor(x), 3, pads=1, layout="nhwc")
        check.exact(result, expected.transpose(0, 2, 3, 1).astype(x.dtype))


@case()
def empty_batches_and_oversized_windows(device: Device) -> None:
    x, w = device.empty((0, 4, 6, 6), "float32"), np.ones((4, 1, 3, 3), np.float32)
    check.equal(ops.max_pool(x, 3).numpy().shape, (0, 4, 4, 4), "the pooled shape")
    check.equal(ops.conv2d(x, w, groups=4).numpy().shape, (0, 4, 4, 4), "the convolved shape")
    with check.raises(devmem.Error, "at most 16,384 taps"):
        ops.max_pool(device.empty((1, 1, 70_000), "float32"), 66_000)
