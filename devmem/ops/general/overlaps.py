"""Adds overlapping blocks into an image."""

from collections.abc import Sequence
from math import prod

import devmem_shaders as kl
from devmem.errors import ShapeError
from devmem.launch.assignment import sweep_of
from devmem.launch.layout import expanded, memory_order, permuted
from devmem.launch.operator import composite, operator
from devmem.launch.primitives import empty, launch
from devmem.memory.tensor import Tensor
from devmem.ops.checks import NUMBERS, check_tensor, count_of, integers, one_of, slides_of
from devmem.ops.general.geometry import Pair
from devmem.ops.general.lines import sum_dtype
from devmem.spec import Dtype
from devmem_shaders.kernels import taps as kernels
from devmem_shaders.kernels.window import Slide
from devmem_shaders.sizes import same


def col2im(
    x: Tensor,
    shape: int | Sequence[int],
    size: Pair,
    *,
    strides: Pair = 1,
    pads: Pair = 0,
    dilations: Pair = 1,
) -> Tensor:
    """Add the blocks of x (N, C * taps, positions) into images (N, C, *shape) of up to three axes.

    A block of this `size` lies at each position that a convolution's window would take.
    """
    check_tensor("col2im: x", x, rank=3, dtypes=NUMBERS)
    rank = one_of("col2im: the number of axes", count_of(shape), (1, 2, 3))
    extents = integers("col2im: shape", shape, rank, least=1)
    slides = slides_of("col2im", rank, size, strides, pads, dilations)
    positions = [slide.outputs(n) for slide, n in zip(slides, extents, strict=True)]
    taps = prod(slide.size for slide in slides)
    if any(n < 1 for n in positions) or x.shape[1] % taps or x.shape[2] != prod(positions):
        raise ShapeError(
            f"col2im: the shape {x.shape} does not hold blocks of {taps} at {positions} positions."
        )
    return _added(x, slides, extents)


@composite
def _added(x: Tensor, slides: Sequence[Slide], extents: Sequence[int]) -> Tensor:
    sizes = [slide.size for slide in slides]
    positions = map(Slide.outputs, slides, extents)
    channels, rank = x.shape[1] // prod(sizes), len(slides)
    blocks = x.reshape(x.shape[0] * channels, *sizes, *positions)
    for axis, (slide, extent) in enumerate(zip(slides, extents, strict=True)):
        dtype = x.dtype if axis == rank - 1 else sum_dtype(x.dtype)
        blocks = add_overlaps(blocks, 1, 1 + rank, slide, extent, dtype)
    return blocks.reshape(x.shape[0], channels, *extents)


@operator
def add_overlaps(
    x: Tensor, taps: int, positions: int, slide: Slide, extent: int, dtype: Dtype
) -> Tensor:
    """The axis `taps` disappears, and the axis `positions` becomes one of this extent."""
    axes = [axis for axis in range(x.ndim) if axis != taps]
    order = [axis for axis in memory_order(x) if axis != taps]
    shape = [extent if axis == positions else x.shape[axis] for axis in axes]
    out = empty(shape, dtype, [*map(axes.index, order)])
    # Vectors lie along the fastest other axis, unless the positions are all that there is.
    others = [axis for axis in order if axis != positions]
    if order[-1] == positions and others and not same(x.shape[others[-1]], 1):
        order = [*others[:-1], positions, others[-1]]
    to, source = permuted(out, [*map(axes.index, order)]), permuted(x, [taps, positions, *others])
    if order[-1] == positions:
        to, source = expanded(to, [to.ndim]), expanded(source, [source.ndim])
    grid, sweep = sweep_of([to, source], long_loops=True)
    operands = kl.shaped(to), kl.shaped(source)
    launch(kernels.add_overlaps, grid, *operands, slide, order.index(positions), sweep)
    return out
