"""Resizing, as ONNX defines it. Each axis has a table of indices and weights."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil, prod
from typing import Any, TypeAlias, cast

import numpy as np

import devmem_shaders as kl
from devmem.errors import InvalidArgument, LimitExceeded, ShapeError
from devmem.launch.assignment import in_memory_order, sweep_of
from devmem.launch.expression import passing
from devmem.launch.layout import (
    bindable_extent,
    broadcast,
    expanded,
    layout_of,
    memory_order,
    narrowed,
    picked,
    stacked,
    view,
)
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, launch, new_result, target
from devmem.launch.reads import Reads, Use, not_local, resampled, unknown
from devmem.launch.traits import Arguments, Halving, Makes, ignoring, is_ordinary
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    axes_of,
    check_tensor,
    count_of,
    integers,
    one_of,
    real,
    with_host_options,
)
from devmem.ops.general.arithmetic import not_equal, where
from devmem.ops.general.blends import Blend, Ratio, Table, blend_of, bounds_of
from devmem.ops.general.slide import MOST_TAPS
from devmem.spec import checked_shape
from devmem_shaders.kernels.blends import ROUNDINGS, Filtered, Inside, Places, Rounded
from devmem_shaders.kernels.indexing import resample
from devmem_shaders.sizes import (
    at_most,
    ceil_divide,
    depends_on_data,
    example,
    larger,
    pinned,
    power_of_two_above,
    same,
    varies,
    within,
)

Scale: TypeAlias = float | Fraction | Ratio
_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_LONGEST_IN_F32 = 1 << 23
"""On a longer axis, an f32 cannot name the centre of each element."""


def _halving(arguments: Arguments) -> Halving | None:
    bounded = arguments["mode"] != "cubic" and is_ordinary(arguments["extrapolation_value"])
    return Halving(Makes.BLENDS, [arguments["x"]]) if bounded else None


def _reads_of_resize(use: Use) -> Reads:
    coordinates, scales, sizes, axes, mode = (
        use.arguments[key] for key in ("coordinates", "scales", "sizes", "axes", "mode")
    )
    count = count_of(scales if sizes is None else sizes)
    axes = axes_of("resize", range(-count, 0) if axes is None else axes, use.operand.ndim)
    if use.axis not in axes:
        return Reads(use.axis)
    old, new = use.operand.shape[use.axis], use.result.shape[use.axis]
    if scales is not None and np.ravel(scales)[axes.index(use.axis)] * old != new:
        raise unknown("resizes by a factor that does not give its result's size")
    if old == new and coordinates != "tf_crop_and_resize":
        return Reads(use.axis)
    if coordinates in ("align_corners", "tf_crop_and_resize"):
        raise not_local(f"resizes with {coordinates}, whose samples move with the image's size")
    radius = 2 if mode == "cubic" else 1
    return resampled(use, radius, widens=use.arguments["antialias"], blends=mode != "nearest")


@with_host_options
@operator(reads=_reads_of_resize, halving=_halving, without_sizes=ignoring("sizes"))
def resize(
    x: Tensor,
    sizes: Sequence[int] | None = None,
    *,
    scales: Sequence[Scale] | None = None,
    axes: Sequence[int] | None = None,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    roi: Sequence[float] | None = None,
    extrapolation_value: float = 0,
) -> Tensor:
    """Resample to these `sizes`, or by these `scales`, along `axes`: by default the last ones.

    `mode` is "nearest", "linear" or "cubic", and `coordinates` is ONNX's
    `coordinate_transformation_mode`. With both `sizes` and `scales`, the scales place the samples.

    Positions follow from `sizes` or from a `Fraction` exactly. A float scale counts as an f32 and
    takes ONNX Runtime's f32 arithmetic, in which 640 * 0.7 is 448 and 3 / (1 / 3) is 9.
    """
    one_of("resize: mode", mode, ("nearest", "linear", "cubic"))
    one_of("resize: coordinates", coordinates, _COORDINATES)
    one_of("resize: nearest_mode", nearest_mode, ROUNDINGS)
    sharpness = real("resize: cubic_coeff_a", cubic_coeff_a) if mode == "cubic" else None
    check_tensor("resize: x", x, dtypes=() if mode == "nearest" else FLOATS)
    if sizes is None and scales is None:
        raise InvalidArgument("resize needs `sizes` or `scales`.")
    count = count_of(scales if sizes is None else sizes)
    axes = axes_of("resize", range(-count, 0) if axes is None else axes, x.ndim)
    extents, count = [x.shape[axis] for axis in axes], len(axes)
    if scales is not None:
        scales = _reals("scales", scales, count)
        if any(not isinstance(each, Ratio) and np.float32(float(each)) <= 0 for each in scales):
            raise InvalidArgument(f"resize: scales must be positive, not {scales}.")
    if sizes is None:
        sizes = [scaled_extent(n, scale) for n, scale in zip(extents, scales or (), strict=True)]
    sizes = integers("resize: sizes", sizes, count, least=0)
    shape = checked_shape([sizes[axes.index(k)] if k in axes else n for k, n in enumerate(x.shape)])
    changing = [(n, size) for n, size in zip(extents, sizes, strict=True) if not same(n, size)]
    if same(prod(shape), 0) or any(size == 0 for _, size in changing):
        return empty(shape, x.dtype)
    if any(n == 0 for n, _ in changing):
        raise ShapeError(f"resize: cannot make the shape {shape} of the empty shape {x.shape}.")
    crops = [0.0] * count + [1.0] * count if roi is None else _reals("roi", roi, 2 * count)

    blends, masks = {}, {}
    for k, (axis, extent, size) in enumerate(zip(axes, extents, sizes, strict=True)):
        scale = scales[k] if scales else Ratio(size, extent)
        places = _places(coordinates, extent, size, scale, *map(float, crops[k::count]))
        if _stays(places, accidentally=mode != "nearest"):
            continue
        pitch = _pitch(places)
        if places.coordinates == "tf_crop_and_resize":
            masks[axis] = blend_of(Inside(places), size, 0, None)
        if mode == "nearest":
            blends[axis] = blend_of(Rounded(places, nearest_mode), size, 0, pitch)
        else:
            formula = _filter(places, scale if antialias else 1, sharpness, bool(exclude_outside))
            blends[axis] = blend_of(formula, size, 2 * formula.reach, pitch)
    result = _resample_all(x, blends)
    for axis, inside in masks.items():
        if not (isinstance(inside, Table) and inside.first.all()):
            mask = expanded(picked(inside.on_device(), 0, 0), range(1, x.ndim - axis))
            result = where(not_equal(mask, 0), result, extrapolation_value)
    return result


def _reals(what: str, values: Any, count: int) -> list[Any]:
    if isinstance(values, list) and [*map(type, values)] == [Ratio] * count:
        return [*values]
    numbers: list[Any] = [
        value if isinstance(value, Fraction) else real(f"resize: {what}", value)
        for value in np.array(values, object).flat
    ]
    if len(numbers) != count or not all(abs(number) < 2**30 for number in numbers):
        raise InvalidArgument(f"resize: {what} must be {count} numbers below 2**30, not {values}.")
    return numbers


def scaled_extent(extent: int, scale: Scale) -> int:
    if isinstance(scale, Fraction | Ratio):
        return extent * scale.numerator // scale.denominator
    top, bottom = max(scale, 1).as_integer_ratio()
    in_f32 = extent <= _LONGEST_IN_F32 * bottom // top
    factor = np.float32(scale) if in_f32 else np.float64(scale)
    top, bottom = factor.as_integer_ratio()
    if varies(extent) and top < 256 and within(extent, (2**24 if in_f32 else 2**53) // max(top, 1)):
        return extent * top // bottom  # the product is exact
    if varies(extent) and in_f32:
        # A product that is within half a unit in the last place of a whole number rounds to it.
        half_unit = power_of_two_above(extent * top // bottom, 24)
        return (extent * top * 2**25 // bottom + half_unit) // 2**25
    return int(pinned(extent) * factor)


def _places(
    coordinates: str, extent: int, size: int, scale: Scale, start: float, end: float
) -> Places:
    cropped = coordinates == "tf_crop_and_resize"
    if cropped and (start, end) == (0, 1) and (same(size, extent) or size > 1):
        coordinates, cropped = "align_corners", False
    if size > 2**30 or extent > 2**30:  # a kernel's numerators and bounds would overflow
        size, extent = pinned(size), pinned(extent)
    if coordinates == "align_corners" and not isinstance(scale, Fraction | Ratio):
        scale = Ratio(size, extent)
    if isinstance(scale, Fraction | Ratio):
        outputs, inputs = Ratio(scale.numerator, scale.denominator).reduced()
        if not cropped and outputs < 2**31 and inputs < 2**31:
            return Places(coordinates, extent, size, outputs, inputs, None, (0.0, 1.0), False)
        scale = 1.0 if cropped else outputs / inputs
    in_f32 = extent <= _LONGEST_IN_F32 and size <= _LONGEST_IN_F32
    return Places(coordinates, extent, size, 1, 1, float(scale), (start, end), in_f32)


def _stays(places: Places, *, accidentally: bool) -> bool:
    """Whether each output lies on the input of its index.

    A filter would still spread infinities, so for it even sizes that `accidentally` agree count.
    """
    coordinates, extent, size, outputs, inputs, scale, *_ = places
    if not varies(extent) and not varies(size) and not varies(outputs) and not varies(inputs):
        index = np.arange(size if size == extent else 0)
        return size == extent and np.array_equal(places.at(index), index)
    if coordinates.startswith("tf_") or scale not in (None, 1):
        return False
    sizes = [size] if coordinates == "align_corners" else [size, outputs]
    others = [extent, inputs][: len(sizes)]
    return same(sizes, others) or (accidentally and sizes == others)


def _pitch(places: Places) -> Ratio | None:
    """None for a crop, and for a scale that does not fit the sizes."""
    coordinates, extent, size, outputs, inputs, scale, _, in_f32 = places
    if coordinates == "align_corners":
        return Ratio(extent - 1, larger(size - 1, 1))
    if coordinates == "tf_crop_and_resize":
        return None
    if scale is not None:
        outputs, inputs = (float(np.float32(scale)) if in_f32 else scale).as_integer_ratio()
        if inputs > 2**40 or outputs > 2**40 or not same(size, scaled_extent(extent, scale)):
            return None
    elif not (same((size, extent), (outputs, inputs)) or same(size, extent * outputs // inputs)):
        return None
    return Ratio(inputs, outputs)


def _filter(places: Places, scale: Scale, a: float | None, exclude_outside: bool) -> Filtered:
    """A scale below 1 widens the filter."""
    radius, stretch = 1 if a is None else 2, None
    if isinstance(scale, Ratio) and any(map(varies, scale)):
        reach = larger(ceil_divide(radius * scale.denominator, scale.numerator), radius)
        places = places._replace(outputs=scale.numerator, inputs=scale.denominator)
    else:
        stretch = min(
            float(Fraction(*map(pinned, scale)) if isinstance(scale, Ratio) else scale), 1.0
        )
        reach = ceil(radius / stretch)
    if 2 * reach > MOST_TAPS:
        raise LimitExceeded(f"resize: a filter has at most {MOST_TAPS:,} taps, not {2 * reach:,}.")
    return Filtered(places, reach, stretch, a, exclude_outside)


def _resample_all(x: Tensor, blends: dict[int, Blend]) -> Tensor:
    """Two axes share a pass if they have few taps. Those that shrink most go first."""
    dtype, order = x.dtype, memory_order(x)
    axes = [k for k, blend in blends.items() if not _copies(blend, x.shape[k])]
    growth = {k: example(blends[k].size) / max(example(x.shape[k]), 1) for k in axes}
    axes.sort(key=lambda k: (growth[k], -order.index(k)))
    while axes:
        taps = prod(larger(blends[k].taps, 1) for k in axes[:2])
        gathers = order[-1] in axes[:2]  # lane by lane, for each tap
        together = 2 if at_most(taps, 1 if gathers else 4) else 1
        chosen, axes = {k: blends[k] for k in order if k in axes[:together]}, axes[together:]
        shape = [chosen[k].size if k in chosen else n for k, n in enumerate(x.shape)]
        stored = "float32" if axes and not same(taps, 1) else dtype
        out = (empty if axes else new_result)(shape, stored, layout_of(x))
        _resample(out, x, chosen)
        x = out
    return x


def _copies(blend: Blend, extent: int) -> bool:
    fits = isinstance(blend, Table) and not blend.taps and same(blend.size, extent)
    return fits and np.array_equal(blend.on_host().first, range(blend.size))


def _resample(out: Tensor, x: Tensor, blends: dict[int, Blend]) -> None:
    """`blends` are by axis, from the slowest in memory."""
    axis, *_ = axes = list(blends)
    if not blends[axis].pitch and x.shape[axis] > bindable_extent(x, axis) and out.shape[axis] > 1:
        # The device cannot know what this table holds, so each half is given only what it reads.
        first, weights, _ = blends[axis].on_host()
        for half in (range(len(first) // 2), range(len(first) // 2, len(first))):
            reach = first[half].min(), first[half].max() + max(len(weights) - 1, 0)
            low, high = np.clip(reach, 0, x.shape[axis] - 1)
            part = Table(first[half] - low, weights[:, half], None)
            source = narrowed(x, axis, range(int(low), int(high) + 1))
            _resample(narrowed(out, axis, half), source, blends | {axis: part})
        return
    tables = [blend.on_device() for blend in blends.values()]
    lookups = [
        broadcast(expanded(picked(rows, 0, 0), range(1, out.ndim - k)), out.shape)
        for k, rows in zip(axes, tables, strict=True)
    ]
    rest = view(x, out.shape, [0 if k in axes else step for k, step in enumerate(x.strides)])
    out, source, *lookups = in_memory_order([out, rest, *lookups])
    for k in reversed(axes):
        source = stacked(source, x.shape[k], x.strides[k])
    lookups = [
        stacked(lookup, rows.shape[0], rows.strides[0])
        for lookup, rows in zip(lookups, tables, strict=True)
    ]
    # Bounds take time. They are of use for bands of rows, and for an axis beyond one binding.
    banded = axis if same(lookups[0].strides[-1], 0) else None
    bounds = tuple(
        bounds_of(blend)
        if blend.pitch and (k == banded or x.shape[k] > bindable_extent(x, k))
        else None
        for k, blend in blends.items()
    )
    grid, sweep = sweep_of([out, source], long_loops=True)
    wrap = passing([out, source, *lookups], len(grid), 4 + 5 * len(axes))
    taps = tuple(kl.shaped(larger(blend.taps, 1)) for blend in blends.values())
    along_vectors = same((lookups[-1].strides[-1], x.strides[axes[-1]]), (1, 1)) and sweep.lanes > 1
    permutes = along_vectors and target().serial and x.dtype.kind != "b"
    nearby = permutes and _lies_nearby(blends[axes[-1]], sweep.lanes)
    operands = wrap(out), wrap(source), tuple(map(wrap, lookups))
    launch(resample, grid, *operands, bounds, taps, sweep, nearby)


def _lies_nearby(blend: Blend, lanes: int) -> bool:
    """Whether each vector of its indices starts with its lowest, and spans less than a vector."""
    if isinstance(blend, Table):
        distances = blend.first - blend.first[::lanes].repeat(lanes)[: blend.size]
        return bool(distances.min() >= 0 and distances.max() < lanes)
    if not blend.pitch:
        return False
    # Floats may stretch a step, but not half a step to more than a whole one.
    exact = cast(Rounded | Filtered, blend.formula).places.scale is None
    # A condition on data would make a saved program refuse the other outcome.
    holds = at_most if any(map(depends_on_data, blend.pitch)) else within
    return holds(blend.pitch.numerator * (1 if exact else 2), blend.pitch.denominator)
