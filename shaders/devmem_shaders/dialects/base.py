"""A dialect: how one C-like language spells the few things that a lowered kernel needs."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from devmem_shaders.dialects.renderer import Renderer, Source
from devmem_shaders.ir import Function, Memory
from devmem_shaders.lowering.halves import EmulateHalves
from devmem_shaders.lowering.int64 import EmulateInt64
from devmem_shaders.lowering.narrow import WidenNarrowIntegers
from devmem_shaders.lowering.partial import ExpandCounts
from devmem_shaders.lowering.storage import ChooseStorage
from devmem_shaders.lowering.vectors import ExpandPermutations, SplitVectors
from devmem_shaders.module import Module
from devmem_shaders.types import Type, i32, u32


class Dialect(ABC):
    """Subclass this with a table of types, a table of templates and the kernel's outline.

    Lowering leaves scalars of bool, i32, u32 and f32, and vectors of two or four lanes that are
    only loaded, stored, built and taken apart. Edge cases such as division by zero are dealt with.
    """

    types: ClassVar[Mapping[str, str]]
    """The spelling of each scalar type. Without "i64", 64-bit integers are emulated. Without
    "u8", tensors of narrow elements are accessed as words."""

    long_suffix: ClassVar[str] = "l"
    """What follows a 64-bit literal."""

    templates: ClassVar[Mapping[str, str]] = {
        "add": "{0} + {1}",
        "sub": "{0} - {1}",
        "mul": "{0} * {1}",
        "div": "{0} / {1}",
        "floordiv": "{0} / {1}",
        "neg": "-{0}",
        "and": "{0} & {1}",
        "or": "{0} | {1}",
        "xor": "{0} ^ {1}",
        "not": "~{0}",
        "and.b": "{0} && {1}",
        "or.b": "{0} || {1}",
        "xor.b": "{0} != {1}",
        "not.b": "!{0}",
        "shl": "{0} << {1}",
        "shr": "{0} >> {1}",
        "lt": "{0} < {1}",
        "le": "{0} <= {1}",
        "eq": "{0} == {1}",
        "ne": "{0} != {1}",
        "select": "{0} ? {1} : {2}",
        "min": "min({0}, {1})",
        "max": "max({0}, {1})",
        "fma": "fma({0}, {1}, {2})",
        "sqrt": "sqrt({0})",
        "floor": "floor({0})",
        "cast": "{type}({0})",
        "load": "{memory}[{0}]",
        "store": "{memory}[{0}] = {1};",
        "let": "{type} {name} = {0};",
        "variable": "{type} {name} = {0};",
        "get": "{0}",
        "set": "{0} = {1};",
        "loop": "for ({type} {name} = {0}; {name} < {1}; {name} += {attr}) {{",
        "if": "if ({0}) {{",
        "break": "break;",
    }
    """The text of each operation. A subclass adds "round", "bitcast", "parameter", "group",
    "member", "barrier" and the "atomic_" operations, and may add "from_half" and "to_half".

    A key may end in the kind of the result (".b", ".i", ".u", ".f") or in the space of the memory
    (".buffer", ".group"). Fields: the arguments by number, `type`, `unsigned`, `name`, `attr`
    and `memory`. "add.wrap", "sub.wrap", "mul.wrap" and "neg.wrap" serve languages in which signed
    overflow is undefined. "load.count" and "store.count" serve a `lower` that keeps counts.
    """

    wrapping_in_c: ClassVar[Mapping[str, str]] = {
        "add.wrap": "({type})(({unsigned}){0} + ({unsigned}){1})",
        "sub.wrap": "({type})(({unsigned}){0} - ({unsigned}){1})",
        "mul.wrap": "({type})(({unsigned}){0} * ({unsigned}){1})",
        "neg.wrap": "({type})(-({unsigned}){0})",
    }

    functions: ClassVar[Mapping[str, str]] = {}
    """The definitions, by name, of functions that templates call."""

    @abstractmethod
    def outline(self, source: Source) -> str:
        """The whole text: declarations of `source`'s memories and words, around its body."""

    def render(self, module: Module) -> str:
        return self.outline(Renderer(self.lower(self.prepare(module)), self).render())

    def prepare(self, module: Module) -> Function:
        """The function to lower. Override this for passes that depend on the target."""
        return module.function

    def lower(self, function: Function) -> Function:
        function = self.lower_types(function)
        function = ChooseStorage(function, narrow_stores="u8" in self.types).run()
        return WidenNarrowIntegers(SplitVectors(function).run()).run()

    def lower_types(self, function: Function) -> Function:
        """Remove partial accesses, and the types that the language lacks."""
        function = ExpandCounts(function).run()
        if any(node.op == "permute" for node in function.nodes()):
            function = ExpandPermutations(function).run()
        if "to_half" not in self.templates and any("half" in n.op for n in function.nodes()):
            function = EmulateHalves(function).run()
        if "i64" not in self.types and any(
            value.type.bits == 64 for node in function.nodes() for value in (node, *node.args)
        ):
            function = EmulateInt64(function).run()
        return function

    def type(self, type: Type) -> str:
        return self.types[str(type.scalar)] + (str(type.lanes) if type.lanes > 1 else "")

    def lane(self, vector: str, type: Type, lane: int) -> str:
        return f"{vector}.{'xyzw'[lane]}"

    def pack(self, lanes: list[str], type: Type) -> str:
        return f"{self.type(type)}({', '.join(lanes)})"

    def shuffle(
        self, sources: Sequence[tuple[str, Type]], picks: Sequence[tuple[int, int]], type: Type
    ) -> str:
        """A value made of lanes of others. A pick is a source's number and one of its lanes."""
        lanes = []
        for number, lane in picks:
            name, source = sources[number]
            lanes.append(self.lane(name, source, lane) if source.lanes > 1 else name)
        return lanes[0] if len(lanes) == 1 else self.pack(lanes, type)

    def called_functions(self, source: Source) -> list[str]:
        return [text for name, text in self.functions.items() if f"{name}(" in source.body]

    def constant(self, number: float, type: Type) -> str:
        literal = self.literal(number, type.scalar)
        return literal if type.lanes == 1 else self.pack([literal] * type.lanes, type)

    def template(
        self, op: str, type: Type, memory: Memory | None = None, source: Source | None = None
    ) -> str:
        """The text for an operation. Override this for choices that the table cannot express."""
        variant = memory.space if memory else type.kind
        return self.templates.get(f"{op}.{variant}") or self.templates[op]

    def literal(self, number: float, type: Type) -> str:
        """A scalar constant, in brackets if it has a sign."""
        if type.kind == "b":
            return "true" if number else "false"
        if type.kind == "f":
            if (math.isfinite(number) and not abs(number) < 2.0**-126) or repr(number) == "0.0":
                return f"({number!r}f)"
            bits = self.literal(struct.unpack("I", struct.pack("f", number))[0], u32)
            return self.template("bitcast", type).format(bits, type=self.type(type))
        if number == type.lowest < 0:  # its magnitude alone would not fit
            return f"({self.literal(number + 1, type)} - 1)"
        unsigned = "u" if type.kind == "u" else ""
        long = self.long_suffix if type.bits > i32.bits else ""
        text = f"{number}{unsigned}{long}"
        return f"({text})" if number < 0 else text
