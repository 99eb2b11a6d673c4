"""Converts between f32 and the bits of f16 in integer arithmetic, exactly as IEEE 754 says."""

from devmem_shaders.ir import Node
from devmem_shaders.lowering.rewriter import Rewriter
from devmem_shaders.math import minimum, round
from devmem_shaders.types import f32, i32, u16
from devmem_shaders.values import Value, select

_REBIAS = 127 - 15 << 23


class EmulateHalves(Rewriter):
    def on_from_half(self, node: Node, half: Value) -> Value:
        bits = half.cast(i32)
        magnitude = bits & 0x7FFF
        normal = (magnitude << 13) + select(magnitude >= 0x7C00, 2 * _REBIAS, _REBIAS)
        subnormal = (magnitude.cast(f32) * 2.0**-24).bitcast(i32)
        return (select(magnitude < 0x400, subnormal, normal) | bits >> 15 << 31).bitcast(f32)

    def on_to_half(self, node: Node, value: Value) -> Value:
        bits = value.bitcast(i32)
        magnitude = bits & 0x7FFFFFFF
        to_even = 0xFFF + (magnitude >> 13 & 1)
        normal = minimum(magnitude - _REBIAS + to_even >> 13, 0x7C00)
        is_small = magnitude < 0x38800000
        subnormal = round(select(is_small, magnitude, 0).bitcast(f32) * 2.0**24).cast(i32)
        half = select(magnitude > 0x7F800000, 0x7E00, select(is_small, subnormal, normal))
        return (half | bits >> 16 & 0x8000).cast(u16)
