"""Renders a kernel as LLVM IR: `void name(ptr buffers, ptr words, i32 group)`."""

import struct
from functools import cache
from itertools import count

from devmem_shaders.ir import Function, Memory, Node, address_arithmetic
from devmem_shaders.lowering.halves import EmulateHalves
from devmem_shaders.lowering.rounding import EmulateRounding
from devmem_shaders.sizes import ceil_divide, round_up
from devmem_shaders.types import Type

_ARRAY_ALIGNMENT = 64
_RARITY = 2000
_STACK_SHARE = 64 << 10
"""With scratch, the most that arrays take of the stack. Windows gives a thread under 2 MiB."""

# For each operation: its spelling for signed, unsigned and floating-point operands.
_INSTRUCTIONS = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "mul": ("mul", "mul", "fmul"),
    "div": ("", "", "fdiv"),
    "floordiv": ("", "udiv", ""),
    "and": ("and", "and", ""),
    "or": ("or", "or", ""),
    "xor": ("xor", "xor", ""),
    "shl": ("shl", "shl", ""),
    "shr": ("ashr", "lshr", ""),
    "lt": ("icmp slt", "icmp ult", "fcmp olt"),
    "le": ("icmp sle", "icmp ule", "fcmp ole"),
    "eq": ("icmp eq", "icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "icmp ne", "fcmp une"),
}
_INTRINSICS = {
    "min": ("smin", "umin", ""),
    "max": ("smax", "umax", ""),
    "fma": ("", "", "fmuladd"),
    "sqrt": ("", "", "sqrt"),
    "floor": ("", "", "floor"),
    "round": ("", "", "roundeven"),
}
_PMADDWD = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}
_SCALARS = {"bool": "i1", "f16": "half", "f32": "float"}
_COLUMN = {"i": 0, "u": 1, "b": 1, "f": 2}


def render_llvm(
    function: Function, *, halves: bool = True, rounding: bool = True, scratch: bool = False
) -> str:
    """The function is in attribute group #0, which the caller may define.

    It has the attribute "optimised-loops" if its loops need no optimising.

    Args:
        halves: The processor converts f16. Otherwise arithmetic does, and no library is called.
        rounding: The same for `floor` and `round`.
        scratch: Keep large arrays off the stack. A fourth argument points to `scratch_bytes` for
            them, aligned to 64, that the calling thread has to itself.
    """
    if not halves and any(node.op in ("from_half", "to_half") for node in function.nodes()):
        function = EmulateHalves(function).run()
    if not rounding:
        function = EmulateRounding(function).run()
    return _Renderer(function).render(scratch)


def scratch_bytes(function: Function) -> int:
    return _scratch_layout(function.arrays("private"))[1]


def _scratch_layout(arrays: list[Memory]) -> tuple[dict[Memory, int], int]:
    """The offsets of the arrays that the stack has no room for, and their total size."""
    offsets, end, room = {}, 0, _STACK_SHARE
    for array in arrays:
        nbytes = round_up(array.size * max(array.element.nbytes, 1), _ARRAY_ALIGNMENT)
        if nbytes <= room:
            room -= nbytes
        else:
            offsets[array] = end
            end += nbytes
    return offsets, end


@cache
def _type(type: Type) -> str:
    scalar = _SCALARS.get(str(type.scalar), f"i{type.bits}")
    return scalar if type.lanes == 1 else f"<{type.lanes} x {scalar}>"


def _suffix(type: Type) -> str:
    scalar = f"{'f' if type.kind == 'f' else 'i'}{type.bits}"
    return scalar if type.lanes == 1 else f"v{type.lanes}{scalar}"


def _literal(number: float, type: Type) -> str:
    text = f"0x{struct.pack('>d', number).hex()}" if type.kind == "f" else str(number).lower()
    return text if type.lanes == 1 else f"splat ({_type(type.scalar)} {text})"


def _indices(numbers: list[int]) -> str:
    return f"<{len(numbers)} x i32> <{', '.join(f'i32 {number}' for number in numbers)}>"


def _odds(taken: int, not_taken: int) -> str:
    """Of a branch. Without them, all loops look alike, and LLVM may spill in the busiest."""
    return f', !prof !{{!"branch_weights", i32 {taken}, i32 {not_taken}}}'


class _Renderer:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._no_overflow = address_arithmetic(function)
        self._numbers = count()
        self._names: dict[Node | Memory, str] = {}
        self._wide_names: dict[Node, str] = {}
        self._words: dict[int, str] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._loop_exits: list[str] = []

    def render(self, scratch: bool) -> str:
        for number, buffer in enumerate(self._function.buffers):
            slot = self._let(f"getelementptr ptr, ptr %buffers, i32 {number}")
            self._names[buffer] = self._let(f"load ptr, ptr {slot}")
        arrays = self._function.arrays("private")
        offsets = _scratch_layout(arrays)[0] if scratch else {}
        for array in arrays:
            if array in offsets:
                place = self._let(f"getelementptr i8, ptr %scratch, i32 {offsets[array]}")
            else:
                type = f"[{array.size} x {_type(array.element)}]"
                place = self._stack(f"{type}, align {_ARRAY_ALIGNMENT}")
            self._names[array] = place
        for word in range(self._function.parameters if self._function.optimised else 0):
            self._words[word] = self._word(word)  # no pass will move it out of a loop
        self._block(self._function.body)
        arguments = "ptr noalias %buffers, ptr noalias %words, i32 %group"
        arguments += f", ptr noalias align {_ARRAY_ALIGNMENT} %scratch" * scratch
        attributes = "nounwind #0" + ' "optimised-loops"' * self._function.optimised
        header = f"define void @{self._function.name}({arguments}) {attributes} {{"
        lines = [header, *self._entry, *self._lines, "ret void", "}", *self._declarations]
        return "\n".join(lines)

    def _let(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def _stack(self, what: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._entry.append(f"{name} = alloca {what}")
        return name

    def _name(self, node: Node) -> str:
        return _literal(node.attr, node.type) if node.op == "constant" else self._names[node]

    def _typed(self, node: Node) -> str:
        return f"{_type(node.type)} {self._name(node)}"

    def _call(self, result: str, intrinsic: str, *args: tuple[str, str]) -> str:
        types = ", ".join(type for type, _ in args)
        self._declarations[f"declare {result} @llvm.{intrinsic}({types})"] = None
        return f"call {result} @llvm.{intrinsic}({', '.join(map(' '.join, args))})"

    def _block(self, nodes: list[Node]) -> None:
        for node in nodes:
            default = self._atomic if node.operation.atomic else self._arithmetic
            self._names[node] = getattr(self, f"_on_{node.op}", default)(node, *node.args)

    def _arithmetic(self, node: Node, *args: Node) -> str:
        type, column = _type(args[0].type), _COLUMN[args[0].type.kind]
        if node.op in _INTRINSICS:
            intrinsic = f"{_INTRINSICS[node.op][column]}.{_suffix(node.type)}"
            return self._let(self._call(type, intrinsic, *[(type, self._name(a)) for a in args]))
        instruction = _INSTRUCTIONS[node.op][column]
        if node in self._no_overflow and node.op in ("add", "sub", "mul"):
            instruction += " nsw"
            left, right = map(self._wide, args)
            self._wide_names[node] = self._let(f"{instruction} i64 {left}, {right}")
        return self._let(f"{instruction} {self._typed(args[0])}, {self._name(args[1])}")

    def _wide(self, index: Node) -> str:
        """In 64 bits. LLVM regroups sums of 32, and must then widen them on each pass of a loop."""
        if index.op == "constant":
            return self._name(index)
        return self._wide_names.get(index) or self._let(f"sext {self._typed(index)} to i64")

    def _on_floordiv(self, node: Node, a: Node, b: Node) -> str:
        """Processors divide vectors of doubles but not of integers, and 32 bits fit exactly."""
        if node.type.lanes == 1 or node.type.bits > 32 or b.op == "constant":
            return self._arithmetic(node, a, b)
        doubles = f"<{node.type.lanes} x double>"
        left, right = (self._let(f"uitofp {self._typed(x)} to {doubles}") for x in (a, b))
        quotient = self._let(f"fdiv {doubles} {left}, {right}")
        return self._let(f"fptoui {doubles} {quotient} to {_type(node.type)}")

    def _on_neg(self, node: Node, value: Node) -> str:
        if node.type.kind == "f":
            return self._let(f"fneg {self._typed(value)}")
        return self._let(f"sub {_type(node.type)} zeroinitializer, {self._name(value)}")

    def _on_not(self, node: Node, value: Node) -> str:
        return self._let(f"xor {self._typed(value)}, {_literal(-1, node.type)}")

    def _on_select(self, node: Node, *args: Node) -> str:
        return self._let(f"select {', '.join(map(self._typed, args))}")

    def _on_cast(self, node: Node, value: Node) -> str:
        source, target = value.type, node.type
        if node.attr == "opaque":
            wide = self._let(
                f'call i64 asm "", "=r,0"(i64 {self._wide(value)}) nounwind memory(none) willreturn'
            )
            self._wide_names[node] = wide
            return self._let(f"trunc i64 {wide} to i32")
        if source.kind == "f":
            instruction = "fptosi" if target.kind == "i" else "fptoui"
        elif target.kind == "f":
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        elif target.bits > source.bits:
            instruction = "sext" if source.kind == "i" else "zext"
        else:
            instruction = "trunc" if target.bits < source.bits else "bitcast"
        return self._let(f"{instruction} {self._typed(value)} to {_type(target)}")

    def _on_bitcast(self, node: Node, value: Node) -> str:
        return self._let(f"bitcast {self._typed(value)} to {_type(node.type)}")

    def _on_from_half(self, node: Node, bits: Node) -> str:
        half = _type(Type("f", 16, node.type.lanes))
        value = self._let(f"bitcast {self._typed(bits)} to {half}")
        return self._let(f"fpext {half} {value} to {_type(node.type)}")

    def _on_to_half(self, node: Node, value: Node) -> str:
        half = _type(Type("f", 16, node.type.lanes))
        rounded = self._let(f"fptrunc {self._typed(value)} to {half}")
        return self._let(f"bitcast {half} {rounded} to {_type(node.type)}")

    def _on_dot(self, node: Node, values: Node, words: Node, total: Node) -> str:
        type, lanes = _type(node.type), node.type.lanes
        word = self._let(f"bitcast {self._typed(values)} to i32")
        if node.attr in ("sdot", "smull"):
            on_arm = self._sdot if node.attr == "sdot" else self._smull
            return on_arm(word, self._let(f"bitcast {self._typed(words)} to <16 x i8>"), total)
        factors = [self._splat(f"i32 {word}", node.type), self._name(words)]
        parts = f"<{2 * lanes} x i16>" if node.attr == "pmaddwd" else f"<{4 * lanes} x i8>"
        factors = [self._let(f"bitcast {type} {factor} to {parts}") for factor in factors]
        result = self._name(total)
        if node.attr != "pmaddwd" and values.type.kind == "i":
            factors.reverse()  # the unsigned one comes first
        if node.attr == "pmaddubsw":
            pairs = f"<{2 * lanes} x i16>"
            sums = self._let(self._call(pairs, _PMADDUBSW[lanes], *[(parts, x) for x in factors]))
            sums = self._call(type, _PMADDWD[lanes], (pairs, sums), (pairs, "splat (i16 1)"))
            return self._let(f"add {type} {result}, {self._let(sums)}")
        if node.attr == "vnni":
            name = f"x86.avx512.vpdpbusd.{32 * lanes}"
            return self._let(self._call(type, name, (type, result), *[(parts, x) for x in factors]))
        # Even and odd bytes are widened in turn, since the instruction for bytes would saturate.
        shifts = "ashr" if values.type.kind == "i" else "lshr", "ashr"
        for up in (0, 8):  # the other order spills with 16 registers
            raised = [self._let(f"shl {parts} {factor}, splat (i16 {up})") for factor in factors]
            wide = [
                (parts, self._let(f"{shift} {parts} {factor}, splat (i16 8)"))
                for shift, factor in zip(shifts, raised, strict=True)
            ]
            sums = self._let(self._call(type, _PMADDWD[lanes], *wide))
            result = self._let(f"add {type} {result}, {sums}")
        return result

    def _fenced(self, words: str) -> str:
        """A vector of i32 whose origin the code generator may not look at."""
        ints, type = "<4 x i32>", "<4 x float>"
        floats = self._let(f"bitcast {ints} {words} to {type}")
        floats = self._let(self._call(type, "arithmetic.fence.v4f32", (type, floats)))
        return self._let(f"bitcast {type} {floats} to {ints}")

    def _sdot(self, word: str, weights: str, total: Node) -> str:
        """It names the word's lane. Without the fence, a load would spread it, which is slower."""
        type = "<4 x i32>"
        lane = self._fenced(self._let(f"insertelement {type} poison, i32 {word}, i32 0"))
        spread = self._let(f"shufflevector {type} {lane}, {type} poison, {_indices([0] * 4)}")
        factors = weights, self._let(f"bitcast {type} {spread} to <16 x i8>")
        arguments = (type, self._name(total)), *[("<16 x i8>", x) for x in factors]
        return self._let(self._call(type, "aarch64.neon.sdot.v4i32.v16i8", *arguments))

    def _smull(self, word: str, weights: str, total: Node) -> str:
        """smull and sadalp share no pipeline. Without the fence, there would be no smull2."""
        spread = self._fenced(self._splat(f"i32 {word}", total.type.with_lanes(4)))
        factors = weights, self._let(f"bitcast <4 x i32> {spread} to <16 x i8>")
        pairs = []
        for half in (_indices([*range(8)]), _indices([*range(8, 16)])):
            halves = [f"shufflevector <16 x i8> {x}, <16 x i8> poison, {half}" for x in factors]
            arguments = [("<8 x i8>", self._let(x)) for x in halves]
            wide = (
                "<8 x i16>",
                self._let(self._call("<8 x i16>", "aarch64.neon.smull.v8i16", *arguments)),
            )
            pairs.append(
                self._let(self._call("<4 x i32>", "aarch64.neon.saddlp.v4i32.v8i16", wide))
            )
        both = f"<4 x i32> {pairs[0]}, <4 x i32> {pairs[1]}, {_indices([*range(8)])}"
        return self._let(f"add {self._typed(total)}, {self._let(f'shufflevector {both}')}")

    def _on_shuffle(self, node: Node, *sources: Node) -> str:
        first, last, type = sources[0], sources[-1], _type(node.type)
        if node.type.lanes == 1:
            return self._let(f"extractelement {self._typed(first)}, i32 {node.attr[0][1]}")
        if len(sources) == 1 and first.type.lanes == 1:
            return self._splat(self._typed(first), node.type)
        if len(sources) <= 2 and first.type == last.type and first.type.lanes > 1:
            order = _indices([source * first.type.lanes + lane for source, lane in node.attr])
            return self._let(f"shufflevector {self._typed(first)}, {self._typed(last)}, {order}")
        result = "poison"
        for place, (source, lane) in enumerate(node.attr):
            element = self._typed(sources[source])
            if sources[source].type.lanes > 1:
                extracted = self._let(f"extractelement {element}, i32 {lane}")
                element = f"{_type(node.type.scalar)} {extracted}"
            result = self._let(f"insertelement {type} {result}, {element}, i32 {place}")
        return result

    def _on_permute(self, node: Node, vector: Node, numbers: Node) -> str:
        """LLVM has no such instruction, but its code generators recognise this pattern."""
        if node.type.lanes == 1:
            return self._let(f"extractelement {self._typed(vector)}, {self._typed(numbers)}")
        result, type = "poison", _type(node.type)
        for lane in range(node.type.lanes):
            number = self._let(f"extractelement {self._typed(numbers)}, i32 {lane}")
            element = self._let(f"extractelement {self._typed(vector)}, i32 {number}")
            result = self._let(
                f"insertelement {type} {result}, {_type(node.type.scalar)} {element}, i32 {lane}"
            )
        return result

    def _splat(self, scalar: str, type: Type) -> str:
        vector = _type(type)
        first = self._let(f"insertelement {vector} poison, {scalar}, i32 0")
        zeros = f"<{type.lanes} x i32> zeroinitializer"
        return self._let(f"shufflevector {vector} {first}, {vector} poison, {zeros}")

    def _on_parameter(self, node: Node) -> str:
        return self._words.get(node.attr) or self._word(node.attr)

    def _word(self, number: int) -> str:
        address = self._let(f"getelementptr i32, ptr %words, i32 {number}")
        return self._let(f"load i32, ptr {address}")

    def _on_group(self, node: Node) -> str:
        return "%group"

    def _on_variable(self, node: Node, initial: Node) -> str:
        name = self._stack(_type(node.type))
        self._lines.append(f"store {self._typed(initial)}, ptr {name}")
        return name

    def _on_get(self, node: Node, variable: Node) -> str:
        return self._let(f"load {_type(node.type)}, ptr {self._names[variable]}")

    def _on_set(self, node: Node, variable: Node, value: Node) -> None:
        self._lines.append(f"store {self._typed(value)}, ptr {self._names[variable]}")

    def _address(self, access: Node) -> str:
        """Add a constant offset last, where it becomes part of the instruction."""
        index, address = access.args[0], self._names[access.attr]
        for part in index.args if index.adds_constant else [index]:
            element = _type(access.attr.element)
            address = self._let(f"getelementptr {element}, ptr {address}, i64 {self._wide(part)}")
        return address

    def _mask(self, count: Node, lanes: int) -> tuple[str, str]:
        type = f"<{lanes} x i1>"
        if count.op == "constant":
            return type, f"<{', '.join(f'i1 {int(k < count.attr)}' for k in range(lanes))}>"
        limit = self._let(f"insertelement <1 x i32> poison, {self._typed(count)}, i32 0")
        limit = self._let(
            f"shufflevector <1 x i32> {limit}, <1 x i32> poison, {_indices([0] * lanes)}"
        )
        return type, self._let(f"icmp slt {_indices(list(range(lanes)))}, {limit}")

    def _on_load(self, node: Node, index: Node, count: Node | None = None) -> str:
        address, type = self._address(node), node.type
        if count is None:
            return self._let(f"load {_type(type)}, ptr {address}, align 1")
        vector = f"<{type.lanes} x {_type(type.scalar)}>"
        intrinsic = f"masked.load.v{type.lanes}{_suffix(type.scalar)}.p0"
        args = ("ptr", address), self._mask(count, type.lanes), (vector, "zeroinitializer")
        loaded = self._let(self._call(vector, intrinsic, *args))
        return self._let(f"bitcast {vector} {loaded} to {_type(type)}")

    def _on_store(self, node: Node, index: Node, value: Node, count: Node | None = None) -> None:
        address, type = self._address(node), value.type
        if count is None:
            self._lines.append(f"store {self._typed(value)}, ptr {address}, align 1")
            return
        vector = f"<{type.lanes} x {_type(type.scalar)}>"
        stored = self._let(f"bitcast {self._typed(value)} to {vector}")
        intrinsic = f"masked.store.v{type.lanes}{_suffix(type.scalar)}.p0"
        args = (vector, stored), ("ptr", address), self._mask(count, type.lanes)
        self._lines.append(self._call("void", intrinsic, *args))

    def _on_prefetch(self, node: Node, index: Node, level: Node) -> None:
        read_soon = ("i32", "0"), ("i32", str(4 - level.attr)), ("i32", "1")
        address = "ptr", self._address(node)
        self._lines.append(self._call("void", "prefetch.p0", address, *read_soon))

    def _atomic(self, node: Node, index: Node, *values: Node) -> str:
        operands = ", ".join([f"ptr {self._address(node)}", *map(self._typed, values)])
        name = node.op.removeprefix("atomic_")
        if name == "compare_exchange":
            outcome = self._let(f"cmpxchg {operands} monotonic monotonic")
            return self._let(f"extractvalue {{ i32, i1 }} {outcome}, 0")
        if name in ("min", "max") and node.type.kind == "u":
            name = f"u{name}"
        return self._let(f"atomicrmw {'xchg' if name == 'exchange' else name} {operands} monotonic")

    def _labels(self, *names: str) -> list[str]:
        number = next(self._numbers)
        return [f"{name}{number}" for name in names]

    def _on_if(self, node: Node, condition: Node) -> None:
        then, after = self._labels("then", "after")
        odds = _odds(1, _RARITY) if node.attr else ""
        self._lines.append(f"br {self._typed(condition)}, label %{then}, label %{after}{odds}")
        self._lines.append(f"{then}:")
        self._block(node.body or [])
        self._lines += [f"br label %{after}", f"{after}:"]

    def _on_loop(self, node: Node, start: Node, stop: Node) -> None:
        test, body, after = self._labels("test", "body", "after")
        counter = self._stack("i32")
        self._lines += [
            f"store {self._typed(start)}, ptr {counter}",
            f"br label %{test}",
            f"{test}:",
        ]
        self._names[node] = self._let(f"load i32, ptr {counter}")
        more = self._let(f"icmp slt {self._typed(node)}, {self._name(stop)}")
        is_counted = start.op == stop.op == "constant" and start.attr < stop.attr
        odds = _odds(ceil_divide(stop.attr - start.attr, node.attr), 1) if is_counted else ""
        self._lines += [f"br i1 {more}, label %{body}, label %{after}{odds}", f"{body}:"]
        self._loop_exits.append(after)
        self._block(node.body or [])
        self._loop_exits.pop()
        following = self._let(f"add nsw {self._typed(node)}, {node.attr}")
        self._lines += [f"store i32 {following}, ptr {counter}", f"br label %{test}", f"{after}:"]

    def _on_break(self, node: Node) -> None:
        self._lines += [f"br label %{self._loop_exits[-1]}", f"{self._labels('unreached')[0]}:"]
