"""NumPy references for scattering, suppression and sampling. They favour plainness over speed."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def order(x: Array, axis: int = -1, *, descending: bool = False) -> Array:
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, stable=True).astype(np.int64)


def scattered(x: Array, key: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    """The updates take effect one after the other."""
    out = x.astype(np.float32 if x.dtype == np.float16 else x.dtype).flatten()
    places = np.arange(x.size).reshape(x.shape)[key].ravel()
    if reduction == "none":
        for place, update in zip(places, updates.ravel(), strict=True):
            out[place] = update
    else:
        _COMBINE[reduction].at(out, places, updates.ravel())
    return out.reshape(x.shape).astype(x.dtype)


def kept_boxes(
    corners: Array, scores: Array, limit: int, overlap: float, least: float = -math.inf
) -> Array:
    low = np.minimum(corners[..., :2], corners[..., 2:])
    high = np.maximum(corners[..., :2], corners[..., 2:])
    areas, rows = (high - low).prod(-1), []
    for image, kind in np.ndindex(scores.shape[:2]):
        left, kept = order(scores[image, kind], descending=True), 0
        left = left[scores[image, kind, left] > least]
        while left.size and kept < limit:
            best, left, kept = left[0], left[1:], kept + 1
            rows.append((image, kind, best))
            near = np.maximum(low[image, best], low[image, left])
            far = np.minimum(high[image, best], high[image, left])
            common = (far - near).clip(0).prod(-1)
            union = areas[image, best] + areas[image, left] - common
            left = left[~(common > overlap * union.astype(float))]
    return np.array(rows, np.int64).reshape(-1, 3)


def _kernel(distance: Array, mode: str) -> Array:
    d = abs(distance)
    if mode == "linear":
        return np.asarray(1 - d)
    return np.where(d <= 1, 1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * (d**3 - 5 * d**2 + 8 * d - 4))


def grid_sample(x: Array, grid: Array, mode: str, padding: str, align_corners: bool) -> Array:
    """Pads the map far enough for coordinates from -4 to 4."""
    space, margin = x.shape[2:], 2 * max(x.shape[2:]) + 3
    mirror = "reflect" if align_corners else "symmetric"
    how: Any = {"zeros": "constant", "border": "edge", "reflection": mirror}[padding]
    wide = np.pad(x.astype(float), [(0, 0)] * 2 + [(margin, margin)] * len(space), how)
    sizes, unit = np.array(space), (grid[..., ::-1].astype(float) + 1) / 2
    at = unit * (sizes - 1) if align_corners else unit * sizes - 0.5
    image = np.arange(len(x)).reshape(-1, *[1] * len(space))
    offsets = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]
    total = 0.0
    for offset in itertools.product(offsets, repeat=len(space)):
        pixel = (np.rint(at) if mode == "nearest" else np.floor(at)).astype(int) + offset
        weight = 1 if mode == "nearest" else _kernel(at - pixel, mode).prod(-1, keepdims=True)
        total += weight * np.moveaxis(wide, 1, -1)[image, *np.moveaxis(pixel + margin, -1, 0)]
    return np.moveaxis(np.asarray(total), -1, 1)


def _bin_taps(low: float, size: float, samples: int, extent: int) -> tuple[Array, Array]:
    """For each sample along an axis of a bin, two pixels and their weights."""
    count = samples or max(math.ceil(size), 0)
    at = low + (np.arange(count) + 0.5) * size / max(count, 1)
    inside, at = (at >= -1) & (at <= extent), at.clip(0, extent - 1)
    pixels = np.stack([np.floor(at), np.minimum(np.floor(at) + 1, extent - 1)]).astype(int)
    return pixels.ravel(), (np.stack([1 - at % 1, at % 1]) * inside).ravel()


def roi_align(
    x: Array, region: Array, size: tuple[int, int], samples: int, mode: str, half_pixel: bool
) -> Array:
    """Of one image, and one region in pixels."""
    low = region[1::-1].astype(float) - 0.5 * half_pixel
    extents = (region[:1:-1] - region[1::-1]).astype(float)
    steps = (extents if half_pixel else extents.clip(1)) / size
    out = np.zeros((len(x), *size))
    for place in np.ndindex(size):
        (rows, down), (columns, across) = (
            _bin_taps(low[k] + place[k] * steps[k], steps[k], samples, x.shape[1 + k])
            for k in range(2)
        )
        terms = x[:, rows[:, None], columns] * np.outer(down, across)
        if terms.size:
            out[:, *place] = terms.max((1, 2)) if mode == "max" else 4 * terms.mean((1, 2))
    return out
