"""Recipes for the operators that scatter, sort, select, suppress and sample."""

from math import prod

import numpy as np
from onnx_generator import Unfit
from onnx_oracle import _evaluator, _run, exception

from onnx_recipes.registry import FLAG, recipe


def _reduction(n):
    choices = ["none", "add", "mul"] + ["max", "min"] * (n.version >= 18)
    reduction = n.maybe(reduction=choices + ["mean"] * 2 * (n.version >= 29)) or "none"
    if reduction == "mean" and n.dtype().kind == "b":
        raise Unfit
    return reduction


def _tuples(n, extents, shape):
    if not all(extents):
        raise Unfit
    return n.rng.integers(np.negative(extents), extents, (*shape, len(extents)))


@recipe("GatherND")
def gather_nd(n):
    x = n.first(1)
    batch = n.maybe(batch_dims=[n.between(0, x.ndim - 1)]) or 0
    shape = [*x.shape[:batch], *(n.pick(0, 1, 2, 5, 5) for _ in range(n.between(0, 2)))]
    n.given(_tuples(n, x.shape[batch : n.between(batch + 1, x.ndim)], shape))


@recipe("ScatterND")
def scatter_nd(n):
    values = "wild" if _reduction(n) == "none" else "mild"
    x = n.first(1, values=values)
    depth, shape = n.between(1, x.ndim), [n.pick(0, 1, 2, 3, 3) for _ in range(n.between(0, 2))]
    n.given(_tuples(n, x.shape[:depth], shape))
    n.data([*shape, *x.shape[depth:]], values)


@recipe("Scatter ScatterElements")
def scatter_elements(n):
    values = "wild" if _reduction(n) == "none" else "mild"
    x = n.first(1, values=values)
    axis = n.filled_axis(x, 0)
    shape = [n.between(min(extent, 1), extent) for extent in x.shape]
    shape[axis] = n.between(1, 6)
    n.given(n.rng.integers(-x.shape[axis] * (n.version >= 11), x.shape[axis], shape))
    n.data(shape, values)


@exception("ScatterND")
def _scatter_nd(step, *arrays, **_):
    """ONNX Runtime's threads take duplicates in any order."""
    wide = [x.astype("f4") if x.dtype == np.float16 else x for x in arrays]
    return _evaluator(step, wide)[0].astype(arrays[0].dtype)


@recipe("TensorScatter")
def tensor_scatter(n):
    x = n.first(3, empty=False)
    axis = n.maybe(axis=[n.between(1, x.ndim - 1), -1]) or -2
    room, shape = x.shape[axis], list(x.shape)
    shape[axis] = n.between(1, room)
    n.data(shape)
    last = 3 * room if n.maybe(mode=["linear", "circular"]) == "circular" else room - shape[axis]
    if n.optional():
        n.given(n.between(0, last, len(x)))


@recipe("MaxUnpool")
def max_unpool(n):
    x = n.first(3, 5, empty=False)
    size, strides = n.between(2, 3, x.ndim - 2), n.between(1, 2, x.ndim - 2)
    n.set(kernel_shape=size)
    strides = n.maybe(strides=[strides]) or 1
    pads = n.maybe(pads=[n.between(0, 1, x.ndim - 2) + [0] * (x.ndim - 2)]) or [0] * 2 * len(size)
    shape = [*x.shape[:2], *(np.subtract(x.shape[2:], 1) * strides + size - pads[: len(size)])]
    n.given(n.rng.integers(prod(shape), size=x.shape))
    if n.optional():
        n.parameter(np.add(shape, [0, 0, *n.between(0, 1, len(size))]))


@recipe("TopK")
def top_k(n):
    x = n.first(1)
    k = n.between(n.version == 1, x.shape[n.filled_axis(x, -1)])
    n.set(k=k) if n.has("k") else n.parameter([k])
    n.maybe(largest=FLAG, sorted=FLAG)
    n.outputs = 2


@exception("TopK")
def _top_k(step, x, *k, **attributes):
    """Without `sorted` any order is right. ONNX Runtime has it for few dtypes."""
    attributes.pop("sorted", None)
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape).astype("f4")
    indices = _run(step._replace(attributes=attributes), [ranks, *k])[1]
    return [np.take_along_axis(x, indices, attributes.get("axis", -1)), indices]


@recipe("NonZero")
def nonzero(n):
    n.first(1)


@recipe("Compress")
def compress(n):
    x = n.first(1)
    axis = n.maybe(axis=[n.axis(x.ndim)])
    n.data([max((x.size if axis is None else x.shape[axis]) - n.pick(0, 0, 1, 2), 0)])


@recipe("Unique")
def unique(n):
    x = n.first(1, values="mild", empty=False)
    if np.isnan(x).any():  # which ONNX Runtime's tree cannot hold
        raise Unfit
    n.maybe(sorted=FLAG, axis=[n.axis(x.ndim)])
    n.outputs = n.between(1, 4)


@exception("Unique")
def _unique(step, x, **_):
    """ONNX Runtime has it for few dtypes."""
    values, ranks = np.unique(x, return_inverse=True)
    found, *others = _run(step._replace(opset=11), [ranks.reshape(x.shape).astype("i8")])
    return [values[found], *others]


@recipe("NonMaxSuppression")
def non_max_suppression(n):
    images, classes, count = n.between(1, 2), n.between(1, 3), n.pick(1, 5, 40, 700)
    n.given(n.rng.integers(0, 9, (images, count, 4)))
    n.data([images, classes, count], "mild")
    n.maybe(center_point_box=FLAG)
    for choices in [0, 1, 5, 2**62], [0, 0.25, 0.5, 1], [-1, 0, 1.5]:
        if n.optional():
            n.given([n.pick(*choices)])


@recipe("RoiAlign")
def roi_align(n):
    x, count = n.first(4, 4, "mild", empty=False), n.pick(0, 1, 2, 5)
    first = n.rng.uniform(-3, max(x.shape[2:]), (count, 2))
    n.given(np.hstack([first, first + n.rng.uniform(0.1, 9, (count, 2))]))
    n.given(n.rng.integers(len(x), size=count))
    n.maybe(mode=["avg", "max"], sampling_ratio=[0, 1, 3], spatial_scale=[0.5, 1.0])
    n.maybe(output_height=[1, 3], output_width=[2, 5])
    n.maybe(coordinate_transformation_mode=["half_pixel", "output_half_pixel"])


@exception("RoiAlign")
def _roi_align(step, *arrays, **_):
    """ONNX Runtime lacks the newest version, which only adds a dtype."""
    return _run(step._replace(opset=min(step.opset, 21)), list(arrays))


@recipe("GridSample")
def grid_sample(n):
    x = n.first(4, 4 + (n.version >= 20), "mild", empty=False)
    blends = ["linear", "cubic"][: 6 - x.ndim] if n.version >= 20 else ["bilinear", "bicubic"]
    n.maybe(align_corners=FLAG, padding_mode=["zeros", "border", "reflection"])
    n.maybe(mode=["nearest", *blends])
    if min(x.shape[2:]) < 2 and n.attributes.get("align_corners"):  # ONNX Runtime divides by 0
        raise Unfit
    if x.dtype.kind != "f":
        n.set(mode="nearest")
    rank = x.ndim - 2
    n.given(n.rng.integers(-160, 161, (len(x), *n.between(1, 5, rank), rank)) / 64)


@exception("GridSample")
def _grid_sample(step, x, grid, **_):
    """ONNX Runtime has it only for floats of one dtype."""
    if x.dtype.kind == "f":
        return _run(step, [x.astype("f4"), grid.astype("f4")])[0].astype(x.dtype)
    numbers = np.arange(1, x.size + 1, dtype="f4").reshape(x.shape)
    (found,) = _run(step, [numbers, grid.astype("f4")])
    return np.append(x.dtype.type(0), x)[found.astype(int)]
