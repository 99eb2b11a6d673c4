"""Numbered random graphs: single nodes, chains, and what devmem joins or runs in integers."""

import functools
import itertools

import numpy as np
from onnx_generator import Graph, Unfit
from onnx_oracle import Undefined, schema_of
from onnx_recipes.registry import BYTES, F32, RECIPES

from devmem.onnx.model import NEWEST_OPSET, RUNTIMES_OWN

OPERATORS = sorted(RECIPES)
_FUSING = "Add Mul Sub Div Relu Sigmoid Clip Cast Where Neg Abs Max Greater LeakyRelu".split()  # noqa: SIM905
_PRODUCING = "Conv ConvTranspose MatMul Gemm MaxPool AveragePool ReduceSum ReduceMean".split()  # noqa: SIM905
_VIEWING = "Transpose Slice Reshape Expand Concat Gather Split Pad".split()  # noqa: SIM905
_LAST_IN_A_CHAIN = ("QLinearConv", "QLinearMatMul", "DynamicQuantizeLinear")
"""Their integers may differ by one."""


@functools.cache
def opsets_of(operator):
    """For each version of the operator, the opsets in which it is the current one."""
    if "." in operator and operator.rpartition(".")[2] in RUNTIMES_OWN:
        return [range(7, 9)]
    if "." in operator:
        return [range(21, NEWEST_OPSET + 1)]
    schemas = {opset: schema_of(operator, opset) for opset in range(1, NEWEST_OPSET + 1)}
    valid = [opset for opset, schema in schemas.items() if schema and not schema.deprecated]
    return [list(x) for _, x in itertools.groupby(valid, lambda k: schemas[k].since_version)]


def _retried(build, *seed):
    for attempt in range(200):
        try:
            return build([*seed, attempt])
        except (Unfit, Undefined):
            continue
    raise AssertionError(f"No graph for the seed {seed}.")


def single(operator, number):
    """Successive numbers go through the operator's versions, from the newest."""

    def build(seed):
        versions = opsets_of(operator)
        graph = Graph(seed, None)
        graph.opset = graph.pick(*versions[-1 - number % len(versions)])
        graph.draw(operator, RECIPES[operator])
        return graph

    return _retried(build, *operator.encode(), number)


def _extend(graph, value, choices):
    """By an operator that can take the value."""
    for _ in range(30):
        operator = graph.pick(*choices)
        exists = any(graph.opset in opsets for opsets in opsets_of(operator))
        if exists and "." not in operator and operator not in _LAST_IN_A_CHAIN:
            try:
                result = graph.draw(operator, RECIPES[operator], value)
            except Unfit:
                continue
            x = graph.values[result]
            # A fused chain does not round to f16 in between, and so may not overflow.
            if x.size > 50_000 or (x.dtype == np.float16 and np.isinf(x).any()):
                raise Unfit
            return result
    raise Unfit


def chain(number):
    def build(seed):
        graph = Graph(seed, None)
        graph.opset, graph.calm = graph.pick(6, 9, 11, 13, 13, 17, 18, 21, NEWEST_OPSET), True
        value = _extend(graph, None, graph.pick(_PRODUCING, _VIEWING, OPERATORS))
        for _ in range(graph.between(1, 4)):
            kind = graph.pick(_FUSING, _FUSING, _VIEWING, _PRODUCING, OPERATORS, OPERATORS)
            value = _extend(graph, value, kind)
        return graph

    return _retried(build, 1, number)


def _reduce(graph, operator, x, axis):
    if "axes" in schema_of(operator, graph.opset).attributes:
        return graph.add(operator, x, axes=[axis])
    return graph.add(operator, x, graph.source([axis], is_data=False))


def _layer_norm(graph, dtype):
    shape = graph.shape(graph.between(1, 3), empty=False)
    x, axis = graph.source(graph.spiked(shape, dtype)), graph.pick(-1, -1, -1, 0)
    two, epsilon = (graph.source(np.array(n, dtype), is_data=False) for n in (2, 0.01))
    centred = graph.add("Sub", x, _reduce(graph, "ReduceMean", x, axis))
    variance = _reduce(graph, "ReduceMean", graph.add("Pow", centred, two), axis)
    y = graph.add("Div", centred, graph.add("Sqrt", graph.add("Add", variance, epsilon)))
    for operator in ("Mul", "Add")[: graph.between(0, 2)]:
        length = graph.pick(1, 3) if shape[-1] == 1 else graph.pick(1, shape[-1], shape[-1])
        vector = graph.source(graph.mild([length], dtype), is_data=False)
        y = graph.add(operator, *graph.pick((y, vector), (vector, y)))
        shape[-1] = max(shape[-1], length)


def _log_softmax(graph, dtype):
    shape = graph.shape(graph.between(1, 3), empty=False)
    x, axis = graph.source(graph.spiked(shape, dtype)), graph.between(-len(shape), len(shape) - 1)
    below = graph.add("Sub", x, _reduce(graph, "ReduceMax", x, axis))
    total = _reduce(graph, "ReduceSum", graph.add("Exp", below), graph.pick(axis, axis, 0))
    graph.add("Sub", below, graph.add("Log", total))


def _convolution_and_batch_norm(graph, dtype):
    y = graph.draw("Conv", RECIPES["Conv"], graph.source(graph.mild([2, 3, 6, 7], dtype)))
    _extend(graph, graph.draw("BatchNormalization", RECIPES["BatchNormalization"], y), _FUSING)


def _quantized_layer(graph, _):
    def steps(shape, size):
        scale = np.array(graph.positive(shape, F32) * size * graph.pick(1, 1, 1, -1))
        return graph.source(scale), graph.source(graph.wild(shape, graph.pick(*BYTES)))

    def real(shape, axis=None):
        scale, zero = steps([] if axis is None else [shape[axis]], 0.02)
        integers = graph.wild(shape, graph.values[zero].dtype)
        return graph.add("DequantizeLinear", integers, scale, zero, axis=axis or 0)

    graph.opset = max(graph.opset, 13)
    operator = graph.pick("Conv", "MatMul", "Gemm", "MaxPool", "Transpose", "Reshape")
    if operator == "Conv":
        x, w = (
            real([1, 3, 6, 5], graph.pick(None, None, 1)),
            real([4, 3, 3, 2], graph.pick(None, 0, 1)),
        )
        y = graph.add("Conv", x, w, graph.mild([4], F32), pads=graph.between(0, 1, 4))
    elif operator in ("MatMul", "Gemm"):
        x, w = (real([5, 5], graph.pick(None, None, 0, 1, -1)) for _ in range(2))
        flags = {"transA": graph.between(0, 1), "transB": graph.between(0, 1)}
        y = graph.add(operator, x, w, **(flags if operator == "Gemm" else {}))
    else:
        y = graph.draw(operator, RECIPES[operator], real([2, 3, 4, 5], graph.pick(None, None, 1)))
    same = graph.steps[0].inputs[1:]
    scale, zero = same if graph.values[same[0]].ndim == 0 and graph.chance() else steps([], 0.1)
    graph.add("QuantizeLinear", y, scale, zero)


def _shape_arithmetic(graph, dtype):
    """Sizes that follow from a shape through floats, as exporters write them."""
    x = graph.source(graph.mild([1, 1, graph.between(4, 30), graph.between(4, 30)], dtype))
    factors = graph.source(np.float32([1, 1, graph.pick(0.7, 1 / 3), graph.pick(1.1, 2.3)]), False)
    extents = graph.add("Cast", graph.add("Shape", x), to=1)
    scaled = graph.add(graph.pick("Mul", "Div"), extents, factors)
    sizes = graph.add("Cast", graph.add(graph.pick("Floor", "Ceil"), scaled), to=7)
    none = graph.source(np.float32([]), is_data=False) if graph.opset < 13 else None
    graph.add("Resize", x, none, none, sizes, coordinate_transformation_mode="asymmetric")


_PATTERNS = (
    _layer_norm,
    _log_softmax,
    _convolution_and_batch_norm,
    _quantized_layer,
    _shape_arithmetic,
)


def pattern(number):
    def build(seed):
        graph = Graph(seed, None)
        graph.opset, graph.calm = graph.pick(11, 13, 18, NEWEST_OPSET), True
        _PATTERNS[number % len(_PATTERNS)](graph, graph.pick(F32, F32, np.dtype("float16")))
        return graph

    return _retried(build, 2, number)
