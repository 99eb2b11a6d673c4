"""Turns loads and stores with a `count` into branches, for targets without masked accesses."""

from devmem_shaders.control import when
from devmem_shaders.ir import VOID, Node
from devmem_shaders.lowering.rewriter import Rewriter
from devmem_shaders.values import Value, emit, join, variable


class ExpandCounts(Rewriter):
    def on_load(self, node: Node, index: Value, count: Value | None = None) -> Value:
        if count is None:
            return self.copy(node, index)
        lanes = node.type.lanes
        result = variable(0, node.type)
        with when(_reaches(count, lanes)):
            result.set(self.copy(node, index))
        if count.node.multiple % lanes:  # otherwise it is all or nothing
            with when(~(count >= lanes)):
                parts = [variable(0, node.type.scalar) for _ in range(lanes)]
                for k in range(lanes - 1):
                    with when(_reaches(count, k + 1)):
                        parts[k].set(emit("load", node.type.scalar, index + k, attr=node.attr))
                result.set(join(parts))
        return result.get()

    def on_store(self, node: Node, index: Value, value: Value, count: Value | None = None) -> None:
        with when(count is None or _reaches(count, value.lanes)):
            self.copy(node, index, value)
        if count is not None and count.node.multiple % value.lanes:
            with when(~(count >= value.lanes)):
                for k in range(value.lanes - 1):
                    with when(_reaches(count, k + 1)):
                        emit("store", VOID, index + k, value[k], attr=node.attr)

    def on_prefetch(self, node: Node, index: Value) -> None:
        pass


def _reaches(count: Value, lanes: int) -> Value | bool:
    return bool(count.node.attr >= lanes) if count.node.op == "constant" else count >= lanes
