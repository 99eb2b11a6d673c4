"""Feature maps, read between their pixels at places that come from data."""

from typing import Any

import numpy as np
from numpy.random import Generator

from devmem import Device, ops
from devmem.errors import OutOfRange
from devmem_conformance import case, check, selecting
from devmem_conformance.cases._common import sample

_SAMPLINGS = {
    "linear": ("linear", "zeros", False, (2, 21, 5, 7)),
    "nearest": ("nearest", "reflection", False, (2, 3, 5, 1)),
    "cubic": ("cubic", "reflection", True, (1, 2, 2, 7)),
    "volume": ("linear", "border", True, (2, 3, 3, 4, 5)),
}


@case(sampling=_SAMPLINGS, quick="first")
def grid_sample_pads_and_blends(device: Device, rng: Generator, sampling: Any) -> None:
    mode, padding, aligned, shape = sampling
    x, rank = sample(rng, shape), len(shape) - 2
    grid = rng.integers(-255, 256, (len(x), *(2, 5, 9)[-rank:], rank)).astype(np.float32) / 64
    grid[:, 0] /= 4
    tensors = device.tensor(x), device.tensor(grid)
    result = ops.grid_sample(*tensors, mode, padding, align_corners=aligned)
    check.close(result, selecting.grid_sample(x, grid, mode, padding, aligned))


@case(size=[(5, 19), (2, 1, 3)])
def affine_grid_maps_the_pixels(device: Device, rng: Generator, size: tuple[int, ...]) -> None:
    theta, aligned = sample(rng, (2, len(size), len(size) + 1)), len(size) == 3
    axes = [np.linspace(-1, 1, n) * (1 if aligned else (n - 1) / n) for n in size]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size)], -1)
    result = ops.affine_grid(device.tensor(theta), size, align_corners=aligned)
    check.close(result, np.einsum("nij,...j->n...i", theta, points))


@case(mode=["average", "max"], samples=[0, 2], quick="first")
def roi_align_pools_regions(device: Device, rng: Generator, mode: str, samples: int) -> None:
    """Regions may reach outside the image, and may be flipped."""
    x, images = sample(rng, (2, 19, 9, 11)), rng.integers(0, 2, 12)
    first = rng.integers(-40, 90, (12, 2))
    regions = np.hstack([first, first + rng.integers(-9, 90, (12, 2))]).astype(np.float32) / 4 + 0.1
    half_pixel, size = (mode == "max") == bool(samples), (2, 3)
    options: dict[str, Any] = {"samples": samples, "mode": mode, "half_pixel": half_pixel}
    maps, boxes, numbers = map(device.tensor, (x, regions, images))
    result = ops.roi_align(maps, boxes, numbers, size, scale=0.5, **options)
    pairs = zip(x[images], regions / 2, strict=True)
    check.close(result, [selecting.roi_align(*pair, size, **options) for pair in pairs])
    with check.raises(OutOfRange, "It is -1"):
        ops.roi_align(maps, boxes, numbers - 1, size, scale=0.5, **options).numpy()


@case()
def a_bin_outlasts_the_loop_budget(device: Device, rng: Generator) -> None:
    x, region = sample(rng, (1, 2, 300, 260)) + 1, np.array([[-100, -200, 400, 312]], "f4")
    result = ops.roi_align(device.tensor(x), device.tensor(region), device.tensor([0], "int64"))
    check.close(result, [selecting.roi_align(x[0], region[0], (1, 1), 0, "average", True)])
