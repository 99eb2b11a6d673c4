"""The schedules that a GPU gets for large inputs. A device of one unit gets them for small ones."""

from typing import Any

from numpy.random import Generator

from devmem import Device, ops
from devmem_conformance import case, check, imaging
from devmem_conformance.cases._common import sample
from devmem_conformance.cases._products import correlation, matrix_product
from devmem_conformance.cases.operators._images import CONSTANT, MIRRORED_OR_REPEATED, images


@case(group_memory={"two stages": 48 << 10, "one stage": 20 << 10})
def products_in_large_tiles(device: Device, rng: Generator, group_memory: int) -> None:
    room = min(group_memory, device.target.group_memory)
    with device.reopen(units=1, emulated=False, group_memory=room) as narrow:
        a, b = sample(rng, (141, 52)), sample(rng, (52, 135))
        check.dot(narrow.tensor(a) @ narrow.tensor(b), *matrix_product(a, b))
        x, w, bias = sample(rng, (2, 6, 9, 11)), sample(rng, (41, 6, 3, 3)), sample(rng, 41)
        result = ops.conv2d(narrow.tensor(x), w, bias, pads=1)
        check.dot(result, *correlation(x, w, bias, pads=(1, 1, 1, 1)))


@case(
    form={
        "words": ([(64, 128), (75, 260), (2100, 4)], 1, MIRRORED_OR_REPEATED),
        "odd": ([(67, 131), (1100, 3)], 3, MIRRORED_OR_REPEATED),
        "constant": ([(131, 259)], 1, CONSTANT[1:]),
    }
)
def filters_in_several_rows(device: Device, rng: Generator, form: Any) -> None:
    sizes, channels, borders = form
    with device.reopen(units=1) as narrow:
        for image, x in images(narrow, rng, sizes, channels):
            for border in borders:
                got = [*ops.sobel(x, **border), ops.gaussian_pyramid(x, 2, **border)[1]]
                halved = imaging.gaussian_pyramid(image, 2, **border)[1]
                expected = [*imaging.gradients(image, 3, **border), halved]
                for name, result, wanted in zip(("gx", "gy", "half"), got, expected, strict=True):
                    check.exact(result, wanted, f"{name} of {image.shape}, {border}")
