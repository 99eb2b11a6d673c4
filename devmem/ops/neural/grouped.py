"""Chooses between a product and a sliding window for a convolution's groups."""

from collections.abc import Sequence

import devmem_shaders as kl
from devmem.launch.assignment import copy
from devmem.launch.expression import Expression
from devmem.launch.layout import bindable_extent, expanded, permuted, split
from devmem.launch.primitives import empty
from devmem.memory.tensor import Tensor
from devmem.ops.general import product
from devmem.ops.general.slide import MOST_TAPS, prefers_planes, slide
from devmem.ops.general.views import reshape
from devmem_shaders.kernels.slide import Filters, Patch
from devmem_shaders.kernels.window import Window
from devmem_shaders.sizes import ceil_divide, same

_SMALL = (1, 2, 4, 8)


def slides(filters: Tensor) -> bool:
    """Whether a group is too small for a product's tile, so that a vector should span several."""
    groups, height, width, depth, count = filters.shape
    small = depth in _SMALL and count in _SMALL and height * width <= MOST_TAPS
    return small and (groups > 1 or depth * count == 1)


def in_planes(x: Tensor, filters: Tensor) -> bool:
    """Whether the result is best kept channels-first, as x is."""
    return slides(filters) and filters.shape[3] == 1 and prefers_planes(x, filters.shape[2])


def with_bindable_pixels(x: Tensor) -> Tensor:
    """x, or a channels-last copy if one binding cannot hold a pixel's channels."""
    return copy(x) if x.shape[3] > bindable_extent(x, 3, 1 / 2) else x


def correlate_groups(
    views: Sequence[Tensor],
    epilogue: Expression,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    window: Window,
) -> None:
    """Inside an operator: correlate, and store through the epilogue.

    `x` and the epilogue's `views` are (batch, height, width, channels), and `filters` is (groups,
    window height, window width, depth, filters).
    """
    groups, height, width, depth, count = filters.shape
    x = x if in_planes(x, filters) else with_bindable_pixels(x)
    if not slides(filters):
        x, *views = (permuted(split(each, 3, groups), (3, 0, 1, 2, 4)) for each in (x, *views))
        bias = None if bias is None else split(bias, 0, groups)
        product.multiply(views, epilogue, x, filters, bias, window)
        return

    def pack(patch: Patch) -> Filters:
        total, lanes = groups * count, patch.channels
        side_by_side = reshape(permuted(filters, (1, 2, 3, 0, 4)), (1, height, width, depth, total))
        patches, terms = ceil_divide(total, lanes), 1 + window.taps * depth
        packed = empty((1, patches, terms, lanes), filters.dtype)
        biases = None if bias is None else expanded(bias, [0])
        product.pack_into(packed, side_by_side, biases, lanes)
        return Filters(kl.fixed(packed), depth, count)

    planar = in_planes(x, filters) and not same(views[0].strides[3], 1)
    slide(views, epilogue, x, window, pack, planar)
