"""From a photo to a grey image, or to a network's input."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from numpy.typing import DTypeLike

import devmem_shaders as kl
from devmem.errors import DtypeError, InvalidArgument, ShapeError
from devmem.launch.layout import Indices, narrowed, view
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, launch, target
from devmem.launch.reads import Reads, Use, in_filter, not_local
from devmem.launch.traits import ignoring
from devmem.memory.tensor import Tensor
from devmem.ops.checks import FLOATS, dtype_among, integers, one_of, real
from devmem.ops.general.blends import Ratio
from devmem.ops.vision.images import channels_of, check_image, rows_argument
from devmem.ops.vision.scaling import scale
from devmem_shaders.kernels.vision.pixels import Grey, Normalised, convert_pixels
from devmem_shaders.sizes import ceil_divide, is_multiple, larger, same, smaller

_ORDERS = {"rgb": (0, 1, 2), "bgr": (2, 1, 0)}
_SERIAL_SPAN = 4096
_FINEST_CROP = 1 << 20


@operator(reads=lambda use: in_filter(use, 0))
def to_grey(x: Tensor, *, order: str = "rgb") -> Tensor:
    """The luma of an image whose channels are "rgb" or "bgr". Alpha is ignored, and grey stays."""
    height, width, channels = check_image("to_grey", x)
    picks = _colours("to_grey", x, order)
    if channels == 1:
        return x.reshape(height, width)
    out = empty((height, width), "uint8")
    _convert(x, [out], picks, Grey())
    return out


def _reads_of_network_input(use: Use) -> Reads:
    if use.result.shape[2:] != use.operand.shape[:2] or use.arguments["crop"] not in (None, 1):
        raise not_local("crops the image, or resizes it to a fixed size")
    return in_filter(use, 0)._replace(axis=use.axis + 2)


@operator(reads=_reads_of_network_input, without_sizes=ignoring("size"))
def network_input(
    x: Tensor,
    size: tuple[int, int] | None = None,
    *,
    crop: float | None = 1.0,
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
    order: str = "rgb",
    dtype: DTypeLike = "float32",
) -> Tensor:
    """A photo as a (1, 3, H, W) batch of (pixel / 255 - mean) / std. The defaults are ImageNet's.

    With a `size`, the largest centred part of that shape is shrunk on each side by `crop`, then
    resized. With `crop=None`, the whole photo is stretched instead. `order="bgr"` reverses the
    channels. Grey is repeated, or gives one channel if `mean` and `std` have one number each.
    """
    *_, channels = check_image("network_input", x)
    picks = _colours("network_input", x, order)
    means, deviations = _numbers("mean", mean), _numbers("std", std)
    if len(means) != len(deviations) or len(means) not in ((1, 3) if channels == 1 else (3,)):
        raise InvalidArgument(
            f"network_input: mean and std need a number for each colour, not {mean} and {std}."
        )
    if min(deviations) <= 0:
        raise InvalidArgument(f"network_input: std must be positive, not {std}.")
    dtype = dtype_among("network_input: dtype", dtype, FLOATS)
    if crop is not None and not 0 < real("network_input: crop", crop) <= 1:
        raise InvalidArgument(f"network_input: crop must be above 0 and at most 1, not {crop}.")
    height, width = (
        x.shape[:2] if size is None else integers("network_input: size", size, 2, least=1)
    )
    if crop is not None:
        x = _centre(x, height, width, crop)
    if not same(x.shape[:2], (height, width)):
        shrinks = smaller(x.shape[0] - height, x.shape[1] - width) >= 0
        x = scale(x, (height, width), "area" if shrinks else "bilinear")
    out = empty((1, len(means), height, width), dtype)
    planes = [view(out, (height, width), (width, 1), k * height * width) for k in range(len(means))]
    gains = tuple(kl.runtime(1 / (255 * deviation)) for deviation in deviations)
    offsets = tuple(
        kl.runtime(-m / deviation) for m, deviation in zip(means, deviations, strict=True)
    )
    _convert(x, planes, picks[: len(means)], Normalised(gains, offsets))
    return out


def _colours(name: str, x: Tensor, order: str) -> tuple[int, ...]:
    """The channels that hold red, green and blue."""
    picks = _ORDERS[one_of(f"{name}: order", order, _ORDERS)]
    if x.shape[2:] == (2,):
        raise ShapeError(
            f"{name}: the image must have 1, 3 or 4 channels, not the shape {x.shape}."
        )
    return (0, 0, 0) if x.shape[2:] in ((), (1,)) else picks


def _numbers(name: str, values: Any) -> list[float]:
    if not isinstance(values, tuple | list):
        raise DtypeError(f"network_input: {name} must be a tuple or list of numbers.")
    numbers = [real(f"network_input: each {name}", value) for value in values]
    if not all(map(math.isfinite, numbers)):
        raise InvalidArgument(f"network_input: {name} must be finite, not {values}.")
    return numbers


def _centre(x: Tensor, height: int, width: int, crop: float) -> Tensor:
    share = Fraction(float(crop)).limit_denominator(_FINEST_CROP)
    zooms = Ratio(x.shape[0], height).reduced(), Ratio(x.shape[1], width).reduced()
    for axis, extent in enumerate((height, width)):
        fits = (_rounded(extent * n * share.numerator, d * share.denominator) for n, d in zooms)
        kept = larger(smaller(*fits), 1)
        x = narrowed(x, axis, Indices((x.shape[axis] - kept) // 2, kept))
    return x


def _rounded(top: int, bottom: int) -> int:
    """The nearest whole number to a quotient. Ties go to the even one."""
    if is_multiple(top, bottom):
        return top // bottom
    return (2 * top + bottom - 1 + top // bottom % 2) // (2 * bottom)


def _convert(x: Tensor, planes: list[Tensor], picks: tuple[int, ...], convert: Any) -> None:
    height, width = x.shape[:2]
    lanes = target().lanes(max(planes[0].dtype.itemsize, 2))
    span = _SERIAL_SPAN if target().serial else lanes
    outs = tuple(map(rows_argument, planes))
    channels = channels_of(x)
    grid = height, ceil_divide(width, span)
    launch(convert_pixels, grid, rows_argument(x), outs, channels, picks, convert, lanes, span)
