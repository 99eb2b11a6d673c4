"""Canny's edge detector."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import devmem_shaders as kl
from devmem.errors import InvalidArgument, LimitExceeded
from devmem.launch.layout import Indices, narrowed
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, launch, target
from devmem.launch.reads import Reads, Use, not_local
from devmem.memory.tensor import Tensor
from devmem.ops.checks import one_of, real
from devmem.ops.vision.filters import SOBEL, gradient_stencil
from devmem.ops.vision.images import border_of, check_image, rows_argument
from devmem.ops.vision.stencils import apply_stencil
from devmem_shaders.kernels.vision import hysteresis
from devmem_shaders.kernels.vision.canny import DIRECTION_BITS, CannyGradient, find_candidates
from devmem_shaders.sizes import ceil_divide, larger, same, smaller
from devmem_shaders.types import ELEMENT_TYPES

_OTHER_ITERATIONS = 16
"""What a kernel's loops take of the budget, besides walking the forest."""


def _reads_of_canny(use: Use) -> Reads:
    raise not_local("uses canny, whose hysteresis follows an edge any distance")


@operator(reads=_reads_of_canny)
def canny(
    x: Tensor,
    low: float,
    high: float,
    *,
    aperture: int = 3,
    norm: str = "l1",
    border: str = "replicate",
    border_value: int = 0,
) -> Tensor:
    """An (H, W) image that is 255 on edges and 0 elsewhere.

    Edges are the local maxima of the gradient above `low` that are connected to one above `high`.
    In a colour image, each pixel takes the gradient of its strongest channel.
    """
    height, width, channels = check_image("canny", x)
    thresholds = real("canny: low", low), real("canny: high", high)
    if not 0 <= thresholds[0] <= thresholds[1]:
        raise InvalidArgument(
            f"canny: the thresholds must be in the order 0 <= low <= high, not {low} and {high}."
        )
    taps = gradient_stencil(*SOBEL[one_of("canny: aperture", aperture, SOBEL)])
    squared = one_of("canny: norm", norm, ("l1", "l2")) == "l2"
    outside = border_of("canny", border, border_value)

    columns = min(target().lanes(2), 32) if target().serial else 8
    bands, blocks = ceil_divide(height, 2), ceil_divide(width, columns)
    dtype = "uint16" if aperture == 3 and not squared else "int32"
    gradients = empty((height, (blocks + 2) * columns), dtype)
    element, divisor = ELEMENT_TYPES[gradients.dtype], 16 if aperture == 7 else 1
    interior = narrowed(gradients, 1, Indices(columns, blocks * columns))
    apply_stencil(
        x, [interior], taps, outside, CannyGradient(element, channels, divisor, squared), 16
    )

    limits = [_magnitude(threshold / divisor, squared, element) for threshold in thresholds]
    inset = aperture // 2 + 1 if border == "undefined" else 0
    planes = kl.general(empty((bands, blocks, 3), "uint32"))
    parents = kl.general(empty([(bands * blocks + 1) * (columns // 2)], "int32"))
    forest = hysteresis.Forest(planes, parents, columns)
    launch(
        find_candidates, (bands, blocks), rows_argument(gradients), forest, width, inset, *limits
    )
    _connect(forest, bands, blocks)
    out = empty((height, width), "uint8")
    launch(hysteresis.paint, (height, blocks), planes, rows_argument(out), columns)
    return out


def _magnitude(threshold: float, squared: bool, element: kl.Type) -> int:
    largest = element.highest >> DIRECTION_BITS  # beyond every gradient
    return math.floor(min(min(threshold, 32767) ** 2 if squared else threshold, largest))


def _connect(forest: hysteresis.Forest, bands: int, blocks: int) -> None:
    columns, budget = forest.columns, target().loop_budget
    # Under a budget, an invocation walks the forest for one link or one run only.
    link_share, run_share = (columns, columns) if budget is None else (1, 2)
    launch(hysteresis.join_blocks, (bands, blocks - 1), forest)
    for pitch, fan, seams, depth in stages(bands, blocks, columns, budget):
        grid = seams, blocks * columns // link_share
        launch(hysteresis.join_bands, grid, forest, pitch, fan, depth, link_share)
        launch(hysteresis.flatten, (bands, blocks * columns // run_share), forest, depth, run_share)


class Stage(NamedTuple):
    """Joins each `fan` regions of `pitch` bands into one, along `seams` seams in all."""

    pitch: int
    fan: int
    seams: int
    depth: int
    """The most steps from any node to its root."""


def stages(bands: int, blocks: int, columns: int, budget: int | None) -> Iterator[Stage]:
    """One stage, or as many as keep every walk to a root within the loop budget.

    Before a stage, a path has at most `blocks` steps: along a band at first, and one step after
    `flatten`. Only roots are linked, and only to nodes that were roots when the stage began. The
    rest of a path thus consists of the new links in its region: at most one per column and seam.
    """
    width = blocks * columns
    fan = larger(bands, 2)
    if budget is not None:
        deepest = (budget - _OTHER_ITERATIONS) // 2  # a link walks up from both its ends
        fan = smaller(fan, (deepest - blocks) // width + 1)
        if blocks + width > deepest:
            raise LimitExceeded(
                f"canny: this device ends loops after {budget:,} iterations, which is enough for "
                f"images up to {deepest // (columns + 1) * columns:,} pixels wide."
            )
    pitch = 1
    while same(pitch, 1) or pitch < bands:
        boundaries = (bands - 1) // pitch
        yield Stage(pitch, fan, boundaries - boundaries // fan, blocks + (fan - 1) * width)
        pitch *= fan
