"""Recipes for the operators that ONNX Runtime's optimisers and dynamic quantiser write."""

import numpy as np
from onnx_oracle import Step, evaluate, exception

from onnx_recipes.products import window
from onnx_recipes.quantization import step_and_zero
from onnx_recipes.registry import BYTES, F32, FLAG, I32, recipe


def qualified(names):
    return " ".join(f"com.microsoft.{name}" for name in names.split())


def floats(n, *shape):
    return n.data(shape, "mild", F32)


def perhaps(n, *shape):
    floats(n, *shape) if n.chance() else n.inputs.append(None)


@recipe(qualified("Gelu MemcpyFromHost MemcpyToHost QuickGelu Scale ThresholdedRelu"))
def unary(n):
    floats(n, *n.shape(n.between(1, 3)))
    if n.operator.endswith(("QuickGelu", "Relu")):
        n.set(alpha=n.pick(1.0, 1.702))
    if n.operator.endswith("Scale"):
        n.set(scale=2.5)


@recipe(qualified("Affine ParametricSoftplus ScaledTanh"))
def scaled(n):
    floats(n, *n.shape(2))
    n.set(alpha=0.7, beta=n.pick(-0.5, 2.0))


@recipe(qualified("BiasAdd BiasGelu BiasSplitGelu FastGelu GemmFastGelu"))
def biased(n):
    shape = floats(n, *n.shape(2, empty=False), 2 * n.between(1, 9)).shape
    if "Gemm" in n.operator:
        shape = floats(n, shape[-1], 5).shape
    (perhaps if "Fast" in n.operator else floats)(n, shape[-1])
    if n.operator.endswith("Add"):
        floats(n, *shape)


@recipe(qualified("LayerNormalization SimplifiedLayerNormalization"))
def layer_norm(n):
    x = floats(n, *n.shape(2, empty=False), 6)
    axis = n.maybe(epsilon=[0.1], stash_type=[1], axis=[1, -1]) or -1
    for _ in range(1 if "Simplified" in n.operator else n.between(1, 2)):
        floats(n, *x.shape[axis:])


@recipe(qualified("SkipLayerNormalization SkipSimplifiedLayerNormalization"))
def skip_layer_norm(n):
    shape = floats(n, n.between(1, 3), n.between(1, 5), n.pick(6, 40)).shape
    floats(n, *n.pick(shape, shape[1:], (1, *shape[1:])))
    floats(n, shape[-1])
    for _ in range(1 if "Simplified" in n.operator else 2):
        perhaps(n, shape[-1])
    n.maybe(epsilon=[1e-5, 0.1])


@recipe(qualified("EmbedLayerNormalization QEmbedLayerNormalization"))
def embedding(n):
    shape, quantized = (n.between(1, 3), n.between(1, 6)), "QEmbed" in n.operator
    dtype, segmented = n.pick(*BYTES) if quantized else F32, n.chance()

    def integers(limit, wanted=True):
        n.given(n.rng.integers(limit, size=shape), I32) if wanted else n.inputs.append(None)

    def each_table(make):
        for k, size in enumerate([(9, 8), (7, 8), (2, 8), (8,), (8,)]):
            make(size) if segmented or k != 2 else n.inputs.append(None)

    integers(9)
    integers(2, segmented)
    each_table(lambda size: n.data(size, "mild", dtype))
    integers(2, n.chance())
    if quantized:
        each_table(lambda _: n.given(n.positive((), F32), F32))
        each_table(lambda _: n.data((), "mild", dtype))
    else:
        integers(7, n.chance())
    n.outputs = 2 if quantized else n.between(2, 3)
    n.maybe(epsilon=[0.1])


@recipe(qualified("GroupNorm SkipGroupNorm"))
def group_norm(n):
    skips = "Skip" in n.operator
    last = skips or n.chance()
    shape = floats(n, *((2, 3, 5, 6) if last else (2, 6, 3, 5))).shape
    floats(n, 6)
    floats(n, 6)
    if skips:
        floats(n, *n.pick(shape, (2, 1, 1, 6), (2, 6)))
        perhaps(n, 6)
        n.outputs = 2
    n.set(groups=n.pick(1, 2, 3), activation=n.pick(*FLAG), channels_last=int(last), epsilon=0.01)


@recipe(qualified("FusedConv NhwcConv"))
def conv(n):
    groups = n.maybe(group=[1, 2]) or 1
    shapes = [(2, 4, 6, 7), (6, 4 // groups, *window(n, (6, 7), dilates=False))]
    n.attributes.pop("auto_pad", None)
    for shape in shapes:
        floats(n, *(np.take(shape, (0, 2, 3, 1)) if "Nhwc" in n.operator else shape))
    perhaps(n, 6)
    if "Fused" in n.operator:
        numbers = {"LeakyRelu": [0.1], "Clip": [-1.0, 2.0], "HardSigmoid": [0.3, 0.4]}
        n.set(activation=(name := n.pick("Relu", "Tanh", "Sigmoid", *numbers)))
        if name in numbers:
            n.set(activation_params=numbers[name])


@recipe(qualified("FusedGemm"))
def gemm(n):
    floats(n, *(3, 5)[:: -1 if n.maybe(transA=FLAG) else 1])
    floats(n, *(5, 4)[:: -1 if n.maybe(transB=FLAG) else 1])
    perhaps(n, 4)
    n.maybe(alpha=[0.5], beta=[2.0])
    n.set(activation=(name := n.pick("Relu", "Tanh", "Elu", "LeakyRelu", "HardSigmoid")))
    if name not in ("Relu", "Tanh"):
        n.set(activation_alpha=0.3, **{"activation_beta": 0.4} if "Hard" in name else {})


@recipe(qualified("FusedMatMul TransposeMatMul"))
def matmul(n):
    for side, matrix in ("A", (3, 5)), ("B", (5, 4)):
        rows, columns = matrix[:: -1 if n.maybe(**{f"trans{side}": FLAG}) else 1]
        rows_first = "Fused" in n.operator and n.maybe(**{f"transBatch{side}": FLAG})
        floats(n, *((rows, 2, 6) if rows_first else (2, 6, rows)), columns)
    n.maybe(alpha=[0.125])


@recipe(qualified("DynamicQuantizeMatMul MatMulIntegerToFloat"))
def integer_matmul(n):
    dynamic, weights, by_column = "Dynamic" in n.operator, n.pick(*BYTES), n.pick([], [19])
    n.data([*n.shape(n.between(1, 2), empty=False), 24], "mild", F32 if dynamic else BYTES[0])
    n.data([24, 19], "mild", weights)
    parameters = [(by_column, weights)] if dynamic else [([], BYTES[0]), (by_column, weights)]
    for shape, _ in parameters:
        n.given(n.positive(shape, F32), F32)
    for shape, dtype in parameters:
        n.data(shape, "mild", dtype) if n.chance() else n.inputs.append(None)
    perhaps(n, 19)


@recipe(qualified("DynamicQuantizeLSTM"))
def lstm(n):
    directions, dtype, by_column = n.between(1, 2), n.pick(*BYTES), n.pick([], [12])
    floats(n, 4, 2, 5)
    for depth in 5, 3:
        n.data([directions, depth, 12], "mild", dtype)
    perhaps(n, directions, 24)
    n.inputs += [None] * 4
    for _ in range(2):
        n.given(n.positive([directions, *by_column], F32) * 0.02, F32)
        n.data([directions, *by_column], "mild", dtype)
    n.set(hidden_size=3, direction=["forward", "bidirectional"][directions - 1])
    n.outputs = 3


@recipe(qualified("QLinearWhere"))
def where(n):
    shape, dtype = n.shape(2, empty=False), n.pick(*BYTES)
    n.data(shape, dtype=np.dtype(bool))
    for _ in range(2):
        n.data(n.narrower(shape), dtype=dtype)
        step_and_zero(n, dtype, floats=F32)
    step_and_zero(n, dtype, floats=F32)


@recipe(qualified("QLinearConv NhwcMaxPool"))
def channels_last(n):
    n.data([2, 6, 7, 4], dtype=BYTES[0])
    size = window(n, (6, 7), dilates=False)
    n.attributes.pop("auto_pad", None)
    n.set(kernel_shape=size)
    if "Conv" in n.operator:
        step_and_zero(n, BYTES[0], floats=F32)
        n.data([5, 4, *size], "mild", BYTES[1])
        step_and_zero(n, BYTES[1], floats=F32)
        step_and_zero(n, BYTES[0], floats=F32)
        n.set(channels_last=1)


@recipe(qualified("Crop DynamicSlice ImageScaler MeanVarianceNormalization"))
def image(n):
    floats(n, 2, 3, 6, 7)
    if "Crop" in n.operator:
        n.set(border=n.between(0, 2, 4))
        n.maybe(scale=[[3, 4]])
    elif "Slice" in n.operator:
        for numbers in [1, -4], [2, 99], [1, 3]:
            n.given(numbers, np.dtype("int64"), is_data=False)
    elif "Scaler" in n.operator:
        n.set(scale=0.5, bias=[1.0, -2.0, 3.0])
    else:
        n.maybe(across_channels=FLAG, normalize_variance=FLAG)


# ONNX Runtime has most of these only for GPUs, so they are restated in ONNX's operators.


def standard(operator, *arrays, **attributes):
    values = {f"x{k}": x for k, x in enumerate(arrays) if x is not None}
    return evaluate(Step(operator, 21, list(values), ["y"], attributes), values)["y"]


@exception(qualified("DynamicQuantizeLSTM"))
def _lstm(step, x, w, r, bias, *others, **attributes):
    """ONNX Runtime also rounds the activations to bytes, at each step."""

    def real(integers, scale, zero):
        scale, zero = (each.reshape(len(integers), 1, -1) for each in (scale, zero))
        return ((integers.astype(F32) - zero) * scale).mT.copy()

    values = {"x": x, "w": real(w, *others[4:6]), "r": real(r, *others[6:]), "b": bias}
    names = [name for name, value in values.items() if value is not None]
    return [*evaluate(Step("LSTM", 21, names, step.outputs, attributes), values).values()]


@exception(qualified("BiasAdd"))
def _bias_add(step, x, bias, skip):
    return x + bias + skip


@exception(qualified("BiasSplitGelu"))
def _split_gelu(step, x, bias):
    value, gate = np.split(x + bias, 2, -1)
    return value * standard("Gelu", gate.copy())


@exception(qualified("GemmFastGelu"))
def _matmul_gelu(step, x, w, bias=np.float32(0)):  # noqa: B008
    return standard("Gelu", x @ w + bias, approximate="tanh")


@exception(qualified("NhwcConv"))
def _conv(step, x, w, bias=None, **attributes):
    x, w = (np.moveaxis(each, 3, 1).copy() for each in (x, w))
    return np.moveaxis(standard("Conv", x, w, bias, **attributes), 1, 3)


@exception(qualified("GroupNorm SkipGroupNorm"))
def _group_norm(step, x, scale, shift, skip=None, bias=0, *, activation, groups, **options):
    total = x if skip is None else x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    axis, numbers = 3 if options["channels_last"] else 1, {"epsilon": options["epsilon"]}
    planes = np.moveaxis(total, axis, 1).copy()
    y = standard("GroupNormalization", planes, scale, shift, num_groups=groups, **numbers)
    y = np.moveaxis(y / (1 + np.exp(-y)) if activation else y, 1, axis)
    return [y, total][: len(step.outputs)]
