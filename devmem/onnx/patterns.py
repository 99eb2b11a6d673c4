"""Puts layer normalisation back together, which exporters spell out before opset 17.

As one operator it reads its input once, and its squares cannot overflow f16.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import NodeProto

from devmem.onnx.model import Body, Node

_STEPS = ("ReduceMean", "Add", "Sqrt", "Div")


def join_layer_norms(body: Body) -> None:
    readers: dict[str, list[Node | None]] = defaultdict(list, {x: [None] for x in body.outputs})
    for node in body.nodes:
        for name in dict.fromkeys(node.reads):
            readers[name].append(node)
    replaced: dict[Node, Node | None] = {}
    for node in body.nodes:
        if node not in replaced and (found := _Matcher(body, readers).layer_norm(node)):
            parts, joined = found
            replaced |= dict.fromkeys(parts[:-1]) | {parts[-1]: joined}
    body.nodes = [kept for node in body.nodes if (kept := replaced.get(node, node))]


class _Matcher:
    def __init__(self, body: Body, readers: dict[str, list[Node | None]]) -> None:
        self._constants = body.constants
        self._readers = readers

    def layer_norm(self, mean: Node) -> tuple[list[Node], Node] | None:
        """d = x - mean(x); d / sqrt(mean(d ** 2) + epsilon) * scale + bias."""
        if not self._is_mean_of_last_axis(mean):
            return None
        x = mean.inputs[0]
        centre = self._only_reader(mean, "Sub")
        if not centre or centre.inputs != (x, *mean.outputs):
            return None
        users = self._readers[centre.outputs[0]]
        if len(users) != 2 or not users[0] or users[0].name != "Pow" or self._scalar(users[0]) != 2:
            return None
        parts = [mean, centre, users[0]]
        for name in _STEPS:
            if not (step := self._only_reader(parts[-1], name)):
                return None
            parts.append(step)
        variance, shifted, root, divided = parts[3:]
        epsilon = self._scalar(shifted)
        if divided.inputs != (*centre.outputs, *root.outputs) or epsilon is None:
            return None
        if not self._is_mean_of_last_axis(variance):
            return None
        inputs = [x]
        for name in ("Mul", "Add"):
            step = self._only_reader(parts[-1], name)
            others = [each for each in step.inputs if each not in parts[-1].outputs] if step else []
            if not step or len(others) != 1 or np.ndim(self._constants.get(others[0], 0)) != 1:
                break
            parts.append(step)
            inputs += others
        proto = NodeProto(op_type="LayerNormalization", domain="devmem", name=mean.proto.name)
        name, outputs = "devmem.LayerNormalization", parts[-1].outputs
        return parts, Node(proto, name, tuple(inputs), outputs, {"epsilon": epsilon}, None)

    def _only_reader(self, node: Node, name: str) -> Node | None:
        readers = self._readers[node.outputs[0]]
        reader = readers[0] if len(readers) == 1 else None
        return reader if reader and reader.name == name and len(reader.outputs) == 1 else None

    def _is_mean_of_last_axis(self, node: Node) -> bool:
        if node.name != "ReduceMean" or not node.inputs or len(node.outputs) != 1:
            return False
        attributes = dict(node.attributes)
        axes = attributes.pop("axes", self._constants.get(node.inputs[-1]))
        return np.array_equal(axes, [-1]) and attributes in ({}, {"keepdims": 1})

    def _scalar(self, node: Node) -> Any:
        """The second input, if it is a constant number."""
        value = self._constants.get(node.inputs[1]) if len(node.inputs) == 2 else None
        return value.item() if value is not None and value.ndim == 0 else None
