"""For each operator, a function that makes up a valid node: see `onnx_generator.Draft`."""

from math import prod

import numpy as np
from onnx import TensorProto, helper
from onnx_generator import Unfit

RECIPES = {}
F32, I32 = np.dtype("float32"), np.dtype("int32")
BYTES = np.dtype("uint8"), np.dtype("int8")
FLAG = [0, 1]
code_of = helper.np_dtype_to_tensor_dtype


def recipe(names):
    def register(function):
        RECIPES.update(dict.fromkeys(names.split(), function))
        return function

    return register


# Elementwise


@recipe("""Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Expm1
    Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Swish Tan
    Tanh ThresholdedRelu""")
def unary(n):
    n.first()
    n.maybe(alpha=[0.25, 1.0, 2.3], beta=[0.0, 0.6], gamma=[0.5, 3.0], approximate=["none", "tanh"])
    n.maybe(bias=[0.0, 1.5], lambd=[0.0, 1.5], detect_negative=FLAG, detect_positive=FLAG)
    n.maybe(consumed_inputs=[[0]])


@recipe("""Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Mod Mul Or Pow Sub Xor""")
def binary(n):
    x = n.first()
    shape = n.broadcastable(x.shape)
    if n.has("broadcast"):
        start, shape = n.between(0, x.ndim), x.shape
        if n.maybe(consumed_inputs=[[0]], broadcast=[0, 1, 1]):
            end = x.ndim if n.maybe(axis=[start]) is None else n.between(start, x.ndim)
            shape = x.shape[start:end]
    n.data(shape, n.pick("wild", "mild"))
    n.set(direction=n.pick("LEFT", "RIGHT"))
    n.set(fmod=1) if x.dtype.kind == "f" and n.version < 28 else n.maybe(fmod=FLAG)
    if not n.has("broadcast") and n.operator != "Pow" and n.chance(0.3):
        n.inputs.reverse()


@recipe("Max Mean Min Sum")
def variadic(n):
    values = "wild" if n.operator in ("Max", "Min") else "scaled"
    x = n.first(values=values)
    for _ in range(n.pick(0, 1, 2, 8)):
        n.data(n.narrower(x.shape) if n.version >= 8 else x.shape, values)
    n.maybe(consumed_inputs=[[0]])


@recipe("GeGLU SwiGLU")
def gated(n):
    n.data(n.first(values="mild").shape, "mild")
    n.maybe(approximate=["none", "tanh"], alpha=[0.5, 1.7])


@recipe("PRelu")
def prelu(n):
    x = n.first(1)
    n.data(n.narrower(x.shape) if n.version >= 7 else n.pick([1], x.shape[1:2] or [1]), "mild")
    n.maybe(consumed_inputs=[[0]])


@recipe("Where")
def where(n):
    n.inputs.append(None)
    x = n.first()
    n.data(n.broadcastable(x.shape))
    n.inputs[0] = n.source(n.mild(n.narrower(x.shape), np.dtype(bool)))


@recipe("Clip")
def clip(n):
    n.first()
    n.maybe(min=[-1.5, 0.0, 2.0], max=[-1.0, 0.5, 6.0], consumed_inputs=[[0]])
    for _ in range(2):
        if n.optional():
            n.given(np.nan_to_num(n.wild((), n.dtype()), posinf=np.inf, neginf=-np.inf))


@recipe("Cast CastLike")
def cast(n):
    n.first()
    n.maybe(saturate=FLAG, round_mode=["up", "down", "nearest"])
    to = code_of(n.dtype("T2"))
    n.set(to=to if n.version >= 6 else TensorProto.DataType.Name(to))
    if n.operator == "CastLike":
        n.data([2])


@recipe("Dropout")
def dropout(n):
    n.first()
    n.maybe(ratio=[0.0, 0.3], seed=[1], consumed_inputs=[[0]])
    n.set(is_test=1)
    for value in (0.3, False):
        if n.optional():
            n.parameter(value)
    n.outputs = n.pick(1, 2) if n.version >= 12 else 1


# Reductions and normalisations


@recipe("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""")
def reduction(n):
    x = n.first(values="wild" if n.operator in ("ReduceMax", "ReduceMin") else "scaled")
    if n.operator == "ReduceProd" and x.dtype.kind == "f" and x.size > 200:
        raise Unfit  # it would overflow or not, by the order of its factors
    n.maybe(keepdims=FLAG, noop_with_empty_axes=FLAG)
    if x.ndim and n.chance(0.8):
        n.either("axes", n.axes(x.ndim, fewest=int(n.has("axes"))))


@recipe("ArgMax ArgMin")
def extreme_index(n):
    n.filled_axis(n.first(1), 0)
    n.maybe(keepdims=FLAG, select_last_index=FLAG)


@recipe("CumSum")
def running_sum(n):
    n.parameter(n.axis(n.first(1, values="spiked").ndim))
    n.maybe(exclusive=FLAG, reverse=FLAG)


@recipe("Hardmax LogCumSumExp LogSoftmax LpNormalization Softmax")
def along_an_axis(n):
    x = n.first(1, values="scaled")
    n.maybe(p=[1, 2])
    if x.ndim == 1 or n.chance(0.8):
        n.set(axis=n.axis(x.ndim))


@recipe("LayerNormalization RMSNormalization")
def layer_norm(n):
    x = n.first(1, values="scaled", empty="batch")
    n.maybe(epsilon=[1e-12, 0.1], stash_type=[1])
    shape = x.shape[n.filled_axis(x, -1) :]
    n.data(n.pick(shape, n.narrower(shape)), "mild")
    if n.optional():
        n.data(shape, "mild")
    n.outputs = n.pick(1, len(n.schema.outputs))


@recipe("BatchNormalization GroupNormalization InstanceNormalization")
def channel_norm(n):
    batch = n.operator == "BatchNormalization"
    x = n.first(2 if batch else 3, values="spiked", empty=batch and "batch")
    groups = n.pick(*(k for k in range(1, 9) if x.shape[1] % k == 0))
    n.set(num_groups=groups, is_test=1, consumed_inputs=[0, 0, 0, 1, 1])
    n.maybe(epsilon=[1e-3, 0.1], momentum=[0.5], training_mode=[0], stash_type=[1])
    shape = x.shape[1:] if n.maybe(spatial=FLAG) == 0 and n.version == 7 else x.shape[1:2]
    for values in ["mild", "mild", "mild", "positive"][: 4 if batch else 2]:
        n.data(shape, values)


@recipe("MeanVarianceNormalization")
def mean_variance(n):
    n.data([3, 2, 5, 4], n.pick("mild", "scaled"))
    n.maybe(axes=[[0, 2, 3], [2, 3], [0, 1, 2, 3], [1, 2]], epsilon=[0.1])


@recipe("LRN")
def response_norm(n):
    n.first(3, 5, "spiked", empty="batch")
    n.set(size=n.pick(1, 2, 3, 4, 5))
    n.maybe(alpha=[0.01, 1.0], beta=[0.5, 1.0], bias=[0.5, 2.0])


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(n):
    x = n.first(2, values=n.pick("mild", "scaled"), empty=False)
    ignored = n.maybe(reduction=["none", "sum", "mean"], ignore_index=[-100, -1, 1])
    labels = n.rng.integers(x.shape[1], size=(len(x), *x.shape[2:]))
    n.given(np.where(n.rng.random(labels.shape) < 0.2, ignored or 0, labels))
    if n.optional():
        n.data(x.shape[1:2], "positive")
    n.outputs = n.pick(1, len(n.schema.outputs))


# Shapes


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


# Resizing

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


# Windows and products


def window(n, extents, dilates=True):
    """Sets the attributes of a window that fits these extents, and returns its size."""
    rank = len(extents)
    padding = n.maybe(auto_pad=["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    n.maybe(strides=[n.between(1, 3, rank)])
    dilations = (dilates and n.maybe(dilations=[n.between(1, 2, rank)])) or [1] * rank
    size = [n.between(1, min(4, (k - 1) // d + 1)) for k, d in zip(extents, dilations, strict=True)]
    if padding in (None, "NOTSET"):
        n.maybe(pads=[[n.between(0, k - 1) for k in size * 2]])
    return size


def _filters(n, x):
    groups = n.maybe(group=[k for k in (1, 2, 3, x.shape[1]) if x.shape[1] % k == 0]) or 1
    size = window(n, x.shape[2:])
    n.maybe(kernel_shape=[size])
    return groups, [groups * n.pick(1, 2, 3, 9), x.shape[1] // groups, *size]


@recipe("Conv")
def conv(n):
    _, shape = _filters(n, n.first(3, 5, "spiked", empty="batch"))
    n.data(shape, "mild")
    if n.optional():
        n.data(shape[:1], "mild")


@recipe("ConvTranspose")
def conv_transpose(n):
    x = n.first(3, 5, "spiked", empty="batch")
    groups, (filters, _, *size) = _filters(n, x)
    n.data([x.shape[1], filters // groups, *size], "mild")
    if n.optional():
        n.data([filters], "mild")
    strides, dilations = (n.attributes.get(k, [1] * len(size)) for k in ("strides", "dilations"))
    extra = n.maybe(output_padding=[[n.between(0, stride - 1) for stride in strides]]) or 0
    full = np.subtract(x.shape[2:], 1) * strides + np.subtract(size, 1) * dilations + 1 + extra
    if "pads" not in n.attributes and n.chance(0.3):
        n.set(output_shape=[max(int(k) - n.between(0, 3), 1) for k in full])


@recipe("AveragePool LpPool MaxPool")
def pool(n):
    x = n.first(3, 5, "wild" if n.operator == "MaxPool" else "scaled", empty="batch")
    n.set(kernel_shape=window(n, x.shape[2:]))
    n.maybe(ceil_mode=FLAG, count_include_pad=FLAG, storage_order=FLAG)
    if n.has("p"):
        n.maybe(p=[1, 2, 3] if n.version > 1 else [1.0, 2.0, 3.0])
    if len(n.schema.outputs) > 1 and np.isfinite(x).all() and n.chance():
        n.outputs = 2


@recipe("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(n):
    n.first(3, 5, "scaled", empty="batch")
    n.maybe(p=[1, 2, 3] if n.version > 1 else [1.0, 2.0, 3.0])


@recipe("MatMul")
def matmul(n):
    x = n.first(1, values="spiked")
    shape = n.pick([x.shape[-1]], [*n.broadcastable(x.shape[:-2]), x.shape[-1], n.pick(1, 3, 19)])
    n.data(shape, "mild" if x.dtype.kind == "f" else "wild")


@recipe("Gemm")
def gemm(n):
    x = n.first(*((1, 3) if n.version >= 29 else (2, 2)), "spiked")
    *rows, depth = (x.mT if n.maybe(transA=FLAG) and x.ndim > 1 else x).shape
    columns = n.pick(1, 3, 19)
    n.data([columns, depth] if n.maybe(transB=FLAG) else [depth, columns], "mild")
    if n.optional():
        broadcasts = n.maybe(broadcast=FLAG) or not n.has("broadcast")
        n.data(n.narrower([*rows, columns]) if broadcasts else [*rows, columns], "mild")
    n.maybe(alpha=[1.0, 2.0, 0.5], beta=[0.0, 1.0, 3.0, -0.5])


@recipe("GroupedMatMul")
def grouped_matmul(n):
    rows, depth = n.first(2, 2, "mild", empty=False).shape
    n.data([3, 5, depth] if n.maybe(transB=FLAG) else [3, depth, 5], "mild")
    n.given(n.rng.integers(3, size=(rows, 2)))
    if n.optional():
        n.data([3, 5], "mild")


@recipe("CausalConvWithState")
def causal_conv(n):
    batch, channels, _ = n.first(3, 3, "mild", empty="batch").shape
    size, dilation = n.between(2, 4), n.maybe(activation=["none", "silu", "swish"], dilation=[1, 2])
    n.data([channels, 1, size], "mild")
    for shape in ([channels], [batch, channels, (size - 1) * (dilation or 1)]):
        if n.optional():
            n.data(shape, "mild")
    n.outputs = 2


@recipe("RotaryEmbedding")
def rotary_embedding(n):
    batch, heads, length = n.between(1, 3, 3)
    n.set(num_heads=heads)
    n.data(n.pick([batch, heads, length, 8], [batch, length, heads * 8]), "mild")
    half = (n.maybe(interleaved=FLAG, rotary_embedding_dim=[0, 4, 8]) or 8) // 2
    indexed = n.chance()
    for _ in range(2):
        n.data([9, half] if indexed else [batch, length, half], "mild")
    if indexed:
        n.given(n.rng.integers(9, size=(batch, length)))


@recipe("Attention ai.onnx.preview.FlexAttention")
def attention(n):
    (batch, heads, length), total = n.between(1, 3, 3), n.between(3, 5)
    flat, group = n.has("q_num_heads") and n.chance(), n.between(1, 2)
    dtype = n.dtype()
    for count, steps in ((heads * group, length), (heads, total), (heads, total)):
        n.data([batch, steps, count * 4] if flat else [batch, count, steps, 4], "mild", dtype)
    if flat:
        n.set(q_num_heads=heads * group, kv_num_heads=heads)
    n.maybe(scale=[0.1, 1.0], softcap=[0.0, 2.0], is_causal=FLAG, softmax_precision=[1])
    n.maybe(left_window_size=[-1, 2], right_window_size=[-1, 1], qk_matmul_output_mode=[0, 3])
    if n.operator == "Attention":
        past = n.pick(0, 2)
        if n.optional():
            mask = n.mild([length, total + past], n.pick(dtype, np.dtype(bool)))
            n.given(mask, mask.dtype)
        for _ in range(past):
            n.data([batch, heads, past, 4], "mild", dtype)
        n.outputs = n.pick(3, 4) if past else 1


@recipe("LinearAttention")
def linear_attention(n):
    heads, length = n.between(1, 2), n.pick(1, 1, 3)
    n.set(q_num_heads=heads, kv_num_heads=heads)
    rule = n.maybe(update_rule=["linear", "gated", "delta", "gated_delta"]) or "gated_delta"
    n.maybe(scale=[0.0, 0.5], chunk_size=[2], v_num_heads=[0, heads])
    for _ in range(3):
        n.data([2, length, heads * 4], "mild")
    n.data([2, heads, 4, 4], "mild", n.dtype("T"))
    for part, sign in (("gated", -1), ("delta", 0.3)):
        gate = sign * n.positive([2, length, heads], F32)
        n.given(gate) if part in rule else n.inputs.append(None)
    n.outputs = 2


# Quantisation


def step_and_zero(n, dtype, shape=(), floats=None):
    n.given(n.positive(shape, F32) * n.pick(0.01, 0.05), floats)
    n.data(shape, "wild", dtype)


@recipe(
    "QuantizeLinear DequantizeLinear com.microsoft.QuantizeLinear com.microsoft.DequantizeLinear"
)
def quantize(n):
    forward = "Dequantize" not in n.operator
    integers = n.pick(*BYTES) if not n.schema else n.dtype(n.schema.inputs[2].type_str)
    if n.schema:
        x = n.first(1)
    else:
        x = n.data(n.shape(2, empty=False), dtype=F32 if forward else integers)
    if forward and (x.dtype.kind == "f" and np.isnan(x).any()):
        raise Unfit  # no integer stands for NaN
    axis = n.axis(x.ndim)
    n.set(axis=axis)
    floats = x.dtype if forward and x.dtype.kind == "f" else n.dtype() if n.schema else F32
    shape = [x.shape[axis]] if n.has("axis") and n.chance() else []
    if n.schema and (block := n.maybe(block_size=[0, 0, 2, 3])):
        shape = list(x.shape)
        shape[axis] = -(-shape[axis] // block)
        if prod(shape) == 1:
            raise Unfit  # ONNX Runtime takes one scale as that of the whole tensor
    steps = n.pick(np.full(shape, 0.5), n.positive(shape, F32) * 0.05)
    n.given(steps if floats.kind == "f" else np.ceil(steps * 50), floats)
    if n.schema:
        n.maybe(saturate=[1], precision=[0, 1])
        n.maybe(output_dtype=[code_of(integers if forward else floats)])
    if integers != I32 and (not n.schema or n.optional()):
        n.data(shape, "wild", integers)


@recipe("DynamicQuantizeLinear")
def dynamic_quantize(n):
    n.given(n.pick(0, 1, 1, 1e4) * n.pick(n.mild, n.positive)(n.shape(2, empty=False), F32))
    n.outputs = 3


@recipe("ConvInteger QLinearConv")
def integer_conv(n):
    x, linear = n.first(3, 5, empty="batch"), n.operator == "QLinearConv"
    _, shape = _filters(n, x)
    if linear:
        step_and_zero(n, x.dtype)
    w = n.data(shape, dtype=x.dtype if linear and x.dtype.kind == "i" else None)
    if linear:
        step_and_zero(n, w.dtype, n.pick([], shape[:1]))
        n.given(n.pick(0.3, 1.1))
        n.data([], dtype=x.dtype)
        if n.optional():
            n.given(n.between(-999, 999, shape[0]))
    while not linear and len(n.inputs) < 4:
        if n.optional():
            n.data([])


@recipe("MatMulInteger QLinearMatMul")
def integer_matmul(n):
    x, linear, columns = n.first(1, empty=False), n.operator == "QLinearMatMul", n.pick(1, 3, 19)
    if linear:
        step_and_zero(n, x.dtype)
    w = n.data(n.pick(x.shape[-1:], *[[*n.pick((), x.shape[:-2]), x.shape[-1], columns]] * 4))
    by_column = n.pick([], [columns] if w.ndim == 2 else [])
    if linear:
        step_and_zero(n, w.dtype, by_column)
        n.given(n.pick(0.3, 1.1))
        n.data([], dtype=x.dtype)
    for shape in [] if linear else [[], by_column]:
        if n.optional():
            n.data(shape)


def _quantized(n, shape, dtype):
    n.data(shape, dtype=dtype)
    step_and_zero(n, dtype, floats=F32)


@recipe("""com.microsoft.QLinearAdd com.microsoft.QLinearMul com.microsoft.QLinearSigmoid
    com.microsoft.QLinearLeakyRelu com.microsoft.QLinearSoftmax com.microsoft.QLinearAveragePool
    com.microsoft.QLinearGlobalAveragePool""")
def linear_operator(n):
    name, dtype, shape = n.operator.split("QLinear")[1], n.pick(*BYTES), n.shape(4, empty=False)
    _quantized(n, shape, dtype)
    if name in ("Add", "Mul"):
        _quantized(n, n.narrower(shape), dtype)
    if name == "Softmax":
        n.set(opset=n.pick(11, 13), axis=n.axis(4))
        n.given(1 / 256, F32)
        n.given(np.iinfo(dtype).min, dtype)
        return
    step_and_zero(n, dtype, floats=F32)
    if name == "LeakyRelu":
        n.maybe(alpha=[0.2])
    elif name == "AveragePool":
        n.set(kernel_shape=window(n, shape[2:], dilates=False))
        n.maybe(ceil_mode=FLAG, count_include_pad=FLAG)
    elif name == "GlobalAveragePool":
        n.set(channels_last=n.pick(*FLAG))


@recipe("com.microsoft.QLinearConcat")
def linear_concat(n):
    dtype, shape = n.pick(*BYTES), n.shape(2, empty=False)
    step_and_zero(n, dtype, floats=F32)
    for _ in range(n.between(1, 3)):
        _quantized(n, shape, dtype)
    n.set(axis=n.axis(2))


@recipe("com.microsoft.QGemm")
def linear_gemm(n):
    dtype, (rows, depth, columns) = n.pick(*BYTES), n.shape(3, empty=False)
    _quantized(n, [depth, rows] if n.maybe(transA=FLAG) else [rows, depth], dtype)
    n.data([columns, depth] if n.maybe(transB=FLAG) else [depth, columns], dtype=BYTES[1])
    step_and_zero(n, BYTES[1], n.pick([], [columns]), F32)
    n.given(n.between(-999, 999, columns), I32) if n.chance() else n.inputs.append(None)
    n.maybe(alpha=[0.5, 1.0])
    if n.chance():
        n.given(0.7, F32)
        n.data([], dtype=dtype)
