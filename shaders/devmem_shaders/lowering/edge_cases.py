"""Gives every operation its one meaning, using only what all targets agree on.

Afterwards, division is unsigned and never by zero, there is no `mod`, shifts are within the
type's width, only floats that fit are converted, and `min` and `max` take integers only.
"""

import math

from devmem_shaders.ir import Node
from devmem_shaders.lowering.rewriter import Rewriter
from devmem_shaders.types import f32, i32, u32
from devmem_shaders.values import Value, select


class DefineEdgeCases(Rewriter):
    def on_mul(self, node: Node, a: Value, b: Value) -> Value:
        """Zero times NaN or infinity is NaN, although some compilers make it 0."""
        if a.node.op == "constant":
            a, b = b, a
        if node.type.kind != "f" or b.node.op != "constant" or b.node.attr != 0:
            return self.copy(node, a, b)
        bits = a.bitcast(u32)
        zero = ((bits ^ b.bitcast(u32)) & 0x80000000).bitcast(f32)
        return select(bits & 0x7F800000 == 0x7F800000, math.nan, zero)

    def on_floordiv(self, node: Node, a: Value, b: Value) -> Value:
        """Round toward minus infinity. Division by zero gives 0."""
        type, divisor = node.type, _positive_constant(b)
        if divisor and divisor & (divisor - 1) == 0:
            return a >> divisor.bit_length() - 1 if divisor > 1 else a
        if divisor:
            sign = a >> type.bits - 1 if type.kind == "i" else 0
            return ((a ^ sign).cast(type.unsigned) // divisor).cast(type) ^ sign
        magnitude = select(b == 0, 1, abs(b)).cast(type.unsigned)
        quotient = (abs(a).cast(type.unsigned) // magnitude).cast(type)
        if type.kind == "i":
            inexact = (quotient * abs(b) != abs(a)).cast(type)
            quotient = select((a ^ b) < 0, -quotient - inexact, quotient)
        return select(b == 0, 0, quotient)

    def on_mod(self, node: Node, a: Value, b: Value) -> Value:
        """Take the divisor's sign. The remainder by zero is 0."""
        divisor = _positive_constant(b)
        if divisor and divisor & (divisor - 1) == 0:
            return a & divisor - 1
        remainder = a - self.on_floordiv(node, a, b) * b
        return remainder if divisor else select(b == 0, 0, remainder)

    def on_shl(self, node: Node, a: Value, count: Value) -> Value:
        """A count that is negative or too large shifts every bit out."""
        bits = node.type.bits
        if count.node.op == "constant" and 0 <= count.node.attr < bits:
            return self.copy(node, a, count)
        shifted = self.copy(node, a, count & bits - 1)
        emptied = a >> bits - 1 if (node.op, node.type.kind) == ("shr", "i") else 0
        return select(count.cast(node.type.unsigned) < bits, shifted, emptied)

    on_shr = on_shl

    def on_min(self, node: Node, a: Value, b: Value) -> Value:
        """NaN wins."""
        if node.type.kind != "f":
            return self.copy(node, a, b)
        if a.node.op == "constant":
            a, b = b, a
        chosen = select(b < a if node.op == "min" else a < b, b, a)
        is_number = b.node.op == "constant" and b.node.attr == b.node.attr
        # Not b itself: the two choices would merge, and no longer look like one instruction.
        return chosen if is_number else select(b != b, math.nan, chosen)

    on_max = on_min

    def on_cast(self, node: Node, x: Value) -> Value:
        """A float saturates at an integer type's ends, and NaN becomes 0."""
        type = node.type
        if x.type.kind != "f" or type.kind == "f":
            return self.copy(node, x)
        low, high = float(type.lowest), float(type.highest)
        if type.kind == "i":
            x = select(x != x, 0.0, x)
        x = select(x > low, x, low)
        if type.bits < 32:
            return select(x < high, x, high).cast(i32).cast(type)
        fits = x < float(type.highest + 1)
        return select(fits, select(fits, x, 0.0).cast(type), type.highest)


def _positive_constant(value: Value) -> int:
    return int(value.node.attr) if value.node.op == "constant" and value.node.attr > 0 else 0
