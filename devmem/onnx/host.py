"""What happens on the host: onnx checks each node, and arithmetic on shapes is folded."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TypeProto, helper, numpy_helper

from devmem.errors import Error, InvalidModel, ShapeError
from devmem.onnx.model import Node, Opsets
from devmem.onnx.rule import HOST, Rule, Value
from devmem.onnx.tensors import Array
from devmem_shaders.sizes import example, pinned, same, varies

MOST_FOLDED = 4096
"""Larger constants are computed by the device, once, and need no second copy on the host."""
_MOST_IN_A_SHAPE = 64
FOLDED = frozenset(
    """
    Abs Add And Cast CastLike Ceil Clip Concat ConstantOfShape CumSum Div Equal Expand Floor Gather
    GatherElements Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Reciprocal
    ReduceMax ReduceMin ReduceProd ReduceSum Round Sign Slice Split Sqrt Sub Tile Transpose Where
    Xor Compress GatherND NonZero Scatter ScatterElements ScatterND TopK
    """.split()  # noqa: SIM905
)


def type_of(value: Value | None, trial: tuple[int, int] = (0, 0)) -> TypeProto:
    """Extents that vary are unknown, except that a `trial` gives one size a value."""
    if value is None:
        return TypeProto()
    size, tried = trial
    shape = [(tried if same(n, size) else None) if varies(n) else example(n) for n in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def infer(
    node: Node, inputs: Mapping[str, Value], opsets: Opsets, trial: tuple[int, int] = (0, 0)
) -> list[TypeProto]:
    """Refuse what the operator's schema forbids, so that rules need not. Gives the output types."""
    # Exporters, and onnx's own functions, give Range vectors of one element, which onnx refuses.
    # They also give STFT a signal of rank 2, and TopK a k of 0.
    if node.schema is None or node.bodies or node.name in ("Range", "STFT", "TopK"):
        return []
    types = {name: type_of(value, trial) for name, value in inputs.items()}
    data = {
        name: numpy_helper.from_array(value)
        for name, value in inputs.items()
        if isinstance(value, np.ndarray) and value.size <= _MOST_IN_A_SHAPE
    }
    if node.name == "Pad":  # onnx fails to read axes of int32, which the operator allows
        data = {name: tensor for name, tensor in data.items() if inputs[name].dtype != np.int32}
    if node.name == "Reshape" and node.attributes.get("allowzero"):  # it refuses 0 beside -1
        data = {}
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            node.schema, node.proto, types, data, opset_imports=imports
        )
    except onnx.checker.ValidationError as error:
        raise InvalidModel(str(error)) from error
    except (onnx.shape_inference.InferenceError, RuntimeError, ValueError, IndexError) as error:
        raise ShapeError(str(error)) from error
    return list(found.values())


def pin_what_the_schema_fixes(node: Node, inputs: Mapping[str, Value], opsets: Opsets) -> None:
    """For one of onnx's functions, whose nodes may take sizes that the operator does not."""
    for size in filter(varies, (n for value in inputs.values() for n in value.shape)):
        infer(node, inputs, opsets, (size, example(size)))
        try:
            infer(node, inputs, opsets, (size, example(size) + 1))
        except ShapeError:
            pinned(size)


def foldable(node: Node, inputs: Mapping[str, Value], results: Sequence[TypeProto]) -> bool:
    # CastLike reads only the type of its second input.
    read = [inputs[node.inputs[0]]] if node.name == "CastLike" else inputs.values()
    # onnx infers no shape for some versions. Only these may then far outgrow their inputs.
    unknown = math.inf if node.name in ("ConstantOfShape", "Expand", "Gather", "Tile") else 0
    return (
        node.name in FOLDED
        and all(isinstance(value, np.ndarray) and value.size <= MOST_FOLDED for value in read)
        and all(_size(result, unknown) <= MOST_FOLDED for result in results)
    )


def fold(rule: Rule, node: Node, inputs: Sequence[Value | None]) -> list[Array]:
    try:
        with np.errstate(all="ignore"):
            results = rule.apply(node, inputs, HOST)
    except Error:
        raise
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise ShapeError(f"It cannot take these constants: {error}") from error
    # Copies, since a read-only view would count as a new weight on each trace.
    return [np.array(x, order="C") for x in (results if isinstance(results, list) else [results])]


def _size(result: TypeProto, unknown: float) -> float:
    dims = result.tensor_type.shape.dim
    known = result.tensor_type.HasField("shape") and all(dim.HasField("dim_value") for dim in dims)
    return math.prod(dim.dim_value for dim in dims) if known else unknown
