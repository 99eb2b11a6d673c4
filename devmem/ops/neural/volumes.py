"""Convolutions over three axes. The slices along the first are a batch for those over two."""

from collections.abc import Callable, Sequence
from typing import Any

from devmem.errors import ShapeError
from devmem.launch.operator import composite
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    TensorLike,
    check_bias,
    check_tensor,
    integer,
    integers,
    slides_of,
)
from devmem.ops.general.elementwise import cast_to
from devmem.ops.general.geometry import Pair
from devmem.ops.general.indexing import pad
from devmem.ops.general.overlaps import add_overlaps
from devmem.ops.general.views import transpose
from devmem.ops.neural.convolution import conv2d
from devmem.ops.neural.transposed import conv_transpose2d
from devmem_shaders.kernels.window import Slide


def conv3d(
    x: Tensor,
    w: TensorLike,
    bias: TensorLike | None = None,
    *,
    strides: Pair = 1,
    pads: Pair = 0,
    dilations: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv2d`, of x (N, C, D, H, W) with w (M, C / groups, kd, kh, kw)."""
    slides, groups = checked_filters("conv3d", 3, x, w, bias, strides, pads, dilations, groups)
    return _convolved(x, w, bias, slides, groups)  # type: ignore[arg-type]


def checked_filters(
    name: str,
    rank: int,
    x: Tensor,
    w: TensorLike,
    bias: TensorLike | None,
    strides: Pair,
    pads: Pair,
    dilations: Pair,
    groups: int,
) -> tuple[tuple[Slide, ...], int]:
    """The slides and the groups of a convolution over so many axes."""
    check_tensor(f"{name}: x", x, rank=2 + rank, dtypes=FLOATS)
    check_tensor(f"{name}: w", w, rank=2 + rank, dtypes=[x.dtype])
    check_bias(name, bias, x.dtype, w.shape[:1])
    groups = integer(f"{name}: groups", groups, least=1)
    slides = slides_of(name, rank, w.shape[2:], strides, pads, dilations)
    fits = all(n >= 1 and each.outputs(n) >= 1 for each, n in zip(slides, x.shape[2:], strict=True))
    if w.shape[1] * groups != x.shape[1] or w.shape[0] % groups or not fits:
        raise ShapeError(
            f"{name}: weights of shape {w.shape} in {groups} groups, with pads {pads} and "
            f"dilations {dilations}, do not fit x of {x.shape}."
        )
    return slides, groups


def _geometry_of(slides: Sequence[Slide]) -> dict[str, Any]:
    """The options that give these slides."""
    return {
        "strides": [slide.stride for slide in slides],
        "pads": [slide.before for slide in slides] + [slide.after for slide in slides],
        "dilations": [slide.dilation for slide in slides],
    }


@composite
def _convolved(
    x: Tensor, w: Tensor, bias: Tensor | None, slides: Sequence[Slide], groups: int
) -> Tensor:
    filters, addend = cast_to(w, "float32"), None if bias is None else cast_to(bias, "float32")

    def convolve(images: Tensor, tap: int, **options: Any) -> Tensor:
        return conv2d(images, filters[:, :, tap], None if tap else addend, groups=groups, **options)

    return cast_to(sum_of_planes(cast_to(x, "float32"), slides, convolve), x.dtype)


def sum_of_planes(
    x: Tensor, slides: Sequence[Slide], convolve: Callable[..., Tensor], zero: Any = None
) -> Tensor:
    """Add up `convolve(images, tap, **options)` for each tap along the depth of x.

    Integers may have a `zero` point, which then is their padding.
    """
    (batch, channels, depth, *size), (along, *plane) = x.shape, slides
    outputs, volume = along.outputs(depth), transpose(x, (0, 2, 3, 4, 1))
    if along.before or along.after:
        widths = [(0, 0), (along.before, along.after), *[(0, 0)] * 3]
        volume = pad(volume, widths) if zero is None else pad(volume - zero, widths) + zero

    def share(tap: int) -> Tensor:
        first = tap * along.dilation
        slices = volume[:, first : first + (outputs - 1) * along.stride + 1 : along.stride]
        images = slices.reshape(batch * outputs, *size, channels)
        return convolve(images, tap, layout="nhwc", **_geometry_of(plane))

    total = share(0)
    for tap in range(1, along.size):
        total = share(tap) + total
    return transpose(total.reshape(batch, outputs, *total.shape[1:]), (0, 4, 1, 2, 3))


def conv_transpose3d(
    x: Tensor,
    w: TensorLike,
    bias: TensorLike | None = None,
    *,
    strides: Pair = 1,
    pads: Pair = 0,
    output_padding: Pair = 0,
    dilations: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv_transpose2d`, of x (N, C, D, H, W) with w (C, M / groups, kd, kh, kw)."""
    name = "conv_transpose3d"
    check_tensor(f"{name}: x", x, rank=5, dtypes=FLOATS)
    check_tensor(f"{name}: w", w, rank=5, dtypes=[x.dtype])
    groups = integer(f"{name}: groups", groups, least=1)
    check_bias(name, bias, x.dtype, (w.shape[1] * groups,))
    slides = slides_of(name, 3, w.shape[2:], strides, pads, dilations)
    extra = integers(f"{name}: output_padding", output_padding, 3, least=0)
    along = slides[0]
    depth = (x.shape[2] - 1) * along.stride + along.span - along.before - along.after + extra[0]
    if w.shape[0] != x.shape[1] or w.shape[0] % groups or depth < 1 or x.shape[2] < 1:
        raise ShapeError(
            f"{name}: weights of shape {w.shape} in {groups} groups, with pads {pads}, do not fit "
            f"x of {x.shape}."
        )
    return _overlapped_planes(x, w, bias, slides, extra, groups, depth)  # type: ignore[arg-type]


@composite
def _overlapped_planes(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    slides: Sequence[Slide],
    extra: Sequence[int],
    groups: int,
    depth: int,
) -> Tensor:
    """Each slice spreads into a plane for each tap along the depth, and those planes overlap."""
    (batch, channels, slices, *size), (along, *plane) = x.shape, slides
    images = transpose(cast_to(x, "float32"), (0, 2, 3, 4, 1)).reshape(
        batch * slices, *size, channels
    )
    filters = transpose(cast_to(w, "float32"), (0, 2, 1, 3, 4))
    planes = conv_transpose2d(
        transpose(images, (0, 3, 1, 2)),
        filters.reshape(channels, along.size * w.shape[1], *w.shape[3:]),
        output_padding=extra[1:],
        groups=groups,
        **_geometry_of(plane),
    )
    size = list(planes.shape[2:])
    taps = transpose(planes, (0, 2, 3, 1))
    taps = taps.reshape(batch, slices, *size, groups, along.size, w.shape[1])
    total = add_overlaps(taps, 5, 1, along, depth, taps.dtype)
    total = total.reshape(batch, depth, *size, groups * w.shape[1])
    total = total if bias is None else total + cast_to(bias, "float32")
    return transpose(cast_to(total, x.dtype), (0, 4, 1, 2, 3))
