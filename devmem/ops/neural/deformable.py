"""Deformable convolution: the taps are sampled first, and then convolved as a row of blocks."""

from collections.abc import Sequence
from math import prod

import devmem_shaders as kl
from devmem.errors import ShapeError
from devmem.launch.assignment import dense
from devmem.launch.layout import permuted, split, vector_lanes
from devmem.launch.operator import composite, operator
from devmem.launch.primitives import empty, launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.checks import TensorLike, check_shape, check_tensor, integer
from devmem.ops.general.elementwise import cast_to
from devmem.ops.general.geometry import Pair
from devmem.ops.general.views import transpose
from devmem.ops.neural.convolution import conv2d
from devmem.ops.neural.volumes import checked_filters
from devmem_shaders.kernels import taps as kernels
from devmem_shaders.kernels.window import Slide


def deform_conv(
    x: Tensor,
    w: TensorLike,
    offsets: TensorLike,
    bias: TensorLike | None = None,
    mask: TensorLike | None = None,
    *,
    strides: Pair = 1,
    pads: Pair = 0,
    dilations: Pair = 1,
    groups: int = 1,
    offset_groups: int = 1,
) -> Tensor:
    """A convolution over one to three axes, whose taps are displaced and read x by interpolation.

    `offsets` is (N, offset_groups * taps * axes, *outputs), and the `mask` that scales each tap
    is (N, offset_groups * taps, *outputs).
    """
    name = "deform_conv"
    check_tensor(f"{name}: x", x, rank=(3, 4, 5))
    slides, groups = checked_filters(name, x.ndim - 2, x, w, bias, strides, pads, dilations, groups)
    offset_groups = integer(f"{name}: offset_groups", offset_groups, least=1)
    if x.shape[1] % offset_groups:
        raise ShapeError(f"{name}: {x.shape[1]} channels make no {offset_groups} offset groups.")
    outputs, taps = [*map(Slide.outputs, slides, x.shape[2:])], offset_groups * prod(w.shape[2:])
    check_tensor(f"{name}: offsets", offsets, dtypes=[x.dtype])
    check_shape(f"{name}: offsets", offsets, (x.shape[0], taps * len(slides), *outputs))
    if mask is not None:
        check_tensor(f"{name}: mask", mask, dtypes=[x.dtype])
        check_shape(f"{name}: mask", mask, (x.shape[0], taps, *outputs))
    return _convolved(x, w, offsets, bias, mask, slides, groups, offset_groups)  # type: ignore[arg-type]


@composite
def _convolved(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    slides: tuple[Slide, ...],
    groups: int,
    offset_groups: int,
) -> Tensor:
    (batch, _, *outputs), taps = offsets.shape, prod(w.shape[2:])
    samples = sample_taps(x, offsets, mask, slides, offset_groups)
    rows = samples.reshape(batch, prod(outputs[:-1]), outputs[-1] * taps, x.shape[1])
    filters = cast_to(w, "float32").reshape(*w.shape[:2], 1, taps)
    bias = None if bias is None else cast_to(bias, "float32")
    y = conv2d(rows, filters, bias, strides=(1, taps), groups=groups, layout="nhwc")
    y = cast_to(y, x.dtype).reshape(batch, *outputs, w.shape[0])
    return transpose(y, (0, y.ndim - 1, *range(1, y.ndim - 1)))


@operator
def sample_taps(
    x: Tensor, offsets: Tensor, mask: Tensor | None, slides: Sequence[Slide], groups: int
) -> Tensor:
    """(N, *outputs, taps, groups, channels of a group), in f32."""
    rank, taps = len(slides), prod(slide.size for slide in slides)
    to_last = [0, *range(2, 2 + rank), 1]

    def by_tap(tensor: Tensor) -> Tensor:
        """(N, *outputs, taps, groups, the rest)"""
        parts = split(split(permuted(tensor, to_last), 1 + rank, groups), 2 + rank, taps)
        return permuted(parts, [*range(1 + rank), 2 + rank, 1 + rank, 3 + rank])

    pixels, moves = split(dense(permuted(x, to_last)), 1 + rank, groups), by_tap(offsets)
    out = empty((*moves.shape[:-1], pixels.shape[-1]), "float32")
    scales = None if mask is None else kl.shaped(by_tap(mask))
    lanes = vector_lanes(pixels.shape[-1], target().lanes())
    operands = *map(kl.shaped, (out, pixels, moves)), scales
    launch(kernels.sample_taps, out.shape[:-1], *operands, tuple(slides), lanes)
    return out
