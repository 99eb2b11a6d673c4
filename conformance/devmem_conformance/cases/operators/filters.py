"""Linear filters give exactly the defined integers, at every size and border."""

from typing import Any

import numpy as np
from numpy.random import Generator

from devmem import Device, ops
from devmem_conformance import case, check, imaging
from devmem_conformance.cases._common import sample
from devmem_conformance.cases.operators._images import (
    CONSTANT,
    IN_WORDS,
    MIRRORED_OR_REPEATED,
    ODD,
    images,
)

_FORMS = {
    "grey": (ODD + IN_WORDS, 1, MIRRORED_OR_REPEATED),
    "colour": (ODD + IN_WORDS, 3, MIRRORED_OR_REPEATED),
    "constant": (ODD, 2, CONSTANT),
}
_FIXED = np.random.default_rng(6)  # each matrix costs a build, so they are the same for all seeds


@case(quick="first", form=_FORMS)
def gaussian5x5(device: Device, rng: Generator, form: Any) -> None:
    sizes, channels, borders = form
    for image, x in images(device, rng, sizes, channels):
        for border in borders:
            expected = imaging.gaussian5x5(image, **border)
            check.exact(ops.gaussian5x5(x, **border), expected, f"{image.shape}, {border}")


@case(
    form={
        "grey": (1, {}),
        "colour": (3, {"border": "replicate"}),
        "truncated": (1, {"rounding": "truncate", **CONSTANT[1]}),
    }
)
def gaussian_pyramid(device: Device, rng: Generator, form: Any) -> None:
    channels, options = form
    for image, x in images(device, rng, [(1, 1), (2, 9), (33, 65), (5, 8257)], channels):
        levels = ops.gaussian_pyramid(x, 4, **options)
        for got, level in zip(levels, imaging.gaussian_pyramid(image, 4, **options), strict=True):
            check.exact(got, level, f"the level {level.shape} of {image.shape}")


@case(
    quick="first",
    form={
        "3": (3, ODD + IN_WORDS, 1, MIRRORED_OR_REPEATED),
        "5,constant": (5, ODD, 1, CONSTANT),
        "7,colour": (7, ODD, 3, MIRRORED_OR_REPEATED),
        "scharr": ("scharr", ODD, 1, MIRRORED_OR_REPEATED),
    },
)
def derivatives(device: Device, rng: Generator, form: Any) -> None:
    size, sizes, channels, borders = form
    for image, x in images(device, rng, sizes, channels):
        for border in borders:
            pair = ops.scharr(x, **border) if size == "scharr" else ops.sobel(x, size, **border)
            expected = imaging.gradients(image, size, **border)
            for axis, got, wanted in zip("xy", pair, expected, strict=True):
                check.exact(got, wanted, f"g{axis} of {image.shape}, {border}")


@case()
def one_derivative_alone(device: Device, rng: Generator) -> None:
    image = sample(rng, (21, 43), "uint8")
    for axis, expected in zip("xy", imaging.gradients(image, 3), strict=True):
        check.exact(ops.sobel(device.tensor(image), axes=axis), expected, f"g{axis}")


@case(
    form={
        "halves to even": (np.array([[1, 0, 1], [0, 2, 0], [1, 0, 1]]), 1, {}),
        "separable 3x9": (np.outer([-2, 5, 1], _FIXED.integers(-9, 30, 9)), 3, CONSTANT[1]),
        "truncated 7x3": (
            _FIXED.integers(-6, 7, (7, 3)),
            1,
            {"scale": 8, "rounding": "truncate", "dtype": "int16"},
        ),
        "whole range 9x9": (
            sample(_FIXED, (9, 9), "int16"),
            1,
            {"scale": 998, "dtype": "int16", "border": "replicate"},
        ),
        "sum of zero 5x5": (np.pad([[25]], 2) - 1, 4, {}),
    }
)
def convolve(device: Device, rng: Generator, form: Any) -> None:
    kernel, channels, options = form
    for image, x in images(device, rng, ODD if channels < 4 else ODD[2:3] + ODD[4:], channels):
        expected = imaging.convolve(image, kernel, **options)
        check.exact(ops.convolve(x, kernel, **options), expected, f"the result for {image.shape}")


@case()
def an_undefined_border_leaves_the_valid_rectangle_exact(device: Device, rng: Generator) -> None:
    image = sample(rng, (23, 41), "uint8")
    valid = ops.valid_rectangle(ops.gaussian5x5, image.shape)
    check.equal(valid, (slice(2, 21), slice(2, 39)), "the valid rectangle")
    result = ops.gaussian5x5(device.tensor(image), border="undefined").numpy()
    check.exact(result[valid], imaging.gaussian5x5(image, border="constant")[valid])


@case()
def an_image_may_start_at_any_byte(device: Device, rng: Generator) -> None:
    image = sample(rng, (12, 40), "uint8")
    region = device.allocate(image.nbytes + 3).subregion(3, image.nbytes)
    region.write(image)
    check.exact(ops.gaussian5x5(region.view(image.shape, "uint8")), imaging.gaussian5x5(image))
