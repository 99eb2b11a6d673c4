"""Resize, and Upsample before it."""

from collections.abc import Sequence
from math import floor

from devmem import ops
from devmem.errors import InvalidModel, ShapeError
from devmem.onnx.rule import Data, Known, OptionalInts, OptionalKnown, Value, on_host, require, rule
from devmem.ops.checks import axis_of
from devmem.tensor import Tensor


@rule("Upsample", "Resize", until=10)
def upsample(x: Data, scales: Known, *, mode: str = "nearest") -> Tensor:
    require(mode != "nearest" or (scales >= 1).all(), "shrinking by nearest before opset 11")
    return resize(
        x,
        None,
        scales,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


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
    factors = scales.ravel().tolist() if scales is not None and scales.size else None
    if len(factors or sizes or ()) != len(axes) or (factors and sizes):
        raise ShapeError(f"It needs either a scale or a size for each of {len(axes)} axes.")
    if sizes and keep_aspect_ratio_policy != "stretch":
        extents = [x.shape[axis] for axis in axes]
        factors = [_common_scale(keep_aspect_ratio_policy, extents, sizes)] * len(axes)
        sizes = [floor(extent * factors[0] + 0.5) for extent in extents]
    require(coordinate_transformation_mode != "tf_half_pixel_for_nn", "tf_half_pixel_for_nn")
    cropped = coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None
    return ops.resize(
        x,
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
        if x.dtype.kind == "f"
        else int(extrapolation_value),
    )


def _common_scale(policy: str, extents: Sequence[int], sizes: Sequence[int]) -> float:
    if policy not in ("not_larger", "not_smaller"):
        raise InvalidModel(f"keep_aspect_ratio_policy cannot be {policy!r}.")
    ratios = [size / max(extent, 1) for extent, size in zip(extents, sizes, strict=True)]
    return min(ratios) if policy == "not_larger" else max(ratios)
