"""Pyramidal Lucas-Kanade."""

from typing import Any

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, ops
from devmem_conformance import case, check, features, imaging
from devmem_conformance.cases._common import Array, poisoned

_SHIFT = 3.3, -1.6
_PIXELS = 0.02
"""A step near `epsilon` may or may not be the last."""


def _points(rng: Generator, shape: tuple[int, ...], count: int = 12) -> Array:
    """Some anywhere, and the four corners."""
    right, bottom = shape[1] - 1, shape[0] - 1
    corners = [(0, 0), (right, 0), (0, bottom), (right, bottom)]
    return np.vstack([rng.uniform(0, (right, bottom), (count, 2)), corners]).astype(np.float32)


def _compare(device: Device, frames: list[Array], points: Array, **options: Any) -> Array:
    places, status = ops.optical_flow(*map(device.tensor, (*frames, points)), **options)
    expected, found = features.optical_flow(frames[0], frames[1], points, **options)
    what = f"for {frames[0].shape} and {list(options)}"
    check.exact(status, found, f"the status {what}")
    check.within(places.numpy()[found == 1], expected[found == 1], _PIXELS, f"the points {what}")
    return found


@case()
def tracks_match_their_definition(device: Device, rng: Generator) -> None:
    frames = features.waves(rng, (97, 131), _SHIFT)
    points = _points(rng, frames[0].shape)
    for options in (
        {},
        {"border": "replicate", "levels": 2},
        {"iterations": 1},
        {"iterations": 2, "epsilon": 5, "termination": "iterations", "levels": 1},
        {"iterations": 1, "epsilon": 0.005, "termination": "epsilon"},
        {"epsilon": 5},
        {"initial": points + np.array(_SHIFT, np.float32), "levels": 1, "iterations": 1},
    ):
        check.that(_compare(device, frames, points, **options).sum() >= 12, "points were lost")
    found = _compare(device, frames, points, min_eigenvalue=0.03)
    check.that(0 < found.sum() < len(points), "min_eigenvalue should reject some of the points")
    for shape in ((1, 1), (5, 9), (23, 17)):
        _compare(device, features.waves(rng, shape, (0.3, 0.2)), _points(rng, shape, 2))


@case()
def colour_frames_are_tracked_in_all_channels(device: Device, rng: Generator) -> None:
    frames = features.waves(rng, (45, 67, 3), (1.2, 0.7))
    options = {"window": 7, "levels": 2, "border": "constant", "border_value": 120}
    found = _compare(device, frames, _points(rng, frames[0].shape), **options)
    check.that(found.sum() >= 12, "points were lost")


@case(
    variant={
        "grey": ((), {"window": 21, "levels": 1}),
        "colour": ((3,), {"window": 7, "levels": 2, "border": "constant", "border_value": 120}),
    }
)
def small_frames_are_tracked(device: Device, rng: Generator, variant: Any) -> None:
    """Small enough for an interpreter of kernels. The points lie inside, at corners and outside."""
    channels, options = variant
    frames = features.waves(rng, (17, 19, *channels), (0.6, -0.4))
    points = np.array([(9, 8), (0, 0), (18, 16), (-99, 8)], np.float32)
    found = _compare(device, frames, points, iterations=3, **options)
    check.equal(found[[0, -1]].tolist(), [1, 0], "the first and the last status")


@case()
def hopeless_points_get_status_0(device: Device, rng: Generator) -> None:
    old, new = map(device.tensor, features.waves(rng, (97, 131), _SHIFT))
    good = np.array([[60, 50]], np.float32)
    wild = [(np.nan, 50), (60, np.nan), (np.inf, 50), (60, -np.inf), (3e38, 3e38), (-1e9, 50)]
    outside = [(-0.5, 50), (131, 50), (60, -1), (60, 97)]
    points = np.vstack([good, wild, outside], dtype=np.float32)
    places, status = ops.optical_flow(old, new, device.tensor(points))
    check.exact(status, np.array([1] + [0] * 10, np.uint8), "the status")
    check.within(places.numpy()[:1], good + _SHIFT, 0.1, "the good point")
    starts = device.tensor(good.repeat(7, 0))
    _, status = ops.optical_flow(old, new, starts, initial=device.tensor(points[:7]))
    check.exact(status, np.array([1] + [0] * 6, np.uint8), "the status after wild guesses")
    flat = device.tensor(np.full(old.shape, 9, np.uint8))
    check.exact(ops.optical_flow(flat, flat, starts)[1], np.zeros(7, np.uint8), "a flat status")
    none = ops.optical_flow(old, new, device.tensor(good[:0]))
    check.equal([x.shape for x in none], [(0, 2), (0,)], "the shapes for no points")


@case()
def every_level_and_its_gradients_are_pooled(device: Device, rng: Generator) -> None:
    old, new = features.waves(rng, (181, 203), _SHIFT)
    points = _points(rng, old.shape)
    program = devmem.compile(ops.optical_flow, old, new, points, device=device)
    pixels = [level.size for level in imaging.gaussian_pyramid(old, 4)]
    memory, needed = program.memory, 2 * sum(pixels[1:]) + 4 * sum(pixels)
    check.that(memory.unshared_bytes >= needed, f"not all are pooled: {memory}")
    check.that(memory.pool_bytes < needed, f"the levels share no memory: {memory}")
    check.equal(memory.constant_bytes, 0, "the persistent bytes")
    expected = [x.numpy() for x in ops.optical_flow(*map(device.tensor, (old, new, points)))]
    for poison in poisoned(program.manager):
        for got, wanted in zip(program(old, new, points), expected, strict=True):
            check.exact(got, wanted, f"a result after {poison:#x}")
