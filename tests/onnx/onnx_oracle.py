"""What one node should give: ONNX Runtime's answer, with the exceptions that are listed here."""

import math
import warnings
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_support import reference

from devmem.onnx.model import RUNTIMES_OWN

onnxruntime.set_default_logger_severity(4)
_NEWEST_IN_RUNTIME = 28


class Undefined(Exception):
    """There is no reference for these values, so the generator draws others."""


class Step(NamedTuple):
    operator: str
    opset: int
    inputs: list
    outputs: list
    attributes: dict

    def node(self):
        domain, _, name = self.operator.rpartition(".")
        domain = "" if name in RUNTIMES_OWN else domain
        attributes = {
            key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for key, value in self.attributes.items()
        }
        return helper.make_node(name, self.inputs, self.outputs, domain=domain, **attributes)

    def imports(self):
        domain = self.operator.rpartition(".")[0]
        return [helper.make_opsetid(*x) for x in ({domain: 1} | {"": self.opset}).items()]


def schema_of(operator, opset):
    domain, _, name = operator.rpartition(".")
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


def evaluate(step, values):
    """The outputs by name."""
    arrays = [values.get(name) for name in step.inputs]
    with warnings.catch_warnings(action="ignore"):
        modern, arrays = _modernized(step, arrays)
        modern = _explicitly_padded(modern, arrays)
        exception = EXCEPTIONS.get(modern.operator, lambda *_, **__: None)
        result = exception(modern, *arrays, **modern.attributes)
        results = _run(modern, arrays) if result is None else result
    results = results if isinstance(results, list) else [results]
    return dict(zip(step.outputs, map(np.asarray, results), strict=True))


def _model(step, arrays):
    feed = {f"x{k}": x for k, x in enumerate(arrays) if x is not None}
    names = ["" if x is None else f"x{k}" for k, x in enumerate(arrays)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    outputs = [*map(helper.make_empty_tensor_value_info, step.outputs)]
    graph = helper.make_graph([step._replace(inputs=names).node()], "node", inputs, outputs)
    return helper.make_model(graph, opset_imports=step.imports(), ir_version=10), feed


def _run(step, arrays):
    """Halves are computed in f32 and rounded once, as most of ONNX Runtime's kernels do it."""
    halves = any(x is not None and x.dtype == np.float16 for x in arrays)
    if not halves or step.operator in ("Cast", "CastLike", "Clip", "EyeLike", "Range"):
        return _runtime(step, arrays)
    types = onnx.shape_inference.infer_shapes(_model(step, arrays)[0]).graph.output
    wide = [x.astype("f4") if x is not None and x.dtype == np.float16 else x for x in arrays]
    codes = [each.type.tensor_type.elem_type or onnx.TensorProto.FLOAT16 for each in types]
    results = zip(_runtime(step, wide), map(helper.tensor_dtype_to_np_dtype, codes), strict=True)
    return [x.astype(dtype) for x, dtype in results]


def _runtime(step, arrays):
    """onnx's own evaluator stands in for the opsets, dtypes and options that ONNX Runtime lacks."""
    schema = schema_of(step.operator, step.opset)
    if not schema or schema.since_version <= _NEWEST_IN_RUNTIME:
        model, feed = _model(step._replace(opset=min(step.opset, _NEWEST_IN_RUNTIME)), arrays)
        try:
            return reference(model, **feed)
        except Exception as error:
            if not any(gap in str(error) for gap in _GAPS):
                raise
    return _evaluator(step, arrays)


def _evaluator(step, arrays):
    model, feed = _model(step, arrays)
    return ReferenceEvaluator(model).run(None, feed)


_GAPS = (
    "NOT_IMPLEMENTED",
    "not a registered function",
    "min_ <= max_",
    "smaller than kernel",
    "empty set with bool",
)
"""Its errors for valid nodes that it does not implement."""


def _modernized(step, arrays):
    """ONNX Runtime starts at opset 7, so older nodes are restated as their documents say."""
    if step.opset >= 7:
        return step, arrays
    name, attributes, x = step.operator, dict(step.attributes), next(iter(arrays), None)
    version = schema_of(name, step.opset).since_version
    for hint in ("consumed_inputs", "is_test", "output_sequence", "spatial"):
        attributes.pop(hint, None)
    attributes.pop("broadcast", None)
    if "broadcast" in step.attributes and "axis" in attributes:
        later = x.ndim - attributes.pop("axis") - arrays[1].ndim
        arrays = [x, arrays[1].reshape(arrays[1].shape + (1,) * later)]
    elif name == "PRelu" and x.ndim > 1:
        arrays = [x, arrays[1].reshape(arrays[1].size, *[1] * (x.ndim - 2))]
    elif name == "Cast" and version == 1:
        attributes["to"] = onnx.TensorProto.DataType.Value(attributes["to"])
    elif name == "Concat":
        attributes.setdefault("axis", 1)
    elif name == "Selu" and version == 1:
        attributes = {"alpha": 1.6732, "gamma": 1.0507} | attributes
    elif name == "Reshape" and version == 1:
        arrays = [x, np.array(attributes.pop("shape"))]
    elif name == "Tile" and version == 1:
        arrays = [x, np.where(np.arange(x.ndim) == arrays[2], int(arrays[1]), 1)]
    elif name == "Pad" and version == 1:
        attributes["pads"] = attributes.pop("paddings")
    elif name.endswith("LpPool") and "p" in attributes:
        attributes["p"] = int(attributes["p"])
    elif name == "Upsample":
        scales = [1.0, 1.0, attributes["height_scale"], attributes["width_scale"]]
        attributes = {"scales": scales, "mode": attributes["mode"].removeprefix("bi")}
    return step._replace(opset=7, attributes=attributes), arrays


EXCEPTIONS = {}
"""Each gives the result where ONNX Runtime is no reference, and None elsewhere."""


def exception(names):
    return lambda function: EXCEPTIONS.update(dict.fromkeys(names.split(), function))


def _each(function, dtype, *arrays, saturate=False):
    """A function of Python's numbers, whose integer results then wrap or saturate."""
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)

    def fitted(*numbers):
        n = function(*numbers)
        return min(max(n, low), high) if saturate else (n - low) % (high - low + 1) + low

    return np.array(np.frompyfunc(fitted, len(arrays), 1)(*arrays), dtype)


def _quotient(a, b):
    return int(Fraction(a, b)) if b else 0


@exception("Div Mod")
def _division(step, a, b, fmod=0):
    """Dividing integers by 0, or the lowest by -1, stops ONNX Runtime. Its fmod is in doubles."""
    if a.dtype.kind == "f":
        return None
    if step.operator == "Div":
        return _each(_quotient, a.dtype, a, b)
    return _each(lambda a, b: b and (a - b * _quotient(a, b) if fmod else a % b), a.dtype, a, b)


def _truncated(number):
    return 0 if math.isnan(number) else int(min(max(number, -1e30), 1e30))


@exception("Cast CastLike")
def _cast(step, x, like=None, to=None, **_):
    """A float that the integer type cannot hold is undefined in ONNX, and saturates in devmem."""
    dtype = helper.tensor_dtype_to_np_dtype(to) if like is None else like.dtype
    if x.dtype.kind == "f" and dtype.kind in "iu":
        return _each(_truncated, dtype, x.astype(float), saturate=True)
    # ONNX Runtime refuses the attributes that concern only 8-bit floats.
    plain = _with(step, saturate=None, round_mode=None, to=helper.np_dtype_to_tensor_dtype(dtype))
    return _run(plain._replace(operator="Cast", opset=13), [x])


@exception("Pow")
def _power(step, a, b):
    """ONNX Runtime takes integers through doubles, and leaves their overflow undefined."""
    if a.dtype.kind == "f" and b.dtype.kind == "f":
        return None
    if a.dtype.kind == "f":
        magnitude = abs(a.astype(float)) ** b.astype(float)
        return np.where((b % 2 == 1) & np.signbit(a), -magnitude, magnitude).astype(a.dtype)

    def power(x, y):
        if y % 1 == 0 and abs(y) < 2**62 if isinstance(y, float) else True:
            return pow(x, int(y), 2**64) if y >= 0 else x ** (int(y) % 2) * (abs(x) == 1)
        result = np.float64(x) ** y
        if not -1 < result < min(2**40, np.iinfo(a.dtype).max):
            raise Undefined
        return int(result)

    return _each(power, a.dtype, a, b.astype(float) if b.dtype.kind == "f" else b)


def _log_sum_exp(line):
    if not line:
        raise Undefined
    return max(line) + int(math.log(sum(math.exp(n - max(line)) for n in line)))


def _log_sum(line):
    if not 0 < sum(line) < 2**63:
        raise Undefined
    return int(math.log(sum(line)))


_OF_INTEGERS = {
    "ReduceL1": lambda line: sum(map(abs, line)),
    "ReduceL2": lambda line: math.isqrt(sum(n * n for n in line)),
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMean": lambda line: _quotient(sum(line), len(line)),
    "ReduceProd": math.prod,
    "ReduceSum": sum,
    "ReduceSumSquare": lambda line: sum(n * n for n in line),
}


def _reduced_axes(x, axes, noop):
    return tuple(axes) if axes is not None and len(axes) else () if noop else tuple(range(x.ndim))


@exception("ArgMax ArgMin GlobalMaxPool Hardmax MaxPool ReduceMax ReduceMin")
def _extremes(step, x, *others, **_):
    """NaN wins. In ONNX Runtime that depends on its place, and pools never give minus infinity."""
    if x.dtype.kind != "f" or np.isfinite(x).all():
        return None
    values, ranks = np.unique(x, return_inverse=True)  # NaN comes last
    if "Min" in step.operator and np.isnan(values[-1]):
        values, ranks = np.roll(values, 1), (ranks + 1) % len(values)
    (found,) = _run(step, [ranks.reshape(x.shape).astype("f4"), *others])
    if step.operator == "Hardmax":
        return found.astype(x.dtype)
    return found if "Arg" in step.operator else values[found.astype(int)]


@exception("LRN")
def _response_norm(step, x, size, alpha=1e-4, beta=0.75, bias=1.0):
    """ONNX Runtime's running sum carries an infinity or a NaN beyond the windows that hold it."""
    if np.isfinite(x).all() and x.ndim == 4 and size % 2:  # It lacks the others.
        return None
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = np.pad(np.square(x, dtype=float), widths)
    sums = np.lib.stride_tricks.sliding_window_view(squares, size, 1).sum(-1)
    return (x / (bias + alpha / size * sums) ** beta).astype(x.dtype)


@exception("Gemm")
def _gemm(step, a, b, c=None, alpha=1.0, beta=1.0, transA=0, transB=0):
    """Only onnx's evaluator has it for integers, and that takes them through doubles."""
    if a.dtype.kind == "f":
        return None
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    return _each(lambda y, c: int(alpha) * y + int(beta) * c, a.dtype, y, 0 if c is None else c)


@exception(" ".join(_OF_INTEGERS))
def _reduction(step, x, axes=None, keepdims=1, noop_with_empty_axes=0):
    """ONNX Runtime reduces integers in doubles, which round. It saturates, and so does this."""
    if step.operator == "ReduceLogSumExp" and step.opset >= 28:  # its function there overflows
        return _run(step._replace(opset=18), [x] if axes is None else [x, axes])
    if x.dtype.kind == "f":
        return None
    axes = _reduced_axes(x, axes, noop_with_empty_axes)
    kept = x.sum(axes, keepdims=bool(keepdims)).shape
    lines = np.moveaxis(x, axes, range(-len(axes), 0))
    lines = lines.reshape(math.prod(kept), math.prod(x.shape[axis] for axis in axes)).tolist()
    totals = np.array([*map(_OF_INTEGERS[step.operator], lines)], object).reshape(kept)
    return _each(int, x.dtype, totals, saturate=True)


def _with(step, **changes):
    """With other attributes. None takes one away."""
    attributes = {name: x for name, x in (step.attributes | changes).items() if x is not None}
    return step._replace(attributes=attributes)


@exception("QuantizeLinear")
def _quantize(step, x, scale, *zero, **_):
    """ONNX Runtime lacks int32 and the newest versions, and onnx's evaluator overflows."""
    older = _with(step, precision=None)._replace(opset=min(step.opset, 21))
    return _run(older, [x.astype("f4"), scale.astype("f4"), *zero])


@exception("InstanceNormalization")
def _instance_norm(step, x, *others, **_):
    """ONNX Runtime scales before it centres, which cancels where a few elements hardly vary."""
    if math.prod(x.shape[2:]) > 4:
        return None
    return _evaluator(step, [each.astype(float) for each in (x, *others)])[0].astype(x.dtype)


@exception("Attention")
def _attention(step, q, k, v, mask=None, past_key=None, *others, is_causal=0, **_):
    """ONNX Runtime drops the causal mask for one query after a past, even among several keys."""
    if not is_causal or past_key is None or q.shape[-2] > 1:
        return None
    given = [q, k, v, mask, past_key, *others]
    wide = [x if x is None or x.dtype != np.float16 else x.astype("f4") for x in given]
    return [x.astype(q.dtype) for x in _evaluator(step, wide)]


@exception("Where")
def _where(step, condition, a, b):
    """ONNX Runtime turns a chosen -0 into 0."""
    return np.where(condition, a, b) if a.dtype.kind == "f" else None


@exception("OneHot")
def _one_hot(step, indices, depth, values, **_):
    """ONNX Runtime has it for few dtypes."""
    indices = indices.astype(float).clip(-99, 99)
    (chosen,) = _run(step, [indices.astype("i8"), depth.astype("i8"), np.int64([0, 1])])
    return values[chosen]


@exception("CenterCropPad")
def _center_crop_pad(step, x, shape, **_):
    """onnx's function for it fails on the int32 that its schema allows."""
    return _run(step, [x, shape.astype("i8")])


def _explicitly_padded(step, arrays):
    """ONNX Runtime mishandles SAME padding with dilations, and where it would be negative."""
    mode, size = step.attributes.get("auto_pad", ""), step.attributes.get("kernel_shape")
    if not mode.startswith("SAME") or step.operator == "ConvTranspose":
        return step
    size = size or arrays[3 if step.operator == "QLinearConv" else 1].shape[2:]
    strides, dilations = (np.array(step.attributes.get(k, 1)) for k in ("strides", "dilations"))
    extents = np.array(arrays[0].shape[2:])
    total = (-(-extents // strides) - 1) * strides + np.subtract(size, 1) * dilations + 1 - extents
    if total.min() >= 0 and dilations.max() == 1:
        return step
    total = total.clip(0)
    before = (total + (mode == "SAME_LOWER")) // 2
    pads = [*before.tolist(), *(total - before).tolist()]
    return _with(step, auto_pad=None, ceil_mode=None, pads=pads)


@exception("Resize Upsample")
def _resize(step, x, *others, mode="nearest", axes=None, **_):
    """Nearest elements are found for a picture of positions, which serves every dtype."""
    step = _with(step, axes=axes and [axis % x.ndim for axis in axes])  # or it drops the policy
    if mode != "nearest":
        y = _resampled(step, x.astype("f4"), others)
        return (
            _each(_truncated, x.dtype, y, saturate=True)
            if x.dtype.kind in "iu"
            else y.astype(x.dtype)
        )
    positions = np.arange(x.size, dtype="f4").reshape(x.shape)
    outside = step.attributes.get("extrapolation_value", 0.0)
    marked = _with(step, extrapolation_value=-1.0) if step.opset >= 11 else step
    found = _resampled(marked, positions, others)
    cropped = step.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if len(others) == 3 and not cropped and found.shape != x.shape:
        found = _nearest_exactly(positions, others[2].tolist(), **step.attributes)
    return np.where(found < 0, np.array(outside, x.dtype), x.ravel()[found.astype(int)])


def _resampled(step, x, others):
    """ONNX Runtime forgets to crop an axis whose size stays."""
    (y,) = _run(step, [x, *others])
    cropped = step.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropped and np.equal(x.shape, y.shape)[2:].any():
        raise Undefined
    return y


def _nearest_exactly(
    x,
    sizes,
    axes=(0, 1, 2, 3),
    coordinate_transformation_mode="half_pixel",
    nearest_mode="round_prefer_floor",
    keep_aspect_ratio_policy="stretch",
    **_,
):
    """Sizes define the positions exactly, and ONNX Runtime's f32 sometimes misses one."""
    half = Fraction(1, 2)
    scales = [Fraction(size, x.shape[axis]) for axis, size in zip(axes, sizes, strict=True)]
    if common := {"not_larger": min, "not_smaller": max}.get(keep_aspect_ratio_policy):
        scales = [common(scales)] * len(scales)
    for axis, scale in zip(axes, scales, strict=True):
        extent = x.shape[axis]
        size = math.floor(extent * scale + half)
        index = np.arange(size).astype(object)
        centred = (index + half) / scale - half
        at = {
            "asymmetric": index / scale,
            "align_corners": index * Fraction(extent - 1, max(size - 1, 1)),
            "half_pixel": centred,
            "tf_half_pixel_for_nn": centred + half,
            "pytorch_half_pixel": centred * (size > 1),
            "half_pixel_symmetric": centred + extent * half * (1 - size / (extent * scale)),
        }[coordinate_transformation_mode]
        rounding = {
            "floor": math.floor,
            "ceil": math.ceil,
            "round_prefer_floor": lambda n: math.ceil(n - half),
            "round_prefer_ceil": lambda n: math.floor(n + half),
        }[nearest_mode]
        x = x.take(np.array([*map(rounding, at)], int), axis, mode="clip")
    return x
