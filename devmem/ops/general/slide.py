"""Schedules the windows that keep channels apart: pooling and depthwise convolution."""

from collections.abc import Callable, Sequence

import devmem_shaders as kl
from devmem.errors import LimitExceeded
from devmem.launch.expression import Expression
from devmem.launch.layout import permuted, vector_lanes
from devmem.launch.primitives import launch, target
from devmem.memory.tensor import Tensor
from devmem_shaders.kernels.slide import (
    Filters,
    Patch,
    Pooling,
    slide_masked,
    slide_planes,
    slide_unrolled,
)
from devmem_shaders.kernels.window import Window
from devmem_shaders.sizes import ceil_divide, even_share, same, varies

MOST_TAPS = 1 << 14
"""The same on every device, and within the smallest loop budget."""
_WIDEST_UNROLLED = 16
_WIDEST_IN_PLANES = 64
_WIDEST_UNROLLED_IN_LOCKSTEP = 5


def prefers_planes(x: Tensor) -> bool:
    """Whether x, as (..., width, channels), is best read along its rows."""
    return same(x.strides[-2], 1) and not same(x.strides[-1], 1)


def slide(
    views: Sequence[Tensor],
    epilogue: Expression,
    x: Tensor,
    window: Window,
    fold: Pooling | Callable[[Patch], Filters],
    planar: bool,
) -> None:
    """Inside an operator: fold each window of x, and store through the epilogue.

    `x` and the epilogue's `views` are (..., height, width, channels), with any strides. Filters
    are packed to suit the patch.
    """
    if window.taps > MOST_TAPS:
        raise LimitExceeded(f"A window has at most {MOST_TAPS:,} taps, not {window.taps:,}.")
    if same(views[0].size, 0):
        return
    machine, (*batch, height, width, channels) = target(), views[0].shape
    planar &= not (machine.serial and varies(window.x.before))
    unrolled = machine.serial and window.x.size <= _WIDEST_UNROLLED
    unrolled &= not planar or (window.x.stride <= 4 and window.x.span <= _WIDEST_IN_PLANES)
    if planar and unrolled:
        columns = 1 if isinstance(fold, Pooling) else window.x.size
        fitting = machine.registers // 2 // (columns * window.x.stride)
        vectors = next((k for k in (4, 2) if k <= min(fitting, 4 // window.x.stride)), 1)
        lanes = vector_lanes(width, vectors * machine.lanes())
        # Spare lanes hold the overlap. A further vector would cost a multiplication per column.
        spare = min((window.x.span - 1) // window.x.stride, lanes // 2)
        pixels = lanes - spare if varies(width) else even_share(width, lanes)
        patch = Patch(lanes if columns == 1 else pixels, lanes, planar)
    elif planar:
        patch = Patch(1, 1, planar)
    else:
        most = machine.registers // 4 if machine.serial else 8 if machine.emulated else 2
        lanes = vector_lanes(channels, machine.lanes())
        patch = Patch(most if varies(width) else even_share(width, most), lanes)
    grid = [*batch, height, ceil_divide(width, patch.pixels), ceil_divide(channels, patch.channels)]
    if planar:
        order = *range(len(batch)), -1, -3, -2
        grid = [grid[axis] for axis in order]
        x, *views = (permuted(tensor, order) for tensor in (x, *views))
    if same(grid[-1], 1):  # a serial target steps fastest through the grid's last axis
        grid.pop()
    chosen = fold if isinstance(fold, Pooling) else fold(patch)
    arguments = epilogue.output(views, kl.shaped), kl.shaped(x), chosen, window.shaped(), patch
    if unrolled:
        launch(slide_planes if planar else slide_unrolled, grid, *arguments)
    else:
        launch(slide_masked, grid, *arguments, window.x.size <= _WIDEST_UNROLLED_IN_LOCKSTEP)
