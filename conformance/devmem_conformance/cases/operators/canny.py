"""Canny's edges are exact, however long the chain that connects them."""

from typing import Any

import numpy as np
from numpy.random import Generator

from devmem import Device, ops
from devmem_conformance import case, check, imaging
from devmem_conformance.cases._common import sample
from devmem_conformance.cases.operators._images import IN_WORDS, ODD, images


@case(
    quick="first",
    form={
        "3,l1": (ODD + IN_WORDS, 1, (300, 1000), {}),
        "3,l2,colour": (ODD, 3, (300.5, 800.5), {"norm": "l2", "border": "reflect101"}),
        "5,constant": (ODD, 1, (2000, 9000), {"aperture": 5, "border": "constant"}),
        "7,undefined": (ODD, 1, (2e4, 7e4), {"aperture": 7, "norm": "l2", "border": "undefined"}),
    },
)
def on_noise(device: Device, rng: Generator, form: Any) -> None:
    sizes, channels, thresholds, options = form
    for image, x in images(device, rng, sizes, channels):
        expected = imaging.canny(image, *thresholds, **options)
        check.exact(ops.canny(x, *thresholds, **options), expected, f"the edges of {image.shape}")


@case(quick="first", size=[(301, 403), (1501, 31), (31, 5001)])
def one_strong_spot_lights_a_spiral(device: Device, size: tuple[int, int]) -> None:
    image = imaging.spiral(*size)
    expected = imaging.canny(image, 20, 200)
    check.that(expected.mean() > 255 / 6, "the spiral's outline is not one chain")
    check.exact(ops.canny(device.tensor(image), 20, 200), expected)
    faint = device.tensor(imaging.spiral(*size, seeded=False))
    check.exact(ops.canny(faint, 20, 200), np.zeros_like(image), "the result without the spot")


@case()
def tangled_components_come_out_alike_on_every_run(device: Device, rng: Generator) -> None:
    """Few seeds in a web that barely holds together: one link lost to a race shows."""
    image = sample(rng, (400, 601), "uint8")
    expected, x = imaging.canny(image, 0, 1250), device.tensor(image)
    for run in range(10):
        check.exact(ops.canny(x, 0, 1250), expected, f"the edges of run {run}")
