"""Holds 8- and 16-bit integers in 32 bits, and wraps results back into their range."""

from dataclasses import replace

from devmem_shaders.ir import Function, Node
from devmem_shaders.lowering.rewriter import Rewriter
from devmem_shaders.types import Type
from devmem_shaders.values import Value, constant, emit

_MAY_OVERFLOW = ("add", "sub", "mul", "neg", "not", "shl")


class WidenNarrowIntegers(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        for memory in function.accessed():
            if memory.space != "buffer":
                self.memories[memory] = replace(memory, element=_wide(memory.element))

    def on_constant(self, node: Node) -> Value:
        return constant(node.attr, _wide(node.type))

    def on_cast(self, node: Node, value: Value) -> Value:
        source, type = node.args[0].type, node.type
        fits = source.is_integer and type.lowest <= source.lowest and source.highest <= type.highest
        value = value.cast(_wide(type))
        return value if fits else _wrap(value, type)

    def other(self, node: Node, *args: Value) -> Value:
        result = emit(node.op, _wide(node.type), *args, attr=self.attribute(node))
        return _wrap(result, node.type) if node.op in _MAY_OVERFLOW else result


def _wide(type: Type) -> Type:
    return Type(type.kind, 32, type.lanes) if type.is_integer and type.bits < 32 else type


def _wrap(value: Value, type: Type) -> Value:
    if value.type == type:
        return value
    return value & type.highest if type.kind == "u" else value << 32 - type.bits >> 32 - type.bits
