"""Resizing."""

from typing import Any

import numpy as np

import devmem_shaders as kl
from devmem.errors import InvalidArgument, LimitExceeded
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, launch, target
from devmem.launch.reads import Reads, Use, resampled
from devmem.launch.traits import ignoring
from devmem.memory.tensor import Tensor
from devmem.ops.checks import integers, one_of
from devmem.ops.general.blends import Blend, Ratio, Table, blend_of, bounds_of
from devmem.ops.vision.images import (
    MAX_CHANNELS,
    as_rows,
    channels_of,
    check_border,
    check_image,
    rows_argument,
)
from devmem_shaders.kernels.blends import Area, GrowingArea, Linear, Nearest, Same
from devmem_shaders.kernels.vision.resample import (
    LINE,
    Arithmetic,
    Axis,
    halve,
    resample_by_gathers,
    resample_by_lines,
    resample_by_pixels,
)
from devmem_shaders.sizes import (
    at_most,
    ceil_divide,
    example,
    larger,
    power_of_two_above,
    smaller,
    varies,
)

_MOST_TAPS_IN_32_BITS = 16
"""On both axes together. Sums with 12-bit weights are then off by less than half a grey level,
and those of int16 in f32 by less than a tenth of a unit."""
_MOST_TAPS_IN_ONE_PASS = 4096
_WIDEST_WINDOW = 4
"""Up to this many vectors, permuting their lanes is faster than reading lane by lane."""
_BUILT_IN_TAPS = 0, 2
"""The usual numbers of taps get builds of their own. All others share one."""
MAX_SIDE = 1 << 20
_ROW_BITS = (MAX_SIDE * MAX_CHANNELS - 1).bit_length()


def _reads_of_scale(use: Use) -> Reads:
    interpolation = use.arguments["interpolation"]
    return resampled(use, 1, widens=interpolation == "area", blends=interpolation != "nearest")


@operator(reads=_reads_of_scale, without_sizes=ignoring("size"))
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
    *source, _ = check_image("scale", x, ("uint8", "int16", "float32"))
    sizes = integers("scale: size", size, 2, least=1)
    if any(side > MAX_SIDE for side in (*source, *sizes)):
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
    averages = interpolation != "nearest" and sampling != "top_left"
    if averages and _halves(x, axes):
        _halve(x, out)
    elif interpolation == "nearest":
        centred = sampling == "center"
        rows, columns = (blend_of(Nearest(*k, centred), k[1], 0, Ratio(*k)) for k in axes)
        _blend(x, out, rows, columns, 0)
    elif interpolation == "bilinear":
        rows, columns = (_pairs(Linear(*k, sampling != "top_left", border)) for k in axes)
        _blend(x, out, rows, columns, 4, fill)
    elif larger(*(new - old for old, new in axes)) > 0:
        rows, columns = (_pairs(GrowingArea(*axis)) for axis in axes)
        _blend(x, out, rows, columns, 4)
    else:
        rows, columns = (_areas(*axis) for axis in axes)
        _blend(x, out, rows, columns, sum(_covered(*axis) for axis in axes))
    return out


def _halves(x: Tensor, axes: list[tuple[int, int]]) -> bool:
    """The tables round uint8 alike, so only int16 needs the condition that it is no halving."""
    excess = sum((old - 2 * new) * (old - 2 * new) for old, new in axes)
    if x.dtype.kind == "f" or (x.dtype == np.uint8 and example(excess)) or excess > 0:
        return False
    return all(old == 2 * new for old, new in axes)


def _pairs(formula: Linear | GrowingArea) -> Blend:
    source, size = formula.source, formula.size
    return blend_of(formula, size, 2 if source > 1 else 1, Ratio(source, size))


def _areas(source: int, size: int) -> Blend:
    if varies(source) or varies(size):  # the spare tap is for edges that rounding has moved
        taps = smaller(ceil_divide(source, size) + 1, source)
    else:
        edges = Area(source, size, 0).edge(np.arange(size + 1))
        taps = int((np.ceil(edges[1:]) - np.floor(edges[:-1])).max())
    return blend_of(Area(source, size, taps), size, taps, Ratio(source, size))


def _covered(source: int, size: int) -> int:
    """The most pixels that an output's area overlaps."""
    rest = source % size
    return ceil_divide(source, size) + smaller(size % larger(rest, 1), 1)


def _halve(x: Tensor, out: Tensor) -> None:
    """Shrink both sides by two. This commonest ratio needs no tables."""
    machine, channels = target(), channels_of(x)
    total = kl.u16 if x.dtype == np.uint8 and machine.serial else kl.i32
    lanes = channels * (machine.lanes(total.nbytes) if machine.serial else 4)
    span = LINE // lanes * lanes if machine.serial else lanes
    grid = out.shape[0], ceil_divide(out.shape[1] * channels, span)
    launch(halve, grid, rows_argument(x), rows_argument(out), total, channels, lanes, span)


def _blend(
    x: Tensor, out: Tensor, rows: Blend, columns: Blend, taps: int, fill: float | None = None
) -> None:
    """`taps` is the most that count on both axes together."""
    channels = channels_of(x)
    total, bits = _precision(x, taps)
    arithmetic = Arithmetic(
        total, 2 * (bits or 0), x.dtype.kind != "f", kl.runtime(fill) if fill else None
    )
    if (rows.taps + 1) * (columns.taps + 1) > _MOST_TAPS_IN_ONE_PASS:
        # Few outputs of very many pixels each: an axis at a time keeps invocations short.
        by_rows, by_columns = (rows, None), (None, columns)
        first, second = (
            (by_rows, by_columns)
            if example(rows.taps - columns.taps) > 0
            else (by_columns, by_rows)
        )
        height, width = (
            (out.shape[0], x.shape[1]) if first is by_rows else (x.shape[0], out.shape[1])
        )
        between = empty((height, width * channels), "int64" if bits else "float32")
        _resample(x, between, channels, first, arithmetic._replace(shift=0), bits)
        _resample(between, out, channels, second, arithmetic, bits)
    else:
        _resample(x, out, channels, (rows, columns), arithmetic, bits)


def scale_in_256ths(x: Tensor, out: Tensor) -> None:
    """Resize a u8 image into `out`, bilinearly, with the weights of OpenCV's INTER_LINEAR_EXACT."""
    rows, columns = (_pairs(Linear(x.shape[k], out.shape[k], True)) for k in range(2))
    _resample(x, out, channels_of(x), (rows, columns), Arithmetic(kl.u32, 16, True, None), 8)


def _precision(x: Tensor, taps: int) -> tuple[kl.Type, int | None]:
    """The type of the sums, and the weights' fractional bits unless they are floats."""
    if x.dtype.kind == "f":
        return kl.f32, None
    if at_most(taps, 0):
        return kl.i32, 0
    if taps > _MOST_TAPS_IN_32_BITS:
        return kl.i64, 23
    return (kl.u32, 12) if x.dtype == np.uint8 else (kl.f32, None)


def _resample(
    x: Tensor,
    out: Tensor,
    channels: int,
    axes: tuple[Blend | None, Blend | None],
    arithmetic: Arithmetic,
    bits: int | None,
) -> None:
    """`axes` are the rows and the columns. None leaves that axis as it is."""
    source, (height, width) = as_rows(x), as_rows(out).shape
    rows = axes[0] or blend_of(Same(), height, 0, Ratio(1, 1))
    columns = axes[1] or blend_of(Same(), width // channels, 0, Ratio(1, 1))

    def run(kernel: kl.Kernel, span: int, multiple: int, *options: int) -> None:
        launch(
            kernel,
            (height, ceil_divide(width, span)),
            kl.general(source),
            rows_argument(out),
            _axis(rows, kl.general(rows.on_device(bits=bits))),
            _axis(columns, columns.on_device(channels, bits, multiple)),
            bounds_of(rows),
            arithmetic,
            channels,
            *options,
        )

    lanes = target().lanes(arithmetic.total.nbytes)
    pitch = larger(_longest_step(columns, 1), 1)
    room = LINE - (columns.taps + 4 + 2 * pitch) * channels - 2 * lanes
    span = room // pitch // lanes * lanes
    serial = target().serial and source.shape[1] >= lanes
    window = _window(columns, channels, lanes) if serial else 0
    if serial and not window and _is_built_in(columns):
        lanes = max(lanes // channels, 1) * channels
        mask = power_of_two_above(source.shape[1] - 1, _ROW_BITS) - 1
        span = LINE // lanes * lanes
        run(resample_by_pixels, span, lanes, lanes, span, mask)
    elif serial and span > 0:
        run(resample_by_lines, span, lanes, span, window)
    else:
        run(resample_by_gathers, 4, 4)


def _longest_step(blend: Blend, outputs: int) -> int:
    """The most source pixels from one output pixel to the one that is so many further on."""
    if isinstance(blend, Table):
        return int((blend.first[outputs:] - blend.first[:-outputs]).max(initial=0))
    assert blend.pitch
    return outputs * blend.pitch.numerator // blend.pitch.denominator + 1


def _window(columns: Blend, channels: int, lanes: int) -> int:
    """The vectors of a row that hold all taps of a vector of outputs, or 0 if they are too many."""
    covered = larger(columns.taps, 1) * channels
    if isinstance(columns, Table):
        vectors = columns.columns(channels, 0, lanes)[0].reshape(-1, lanes)
        reach = int((vectors.max(axis=1) - vectors[:, 0]).max()) + covered
        return ceil_divide(reach, lanes) if reach <= _WIDEST_WINDOW * lanes else 0
    reach = (_longest_step(columns, ceil_divide(lanes - 1, channels)) + 1) * channels - 1 + covered
    window = next((n for n in (2, _WIDEST_WINDOW) if example(reach) <= n * lanes), 0)
    return window if window and reach <= window * lanes else 0


def _is_built_in(blend: Blend) -> bool:
    return not varies(blend.taps) and blend.taps in _BUILT_IN_TAPS


def _axis(blend: Blend, table: Any) -> Axis:
    return Axis(table, blend.taps if _is_built_in(blend) else kl.runtime(blend.taps))
