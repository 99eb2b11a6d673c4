"""Traced numbers: Python's operators on them become statements of the kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from devmem_shaders.builder import current
from devmem_shaders.errors import KernelError
from devmem_shaders.ir import OPERATIONS, VOID, Node
from devmem_shaders.types import Type, boolean, f16, f32, i32, u16, u32

_HIGHEST_INDEX = i32.highest
_NUMBERS = int, float, np.number, np.bool_
_INTEGERS = int, np.integer, np.bool_


def _binary(op: str, *, swap: bool = False) -> Callable[[Value, Number], Value]:
    plain, kinds = op != "sub" and not OPERATIONS[op].compares, OPERATIONS[op].kinds

    def method(left: Value, right: Number) -> Value:
        own = left._node.type
        # Tracing spends most of its time here, nearly always with nothing to convert.
        if plain and type(left) is Value and own.kind in kinds:
            builder, other = current(), None
            if type(right) is Value and right._node.type == own:
                other = right._node
            elif type(right) is int and own == i32 and abs(right) <= _HIGHEST_INDEX:
                other = builder.constant(right, own)
            if other:
                args = (other, left._node) if swap else (left._node, other)
                return Value(builder.emit(op, own, args))
        return apply(op, right, left) if swap else apply(op, left, right)

    return method


class Value:
    """A scalar or short vector whose contents are known only on the device."""

    __slots__ = ("_node",)
    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def node(self) -> Node:
        return self._node

    @property
    def type(self) -> Type:
        return self._node.type

    @property
    def lanes(self) -> int:
        return self._node.type.lanes

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", swap=True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", swap=True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", swap=True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", swap=True)
    __and__, __rand__ = _binary("and"), _binary("and", swap=True)
    __or__, __ror__ = _binary("or"), _binary("or", swap=True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return apply("ne", self, other)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __abs__(self) -> Value:
        if self.type.kind == "f":
            return (self.bitcast(u32) & 0x7FFFFFFF).bitcast(f32)
        return apply("max", self, -self) if self.type.kind == "i" else Value(self.node)

    def __bool__(self) -> bool:
        raise KernelError(
            "A traced value has no truth value while the kernel is built. Use `when` or `select` "
            "for `if`, `&` and `|` for `and` and `or`, and `minimum` and `maximum`."
        )

    def __index__(self) -> int:
        raise KernelError("A traced value is not a Python integer. To repeat, use `loop`.")

    def __float__(self) -> float:
        raise KernelError("A traced value is not a Python number. Use `sqrt`, `exp` and the like.")

    def __pow__(self, _: Number) -> Value:
        raise KernelError(
            "`**` is not defined for traced values. Multiply, or use `exp` and `log`."
        )

    __rpow__ = __pow__

    def __repr__(self) -> str:
        return f"<traced {self.type}>"

    def __iter__(self) -> Iterator[Value]:
        return (self[lane] for lane in range(self.lanes))

    def __getitem__(self, lanes: int | slice | Sequence[int]) -> Value:
        """One lane, or a vector of the chosen lanes."""
        if isinstance(lanes, slice):
            lanes = range(self.lanes)[lanes]
        return shuffle([self], [lanes] if isinstance(lanes, int) else lanes)

    def cast(self, element: Type) -> Value:
        """Convert each lane. Integers wrap; floats truncate and saturate, and NaN becomes 0."""
        type = element.with_lanes(self.lanes)
        if type == self.type:
            return Value(self.node)  # of a variable, the present value
        if type.kind == "b":
            return self != 0
        if type.scalar == f16:
            return emit("from_half", f32.with_lanes(self.lanes), self.to_half())
        if self.type.kind == "b":
            return select(self, constant(1, type), 0)
        node = self.node
        if node.op == "constant" and node.type.is_integer:
            return constant(node.attr, type)
        return emit("cast", type, Value(node))

    def bitcast(self, element: Type) -> Value:
        """Read each lane's bits as another type of the same size."""
        type = element.with_lanes(self.lanes)
        if type.bits != self.type.bits or "b" in (type.kind, self.type.kind) or element == f16:
            raise KernelError(f"Cannot read the bits of {self.type} as {type}.")
        if type == self.type or (type.is_integer and self.type.is_integer):
            return self.cast(type)
        return emit("bitcast", type, self)

    def to_half(self) -> Value:
        """The bits of the nearest f16, as u16."""
        return emit("to_half", u16.with_lanes(self.lanes), self.cast(f32))


Number: TypeAlias = Value | float
Index: TypeAlias = Value | int
"""An integer that is either traced or a constant. Kernels treat both alike."""


def _update(op: str) -> Callable[[Variable, Number], Variable]:
    def method(variable: Variable, operand: Number) -> Variable:
        return variable.set(apply(op, variable, operand))

    return method


class Variable(Value):
    """A value that loops and branches can change, with `set` or operators such as `+=`."""

    __slots__ = ()

    @property
    def node(self) -> Node:
        return current().emit("get", self.type, (self._node,))

    def get(self) -> Value:
        """The present value, which later updates leave alone."""
        return Value(self.node)

    def set(self, value: Number) -> Self:
        current().emit("set", VOID, (self._node, convert(value, self.type).node))
        return self

    __iadd__, __isub__, __imul__ = _update("add"), _update("sub"), _update("mul")
    __itruediv__, __ifloordiv__, __imod__ = _update("div"), _update("floordiv"), _update("mod")
    __iand__, __ior__, __ixor__ = _update("and"), _update("or"), _update("xor")
    __ilshift__, __irshift__ = _update("shl"), _update("shr")


def emit(op: str, type: Type, *args: Value, attr: Any = None) -> Value:
    return Value(current().emit(op, type, tuple([arg.node for arg in args]), attr))


def opaque(index: Index) -> Value:
    """The same i32, but LLVM may not look at how it was computed. A constant term stays visible.

    That keeps it from computing the index again in an inner loop, and saves it much searching.
    """
    index = index if isinstance(index, Value) else constant(index, i32)
    if index.node.op == "constant" or index.lanes > 1:
        return index
    if index.node.adds_constant:
        base, offset = map(Value, index.node.args)
        return opaque(base) + offset
    return emit("cast", i32, index, attr="opaque")


def mark_optimised() -> None:
    """Say that this kernel's loops are vectorised and unrolled, and repeat no costly work.

    LLVM then skips its passes on loops, and builds the kernel in about half the time.
    """
    current().function.optimised = True


def is_out_of_scope(item: object) -> bool:
    """Whether it is a value of a loop or branch that has ended, so that any use is an error."""
    return isinstance(item, Value) and not current().sees(item._node)


def constant(number: float, type: Type) -> Value:
    return Value(current().constant(number, type))


def variable(initial: Number, type: Type | None = None) -> Variable:
    """Declare a variable. A Python number starts an i32, an f32 or a bool."""
    first = convert(initial, type or common_type([initial]))
    return Variable(emit("variable", first.type, first).node)


def convert(number: Number, type: Type) -> Value:
    """Give a Python number this type, or repeat a scalar in its lanes. Nothing else is implicit."""
    if isinstance(number, Value):
        if number._node.type == type:
            return number if number.__class__ is Value else Value(number.node)
        if number.type != type.scalar:
            raise KernelError(f"Expected {type}, but got {number.type}. Convert it with `cast`.")
        return _repeat(number.node, type)
    if not isinstance(number, _NUMBERS):
        raise KernelError(f"Expected a number, but got {number!r}.")
    if type.kind != "f" and not (
        isinstance(number, _INTEGERS) and type.lowest <= number <= type.highest
    ):
        raise KernelError(f"{number!r} is not a value of {type.scalar}. Convert with `cast`.")
    return constant(number, type)


def common_type(operands: Sequence[Number]) -> Type:
    widest = None
    for operand in operands:
        if isinstance(operand, Value) and (widest is None or operand.lanes > widest.lanes):
            widest = operand.type
    if widest:
        return widest
    if all(isinstance(operand, bool) for operand in operands):
        return boolean
    return f32 if any(isinstance(operand, float | np.floating) for operand in operands) else i32


def apply(op: str, *operands: Number) -> Value:
    type = common_type(operands)
    if type.kind not in OPERATIONS[op].kinds:
        raise KernelError(f"`{op}` is not defined for {type}. Convert with `cast`.")
    args = [convert(operand, type) for operand in operands]
    if op == "sub" and type.is_integer and not isinstance(operands[1], Value):
        return emit("add", type, args[0], constant(-args[1].node.attr, type))
    return emit(op, boolean.with_lanes(type.lanes) if OPERATIONS[op].compares else type, *args)


def select(condition: Value | bool, if_true: Number, if_false: Number) -> Value:
    """Choose lane by lane. Both sides are computed."""
    type = common_type([if_true, if_false])
    if not isinstance(condition, Value):
        return convert(if_true if condition else if_false, type)
    type = type.with_lanes(max(type.lanes, condition.lanes))
    mask = convert(condition, boolean.with_lanes(type.lanes))
    return emit("select", type, mask, convert(if_true, type), convert(if_false, type))


def shuffle(sources: Sequence[Value], lanes: Sequence[int]) -> Value:
    """Pick lanes by their numbers in the sources laid end to end."""
    element = sources[0].type.scalar
    if any(source.type.scalar != element for source in sources):
        raise KernelError("The lanes of a vector must have one type.")
    available = [(node, k) for node in [s.node for s in sources] for k in range(node.type.lanes)]
    if not all(-len(available) <= lane < len(available) for lane in lanes):
        raise KernelError(f"A lane is out of range: the vector has {len(available)}.")
    picks = [available[lane] for lane in lanes]
    nodes = list(dict.fromkeys(node for node, _ in picks))
    type = element.with_lanes(len(picks))
    if len(nodes) == 1 and nodes[0].op == "constant":
        return constant(nodes[0].attr, type)
    if nodes[0].type == type and picks == [(nodes[0], k) for k in range(type.lanes)]:
        return Value(nodes[0])
    order = tuple((nodes.index(node), k) for node, k in picks)
    return Value(current().emit("shuffle", type, tuple(nodes), order))


def _repeat(scalar: Node, type: Type) -> Value:
    if scalar.op == "constant":
        return constant(scalar.attr, type)
    return Value(current().emit("shuffle", type, (scalar,), ((0, 0),) * type.lanes))


def permute(vector: Value, lanes: Value) -> Value:
    """Pick lanes by run-time numbers, which wrap around. `vector` has a power of two of lanes.

    On a serial target, this is one instruction for a native vector and as many numbers.
    """
    if vector.lanes & vector.lanes - 1 or vector.type.kind == "b" or not lanes.type.is_integer:
        raise KernelError(f"Cannot permute {vector.type} by {lanes.type}.")
    if vector.lanes == 1:
        return shuffle([vector], [0] * lanes.lanes)
    numbers = lanes.cast(i32) & vector.lanes - 1
    return emit("permute", vector.type.with_lanes(lanes.lanes), vector, numbers)


def join(parts: Sequence[Value]) -> Value:
    """One vector of all the parts' lanes."""
    return shuffle(parts, range(sum(part.lanes for part in parts)))
