"""No device holds doubles, so the host computes constants of that type, whatever their size."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from devmem.errors import ShapeError
from devmem.onnx.model import Node, Opsets
from devmem.onnx.rule import SizeArray, Value
from devmem.onnx.tensors import Array


def involves_doubles(node: Node, inputs: Mapping[str, Value]) -> bool:
    """Tell whether the node takes or makes doubles, and takes only constants and sizes."""
    if not all(isinstance(value, np.ndarray | SizeArray) for value in inputs.values()):
        return False
    arrays = [*inputs.values(), *(x for x in node.attributes.values() if isinstance(x, np.ndarray))]
    named = (node.attributes.get(name) for name in ("to", "dtype", "output_datatype"))
    return any(x.dtype == np.float64 for x in arrays) or TensorProto.DOUBLE in named


def evaluate(node: Node, inputs: Mapping[str, Value], opsets: Opsets) -> list[Array]:
    from onnx.reference import ReferenceEvaluator  # which takes long to import

    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(node.proto, opsets=dict(opsets))
            return [np.array(x, order="C") for x in evaluator.run(None, dict(inputs))]
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ShapeError(f"It cannot take these constants: {error}") from error
