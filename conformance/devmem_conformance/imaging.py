"""NumPy renderings of the image operators' definitions, and images that are hard for them."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]

BINOMIAL = np.array([1, 4, 6, 4, 1])
DERIVATIVES = {
    3: ([-1, 0, 1], [1, 2, 1]),
    5: ([-1, -2, 0, 2, 1], [1, 4, 6, 4, 1]),
    7: ([-1, -4, -5, 0, 5, 4, 1], [1, 6, 15, 20, 15, 6, 1]),
    "scharr": ([-1, 0, 1], [3, 10, 3]),
}


def padded(x: Array, rows: int, columns: int, border: str, border_value: float = 0) -> Array:
    margins = [(rows, rows), (columns, columns), (0, 0)][: x.ndim]
    if border == "constant":
        return np.pad(x, margins, constant_values=border_value)
    return np.pad(x, margins, "reflect" if border == "reflect101" else "edge")


def correlate(
    x: Array, kernel: ArrayLike, border: str = "reflect101", border_value: int = 0
) -> Array:
    """The exact sums."""
    taps, (height, width) = np.asarray(kernel, np.int64), x.shape[:2]
    whole = padded(x.astype(np.int64), len(taps) // 2, len(taps[0]) // 2, border, border_value)
    total = np.zeros(x.shape, np.int64)
    for (row, column), tap in np.ndenumerate(taps):
        total += tap * whole[row : row + height, column : column + width]
    return total


def convolve(
    x: Array,
    kernel: Array,
    scale: int = 0,
    rounding: str = "nearest",
    dtype: str = "uint8",
    **border: Any,
) -> Array:
    quotient = correlate(x, kernel, **border) / (scale or max(1, abs(int(kernel.sum()))))
    whole: Array = np.rint(quotient) if rounding == "nearest" else np.trunc(quotient)
    saturated: Array = whole.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    return saturated


def gaussian5x5(x: Array, rounding: str = "nearest", **border: Any) -> Array:
    total = correlate(x, np.outer(BINOMIAL, BINOMIAL), **border)
    return np.asarray(total + 128 * (rounding == "nearest") >> 8, np.uint8)


def gaussian_pyramid(x: Array, levels: int, **options: Any) -> list[Array]:
    images = [x]
    while len(images) < levels:
        images.append(gaussian5x5(images[-1], **options)[::2, ::2])
    return images


def gradients(x: Array, size: int | str, **border: Any) -> list[Array]:
    derivative, smoothing = DERIVATIVES[size]
    kernel = np.outer(smoothing, derivative)
    dtype = np.int32 if size == 7 else np.int16
    return [correlate(x, taps, **border).astype(dtype) for taps in (kernel, kernel.T)]


def scale(
    x: Array,
    size: tuple[int, int],
    interpolation: str = "bilinear",
    sampling: str | None = None,
    border: str = "replicate",
    border_value: float = 0,
) -> Array:
    """Unrounded, in f64."""
    centred = sampling == "center" or (sampling is None and interpolation == "bilinear")
    if interpolation == "area" and (size[0] > x.shape[0] or size[1] > x.shape[1]):
        interpolation = "growing area"
    border = border if interpolation == "bilinear" else "replicate"
    result = padded(x.astype(np.float64), 1, 1, border, border_value)
    for axis in range(2):
        lines = result.swapaxes(0, axis)
        parts = (_blend(lines, d, size[axis], interpolation, centred) for d in range(size[axis]))
        result = np.array(list(parts)).swapaxes(0, axis)
    return result


def _blend(lines: Array, d: int, size: int, interpolation: str, centred: bool) -> Any:
    """One output line. `lines` has one line of border at each end."""
    extent = len(lines) - 2
    ratio = 1 / (size / extent)
    if interpolation == "nearest":
        return lines[1 + min(int((d + centred / 2) * ratio), extent - 1)]
    if interpolation == "area":
        low, high = d * ratio, min((d + 1) * ratio, extent)
        covered = np.arange(int(low), np.ceil(high), dtype=int)
        overlap = np.minimum(covered + 1, high) - np.maximum(covered, low)
        return np.average(lines[1 + covered], 0, overlap)
    if interpolation == "bilinear":
        left, fraction = divmod((d + centred / 2) * ratio - centred / 2, 1)
    else:
        left = int(d * ratio)
        fraction = max(0, float(np.float32(d + 1 - (left + 1) * (size / extent)))) % 1
    return (1 - fraction) * lines[int(left) + 1] + fraction * lines[int(left) + 2]


def canny(
    x: Array,
    low: float,
    high: float,
    aperture: int = 3,
    norm: str = "l1",
    border: str = "replicate",
    border_value: int = 0,
) -> Array:
    divisor = 16 if aperture == 7 else 1
    gx, gy = (
        np.rint(np.atleast_3d(g) / divisor).astype(np.int64)
        for g in gradients(x, aperture, border=border, border_value=border_value)
    )
    m = abs(gx) + abs(gy) if norm == "l1" else gx * gx + gy * gy
    strongest = m.argmax(2, keepdims=True)
    gx, gy, m = (np.take_along_axis(each, strongest, 2)[..., 0] for each in (gx, gy, m))
    low, high = (t / divisor if norm == "l1" else min(t / divisor, 32767) ** 2 for t in (low, high))
    around, (height, width) = np.pad(m, 1), m.shape

    def at(dy: int, dx: int) -> Array:
        return around[1 + dy : 1 + dy + height, 1 + dx : 1 + dx + width]

    candidates = (m > low) & np.select(
        [32768 * abs(gy) < 13573 * abs(gx), 32768 * abs(gy) > 79109 * abs(gx), gx * gy > 0],
        [
            (m > at(0, -1)) & (m >= at(0, 1)),
            (m > at(-1, 0)) & (m >= at(1, 0)),
            (m > at(-1, -1)) & (m > at(1, 1)),
        ],
        (m > at(-1, 1)) & (m > at(1, -1)),
    )
    if border == "undefined":
        inset = aperture // 2 + 1
        candidates[:inset] = candidates[-inset:] = False
        candidates[:, :inset] = candidates[:, -inset:] = False
    return _flood(candidates, candidates & (m > high))


def _flood(candidates: Array, seeds: Array) -> Array:
    edges = np.pad(seeds, 1)
    pitch = edges.shape[1]
    steps = [dy * pitch + dx for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
    unvisited = set(np.flatnonzero(np.pad(candidates & ~seeds, 1)).tolist())
    reached = np.flatnonzero(edges).tolist()
    for place in reached:  # which grows on the way
        found = unvisited.intersection([place + step for step in steps])
        unvisited -= found
        reached += found
    edges.flat[reached] = True
    return edges[1:-1, 1:-1].astype(np.uint8) * np.uint8(255)


def spiral(height: int, width: int, *, seeded: bool = True) -> Array:
    """A faint stripe that winds through the whole frame, with a bright spot at its inner end.

    With the thresholds 20 and 200, its outline is one chain of candidates, strong only there.
    """
    image = np.zeros((height, width), np.uint8)
    top, left, bottom, right = 2, 2, height - 5, width - 5
    start, end = left, (top, left)
    while bottom - top >= 12 and right - left >= 12:
        image[top : top + 3, start : right + 3] = 20
        image[top : bottom + 3, right : right + 3] = 20
        image[bottom : bottom + 3, left : right + 3] = 20
        image[top + 6 : bottom + 3, left : left + 3] = 20
        start, end = left, (top + 6, left)
        top, left, bottom, right = top + 6, left + 6, bottom - 6, right - 6
    image[end[0] : end[0] + 3, end[1] : end[1] + 3] = 70 if seeded else 20
    return image
