"""NumPy renderings of the definitions of HOG and of Lucas-Kanade tracking, in f64."""

from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from devmem.ops import HogGeometry
from devmem_conformance import imaging
from devmem_conformance.imaging import Array


def hog_gradient(
    x: Array,
    gamma: bool = True,
    signed: bool = False,
    border: str = "reflect101",
    border_value: int = 0,
) -> tuple[Array, Array]:
    whole = np.atleast_3d(imaging.padded(x.astype(np.float64), 1, 1, border, border_value))
    whole = np.sqrt(whole) if gamma else whole
    gx, gy = whole[1:-1, 2:] - whole[1:-1, :-2], whole[2:, 1:-1] - whole[:-2, 1:-1]
    strongest = (gx * gx + gy * gy).argmax(2, keepdims=True)
    gx, gy = (np.take_along_axis(g, strongest, 2)[..., 0] for g in (gx, gy))
    return np.hypot(gx, gy), np.arctan2(gy, gx) % (np.pi * (1 + signed))


def hog_descriptor(
    x: Array, geometry: HogGeometry, window_stride: tuple[int, int] | None = None, **border: Any
) -> Array:
    """(row of windows, column of windows, value)."""
    g = geometry
    magnitude, angle = hog_gradient(x, g.gamma, g.signed, **border)
    place = angle * g.bins / (np.pi * (1 + g.signed)) - 0.5
    votes = np.zeros((*place.shape, g.bins))
    for k in (np.floor(place), np.floor(place) + 1):
        share = magnitude * (1 - abs(place - k))
        votes += share[..., np.newaxis] * (k[..., np.newaxis] % g.bins == np.arange(g.bins))

    def weights(block: int, cell: int) -> Array:
        p, c = np.ogrid[:block, : block // cell]
        gaussian = np.exp(-((p - block / 2) ** 2) / (2 * (g.sigma or sum(g.block) / 8) ** 2))
        return np.asarray(gaussian * np.maximum(0, 1 - abs((p + 0.5) / cell - 0.5 - c)))

    down, across = g.block_stride
    patches = sliding_window_view(votes, g.block, (0, 1))[::down, ::across]
    cells = np.einsum("rcbyx,yi,xj->rcjib", patches, *map(weights, g.block, g.cell), optimize=True)
    blocks = _normalised(cells.reshape(*cells.shape[:2], -1), g.norm, g.clip)
    counts = np.subtract(g.window, g.block) // g.block_stride + 1
    steps = np.floor_divide(window_stride or g.block_stride, g.block_stride)
    windows = sliding_window_view(blocks, tuple(counts), (0, 1))[:: steps[0], :: steps[1]]
    return np.asarray(windows.transpose(0, 1, 4, 3, 2).reshape(*windows.shape[:2], -1))


def _normalised(v: Array, norm: str, clip: float) -> Array:
    powers = abs(v) if norm == "l1" else v * v
    v = v / (np.sqrt(powers.sum(-1, keepdims=True)) + 0.1 * v.shape[-1])
    if norm == "l2hys":
        v = np.minimum(v, clip)
        v = v / (np.linalg.norm(v, axis=-1, keepdims=True) + 0.001)
    return np.asarray(v)


def in_order(hits: Array) -> Array:
    keys = hits["height"], hits["width"], hits["x"], hits["y"], -hits["score"], hits["model"]
    return np.asarray(hits[np.lexsort(keys)])


def suppressed(hits: Array, min_distance: float) -> Array:
    """`hits` are in order."""
    centres = hits["x"] + hits["width"] / 2 + 1j * (hits["y"] + hits["height"] / 2)
    kept = np.ones(len(hits), bool)
    for k in range(len(hits)):
        if kept[k]:
            far = abs(centres[k + 1 :] - centres[k]) >= min_distance
            kept[k + 1 :] &= far | (hits["model"][k + 1 :] != hits["model"][k])
    return np.asarray(hits[kept])


def optical_flow(
    old: Array,
    new: Array,
    points: Array,
    window: int = 21,
    levels: int = 4,
    iterations: int = 30,
    epsilon: float = 0.01,
    termination: str = "both",
    min_eigenvalue: float = 1e-4,
    initial: Array | None = None,
    **border: Any,
) -> tuple[Array, Array]:
    """For points inside the image."""
    olds, news = (imaging.gaussian_pyramid(x, levels, **border) for x in (old, new))
    levels = 1 + sum(min(x.shape[:2]) > window for x in olds[1:])
    steps = 1000 if termination == "epsilon" else iterations
    shortest = -1 if termination == "iterations" else epsilon
    estimates = np.array(points if initial is None else initial, np.float64) / 2**levels
    status = np.zeros(len(points), np.uint8)
    for level in reversed(range(levels)):
        estimates *= 2
        before, after = (_Sampler(x[level], window, **border) for x in (olds, news))
        gradients = imaging.gradients(olds[level], "scharr", **border)
        slopes = [_Sampler(g, window, "constant") for g in gradients]
        for k, origin in enumerate(points / 2**level):
            g = np.array([slope(origin) for slope in slopes])
            moments = g @ g.T / 2**20
            status[k] = (
                np.linalg.eigvalsh(moments)[0] / window**2 >= min_eigenvalue
                and np.linalg.det(moments) >= 2**-23
                and after.reaches(estimates[k])
            )
            last = np.full(2, np.inf)
            for _ in range(steps if status[k] else 0):
                mismatch = g @ (after(estimates[k]) - before(origin)) * 32 / 2**20
                step = -np.linalg.solve(moments, mismatch)
                is_short = np.linalg.norm(step) <= shortest
                cancels = not is_short and all(abs(step + last) < 0.01)
                estimates[k] += step / 2 if cancels else step
                status[k], last = after.reaches(estimates[k]), step
                if is_short or cancels or not status[k]:
                    break
    return estimates, status


class _Sampler:
    """Gives the window around a point (x, y), interpolated and flattened."""

    def __init__(
        self, x: Array, window: int, border: str = "reflect101", border_value: int = 0
    ) -> None:
        self._window, self._size = window, np.array(x.shape[1::-1])
        self._whole = imaging.padded(x.astype(np.float64), window, window, border, border_value)

    def reaches(self, point: Array) -> bool:
        corner = np.floor(point - self._window // 2)
        return all((corner >= -self._window) & (corner < self._size))

    def __call__(self, point: Array) -> Array:
        n = self._window
        corner, fraction = np.divmod(point - n // 2 + n, 1)
        total = np.zeros(1)
        for offset in product((0, 1), repeat=2):
            x, y = corner.astype(int) + offset
            weight = np.where(offset, fraction, 1 - fraction).prod()
            total = total + weight * self._whole[y : y + n, x : x + n].ravel()
        return total


def waves(rng: Generator, shape: tuple[int, ...], shift: tuple[float, float]) -> list[Array]:
    """Two frames of a smooth texture, which moves by `shift` (x, y) between them."""
    y, x = np.indices(shape[:2])[..., np.newaxis]
    count = 24
    direction, phase = rng.uniform(0, 2 * np.pi, (2, count, 1, 1, (*shape, 1)[2]))
    frequency = np.geomspace(0.04, 0.7, count).reshape(-1, 1, 1, 1)
    frames = []
    for dx, dy in ((0, 0), shift):
        along = (x - dx) * np.cos(direction) + (y - dy) * np.sin(direction)
        frame = 128 + 12 * np.sin(along * frequency + phase).sum(0)
        frames.append(np.rint(frame).clip(0, 255).astype(np.uint8).reshape(shape))
    return frames
