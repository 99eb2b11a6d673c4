"""Turns loads and stores with a `count` into branches, for targets without masked accesses."""

from math import gcd

from devmem_shaders.control import when
from devmem_shaders.ir import VOID, Node
from devmem_shaders.lowering.rewriter import Rewriter
from devmem_shaders.types import Type
from devmem_shaders.values import Value, emit, join, variable


class ExpandCounts(Rewriter):
    """An access is cut into pieces that the count covers either wholly or not at all."""

    def on_load(self, node: Node, index: Value, count: Value | None = None) -> Value:
        if count is None:
            return self.copy(node, index)
        lanes = node.type.lanes

        def load_pieces(stop: int, step: int) -> Value:
            pieces = [variable(0, node.type.with_lanes(step)) for _ in range(0, lanes, step)]
            for piece, at in zip(pieces, range(0, stop, step), strict=False):
                with when(_reaches(count, at + step)):
                    piece.set(emit("load", piece.type, index + at, attr=node.attr))
            return join(pieces)

        step = gcd(count.node.multiple, lanes)
        if not _splits_words(node.type, step):
            return load_pieces(lanes, step)
        result = variable(load_pieces(lanes, lanes))
        with when(~(count >= lanes)):
            result.set(load_pieces(lanes - step, step))
        return result.get()

    def on_store(self, node: Node, index: Value, value: Value, count: Value | None = None) -> None:
        if count is None:
            self.copy(node, index, value)
            return
        lanes = value.lanes

        def store_pieces(stop: int, step: int) -> None:
            for at in range(0, stop, step):
                with when(_reaches(count, at + step)):
                    emit("store", VOID, index + at, value[at : at + step], attr=node.attr)

        step = gcd(count.node.multiple, lanes)
        if not _splits_words(value.type, step):
            store_pieces(lanes, step)
            return
        store_pieces(lanes, lanes)
        with when(~(count >= lanes)):
            store_pieces(lanes - step, step)

    def on_prefetch(self, node: Node, index: Value, level: Value) -> None:
        pass


def _splits_words(type: Type, step: int) -> bool:
    """Parts of words are costly, so such an access also gets a path for when it is whole."""
    return step < type.lanes and step * type.bits < 32


def _reaches(count: Value, lanes: int) -> Value | bool:
    return bool(count.node.attr >= lanes) if count.node.op == "constant" else count >= lanes
