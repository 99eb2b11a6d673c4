"""Rounds quotients correctly on GPUs, whose shaders may divide with an error of 2.5 units."""

from devmem_shaders.ir import Node
from devmem_shaders.lowering.rewriter import Rewriter
from devmem_shaders.math import fma
from devmem_shaders.types import i32
from devmem_shaders.values import Value, select


class RefineDivision(Rewriter):
    """One Newton step on the remainder, which a fused multiply-add gives exactly."""

    def on_div(self, node: Node, a: Value, b: Value) -> Value:
        quotient = self.copy(node, a, b)
        refined = quotient + fma(-quotient, b, a) / b
        # Zeros keep their signs, and infinities and NaN stay as they are.
        exponent = refined.bitcast(i32) & 0x7F800000
        return select((exponent != 0) & (exponent != 0x7F800000), refined, quotient)
