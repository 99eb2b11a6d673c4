"""What all image operators share: their checks, and how an image and a border reach a kernel."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

import devmem_shaders as kl
from devmem.errors import InvalidArgument, ShapeError
from devmem.launch.assignment import copy
from devmem.launch.layout import reshaped, view
from devmem.launch.primitives import target
from devmem.memory.tensor import Tensor
from devmem.ops.checks import check_tensor, one_of
from devmem.spec import Dtype
from devmem_shaders.kernels.borders import Border
from devmem_shaders.sizes import is_multiple, pinned, same

BORDERS = ("reflect101", "replicate", "constant", "undefined")
MAX_CHANNELS = 4


def check_image(name: str, x: Tensor, dtypes: Collection[str] = ("uint8",)) -> tuple[int, int, int]:
    """The height, width and channels of an (H, W) or (H, W, C) image."""
    check_tensor(f"{name}: the image", x, rank=(2, 3), dtypes=dtypes)
    height, width, channels = *x.shape[:2], channels_of(x)
    if 0 in x.shape:
        raise ShapeError(f"{name}: the image is empty: its shape is {x.shape}.")
    if channels > MAX_CHANNELS:
        raise ShapeError(
            f"{name}: an image is (height, width) or (height, width, channels) with at most "
            f"{MAX_CHANNELS} channels, not {x.shape}."
        )
    return height, width, channels


def channels_of(x: Tensor) -> int:
    return pinned(math.prod(x.shape[2:]))


def check_border(name: str, border: str, value: Any, dtype: Dtype) -> float | None:
    """The value of the pixels outside, if the border is constant."""
    one_of(f"{name}: border", border, BORDERS)
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    is_number = isinstance(value, int | float | np.integer | np.floating)
    in_range = is_number and float(limits.min) <= value <= float(limits.max)
    if not in_range or (dtype.kind != "f" and value != int(value)):
        raise InvalidArgument(f"{name}: border_value must be a finite {dtype}, not {value!r}.")
    if border == "constant":
        return float(value) if dtype.kind == "f" else int(value)
    if value != 0:
        raise InvalidArgument(f"{name}: border_value needs border='constant', not {border!r}.")
    return None


def border_of(name: str, border: str, value: Any) -> Border:
    """A kernel's argument for the border of a u8 image. "undefined" repeats the edge."""
    fill = check_border(name, border, value, np.dtype(np.uint8))
    mirror = kl.runtime(int(border == "reflect101"))
    return Border(mirror, None if fill is None else kl.runtime(fill))


def as_rows(x: Tensor) -> Tensor:
    """The image as a matrix with dense rows. It is copied only if its layout allows no view."""
    shape = x.shape[0], math.prod(x.shape[1:])
    rows = reshaped(x, shape)
    if rows is None or not (same(rows.strides[1], 1) or same(shape[1], 1)):
        return view(copy(x), shape, (shape[1], 1))
    return rows


def rows_argument(x: Tensor) -> Any:
    """An image as a kernel's argument. Rows of whole words get their own build where it pays."""
    rows = as_rows(x)
    whole_words = is_multiple(rows.shape[1], 4) and is_multiple(rows.strides[0], 4)
    in_words = rows.aligned and whole_words and not same(rows.shape[0], 1)
    return rows if in_words and not target().serial else kl.general(rows)
