"""Sparse optical flow."""

import math

import devmem_shaders as kl
from devmem.errors import InvalidArgument
from devmem.launch.assignment import dense
from devmem.launch.layout import picked
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.checks import check_shape, check_tensor, integer, one_of, real
from devmem.ops.vision.filters import SCHARR, gaussian_pyramid, gradient_stencil
from devmem.ops.vision.images import as_rows, border_of, check_image
from devmem.ops.vision.stencils import apply_stencil
from devmem_shaders.kernels.vision import flow
from devmem_shaders.kernels.vision.stencil import Quotient
from devmem_shaders.sizes import smaller

_MOST_ITERATIONS = 1000
_MOST_WINDOW_ELEMENTS = 12_000
"""A core keeps four f32 copies of the window on its stack."""


@operator
def optical_flow(
    old: Tensor,
    new: Tensor,
    points: Tensor,
    *,
    window: int = 21,
    levels: int = 4,
    iterations: int = 30,
    epsilon: float = 0.01,
    termination: str = "both",
    min_eigenvalue: float = 1e-4,
    initial: Tensor | None = None,
    border: str = "reflect101",
    border_value: int = 0,
) -> tuple[Tensor, Tensor]:
    """Follow f32 `points` (x, y) from `old` to `new`, by pyramidal Lucas-Kanade.

    Returns their new places, and a u8 status: 1 if found, and 0 if lost, NaN or outside `old`.
    Each level stops after a number of "iterations", at a step of at most "epsilon", or at either
    for "both". `initial` holds a guess at each new place.
    """
    height, width, channels = check_image("optical_flow", old)
    check_image("optical_flow", new)
    check_shape("optical_flow: the new image, like the old,", new, old.shape)
    guesses = points if initial is None else initial
    for name, tensor in (("points", points), ("initial", guesses)):
        check_tensor(f"optical_flow: {name}", tensor, rank=2, dtypes=["float32"])
        check_shape(f"optical_flow: {name}", tensor, (points.shape[0], 2))
    window = _checked_window(window, channels)
    levels = _useful_levels(levels, smaller(height, width), window)
    criteria = _criteria(iterations, epsilon, termination, min_eigenvalue)
    outside = border_of("optical_flow", border, border_value)

    grid = points.shape[:1]
    state = kl.general(empty((*grid, flow.STATE), "float32"))
    starts = (kl.general(dense(tensor)) for tensor in (points, guesses))
    size = kl.runtime(height), kl.runtime(width)
    launch(flow.start_tracks, grid, *starts, state, size, levels)
    olds, news = (
        gaussian_pyramid(x, levels, border=border, border_value=border_value) for x in (old, new)
    )
    for level in reversed(range(levels)):
        image = olds[level]
        gradients = empty((image.shape[0], 2, *image.shape[1:]), "int16")
        halves = [picked(gradients, 1, axis) for axis in range(2)]
        apply_stencil(image, halves, gradient_stencil(*SCHARR), outside, Quotient(kl.i16))
        matrices = [kl.general(as_rows(x)) for x in (image, news[level], gradients)]
        arguments = *matrices, state, level, criteria, outside, window, channels
        launch(flow.track, grid, *arguments, group=None if target().serial else flow.TEAM)
    results = empty(points.shape, "float32"), empty(grid, "uint8")
    launch(flow.finish_tracks, grid, state, *map(kl.general, results))
    return results


def _checked_window(window: int, channels: int) -> int:
    window = integer("optical_flow: window", window, least=3)
    largest = math.isqrt(_MOST_WINDOW_ELEMENTS // channels) - 1 | 1
    if window % 2 == 0 or window > largest:
        raise InvalidArgument(
            f"optical_flow: window must be odd, and at most {largest} for this number of "
            f"channels, not {window}."
        )
    return window


def _useful_levels(levels: int, side: int, window: int) -> int:
    """Reduced levels must be larger than the window."""
    levels = integer("optical_flow: levels", levels, least=1)
    useful = 1
    while useful < levels and (side := (side + 1) // 2) > window:
        useful += 1
    return useful


def _criteria(
    iterations: int, epsilon: float, termination: str, min_eigenvalue: float
) -> flow.Criteria:
    one_of("optical_flow: termination", termination, ("both", "iterations", "epsilon"))
    iterations = integer("optical_flow: iterations", iterations, least=1, most=_MOST_ITERATIONS)
    for name, value in (("epsilon", epsilon), ("min_eigenvalue", min_eigenvalue)):
        if not 0 <= real(f"optical_flow: {name}", value) < math.inf:
            raise InvalidArgument(f"optical_flow: {name} must be 0 or more, not {value}.")
    return flow.Criteria(
        kl.runtime(_MOST_ITERATIONS if termination == "epsilon" else iterations),
        kl.runtime(-1.0 if termination == "iterations" else float(epsilon) * float(epsilon)),
        kl.runtime(float(min_eigenvalue)),
    )
