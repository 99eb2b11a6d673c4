"""Runs a generated graph on a device, and compares its results with the reference's."""

import re

import numpy as np
import onnx
from onnx_node_suite import PAGE
from onnx_oracle import evaluate

import devmem
from devmem.errors import Unsupported
from devmem.onnx import backend

_MOVING = set(
    """BitCast ReverseSequence
    Cast CastLike CenterCropPad Concat ConstantOfShape DepthToSpace Dropout Expand EyeLike
    Flatten Gather GatherElements Identity OneHot Pad Reshape Shape Slice SpaceToDepth Split Squeeze
    Tile Transpose Trilu Unsqueeze Where""".split()  # noqa: SIM905
)
_SIGNED = _MOVING | {"Abs", "Add", "Ceil", "Floor", "Mul", "Neg", "Round", "Sub"}
"""Alone, these have one right result, down to the sign of a zero."""
_EXACT = _SIGNED | {"Clip", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Relu", "Sign"}
_TOLERANCES = {np.dtype("float32"): 1e-5, np.dtype("float16"): 2e-3}


def check(graph, device):
    """With its data as inputs, as constants, and mixed. Returns how many runs were not refused."""
    used = graph.used_sources()
    data = [name for name in used if graph.sources[name].is_data]
    # Only the backend API takes parameters as inputs.
    mixed = [name for name in used if graph.chance()]
    runs = 0
    for inputs in dict.fromkeys(map(tuple, (data, [], mixed))):
        model, arrays = graph.model(inputs), [graph.values[name] for name in inputs]
        try:
            results = _results(model, arrays, device, set(inputs) <= set(data))
            if results is not None:
                compare(graph, results)
                runs += 1
        except Exception as error:
            error.add_note(f"{onnx.printer.to_text(model)[:3000]}\ninputs: {arrays}"[:5000])
            raise
    return runs


def _results(model, arrays, device, loads):
    """None if it is refused for a feature that the manual lists."""
    try:
        if not loads:
            return backend.run_model(model, arrays, device)
        results = devmem.onnx.load(model, device)(*arrays)
        return [x.numpy() for x in (results if isinstance(results, tuple) else [results])]
    except Unsupported as error:
        feature = re.search(r"does not implement:? (.*)\.$", str(error))
        refused = PAGE.read_text().partition("## Refusals")[2].replace("`", "")
        if feature and feature[1].lower() in refused.lower():
            return None
        raise


def compare(graph, results):
    last = graph.steps[-1]
    for name, result in zip(last.outputs, results, strict=True):
        expected = graph.values[name]
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape), name
        slack = _slack(graph.steps, expected)
        wrong = ~_within(result, [expected], slack)
        if wrong.any() and len(graph.steps) > 1:
            wrong = ~_within(result, [expected, *(x[name] for x in _disturbed(graph))], slack)
        if len(graph.steps) == 1 and last.operator in _SIGNED and expected.dtype.kind == "f":
            wrong |= (expected == 0) & (np.signbit(result) != np.signbit(expected))
        assert not wrong.any(), (
            f"{name} at {np.argwhere(wrong)[:4].tolist()}: "
            f"{result[wrong][:4]} is not {expected[wrong][:4]}"
        )


def _slack(steps, expected):
    """The manual's bound. The largest result stands in for the magnitudes of a sum's terms."""
    operators = [step.operator for step in steps]
    if expected.dtype.kind != "f":
        interpolates = "linear" in (mode := steps[-1].attributes.get("mode", "")) or mode == "cubic"
        return int(
            interpolates
            or "QLinear" in operators[-1]
            or operators[-1].endswith(("QGemm", "DynamicQuantizeLinear"))
        )
    if set(operators) <= _MOVING or (len(steps) == 1 and operators[0] in _EXACT):
        return float(np.finfo("f4").tiny)  # drivers may flush denormals
    size = abs(np.nan_to_num(expected.astype(float), posinf=0, neginf=0))
    sums = any(
        re.search(
            "Conv|MatMul|Gemm|Sum|Mean|Norm|Attention|Resize|Upsample|Pool|Einsum|DFT|STFT|Det|Col2Im",
            x,
        )
        for x in operators
    )
    tolerance = _TOLERANCES[expected.dtype]
    if {"Resize", "Upsample"} & set(operators):  # ONNX Runtime's positions are f32
        tolerance += 2.0**-22 * max(expected.shape, default=0)
    return tolerance * (1 + (size.max(initial=0) if sums else size))


def _within(result, candidates, slack):
    """Whether each element equals a candidate's, or lies between the lowest and the highest."""
    if result.dtype.kind != "f":
        result, candidates = result.astype(object), np.array(candidates).astype(object)
        return np.array(
            (candidates.min(0) - slack <= result) & (result <= candidates.max(0) + slack)
        )
    candidates = np.array(candidates, float)
    low, high = np.fmin.reduce(candidates) - slack, np.fmax.reduce(candidates) + slack
    undefined = np.isnan(candidates).any(0) & np.isnan(result)
    return np.array(undefined | ((low <= result) & (result <= high)))


def _disturbed(graph):
    """All values again, with the inexact ones moved within their bounds, which chains magnify."""
    for direction in (1, -1, *[None] * 6):
        values = dict(graph.values)
        for step in graph.steps:
            values |= evaluate(step, values)
            for name in step.outputs if step is not graph.steps[-1] else ():
                if (x := values[name]).dtype.kind == "f" and step.operator not in _MOVING:
                    signs = direction or graph.rng.choice([-1, 1], x.shape)
                    shift = signs * _TOLERANCES[x.dtype] * (0.01 + abs(np.nan_to_num(x)))
                    values[name] = np.array(x + shift, x.dtype)
        yield values
