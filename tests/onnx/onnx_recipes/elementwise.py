"""Recipes for arithmetic, logic, activations and casts."""

import numpy as np
from onnx import TensorProto

from onnx_recipes.registry import FLAG, code_of, recipe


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
