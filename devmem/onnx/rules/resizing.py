"""Resize, and Upsample before it."""

from collections.abc import Sequence
from typing import Any

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.memory.tensor import Tensor
from devmem.onnx.rule import (
    Data,
    Known,
    OptionalInts,
    OptionalKnown,
    Value,
    on_host,
    require,
    rule,
)
from devmem.onnx.rules.elementwise import as_float
from devmem.ops.checks import axis_of
from devmem.ops.general.blends import Ratio
from devmem.ops.general.resize import scaled_extent
from devmem_shaders.sizes import larger, same


@rule("Upsample", "Resize", until=10)
def upsample(x: Data, scales: Known, *, mode: str = "nearest") -> Tensor:
    """Nearest rounds up on axes that shrink, as in ONNX Runtime."""
    factors = scales.ravel().tolist()
    shrinks = mode == "nearest" and len(factors) == x.ndim and min(factors, default=1) < 1
    if shrinks and tuple(map(scaled_extent, x.shape, factors)) != x.shape:
        for part, rounding in ((scales.clip(max=1), "ceil"), (scales.clip(min=1), "floor")):
            x = ops.resize(x, scales=part.tolist(), coordinates="asymmetric", nearest_mode=rounding)
        return x
    options: Any = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return resize(x, None, scales, mode=mode, **options)


@rule("Resize")
def resize(
    x: Data,
    roi: Value | None = None,
    scales: OptionalKnown = None,
    sizes: OptionalInts = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    axes = [axis_of("Resize", k, x.ndim) for k in (range(x.ndim) if axes is None else axes)]
    extents = [x.shape[axis] for axis in axes]
    factors = scales.ravel().tolist() if scales is not None and scales.size else None
    if len(factors or sizes or ()) != len(axes) or (factors and sizes):
        raise ShapeError(f"It needs either a scale or a size for each of {len(axes)} axes.")
    if sizes and keep_aspect_ratio_policy != "stretch":
        top, bottom = common = _common_scale(keep_aspect_ratio_policy, extents, sizes)
        factors = [common] * len(axes)
        sizes = [(2 * extent * top + bottom) // (2 * bottom) for extent in extents]
    require(mode == "nearest" or x.dtype.kind != "b", "linear and cubic resizing of booleans")
    cropped = coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None
    shape = sizes or [*map(scaled_extent, extents, factors or ())]
    moves = factors or coordinate_transformation_mode.startswith("tf_")
    if not cropped and (shape == extents if moves else same(shape, extents)):
        return x  # as in ONNX Runtime, even if the scales are not quite 1
    source = x if mode == "nearest" else as_float(x)
    y = ops.resize(
        source,
        sizes or None,
        scales=factors,
        axes=axes,
        mode=mode,
        coordinates=coordinate_transformation_mode,
        nearest_mode=nearest_mode,
        cubic_coeff_a=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        antialias=bool(antialias),
        roi=on_host(roi).tolist() if cropped else None,
        extrapolation_value=extrapolation_value
        if source.dtype.kind == "f"
        else int(extrapolation_value),
    )
    if source is x:
        return y
    if mode == "linear" and not antialias:
        # ONNX Runtime truncates. The factor keeps a whole result from falling just short.
        return ops.cast(y * (1 + 2.0**-21), x.dtype)
    return ops.cast(ops.round(y), x.dtype)


def _common_scale(policy: str, extents: Sequence[int], sizes: Sequence[int]) -> Ratio:
    if policy not in ("not_larger", "not_smaller"):
        raise InvalidModel(f"keep_aspect_ratio_policy cannot be {policy!r}.")
    best, *others = (Ratio(size, larger(n, 1)) for n, size in zip(extents, sizes, strict=True))
    for ratio in others:
        excess = ratio.numerator * best.denominator - best.numerator * ratio.denominator
        if excess < 0 if policy == "not_larger" else excess > 0:
            best = ratio
    if best.numerator <= 0:
        raise ShapeError(f"The sizes {sizes} must be positive.")
    return best
