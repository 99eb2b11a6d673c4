"""In a convolution, an outlier, NaN or infinity reaches only the outputs whose window holds it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, Tensor, ops
from devmem_conformance import case, check
from devmem_conformance.cases import _neural as neural
from devmem_conformance.cases._common import Array, sample
from devmem_conformance.cases._products import correlation

_OUTLIERS = -9999.0, 1e6, -3.4e38, np.inf, np.nan
_DEPTH, _FILTERS = 35, 37
_LARGE_TILES, _SMALL_TILES = (2, _DEPTH, 18, 15), (1, _DEPTH, 11, 12)


def _weights(rng: Generator) -> Array:
    """Small enough for sums of the largest finite inputs to be finite."""
    return sample(rng, (_FILTERS, _DEPTH, 3, 3)) / np.float32(400)


def _spoilt(rng: Generator, shape: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    places: dict[str, Any] = {
        "one channel": np.s_[0, shape[1] // 2, 5, 5],
        "the last element": np.s_[-1, -1, -1, -1],
        "one pixel": np.s_[0, :, 4, 6],
        "a region": np.s_[-1, :, 2:7, :5],
        "a lattice": np.s_[:, :2, ::3, 1::3],
    }
    for name, place in places.items():
        for value in _OUTLIERS:
            x = sample(rng, shape)
            x[place] = value
            yield f"{value} in {name}", x
    for height in (30.0, 1e3, 1e5, 1e30):
        x = sample(rng, shape)
        x[..., 6:] *= height
        yield f"a step of {height}", x
    x = abs(sample(rng, shape)) * np.float32(1e5)
    x[:, shape[1] // 4 :, 5:8, 5:9] = 0
    yield "a hole", x


def _check_3x3(run: Callable[[Array], Tensor], x: Array, w: Array, bias: Array, what: str) -> None:
    with np.errstate(invalid="ignore"):
        expected, magnitude = correlation(x, w, bias, pads=(1, 1, 1, 1))
    check.dot(run(x), expected, magnitude, f"the result for {what}")


@case(
    problem={
        "large tiles": (_LARGE_TILES, None),
        "small tiles": (_SMALL_TILES, None),
        "bands": ((1, _DEPTH, 61, 15), 100_000),
    }
)
def winograd_keeps_the_bound_beside_them(device: Device, rng: Generator, problem: Any) -> None:
    shape, limit = problem
    w, bias = _weights(rng), sample(rng, _FILTERS)
    program = devmem.compile(
        lambda x: ops.conv2d(x, w, bias, pads=1),
        devmem.Spec(shape),
        device=device,
        memory_limit=limit,
    )
    for what, x in _spoilt(rng, shape):
        _check_3x3(program, x, w, bias, what)


@case(dtype=["float32", "float16"], steps=["together", "apart"])
def winograd_keeps_the_bound_with_few_channels(
    device: Device, rng: Generator, dtype: str, steps: str
) -> None:
    """A serial target takes few channels through all steps at once, if it has the bindings."""
    depth, filters = (13, 5) if steps == "together" else (_DEPTH, _FILTERS)
    x, w, bias = (
        sample(rng, s, dtype) for s in ((2, depth, 18, 15), (filters, depth, 3, 3), filters)
    )
    x[0, 5, 5, 5], x[1, :, 17, 14], x[1, 2, 9, 0] = 3000, np.nan, np.inf
    with device.reopen(bindings=device.target.bindings if steps == "together" else 4) as narrow:
        program = devmem.compile(lambda x: ops.conv2d(x, w, bias, pads=1), x, device=narrow)
        _check_3x3(program, x, w, bias, "outliers")


@case()
def winograd_keeps_the_bound_in_a_gpus_schedule(device: Device, rng: Generator) -> None:
    """A workgroup shares each tile there, and it takes this many tiles."""
    x, w, bias = sample(rng, (1, _DEPTH, 126, 127)), _weights(rng), sample(rng, _FILTERS)
    for k, value in enumerate(_OUTLIERS):
        x[0, 8 * k, 20 * k, 31 * k] = x[0, :, 125 - 9 * k, 7 * k] = value
    with device.reopen(emulated=False) as gpu:
        program = devmem.compile(lambda x: ops.conv2d(x, w, bias, pads=1), x, device=gpu)
        _check_3x3(program, x, w, bias, "outliers")


@case(shape={"large tiles": _LARGE_TILES, "small tiles": _SMALL_TILES})
def winograd_keeps_the_bound_with_uneven_weights(
    device: Device, rng: Generator, shape: tuple[int, ...]
) -> None:
    changes: dict[str, tuple[Any, float]] = {
        "an outlier": (np.s_[-1, 3, 1, 2], 1e6),
        "a huge row": (np.s_[2, 0, 1], 1e32),
        "NaN": (np.s_[5, 7, 1, 1], np.nan),
        "infinity": (np.s_[5, 7, 1, 1], np.inf),
        "one row of taps": (np.s_[:, :, 1:], 0),
        "unused channels": (np.s_[9, : _DEPTH // 4], 0),
        "one sign": (np.s_[:], 1),
    }
    bias, inputs = sample(rng, _FILTERS), dict(_spoilt(rng, shape))
    rectified = np.maximum(sample(rng, shape), 0) * np.float32(255)
    for name, (place, value) in changes.items():
        w = sample(rng, (_FILTERS, _DEPTH, 3, 3))
        w[place] = value
        program = devmem.compile(
            lambda x, w=w: ops.conv2d(x, w, bias, pads=1), rectified, device=device
        )
        for x in (rectified, inputs["a hole"], inputs["a step of 30.0"]):
            _check_3x3(program, x, w, bias, f"weights with {name}")


@case()
def winograd_keeps_the_bound_with_pruned_weights(device: Device, rng: Generator) -> None:
    """All of a window's few large inputs may meet zeros."""
    w, bias = sample(rng, (_FILTERS, _DEPTH, 3, 3)), sample(rng, _FILTERS)
    w *= rng.random(w.shape) < 0.5
    shape = 8, _DEPTH, 6, 6
    program = devmem.compile(
        lambda x: ops.conv2d(x, w, bias, pads=1), devmem.Spec(shape), device=device
    )
    for density in np.linspace(0.1, 0.6, 60):
        x = np.zeros(shape, np.float32)  # the pixel lies in every window of its tile
        x[..., 4, 4] = (rng.random(shape[:2]) < density) * 1e6
        _check_3x3(program, x, w, bias, f"a density of {density:.2f}")


@case()
def winograd_works_on_planes_beyond_a_binding(device: Device, rng: Generator) -> None:
    x, w, bias = sample(rng, (1, _DEPTH, 90, 70)), _weights(rng), sample(rng, _FILTERS)
    x[0, 30, 80, 9] = np.inf
    with device.reopen(max_binding=600_000) as narrow:
        program = devmem.compile(lambda x: ops.conv2d(x, w, bias, pads=1), x, device=narrow)
        _check_3x3(program, x, w, bias, "an infinity")


@case()
def a_residual_is_added_once_beside_them(device: Device, rng: Generator) -> None:
    """The result may overwrite the residual, which is also the convolution's input."""
    w = _weights(rng)[:_DEPTH]

    def block(x: Tensor) -> Tensor:
        doubled = ops.transpose(x * 2, (0, 3, 1, 2))
        return ops.relu(ops.conv2d(doubled, w, pads=1) + doubled)

    x = sample(rng, _LARGE_TILES)
    x[0, 1, 5, 5], x[1, :, 9, 3], x[1, 2, 17, 14] = 1e6, -9999, np.nan
    stored = np.moveaxis(x, 1, -1)
    expected, magnitude = correlation(2 * x, w, pads=(1, 1, 1, 1))
    result = devmem.compile(block, stored, device=device)(stored)
    check.dot(result, np.maximum(expected + 2 * x, 0), magnitude + abs(2 * x))


@case(
    problem={
        "padded channels": ((7, 5, 3, 3), {"pads": (2, 1, 0, 3), "dilations": (1, 2)}, 5),
        "groups": ((51, 3, 3, 3), {"groups": 3, "strides": (2, 3), "pads": (1, 1, 1, 1)}, 9),
        "small groups": ((6, 2, 3, 3), {"groups": 3, "pads": (1, 1, 1, 1)}, 6),
        "depthwise": ((10, 1, 3, 5), {"groups": 5, "strides": (1, 2), "pads": (1, 2, 1, 2)}, 5),
    }
)
def other_convolutions_keep_them_apart(device: Device, rng: Generator, problem: Any) -> None:
    shape, options, channels = problem
    w = sample(rng, shape) / np.float32(400)
    for what, x in _spoilt(rng, (2, channels, 11, 12)):
        with np.errstate(invalid="ignore"):
            expected, magnitude = correlation(x, w, **options)
        result = ops.conv2d(device.tensor(x), w, **options)
        check.dot(result, expected, magnitude, f"the result for {what}")


@case()
def a_long_sum_keeps_the_bound_after_one(device: Device, rng: Generator) -> None:
    """Every later term is rounded at the outlier's scale."""
    x, w = sample(rng, (1, 3600, 9, 9)), sample(rng, (48, 3600, 3, 3))
    x[0, 0, ::3, ::3] = rng.uniform(1e5, 1e6, (3, 3))
    check.dot(ops.conv2d(device.tensor(x), w), *correlation(x, w))


@case()
def a_transposed_convolution_keeps_them_apart(device: Device, rng: Generator) -> None:
    w, bias = sample(rng, (6, 5, 3, 2)) / np.float32(400), sample(rng, 10)
    geometry: dict[str, Any] = {"groups": 2, "strides": (2, 3), "pads": (1, 0, 0, 1)}
    for what, x in _spoilt(rng, (2, 6, 11, 12)):
        with np.errstate(invalid="ignore"):
            expected = neural.conv_transpose2d(x, w, bias, **geometry)
            magnitude = neural.conv_transpose2d(abs(x), abs(w), abs(bias), **geometry)
        result = ops.conv_transpose2d(device.tensor(x), w, bias, **geometry)
        check.dot(result, expected, magnitude, f"the result for {what}")


def _weights_with_infinities(rng: Generator, shape: tuple[int, ...]) -> Array:
    w = sample(rng, shape)
    w[0, 0, 0, 0], w[1, -1, -1, -1], w[2, 0, 1, 0] = np.inf, -np.inf, np.nan
    return w


@case(
    problem={
        "few filters": ((2, 8, 5, 7), (5, 8, 3, 3), 1),
        "many filters": ((2, 8, 5, 7), (21, 8, 3, 3), 1),
        "short rows": ((2, 6, 7, 2), (5, 6, 3, 3), 1),
        "depthwise": ((2, 6, 5, 7), (6, 1, 3, 3), 6),
        "Winograd": (_LARGE_TILES, (_FILTERS, _DEPTH, 3, 3), 1),
    }
)
def a_weight_over_padding_adds_nothing(device: Device, rng: Generator, problem: Any) -> None:
    """The reference is the transposed convolution that means the same, which has no padding."""
    shape, filters, groups = problem
    x, w, bias = sample(rng, shape), _weights_with_infinities(rng, filters), sample(rng, filters[0])
    flipped = w[..., ::-1, ::-1] if groups > 1 else w[..., ::-1, ::-1].swapaxes(0, 1)
    geometry: dict[str, Any] = {"groups": groups, "pads": (1, 1, 1, 1)}
    with np.errstate(invalid="ignore"):
        expected = neural.conv_transpose2d(x, flipped, bias, **geometry)
        magnitude = neural.conv_transpose2d(abs(x), abs(flipped), abs(bias), **geometry)

    def both(x: Tensor) -> tuple[Tensor, Tensor]:
        transposed = ops.conv_transpose2d(x, flipped.copy(), bias, **geometry)
        return ops.conv2d(x, w, bias, **geometry), transposed

    with device.reopen(emulated=False) as gpu:
        for each in (device, gpu) if device.target.emulated and filters[0] == 21 else (device,):
            for result in devmem.compile(both, x, device=each)(x):
                check.dot(result, expected, magnitude)
