"""Recipes for the operators that make, measure or rearrange tensors."""

from math import prod

import numpy as np
from onnx import TensorProto
from onnx_generator import Unfit

from onnx_recipes.registry import FLAG, code_of, recipe


@recipe("Shape")
def shape(n):
    n.first()
    n.maybe(start=[-99, -2, 0, 1, 99], end=[-99, -1, 0, 2, 99])


@recipe("ConstantOfShape")
def constant_of_shape(n):
    n.parameter(n.shape(n.between(0, 3)))
    n.maybe(value=[n.wild([1], n.dtype("T2"))])


@recipe("Range")
def arange(n):
    dtype = n.dtype()
    if dtype.kind == "f":
        start, delta = n.pick(0, 1, -2.5), n.pick(0.1, 0.7, -0.3, 1, 1 / 3)
        limit = start + delta * n.pick(-2, 0, 3, 7, 10, 9.5)
    else:
        high = int(np.iinfo(dtype).max)
        delta = n.pick(1, -1, 3, -7, high // 8 + 1)
        start = n.pick(0, -5, -high // 2 + 99)
        limit = start + delta * n.between(-1, 4) + n.between(-1, 1)
    for value in (start, limit, delta):
        n.parameter(value)
    n.maybe(stash_type=[1])


@recipe("BlackmanWindow HammingWindow HannWindow")
def window_function(n):
    n.parameter(n.between(2, 40))
    n.maybe(periodic=FLAG, output_datatype=[1, 10], alpha=[0.6], beta=[0.4])


@recipe("Reshape")
def reshape(n):
    x = n.first()
    cut = n.between(0, x.ndim)
    shape = n.pick([prod(x.shape[:cut]), *x.shape[cut:]], [*x.shape[:cut], 1, prod(x.shape[cut:])])
    if not n.maybe(consumed_inputs=[[0]], allowzero=FLAG):
        kept = [k < x.ndim and extent == x.shape[k] for k, extent in enumerate(shape)]
        if any(extent == 0 and not same for extent, same in zip(shape, kept, strict=True)):
            raise Unfit
        shape = [0 if same and n.chance() else k for k, same in zip(shape, kept, strict=True)]
    if x.size and n.chance():
        shape[n.between(0, len(shape) - 1)] = -1
    n.either("shape", shape)


@recipe("Flatten")
def flatten(n):
    rank = n.first(1).ndim
    n.maybe(axis=[n.axis(rank), rank])


@recipe("Squeeze")
def squeeze(n):
    x = n.first()
    if axes := [axis for axis in n.axes(x.ndim) if x.shape[axis] == 1]:
        n.either("axes", axes)


@recipe("Unsqueeze")
def unsqueeze(n):
    rank, count = n.first().ndim, n.between(1, 2)
    n.either("axes", n.axes(rank + count, count)[:count])


@recipe("Transpose")
def transpose(n):
    n.maybe(perm=[n.rng.permutation(n.first(1, 5).ndim).tolist()])


@recipe("Expand")
def expand(n):
    n.parameter(n.broadcastable(n.first().shape))


@recipe("Tile")
def tile(n):
    rank = n.first(1).ndim
    for value in [n.between(1, 3), n.axis(rank)] if n.version < 6 else [n.between(0, 3, rank)]:
        n.parameter(value)


@recipe("Concat")
def concat(n):
    x = n.first(1)
    axis, shape = n.axis(x.ndim), list(x.shape)
    if axis != 1 or n.version >= 4:
        n.set(axis=axis)
    for _ in range(n.between(0, 3)):
        shape[axis] = n.pick(0, 1, 2, 5)
        n.data(shape)


@recipe("Split")
def split(n):
    x = n.first(1)
    axis = n.maybe(axis=[n.axis(x.ndim)]) or 0
    extent, n.outputs = x.shape[axis], n.between(1, 3)
    uneven = n.has("num_outputs") and -(-extent // n.outputs) * (n.outputs - 1) < extent
    if extent and (uneven or extent % n.outputs == 0) and n.chance():
        n.set(num_outputs=n.outputs)
    else:
        cuts = sorted(n.between(0, extent, n.outputs - 1))
        n.either("split", np.diff([0, *cuts, extent]).tolist())


@recipe("Slice")
def slice_of(n):
    x = n.first(1)
    axes = n.axes(x.ndim)
    limits = np.iinfo(np.int64 if n.has("starts") else n.dtype("Tind"))

    def bound(axis):
        near = n.between(-x.shape[axis] - 2, x.shape[axis] + 2)
        return n.pick(near, near, near, 0, -1, 99, -99, limits.min, limits.max)

    for name in ("starts", "ends"):
        n.either(name, [bound(axis) for axis in axes])
    if n.has("axes") or n.optional():
        n.either("axes", axes)
    if n.optional():
        n.parameter([n.pick(1, -1, -1, 2, -2, -3, 99, limits.max, -limits.max) for _ in axes])


@recipe("Pad")
def pad(n):
    x = n.first(1)
    modes = ["constant", "reflect", "edge", "wrap"][: 1 if not x.size else 3 + (n.version >= 19)]
    mode = n.maybe(value=[0.0, -1.5, np.inf], mode=modes)
    axes = n.axes(x.ndim) if n.version >= 18 and n.chance() else None
    extents = [x.shape[axis] for axis in axes or range(x.ndim)]
    pads = [n.between(-((k - 1) // 2) if n.chance(0.2) and k else 0, 3) for k in extents * 2]
    if mode == "reflect":  # at most what is left after cropping
        left = np.add(extents, np.reshape(pads, (2, -1)).clip(None, 0).sum(0))
        pads = np.minimum(pads, np.tile(left, 2) - 1).tolist()
    n.either("paddings" if n.version == 1 else "pads", pads)
    if n.optional():
        n.parameter(n.wild((), x.dtype))
    if axes:
        n.parameter(axes)


@recipe("CenterCropPad")
def center_crop_pad(n):
    x = n.first(1, empty=False)
    n.parameter(n.between(1, 8, len(n.maybe(axes=[n.axes(x.ndim)]) or x.shape)))


@recipe("Gather GatherElements")
def gather(n):
    x = n.first(1)
    axis = n.filled_axis(x, 0)
    shape = [n.pick(0, 1, 2, 3, 5) for _ in range(n.between(0, 2))]
    if n.operator == "GatherElements":
        shape = [n.between(min(extent, 1), extent) for extent in x.shape]
        shape[axis] = n.between(1, 6)
    n.given(n.rng.integers(-x.shape[axis] * (n.version >= 11), x.shape[axis], shape))


@recipe("DepthToSpace SpaceToDepth")
def blocks(n):
    size = n.between(1, 3)
    factors = [1, size**2, 1, 1] if n.operator == "DepthToSpace" else [1, 1, size, size]
    n.data(np.multiply(n.between(1, 3, 4), factors))
    n.set(blocksize=size)
    n.maybe(mode=["DCR", "CRD"])


@recipe("Trilu")
def triangle(n):
    n.first(2)
    n.maybe(upper=FLAG)
    if n.optional():
        n.given(n.pick(0, 1, -1, 3, -4, 2**40, -(2**40)))


@recipe("EyeLike")
def eye(n):
    n.first(2, 2)
    n.maybe(k=[0, 1, -2, 99], dtype=[code_of(n.dtype("T2"))])


@recipe("OneHot")
def one_hot(n):
    indices = np.nan_to_num(n.wild(n.shape(n.between(1, 3)), n.dtype()))
    n.given(indices if n.version >= 11 else indices.clip(0))
    n.parameter(n.pick(1, 4, [5]))
    n.data([2])
    n.maybe(axis=[n.axis(indices.ndim + 1), -1])


@recipe("Pack Unpack")
def packing(n):
    bits, count, rows = n.between(1, 8), n.between(1, 20), n.between(1, 3)
    radix, group = n.pick((3, 5), (6, 3))  # each group takes one byte
    grouped = n.chance(0.3)
    n.set(radix=radix, group_size=group) if grouped else n.set(bits=bits)
    turned = n.maybe(axis=[0, -1]) == 0
    if n.operator == "Pack":
        n.maybe(output_type=[TensorProto.UINT8, TensorProto.UINT32])
        x = n.rng.integers(radix if grouped else 1 << bits, size=(rows, count))
    elif grouped:
        count, x = count * group, n.rng.integers(radix**group, size=(rows, count), dtype="u1")
    else:
        x = n.wild((rows, -(-count * bits // (8 * n.dtype().itemsize))), n.dtype())
    n.given(x.T if turned else x, x.dtype if n.operator == "Unpack" else None)
    if n.operator == "Unpack":
        n.parameter(count)
