"""Splits vectors into their lanes. Only loads and stores of vector elements keep theirs."""

from devmem_shaders.ir import VOID, Node
from devmem_shaders.lowering.rewriter import Rewriter
from devmem_shaders.values import Value, constant, emit, join, select

Lanes = list[Value]


class ExpandPermutations(Rewriter):
    def on_permute(self, node: Node, vector: Value, numbers: Value) -> Value:
        picked = vector[[0] * numbers.lanes]
        for lane in range(1, vector.lanes):
            picked = select(numbers == lane, vector[lane], picked)
        return picked


class SplitVectors(Rewriter):
    def on_constant(self, node: Node) -> Lanes:
        return [constant(node.attr, node.type.scalar)] * node.type.lanes

    def argument(self, node: Node) -> Lanes:
        replacement: Lanes | Value = super().argument(node)
        return [replacement] if isinstance(replacement, Value) else replacement

    def nested(self, node: Node, *args: Lanes) -> None:
        super().nested(node, *[arg[0] for arg in args])

    def on_shuffle(self, node: Node, *sources: Lanes) -> Lanes:
        return [sources[source][lane] for source, lane in node.attr]

    def on_load(self, node: Node, index: Lanes) -> Lanes:
        return list(self.copy(node, index[0]))

    def on_store(self, node: Node, index: Lanes, value: Lanes) -> None:
        emit("store", VOID, index[0], join(value), attr=node.attr)

    def other(self, node: Node, *args: Lanes) -> Lanes:
        lanes = zip(*args, strict=True) if args else [()]
        return [emit(node.op, node.type.scalar, *lane, attr=node.attr) for lane in lanes]
