"""Floating-point convolution, within tolerance D."""

from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, errors, ops
from devmem_conformance import case, check
from devmem_conformance.cases._common import sample
from devmem_conformance.cases._products import correlation

_SAME: dict[str, Any] = {"pads": (1, 1, 1, 1)}


class _Problem(NamedTuple):
    x: tuple[int, ...]
    w: tuple[int, ...]
    options: dict[str, Any]
    dtype: str = "float32"


_PROBLEMS = {
    "odd": _Problem((2, 5, 11, 13), (7, 5, 3, 3), _SAME),
    "stem": _Problem((1, 3, 37, 41), (24, 3, 7, 7), {"strides": (2, 2), "pads": (3, 3, 3, 3)}),
    "lopsided": _Problem(
        (3, 6, 14, 17),
        (19, 6, 2, 3),
        {"strides": (1, 3), "dilations": (3, 2), "pads": (4, 0, 1, 6)},
    ),
    "pointwise": _Problem((2, 67, 9, 7), (131, 67, 1, 1), {}),
    "groups": _Problem((2, 12, 9, 10), (51, 4, 3, 3), {"groups": 3, "strides": (2, 1), **_SAME}),
    "depthwise": _Problem((2, 13, 9, 10), (26, 1, 3, 3), {"groups": 13, **_SAME}),
    "one-pixel": _Problem((1, 301, 3, 3), (5, 301, 3, 3), {}),
    "half": _Problem((2, 5, 11, 13), (3, 5, 3, 3), _SAME, "float16"),
}


@case(quick="first", problem=_PROBLEMS)
def matches_its_definition(device: Device, rng: Generator, problem: _Problem) -> None:
    x, w, bias = (sample(rng, s, problem.dtype) for s in (problem.x, problem.w, problem.w[:1]))
    result = ops.conv2d(device.tensor(x), w, bias, **problem.options)
    check.equal(result.dtype, x.dtype, "the dtype")
    check.dot(result, *correlation(x, w, bias, **problem.options))


@case()
def constant_weights_may_be_transformed(device: Device, rng: Generator) -> None:
    """With this many channels and pixels, a program chooses Winograd's algorithm."""
    x, w, bias = sample(rng, (2, 32, 61, 66)), sample(rng, (35, 32, 3, 3)), sample(rng, 35)
    program = devmem.compile(lambda x: ops.conv2d(x, w, bias, pads=1), x, device=device)
    check.dot(program(x), *correlation(x, w, bias, **_SAME))


@case()
def each_method_works_channels_last(device: Device, rng: Generator) -> None:
    x, w = sample(rng, (2, 8, 10, 9)), sample(rng, (20, 8, 3, 3))
    expected, magnitude = (y.transpose(0, 2, 3, 1) for y in correlation(x, w, pads=(1, 1, 1, 1)))
    nhwc = device.tensor(x.transpose(0, 2, 3, 1))
    for method in ("auto", "gemm", "direct"):
        result = ops.conv2d(nhwc, w, pads=1, method=method, layout="nhwc")
        check.dot(result, expected, magnitude, f"the result of {method}")


@case()
def nan_reaches_only_the_windows_that_hold_it(device: Device, rng: Generator) -> None:
    problem = _PROBLEMS["odd"]
    x, w, bias = sample(rng, problem.x), sample(rng, problem.w), sample(rng, problem.w[0])
    x[0, 0, 0, 0] = x[0, 4, 5, 12] = x[1, 4, 10, 12] = np.nan
    result = ops.conv2d(device.tensor(x), w, bias, pads=1, method="direct")
    check.dot(result, *correlation(x, w, bias, **_SAME))


@case(quick=True)
def what_does_not_fit_is_refused(device: Device, rng: Generator) -> None:
    x = device.empty((1, 4, 5, 5))
    with check.raises(errors.ShapeError, "channels"):
        ops.conv2d(x, sample(rng, (2, 3, 3, 3)))
    with check.raises(errors.ShapeError, "does not fit"):
        ops.conv2d(x, sample(rng, (2, 4, 3, 3)), dilations=3)
    with check.raises(errors.DtypeError):
        ops.conv2d(x, sample(rng, (2, 4, 3, 3), "float16"))
    with check.raises(errors.InvalidArgument, "strides"):
        ops.conv2d(x, sample(rng, (2, 4, 3, 3)), strides=0)
