"""What puts a peer on equal terms: the same device, and batch norm folded as exporters do."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from benchmarks.harness import NotMeasured

Array = NDArray[np.float32]
Inputs = NDArray[Any] | list[NDArray[Any]] | dict[str, NDArray[Any]]
"""A model's only input, or all of them in its order or by name."""


def named(inputs: Inputs, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    if isinstance(inputs, dict):
        return inputs
    return dict(zip(names, inputs if isinstance(inputs, list) else [inputs], strict=True))


def input_names(model: Path) -> list[str]:
    graph = onnx.load(model).graph
    weights = {tensor.name for tensor in graph.initializer}
    return [each.name for each in graph.input if each.name not in weights]


def same_device(ours: str, candidates: Sequence[str]) -> int:
    """Give the index of the candidate that names our device."""

    def bare(name: str) -> str:  # Drivers append details: "NVIDIA H100/PCIe/SSE2", "x (LLVM 15)".
        return re.split(r" \(|/", name)[0]

    for index, candidate in enumerate(candidates):
        if bare(candidate) in ours or bare(ours) in candidate:
            return index
    raise NotMeasured(f"it does not offer {ours}; it has {', '.join(candidates) or 'no device'}")


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def parameters(model: onnx.ModelProto) -> dict[str, Array]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def folded(path: Path) -> onnx.ModelProto:
    """Load a model, and fold each batch norm that directly follows a convolution without bias."""
    model = onnx.load(path)
    arrays = parameters(model)
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        conv = nodes[-1] if nodes else node
        is_bare = conv.op_type == "Conv" and len(conv.input) == 2
        if not (node.op_type == "BatchNormalization" and is_bare and node.input[0] in conv.output):
            nodes.append(node)
            continue
        scale, bias, mean, variance = (arrays.pop(name) for name in node.input[1:])
        factor = scale / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
        arrays[conv.input[1]] = arrays[conv.input[1]] * factor.reshape(-1, 1, 1, 1)
        arrays[node.input[2]] = bias - mean * factor
        conv.input.append(node.input[2])
        conv.output[0] = node.output[0]
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = model.graph
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors))
    return model
