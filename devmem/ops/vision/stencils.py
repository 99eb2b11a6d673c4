"""Describes filters as stencils, and launches them with the narrowest arithmetic that is exact."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import devmem_shaders as kl
from devmem.launch.primitives import launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.vision.images import channels_of, rows_argument
from devmem_shaders.kernels.borders import Border
from devmem_shaders.kernels.vision.stencil import (
    Finish,
    Stencil,
    StencilLayout,
    Taps,
    edge_positions,
    stencil,
)
from devmem_shaders.sizes import ceil_divide, round_up, within

_LINE_BYTES = 16 << 10
"""What all the lines of one invocation may take of a core's first-level cache."""
_TILE_ELEMENTS = 256
"""How many elements of lines an invocation in lockstep may compute."""


def separable(*pairs: tuple[Taps, Taps], step: int = 1) -> Stencil:
    """One sum for each pair of vertical and horizontal taps."""
    sums = tuple(
        tuple(row if line == number else (0,) * len(row) for line in range(len(pairs)))
        for number, (_, row) in enumerate(pairs)
    )
    return Stencil(tuple(column for column, _ in pairs), sums, step)


def factorised(kernel: tuple[Taps, ...]) -> Stencil:
    """One sum, with a line for each set of the kernel's rows that are multiples of one another."""
    columns: dict[Taps, list[int]] = {}
    for y, row in enumerate(kernel):
        if any(row):
            factor = math.gcd(*row) * (1 if next(filter(None, row)) > 0 else -1)
            columns.setdefault(tuple(tap // factor for tap in row), [0] * len(kernel))[y] = factor
    columns = columns or {kernel[0]: [0] * len(kernel)}
    return Stencil(tuple(map(tuple, columns.values())), (tuple(columns),))


def apply_stencil(
    x: Tensor,
    outs: Sequence[Tensor],
    taps: Stencil,
    border: Border,
    finish: Finish,
    headroom: int = 0,
) -> None:
    """Fill `outs`, which have `x`'s channels or one. `finish` may add `headroom` to a sum."""
    channels = channels_of(x)
    height, width = outs[0].shape[:2]
    whole_pixels = taps.step > 1 or channels_of(outs[0]) < channels
    device = target()
    if device.serial:
        line, total = _narrowest_types(taps, headroom)
        lanes = device.lanes(2) * (channels if whole_pixels else 1)
        room = _LINE_BYTES // (len(taps.columns) * line.nbytes * taps.step)
        layout = StencilLayout(channels, lanes, max(room // lanes, 1) * lanes, 1, line, total)
        across = ceil_divide(width * channels, layout.span)
    else:
        span = 4 * channels if whole_pixels else 4
        rows = _rows_at_once(taps, channels, span, height)
        layout = StencilLayout(channels, span, span, rows, kl.i32, kl.i32)
        across = ceil_divide(x.shape[1] * channels, span * taps.step) + edge_positions(taps, layout)
        across = round_up(across, device.lockstep if rows > 1 else 1)  # aligns the stores
    grid = ceil_divide(height, layout.rows), across
    results = tuple(map(rows_argument, outs))
    launch(stencil, grid, rows_argument(x), results, taps, border, layout, finish)


def _rows_at_once(taps: Stencil, channels: int, span: int, height: int) -> int:
    """In lockstep, more rows mean fewer loads. The image's size hardly matters, to save builds."""
    elements = len(taps.columns) * (span * taps.step + 2 * taps.radii[1] * channels)
    rows = next((n for n in (8, 4, 2) if n * taps.step * elements <= _TILE_ELEMENTS), 1)
    return rows if within(rows, height) else 1


def _narrowest_types(taps: Stencil, headroom: int) -> tuple[kl.Type, kl.Type]:
    """The types of the lines and of the sums. Partial sums may wrap if the total fits."""
    columns = np.array(taps.columns, np.int64)
    total = _holding([columns.T @ np.array(rows, np.int64) for rows in taps.sums], headroom)
    return total if total.bits == 16 else _holding(list(columns), 0), total


def _holding(kernels: Sequence[NDArray[np.int64]], headroom: int) -> kl.Type:
    low = min(255 * int(kernel.clip(max=0).sum()) for kernel in kernels)
    high = max(255 * int(kernel.clip(min=0).sum()) for kernel in kernels) + headroom
    return next(t for t in (kl.u16, kl.i16, kl.i32) if t.lowest <= low and high <= t.highest)
