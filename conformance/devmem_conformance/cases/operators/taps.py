"""Convolutions over three axes or with displaced taps, overlapping blocks and the rarer pools."""

from typing import Any

import numpy as np
from numpy.random import Generator

from devmem import Device, errors, ops
from devmem_conformance import case, check
from devmem_conformance.cases._common import Array, sample
from devmem_conformance.cases._neural import windows

_GEOMETRY: dict[str, Any] = {
    "strides": (2, 1, 2),
    "pads": (1, 0, 1, 2, 1, 0),
    "dilations": (2, 1, 1),
}


def _places(shape: tuple[int, ...], size: Any, geometry: dict[str, Any]) -> Array:
    """For each tap of each window, the flat index that it reads, or -1."""
    indices = np.arange(np.prod(shape)).reshape(shape)
    return windows(indices, size, **geometry, fill=-1).astype(int)


def _added(terms: Array, places: Array, shape: tuple[int, ...]) -> Array:
    total = np.zeros(np.prod(shape) + 1)
    np.add.at(total, places, terms)
    return total[:-1].reshape(shape)


@case()
def volumes_convolve_in_groups(device: Device, rng: Generator) -> None:
    x, w, bias = sample(rng, (2, 6, 7, 4, 6)), sample(rng, (10, 3, 3, 2, 2)), sample(rng, 10)
    patches = windows(x, w.shape[2:], **_GEOMETRY)
    terms = np.einsum(
        "ngcdhwzyx,gmczyx->ngmdhwczyx",
        patches.reshape(2, 2, 3, *patches.shape[2:]),
        w.reshape(2, 5, *w.shape[1:]),
    ).reshape(2, 10, *patches.shape[2:5], -1)
    result = ops.conv3d(device.tensor(x), w, bias, groups=2, **_GEOMETRY)
    check.dot(result, terms.sum(5) + bias[:, None, None, None], abs(terms).sum(5))


@case()
def volumes_spread_in_groups(device: Device, rng: Generator) -> None:
    shape, w, bias = (2, 6, 7, 4, 6), sample(rng, (10, 3, 3, 2, 1)), sample(rng, 6)
    places = _places(shape, w.shape[2:], _GEOMETRY)
    x = sample(rng, (2, 10, *places.shape[2:5]))
    terms = np.einsum(
        "ngcdhw,gcmzyx->cngmdhwzyx", x.reshape(2, 2, 5, *x.shape[2:]), w.reshape(2, 5, *w.shape[1:])
    ).reshape(5, *places.shape)
    expected, magnitude = (_added(each.sum(0), places, shape) for each in (terms, abs(terms)))
    options: dict[str, Any] = _GEOMETRY | {"groups": 2, "output_padding": (1, 0, 0)}
    result = ops.conv_transpose3d(device.tensor(x), w, bias, **options)
    check.dot(result, expected + bias[:, None, None, None], magnitude)


@case()
def blocks_add_up(device: Device, rng: Generator) -> None:
    shape, geometry = (2, 3, 9, 11), dict[str, Any](strides=(2, 3), pads=(1, 0, 0, 2), dilations=2)
    places = _places(shape, (3, 2), geometry).transpose(0, 1, 4, 5, 2, 3).reshape(2, 18, -1)
    x = sample(rng, places.shape, "int16").astype(np.int32)
    result = ops.col2im(device.tensor(x), shape[2:], (3, 2), **geometry)
    check.exact(result, _added(x, places, shape).astype(np.int32))


@case()
def displaced_taps_are_interpolated(device: Device, rng: Generator) -> None:
    x, w = sample(rng, (2, 10, 5, 6)), sample(rng, (3, 10, 2, 2))
    offsets, mask = 2 * sample(rng, (2, 2, 4, 2, 4, 5)), sample(rng, (2, 2, 4, 4, 5))
    offsets[0, 0, 0, 0, 0, 0] = 1e20
    taps, outputs = np.indices((2, 2)).reshape(2, 4).T[..., None, None], np.indices((4, 5))
    rows, columns = (
        (1 - abs((taps + outputs + offsets)[:, :, :, axis, ..., None] - np.arange(n))).clip(0)
        for axis, n in enumerate((5, 6))
    )
    factors = x.reshape(2, 2, 5, 5, 6), w.reshape(3, 2, 5, 4), mask, rows, columns
    expected, magnitude = (
        np.einsum("ngcyx,mgct,ngthw,ngthwy,ngthwx->nmhw", *each, optimize=True)
        for each in (factors, [*map(abs, factors)])
    )
    moves, scales = offsets.reshape(2, 16, 4, 5), mask.reshape(2, 8, 4, 5)
    with device.reopen(bindings=4) as small:
        result = ops.deform_conv(small.tensor(x), w, moves, None, scales, offset_groups=2).numpy()
    check.dot(result, expected, magnitude)


@case()
def windows_have_norms_and_first_maxima(device: Device, rng: Generator) -> None:
    x = rng.integers(-3, 3, (2, 3, 7, 9)).astype(np.float32)
    geometry: dict[str, Any] = {"strides": (2, 1), "pads": (1, 0, 0, 1), "dilations": (1, 2)}
    expected = (abs(windows(x, 3, **geometry)) ** 3).sum((4, 5)) ** (1 / 3)
    check.close(ops.lp_pool(device.tensor(x), 3, p=3, **geometry), expected)
    x[1, 1, 3, 3] = np.nan
    places = _places(x.shape, 3, geometry).reshape(*expected.shape, 9)
    first = np.append(x, -np.inf)[places].argmax(4, keepdims=True)
    _, indices = ops.max_pool_with_indices(device.tensor(x), 3, **geometry)
    check.exact(indices, np.take_along_axis(places, first, 4)[..., 0])


@case()
def regions_may_be_larger_than_the_loop_budget(device: Device, rng: Generator) -> None:
    x = sample(rng, (2, 3, 300, 260)) - 9
    regions = np.array([[1, 0, 0, 1038, 598], [0, 5, 7, 12, 14], [0, -90, 0, -50, 20]], "f4")
    expected = np.zeros((3, 3, 1, 2), np.float32)
    expected[0, :, 0, 0] = x[1].max((1, 2))
    expected[1, :, 0] = x[0, :, 4:8, 3:7].reshape(3, 4, 2, 2).max((1, 3))
    check.exact(ops.max_roi_pool(device.tensor(x), regions, (1, 2), scale=0.5), expected)
    with check.raises(errors.OutOfRange, "outside the batch"):
        ops.max_roi_pool(device.tensor(x), regions + 1, (1, 2), scale=0.5).numpy()
