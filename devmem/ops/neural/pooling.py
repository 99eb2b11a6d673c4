"""Pooling over one, two or three spatial axes of (N, C, ...) tensors."""

from collections.abc import Sequence

from devmem.errors import ShapeError
from devmem.launch.expression import Expression
from devmem.launch.layout import expanded, permuted, resized
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, new_result
from devmem.launch.reads import in_window
from devmem.launch.traits import Makes, ignoring, making
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    NUMBERS,
    check_tensor,
    is_channels_last,
    ranks_from,
    slides_of,
)
from devmem.ops.general.lines import sum_dtype
from devmem.ops.general.reductions import max, mean
from devmem.ops.general.slide import prefers_planes, slide
from devmem_shaders.kernels.slide import Pooling
from devmem_shaders.kernels.window import Slide, Window
from devmem_shaders.sizes import ceil_divide, larger, smaller

Extents = int | Sequence[int]
POOLED_RANKS = (3, 4, 5)


def max_pool(
    x: Tensor,
    size: Extents,
    *,
    strides: Extents = 1,
    pads: Extents = 0,
    dilations: Extents = 1,
    ceil_mode: bool = False,
    layout: str = "nchw",
) -> Tensor:
    """The largest value in each window. `pads` are those before each axis, then those after."""
    check_tensor("max_pool: x", x, rank=POOLED_RANKS, dtypes=NUMBERS)
    return checked_pool(
        "max_pool", Pooling("max"), x, size, strides, pads, dilations, ceil_mode, layout
    )


def average_pool(
    x: Tensor,
    size: Extents,
    *,
    strides: Extents = 1,
    pads: Extents = 0,
    dilations: Extents = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: str = "nchw",
) -> Tensor:
    """The mean of each window. With `count_include_pad`, padding counts as zeros."""
    check_tensor("average_pool: x", x, rank=POOLED_RANKS, dtypes=FLOATS)
    pooling = Pooling("padded mean" if count_include_pad else "mean")
    return checked_pool(
        "average_pool", pooling, x, size, strides, pads, dilations, ceil_mode, layout
    )


def global_average_pool(x: Tensor, *, layout: str = "nchw") -> Tensor:
    """The mean over all spatial axes, which stay with extent 1."""
    return mean(x, _spatial_axes("global_average_pool", x, layout), keepdims=True)


def global_max_pool(x: Tensor, *, layout: str = "nchw") -> Tensor:
    return max(x, _spatial_axes("global_max_pool", x, layout), keepdims=True)


def _spatial_axes(name: str, x: Tensor, layout: str) -> tuple[int, ...]:
    check_tensor(f"{name}: x", x, rank=ranks_from(3))
    first = 1 if is_channels_last(name, layout) else 2
    return tuple(range(first, first + x.ndim - 2))


def checked_pool(
    name: str,
    pooling: Pooling,
    x: Tensor,
    size: Extents,
    strides: Extents,
    pads: Extents,
    dilations: Extents,
    ceil_mode: bool,
    layout: str,
) -> Tensor:
    axes = _spatial_axes(name, x, layout)
    extents = [x.shape[axis] for axis in axes]
    slides = slides_of(name, len(axes), size, strides, pads, dilations)
    outputs = tuple(_outputs(each, n, ceil_mode) for each, n in zip(slides, extents, strict=True))
    if any(n < 1 for n in (*outputs, *extents)):
        raise ShapeError(
            f"{name}: a window that spans {[each.span for each in slides]} does not fit an input "
            f"of {extents} with pads {pads}."
        )
    return pool(x, pooling, slides, outputs, layout == "nhwc")


def _outputs(slide: Slide, extent: int, ceil_mode: bool) -> int:
    if not ceil_mode:
        return slide.outputs(extent)
    count = slide.outputs(extent + slide.stride - 1)
    # The last window is dropped if it starts in the padding.
    return larger(count - 1, smaller(count, ceil_divide(extent + slide.before, slide.stride)))


@operator(
    reads=in_window,
    halving=making(Makes.FOLDS),
    without_sizes=ignoring("outputs"),
    epilogue="epilogue",
)
def pool(
    x: Tensor,
    pooling: Pooling,
    slides: tuple[Slide, ...],
    outputs: tuple[int, ...],
    channels_last: bool,
    epilogue: Expression | None = None,
) -> Tensor:
    """The result keeps x's layout."""
    epilogue = epilogue or Expression.result(x.dtype)
    to_last = [0, *range(2, x.ndim), 1]
    to_first = [0, x.ndim - 1, *range(1, x.ndim - 1)]
    x = x if channels_last else permuted(x, to_last)
    planar = prefers_planes(x, slides[-1].size)
    order = to_first if planar else None
    out = new_result((x.shape[0], *outputs, x.shape[-1]), epilogue.dtype, order)
    result = out if channels_last else permuted(out, to_first)
    views = [v if channels_last else permuted(v, to_last) for v in epilogue.views(result)]

    def fold(to: list[Tensor], last: Expression, source: Tensor, window: Window) -> None:
        slide(to, last, source, window, pooling, planar)

    if len(slides) == 1:
        x, *views = (expanded(v, [1]) for v in (x, *views))
        fold(views, epilogue, x, Window(x=slides[0]))
    elif len(slides) == 2:
        fold(views, epilogue, x, Window(*slides))
    else:  # first along the depth, then within each slice
        shape = resized(x.shape, 1, outputs[0])
        slices = empty(shape, sum_dtype(x.dtype), order)
        to, source = (permuted(v, (0, 2, 1, 3, 4)) for v in (slices, x))
        fold([to], Expression.result(slices.dtype), source, Window(y=slides[0]))
        fold(views, epilogue, slices, Window(*slides[1:]))
    return result
