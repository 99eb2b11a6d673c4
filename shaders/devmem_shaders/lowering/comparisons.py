"""Makes comparisons with NaN right under compilers that may assume that there is none.

Shader compilers fold `x != x`, turn `!(a < b)` into `a >= b`, and turn `a < b ? a : b` into a
minimum that drops NaN. A test of the bits beside each comparison leaves them no such freedom.
"""

import math

from devmem_shaders.ir import Node
from devmem_shaders.lowering.rewriter import Rewriter
from devmem_shaders.math import isnan
from devmem_shaders.values import Value


class GuardComparisons(Rewriter):
    def on_lt(self, node: Node, a: Value, b: Value) -> Value:
        if a.type.kind != "f":
            return self.copy(node, a, b)
        if node.op == "ne" and a.node is b.node:
            return isnan(a)
        result = self.copy(node, a, b)
        for operand in (a, b):
            if operand.node.op != "constant" or math.isnan(operand.node.attr):
                result = result | isnan(operand) if node.op == "ne" else result & ~isnan(operand)
        return result

    on_le = on_eq = on_ne = on_lt
