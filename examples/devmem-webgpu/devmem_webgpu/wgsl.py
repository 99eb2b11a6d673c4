"""WGSL: buffers at bindings 0, 1, ... of group 0, and words as immediate data."""

import struct

from devmem.vendor import Dialect, Memory, Source, Type

# WGSL lets compilers regroup float arithmetic and assume finite values. They cannot know that a
# workgroup's y and z are always 0, so they can tell nothing about what these two return.
_OPERANDS = """\
var<private> place: vec3<u32>;
fn left(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) | place.y); }
fn right(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) | place.z); }"""

# WGSL's own may fail for no reason, and a kernel's must not.
_COMPARE_EXCHANGE = """\
fn compare_exchange_{name}(index: i32, expected: {type}, value: {type}) -> {type} {{
  var outcome = atomicCompareExchangeWeak(&{name}[index], expected, value);
  while (!outcome.exchanged && outcome.old_value == expected) {{
    outcome = atomicCompareExchangeWeak(&{name}[index], expected, value);
  }}
  return outcome.old_value;
}}"""


class Wgsl(Dialect):
    # 8-, 16- and 64-bit integers and f16 are left out, so devmem emulates them.
    types = {"bool": "bool", "i32": "i32", "u32": "u32", "f32": "f32"}
    templates = {
        **Dialect.templates,
        "let": "let {name}: {type} = {0};",
        "variable": "var {name}: {type} = {0};",
        "loop": "for (var {name} = {0}; {name} < {1}; {name} += {attr}) {{",
        "select": "select({2}, {1}, {0})",
        "ne": "!({0} == {1})",  # wgpu's != is false for NaN
        "neg.u": "0u - {0}",
        "add.f": "left({0}) + right({1})",
        "sub.f": "left({0}) - right({1})",
        "mul.f": "left({0}) * right({1})",
        "div.f": "left({0}) / right({1})",
        "shl": "{0} << u32({1})",
        "shr": "{0} >> u32({1})",
        "round": "round({0})",
        "bitcast": "bitcast<{type}>({0})",
        "parameter": "words.w{attr}",
        "group": "i32(place.x)",
        "member": "i32(member)",
        "barrier": "workgroupBarrier();",
        "atomic_load": "atomicLoad(&{memory}[{0}])",
        "atomic_store": "atomicStore(&{memory}[{0}], {1});",
        "atomic_add": "atomicAdd(&{memory}[{0}], {1})",
        "atomic_min": "atomicMin(&{memory}[{0}], {1})",
        "atomic_max": "atomicMax(&{memory}[{0}], {1})",
        "atomic_and": "atomicAnd(&{memory}[{0}], {1})",
        "atomic_or": "atomicOr(&{memory}[{0}], {1})",
        "atomic_exchange": "atomicExchange(&{memory}[{0}], {1})",
        "atomic_compare_exchange": "compare_exchange_{memory}({0}, {1}, {2})",
    }

    def template(
        self, op: str, type: Type, memory: Memory | None = None, source: Source | None = None
    ) -> str:
        """An array of atomics allows no plain access."""
        if op in ("load", "store") and source and memory in source.atomic:
            op = f"atomic_{op}"
        return super().template(op, type, memory, source)

    def type(self, type: Type) -> str:
        scalar = super().type(type.scalar)
        return scalar if type.lanes == 1 else f"vec{type.lanes}<{scalar}>"

    def literal(self, number: float, type: Type) -> str:
        """WGSL rejects constant expressions that overflow or are not finite, so none is one."""
        if type.kind == "b":
            return super().literal(number, type)
        bits = struct.unpack("I", struct.pack("f", number))[0] if type.kind == "f" else int(number)
        return f"bitcast<{self.type(type)}>(zero | {bits % 2**32}u)"

    def outline(self, source: Source) -> str:
        words = ", ".join(f"w{number}: i32" for number in range(source.words))
        lines = [f"struct Words {{ {words} }}", "var<immediate> words: Words;", _OPERANDS]
        for binding, (name, buffer) in enumerate(source.buffers.items()):
            # All are writable: operands often share a block, and a block has one usage at a time.
            declaration = self._declare("storage, read_write", name, buffer, source)
            lines.append(f"@group(0) @binding({binding}) {declaration}")
        for space, arrays in ("workgroup", source.group_arrays), ("private", source.private_arrays):
            lines += [self._declare(space, name, array, source) for name, array in arrays.items()]
        lines += [
            f"@compute @workgroup_size({source.group_size})",
            "fn main(@builtin(workgroup_id) group: vec3<u32>,",
            "        @builtin(local_invocation_index) member: u32) {",
            "  place = group;",
            "  let zero = 0u;",
        ]
        return "\n".join([*lines, source.body, "}", ""])

    def _declare(self, space: str, name: str, memory: Memory, source: Source) -> str:
        type = self.type(memory.element)
        element = f"atomic<{type}>" if memory in source.atomic else type
        size = "" if memory.space == "buffer" else f", {memory.size}"
        text = f"var<{space}> {name}: array<{element}{size}>;"
        if f"compare_exchange_{name}(" in source.body:
            text += "\n" + _COMPARE_EXCHANGE.format(name=name, type=type)
        return text
