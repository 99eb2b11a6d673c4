"""Resizing."""

from typing import Any

import numpy as np

import devmem_shaders as kl
from devmem.errors import InvalidArgument, LimitExceeded
from devmem.graph.operator import constant, empty, launch, operator, target
from devmem.ops.checks import integers, one_of
from devmem.ops.vision import tables
from devmem.ops.vision.images import as_rows, check_border, check_image, rows_argument
from devmem.ops.vision.tables import Blend
from devmem.tensor import Tensor
from devmem_shaders.kernels.vision.resample import (
    LINE,
    Arithmetic,
    Axis,
    RowBounds,
    resample,
    resample_by_lines,
)

_MOST_TAPS_IN_32_BITS = 16
"""On both axes together. With 12-bit weights they are then off by less than half a grey level."""
_MOST_TAPS_IN_ONE_PASS = 4096
MAX_SIDE = 1 << 20


@operator
def scale(
    x: Tensor,
    size: tuple[int, int],
    interpolation: str = "bilinear",
    *,
    sampling: str | None = None,
    border: str = "replicate",
    border_value: float = 0,
) -> Tensor:
    """Resize a uint8, int16 or float32 image to `size`, which is (height, width).

    `interpolation` is "nearest", "bilinear" or "area". `sampling` says which point of a pixel
    stands for it: "top_left" (the default for "nearest") or "center" (for "bilinear").
    """
    *source, channels = check_image("scale", x, ("uint8", "int16", "float32"))
    sizes = integers("scale: size", size, 2, least=1)
    if max(*source, *sizes) > MAX_SIDE:
        raise LimitExceeded(
            f"scale: a side has at most {MAX_SIDE:,} pixels. Cannot resize {x.shape} to {sizes}."
        )
    fill = check_border("scale", border, border_value, x.dtype)
    one_of("scale: interpolation", interpolation, ("nearest", "bilinear", "area"))
    if sampling is not None:
        one_of("scale: sampling", sampling, ("center", "top_left"))
        if interpolation == "area":
            raise InvalidArgument("scale: 'area' averages whole pixels, so it takes no sampling.")
    out = empty((*sizes, *x.shape[2:]), x.dtype)
    axes = list(zip(source, sizes, strict=True))
    if interpolation == "nearest":
        rows, columns = (tables.nearest(*axis, sampling == "center") for axis in axes)
    elif interpolation == "bilinear":
        rows, columns = (tables.linear(*axis, sampling != "top_left", border) for axis in axes)
    else:
        grows = any(new > old for old, new in axes)
        rows, columns = ((tables.growing_area if grows else tables.area)(*axis) for axis in axes)

    total, bits = _precision(x, rows.taps + columns.taps)
    border_word = kl.runtime(fill) if fill and interpolation == "bilinear" else None
    arithmetic = Arithmetic(total, 2 * (bits or 0), border_word)
    if (rows.taps + 1) * (columns.taps + 1) > _MOST_TAPS_IN_ONE_PASS:
        # Few outputs of very many pixels each: an axis at a time keeps invocations short.
        rows_first = rows.taps > columns.taps
        height, width = (sizes[0], source[1]) if rows_first else (source[0], sizes[1])
        between = empty((height, width * channels), "int64" if bits else "float32")
        first, second = ((rows, None), (None, columns))[:: 1 if rows_first else -1]
        _resample(x, between, channels, *first, arithmetic._replace(shift=0), bits)
        _resample(between, out, channels, *second, arithmetic, bits)
    else:
        _resample(x, out, channels, rows, columns, arithmetic, bits)
    return out


def _precision(x: Tensor, taps: int) -> tuple[kl.Type, int | None]:
    """The type of the sums, and the weights' fractional bits unless they are floats."""
    if x.dtype.kind == "f":
        return kl.f32, None
    if taps == 0:
        return kl.i32, 0
    return (kl.u32, 12) if x.dtype == np.uint8 and taps <= _MOST_TAPS_IN_32_BITS else (kl.i64, 23)


def _resample(
    x: Tensor,
    out: Tensor,
    channels: int,
    rows: Blend | None,
    columns: Blend | None,
    arithmetic: Arithmetic,
    bits: int | None,
) -> None:
    source, (height, width) = as_rows(x), as_rows(out).shape
    rows, columns = rows or tables.unchanged(height), columns or tables.unchanged(width // channels)
    column_table = columns.table(channels, bits, max(target().lanes(), 4))
    arguments = (
        kl.general(source),
        rows_argument(out),
        Axis(kl.general(constant(rows.table(1, bits, 1))), _taps(rows)),
        Axis(constant(column_table), _taps(columns)),
        _row_bounds(rows.first),
        arithmetic,
        channels,
    )
    lanes = target().lanes(arithmetic.total.nbytes)
    # The elements of a source row between two neighbouring outputs, at most.
    pitch = int(np.diff(columns.first).max(initial=0)) or 1
    room = LINE - (columns.taps + 4 + 2 * pitch) * channels - 2 * lanes
    span = room // pitch // lanes * lanes
    if target().serial and source.shape[1] >= lanes and span > 0:
        vectors = column_table[0].reshape(-1, lanes)
        reach = (vectors.max(axis=1) - vectors[:, 0]).max() + max(columns.taps, 1) * channels
        window = next((count for count in range(1, 5) if reach <= count * lanes), 0)
        launch(resample_by_lines, (height, -(-width // span)), *arguments, span, window)
    else:
        launch(resample, (height, -(-width // 4)), *arguments)


def _taps(blend: Blend) -> Any:
    """The usual counts are built in. All others share one build."""
    return blend.taps if blend.taps in (0, 2) else kl.runtime(blend.taps)


def _row_bounds(first: Any) -> RowBounds:
    shift = max(30 - int(first[-1]).bit_length(), 0)
    rate = (int(first[-1]) << shift) // max(len(first) - 1, 1)
    slack = np.abs(first - (np.arange(len(first)) * rate >> shift)).max()
    return RowBounds(*map(kl.runtime, (rate, shift, slack)))
