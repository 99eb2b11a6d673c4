"""Replaces the instructions for `dot` by arithmetic, so that another processor runs the kernel."""

from devmem_shaders.dot_products import dot
from devmem_shaders.ir import Node
from devmem_shaders.lowering.rewriter import Rewriter
from devmem_shaders.types import u32
from devmem_shaders.values import Value


class EmulateDots(Rewriter):
    def on_dot(self, node: Node, values: Value, words: Value, total: Value) -> Value:
        unsigned = node.attr in ("vnni", "pmaddubsw") and values.type.kind == "i"
        return dot(values, words.cast(u32) if unsigned else words, total)
