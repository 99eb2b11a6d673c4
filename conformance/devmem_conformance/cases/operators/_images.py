"""The sizes and borders that the image operators' cases run through."""

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.random import Generator

from devmem import Device, Tensor
from devmem_conformance.cases._common import Array, sample

ODD = (1, 1), (1, 7), (2, 3), (9, 1), (5, 31), (34, 33), (37, 67), (3, 8263)
"""Smaller than a window, around a vector's width, and wider than one invocation's span."""
IN_WORDS = (2, 8), (35, 72), (4, 8264)
"""Rows of whole words, for which GPUs have a build of their own."""
MIRRORED_OR_REPEATED: list[dict[str, Any]] = [{"border": "reflect101"}, {"border": "replicate"}]
CONSTANT: list[dict[str, Any]] = [
    {"border": "constant"},
    {"border": "constant", "border_value": 201},
]


def images(
    device: Device, rng: Generator, sizes: Sequence[tuple[int, int]], channels: int = 1
) -> Iterator[tuple[Array, Tensor]]:
    """Noise, and noise of black and white alone, which takes sums to their extremes."""
    for size in sizes:
        noise = sample(rng, size if channels == 1 else (*size, channels), "uint8")
        for image in (noise, (noise >> 7) * 255):
            yield image, device.tensor(image)
