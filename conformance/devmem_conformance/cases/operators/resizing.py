"""`scale`, and the conversions of a photo to grey and to a network's input."""

from typing import Any

import numpy as np
from numpy.random import Generator

from devmem import Device, ops
from devmem_conformance import case, check, imaging
from devmem_conformance.cases._common import sample
from devmem_conformance.cases.operators._images import IN_WORDS, ODD, images

_Sizes = list[tuple[tuple[int, ...], tuple[int, int]]]
_SHRINK: _Sizes = [
    ((37, 67), (25, 45)),
    ((37, 67, 3), (25, 45)),
    ((41, 301), (9, 47)),
    ((3, 9001), (2, 6001)),
]
_GROW: _Sizes = [((19, 23), (50, 71)), ((19, 23, 3), (11, 71)), ((3, 17), (5, 8501))]
_TINY: _Sizes = [((1, 1), (3, 5)), ((2, 3, 3), (7, 7)), ((5, 3), (1, 1))]


def _compare(device: Device, rng: Generator, sizes: _Sizes, dtype: str, **options: Any) -> None:
    for shape, size in sizes:
        image = sample(rng, shape, dtype)
        result = ops.scale(device.tensor(image), size, **options)
        check.equal(result.dtype, image.dtype, "the dtype")
        # Half a unit is the rounding. The rest allows for weights in fixed point.
        tolerance = 1e-5 if dtype == "float32" else 0.65
        tolerance = 0 if options.get("interpolation") == "nearest" else tolerance
        expected = imaging.scale(image, size, **options)
        check.within(result, expected, tolerance, f"{shape} scaled to {size} with {options}")


@case(quick=True)
def bilinear(device: Device, rng: Generator) -> None:
    _compare(
        device,
        rng,
        [*_SHRINK, *_GROW, *_TINY, ((30, 60), (20, 40)), ((5, 9001, 3), (2, 224))],
        "uint8",
    )


@case()
def bilinear_borders_and_sampling(device: Device, rng: Generator) -> None:
    for sampling in ("center", "top_left"):
        for border, value in (("reflect101", 0), ("constant", 0), ("constant", 200)):
            options = {"sampling": sampling, "border": border, "border_value": value}
            _compare(device, rng, _GROW[:2], "uint8", **options)


@case()
def nearest(device: Device, rng: Generator) -> None:
    for sampling in ("center", "top_left"):
        sizes = _SHRINK + _GROW + _TINY
        _compare(device, rng, sizes, "uint8", interpolation="nearest", sampling=sampling)


@case()
def area(device: Device, rng: Generator) -> None:
    _compare(device, rng, [*_SHRINK, *_GROW, ((38, 70), (19, 35))], "uint8", interpolation="area")


@case(dtype=["uint8", "float32"])
def area_of_very_many_pixels(device: Device, rng: Generator, dtype: str) -> None:
    """More terms in one mean than some devices let one invocation loop over."""
    _compare(device, rng, [((301, 701), (1, 2)), ((701, 301), (2, 1))], dtype, interpolation="area")


@case(dtype=["int16", "float32"])
def other_dtypes(device: Device, rng: Generator, dtype: str) -> None:
    _compare(device, rng, _GROW[:2], dtype, border="constant", border_value=-7)
    _compare(device, rng, _SHRINK[2:3], dtype, interpolation="area")
    _compare(device, rng, _SHRINK[:1], dtype, interpolation="nearest")
    _compare(device, rng, [((38, 70, 3), (19, 35)), ((5, 901, 3), (3, 37))], dtype)


@case(form=[(3, "rgb"), (4, "bgr")])
def to_grey(device: Device, rng: Generator, form: tuple[int, str]) -> None:
    channels, order = form
    weights = np.array([9798, 19235, 3735])[:: 1 if order == "rgb" else -1]
    for image, x in images(device, rng, ODD + IN_WORDS, channels):
        expected = (image[..., :3] @ weights + (1 << 14) >> 15).astype(np.uint8)
        check.exact(ops.to_grey(x, order=order), expected, f"the result for {image.shape}")


@case()
def network_input(device: Device, rng: Generator) -> None:
    photo = sample(rng, (60, 91, 3), "uint8")
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
    for pixels, size, options in (
        (photo, None, {}),
        (photo[..., ::-1], None, {"order": "bgr"}),
        (photo[15:45, 30:60], (30, 30), {"crop": 0.5}),
        (imaging.scale(photo[:, 15:75], (21, 21), "area"), (21, 21), {}),
    ):
        arguments: dict[str, Any] = {"mean": mean, "std": std, **options}
        result = ops.network_input(device.tensor(photo), size, **arguments)
        expected = ((pixels / 255 - mean) / std).transpose(2, 0, 1)[np.newaxis]
        rounding = 0 if pixels.dtype == np.uint8 else 0.65 / 255 / min(std)
        check.within(result, expected, 1e-5 + rounding, f"the result with {size} and {options}")
