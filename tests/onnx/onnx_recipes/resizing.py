"""Recipes for resizing, and for grids of samples."""

import numpy as np

from onnx_recipes.registry import F32, FLAG, recipe

_SCALES = [1 / 3, 0.3, 0.5, 0.6, 2 / 3, 0.7, 0.9, 1, 1.1, 1.2, 4 / 3, 1.5, 1.7, 2, 2.3, 3]


def _image(n, mode):
    shape = [1, 2, n.between(4, 14), n.pick(n.between(4, 30), n.between(4, 30), 640)]
    if mode in (None, "nearest"):
        return n.data(shape)
    return n.data(
        shape, "mild", n.pick(F32, F32, np.dtype("float16"), F32 if n.calm else n.dtype())
    )


@recipe("Upsample")
def upsample(n):
    mode = n.pick("nearest", "linear" if n.version >= 7 else "bilinear")
    n.set(mode=mode)
    _image(n, mode)
    scales = [float(n.pick(*(x for x in _SCALES if x >= 1))) for _ in range(2)]
    n.set(height_scale=scales[0], width_scale=scales[1])
    if n.version >= 7:
        n.either("scales", [1.0, 1.0, *scales])


@recipe("Resize")
def resize(n):
    mode = n.maybe(mode=["nearest", "nearest", "linear", "cubic"][: 3 + (n.version >= 11)])
    x = _image(n, mode)
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    coordinates += ["tf_crop_and_resize"] + ["half_pixel_symmetric"] * (n.version >= 19)
    coordinates += ["tf_half_pixel_for_nn"] * (n.version == 11)
    cropped = n.maybe(coordinate_transformation_mode=coordinates) == "tf_crop_and_resize"
    n.maybe(nearest_mode=["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    n.maybe(cubic_coeff_a=[-0.5, -0.75], extrapolation_value=[0.0, 7.0])
    if mode in ("linear", "cubic") and (n.maybe(antialias=FLAG) or mode == "cubic"):
        n.maybe(exclude_outside=FLAG)
    axes = n.maybe(axes=[[2, 3], [3, 2], [-1, -2]])
    kept = [] if axes else [1, 1]
    if n.version >= 11:
        starts, ends = ([n.pick(*each) for _ in "hw"] for each in ([0, 0.2, -0.1], [0.6, 1, 1.2]))
        roi = [0] * len(kept) + starts + kept + ends if cropped else []
        n.given(roi, F32, is_data=False) if cropped or n.version == 11 else n.inputs.append(None)
    if n.version < 11 or n.chance():
        n.parameter([*kept, n.pick(*_SCALES), n.pick(*_SCALES)])
    else:
        n.parameter([]) if n.version == 11 else n.inputs.append(None)
        n.parameter([*x.shape[: len(kept)], n.between(1, 24), n.between(1, 40)])
        if axes:
            n.maybe(keep_aspect_ratio_policy=["stretch", "not_larger", "not_smaller"])


@recipe("AffineGrid")
def affine_grid(n):
    rank, batch = n.pick(2, 3), n.between(1, 2)
    n.data([batch, rank, rank + 1], "mild")
    n.parameter([batch, 1, *n.between(2, 6, rank)])
    n.maybe(align_corners=FLAG)
