"""Recipes for the quantised operators."""

from math import prod

import numpy as np
from onnx_generator import Unfit

from onnx_recipes.products import filters, window
from onnx_recipes.registry import BYTES, F32, FLAG, I32, code_of, recipe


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
    _, shape = filters(n, x)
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
