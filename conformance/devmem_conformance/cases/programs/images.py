"""Image operators in programs: their temporaries are pooled, and large images run in windows."""

from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, Tensor, ops
from devmem_conformance import case, check, imaging
from devmem_conformance.cases._common import Array, poisoned, sample

_CANNY: dict[str, Any] = {"low": 20, "high": 90, "border": "undefined"}


def _pipeline(photo: Tensor) -> list[Tensor]:
    levels = ops.gaussian_pyramid(ops.to_grey(photo), 3)
    enlarged = ops.scale(levels[2], (41, 67), "nearest")
    return [ops.canny(levels[1], **_CANNY), ops.gaussian5x5(enlarged)]


def _pipeline_on_the_host(photo: Array) -> list[Array]:
    grey = (photo @ [9798, 19235, 3735] + (1 << 14) >> 15).astype(np.uint8)
    levels = imaging.gaussian_pyramid(grey, 3)
    enlarged = imaging.scale(levels[2], (41, 67), "nearest")
    return [imaging.canny(levels[1], **_CANNY), imaging.gaussian5x5(enlarged)]


@case(lifetimes=["offset", "blob"])
def no_image_depends_on_what_the_pool_held(device: Device, rng: Generator, lifetimes: str) -> None:
    """That covers `scale`'s tables, and the margins that Canny never writes."""
    manager = devmem.MemoryManager(device, lifetimes)
    photo = sample(rng, (99, 137, 3), "uint8")
    program = devmem.compile(_pipeline, photo, manager=manager)
    for poison in poisoned(manager):
        for got, expected in zip(program(photo), _pipeline_on_the_host(photo), strict=True):
            check.exact(got, expected, f"a result after {poison:#x}")


@case()
def every_inner_level_of_a_pyramid_is_pooled(device: Device, rng: Generator) -> None:
    image = sample(rng, (129, 257), "uint8")
    program = devmem.compile(lambda x: ops.gaussian_pyramid(x, 5)[-1], image, device=device)
    *inner, last = imaging.gaussian_pyramid(image, 5)[1:]
    check.exact(program(image), last)
    memory = program.memory
    check.that(memory.unshared_bytes >= sum(x.nbytes for x in inner), f"not all pooled: {memory}")
    check.equal(memory.constant_bytes, 0, "the persistent bytes")


@case()
def images_beyond_the_largest_binding_run_in_windows(device: Device, rng: Generator) -> None:
    image = sample(rng, (301, 403), "uint8")
    with device.reopen(max_binding=32 << 10) as narrow:
        x = narrow.tensor(image)
        check.exact(ops.gaussian5x5(x), imaging.gaussian5x5(image), "the blurred image")
        check.exact(ops.sobel(x)[1], imaging.gradients(image, 3)[1], "gy")
        check.within(ops.scale(x, (199, 271)), imaging.scale(image, (199, 271)), 0.65, "the scaled")
