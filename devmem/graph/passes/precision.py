"""The pass behind `precision="float16"`: temporaries and weights are stored as halves.

Kernels compute in f32 either way. A program's inputs and results keep their dtype, as does all
that vision operators and users' kernels touch. Constants are rounded last, after batch norm has
been folded into them.
"""

import numpy as np

from devmem.graph.launch import Slot, slot_of
from devmem.graph.tracing import Graph, Node
from devmem.graph.trees import map_tensors, tensors_in
from devmem.ops.elementwise import cast
from devmem.ops.expression import Expression
from devmem.spec import Dtype
from devmem.tensor import Tensor

_HALF, _SINGLE = np.dtype("float16"), np.dtype("float32")
_SMALLEST_HALVED_OPERAND = 4096
"""Vectors of scales gain nothing from being halved, and may be too small for f16's range."""


def set_precision(graph: Graph, precision: Dtype) -> None:
    """After fusion, so that what is fused is never rounded."""
    if precision == _HALF:
        _Halver(graph).run()


class _Halver:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._pinned = {slot_of(x) for x in tensors_in(graph.results)}
        """The values that must stay f32."""
        self._halved: set[Slot] = set()
        self._constants: dict[Slot, Tensor] = {}

    def run(self) -> None:
        nodes, self._graph.nodes = self._graph.nodes, []
        for node in reversed(nodes):
            if self._must_stay(node):
                self._pinned.update(map(slot_of, node.inputs))
        for node in nodes:
            if not self._must_stay(node):
                self._halve(node)
            self._graph.nodes.append(node)

    def _must_stay(self, node: Node) -> bool:
        if not _is_neural(node) or not any(slot_of(x).varies for x in node.outputs):
            return True
        pinned = any(x.dtype == _SINGLE and slot_of(x) in self._pinned for x in node.outputs)
        return pinned and not _formula_name(node)  # a formula can store either dtype

    def _halve(self, node: Node) -> None:
        name = _formula_name(node)
        others = {key: value for key, value in node.arguments.items() if key != name}
        floats = [slot_of(x) for x in tensors_in(others) if x.dtype == _SINGLE]
        if not name and all(slot.varies and slot not in self._halved for slot in floats):
            return  # a view of an input, say, which a cast would turn into a copy
        # A kernel that stores through a formula reads either dtype, so it needs no converted copy.
        node.arguments |= map_tensors(self._as_half_if_constant if name else self._as_half, others)
        results = {slot_of(x) for x in node.outputs if x.dtype == _SINGLE} - self._pinned
        self._halved |= results
        if name:
            formula = node.arguments[name] or Expression.result(node.results.dtype)
            formula = map_tensors(self._as_half_if_large, formula)
            node.arguments[name] = formula._replace(dtype=_HALF) if results else formula

    def _as_half(self, x: Tensor) -> Tensor:
        slot = slot_of(x)
        if x.dtype != _SINGLE or slot in self._halved:
            return x
        if slot not in self._constants or slot.varies:
            with self._graph.activated():
                self._constants[slot] = cast(x, _HALF)
        return self._constants[slot]

    def _as_half_if_constant(self, x: Tensor) -> Tensor:
        return x if slot_of(x).varies else self._as_half(x)

    def _as_half_if_large(self, x: Tensor) -> Tensor:
        return x if x.size < _SMALLEST_HALVED_OPERAND else self._as_half_if_constant(x)


def _is_neural(node: Node) -> bool:
    """Vision operators lie in a package below this one, and users' kernels outside it."""
    return node.operator.lower.__module__.rpartition(".")[0] == "devmem.ops"


def _formula_name(node: Node) -> str:
    return next((name for name in ("expression", "epilogue") if name in node.arguments), "")
