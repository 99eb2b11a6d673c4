"""Schedules the windows that keep channels apart: pooling and depthwise convolution."""

from collections.abc import Callable, Sequence

import devmem_shaders as kl
from devmem.errors import LimitExceeded
from devmem.launch.assignment import copy
from devmem.launch.expression import Expression
from devmem.launch.layout import permuted, vector_lanes
from devmem.launch.primitives import affords, launch, target
from devmem.memory.tensor import Tensor
from devmem_shaders.kernels.slide import (
    Filters,
    Patch,
    Pooling,
    slide_masked,
    slide_planes,
    slide_unrolled,
    slide_wide_planes,
)
from devmem_shaders.kernels.window import Window
from devmem_shaders.sizes import at_most, ceil_divide, even_share, same, varies

MOST_TAPS = 1 << 14
"""The same on every device, and within the smallest loop budget."""
_WIDEST_UNROLLED = 32
_MOST_COLUMNS_IN_PLANES, _WIDEST_IN_PLANES = 16, 64
_WIDEST_UNROLLED_IN_LOCKSTEP = 5


def prefers_planes(x: Tensor, columns: int) -> bool:
    """Whether x, as (..., width, channels), is best read along its rows by a window this wide."""
    lanes, (width, channels) = target().lanes(), x.shape[-2:]
    is_awkward = at_most(2 * width, lanes - 1) or columns > _MOST_COLUMNS_IN_PLANES
    if target().serial and is_awkward and at_most(lanes, channels):
        return False
    return same(x.strides[-2], 1) and not same(x.strides[-1], 1)


def with_dense_channels(x: Tensor) -> Tensor:
    """x, or a channels-last copy where a serial target would gather whole vectors lane by lane."""
    gathers = not same(x.strides[-1], 1) and at_most(target().lanes() // 2, x.shape[-1])
    return copy(x) if target().serial and gathers and affords(x.nbytes) else x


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
    unrolled = machine.serial and window.x.size <= _WIDEST_UNROLLED
    if planar:
        unrolled &= window.x.size <= _MOST_COLUMNS_IN_PLANES and not varies(window.x.before)
        unrolled &= window.x.stride <= 4 and window.x.span <= _WIDEST_IN_PLANES
    else:
        x = with_dense_channels(x)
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
        lanes = vector_lanes(width, 2 * machine.lanes()) if machine.serial else 1
        patch = Patch(lanes, lanes, planar)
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
    elif planar and machine.serial:
        launch(slide_wide_planes, grid, *arguments, min(patch.lanes, machine.lanes()))
    else:
        launch(slide_masked, grid, *arguments, window.x.size <= _WIDEST_UNROLLED_IN_LOCKSTEP)
