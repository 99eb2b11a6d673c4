"""The intermediate representation: a tree of statements in static single assignment form.

| op                                   | args                   | attr                      |
|--------------------------------------|------------------------|---------------------------|
| constant (never in a block)          |                        | the number, in every lane |
| parameter                            |                        | its word's index          |
| position; after lowering: group      |                        | the grid's axis           |
| member                               |                        |                           |
| add sub mul div floordiv mod min max | two of one type        |                           |
| and or xor shl shr lt le eq ne       | two of one type        |                           |
| neg not sqrt floor round             | one                    |                           |
| cast bitcast from_half to_half       | one                    |                           |
| fma select                           | three                  |                           |
| dot (only where `byte_dot` is set)   | bytes, words, total    | the instruction           |
| shuffle                              | the sources            | (source, lane) per lane   |
| permute (lane numbers are in range)  | vector, lane numbers   |                           |
| fence (only in `OpenClClang`)        | the value to hide      |                           |
| variable                             | first value            |                           |
| get; set                             | variable; and a value  |                           |
| load                                 | index[, count]         | the Memory                |
| prefetch                             | index, cache level     | the Memory                |
| store                                | index, value[, count]  | the Memory                |
| atomic_add, _min, _max, _and, _or,   | index, value           | the Memory                |
| _exchange; atomic_compare_exchange   | index, expected, value |                           |
| loop (its value is the counter)      | start, stop            | the step                  |
| if                                   | condition              |                           |
| break barrier                        |                        |                           |

`neighbourhood` adds `extent`, `stride` and `place`, which no renderer sees.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from devmem_shaders.types import Type

VOID = Type("b", 0)


@dataclass(frozen=True, slots=True)
class Operation:
    """What every statement with one `op` has in common."""

    kinds: str = ""
    """For arithmetic, the kinds of type that it is defined for."""
    compares: bool = False
    cost: int = 0
    """The arithmetic operations that one lane counts as, in a figure such as FLOP/s."""
    pure: bool = True
    """Its value follows from its arguments alone, so one statement can stand for its equals."""
    effect: bool = False
    """It must run even if nothing uses its value."""
    accesses: bool = False
    """It reads or writes the `Memory` in `attr`, at the index in `args[0]`."""
    writes: bool = False
    atomic: bool = False


_WRITE = Operation(pure=False, effect=True, accesses=True, writes=True)
OPERATIONS = {
    op: operation
    for ops, operation in [
        ("constant parameter position group member extent stride place", Operation()),
        ("cast bitcast from_half to_half select shuffle permute fence", Operation()),
        ("add sub mul min max", Operation("iuf", cost=1)),
        ("neg", Operation("iuf")),
        ("floordiv mod shl shr", Operation("iu")),
        ("and or xor not", Operation("iub")),
        ("sqrt floor round", Operation("f")),
        ("div", Operation("f", cost=1)),
        ("fma", Operation("f", cost=2)),
        ("dot", Operation(cost=8)),
        ("lt le", Operation("iuf", compares=True)),
        ("eq ne", Operation("iufb", compares=True)),
        ("variable get loop if", Operation(pure=False)),
        ("set break barrier prefetch", Operation(pure=False, effect=True)),
        ("load", Operation(pure=False, accesses=True)),
        ("store", _WRITE),
        ("atomic_add atomic_min atomic_max atomic_and atomic_or", replace(_WRITE, atomic=True)),
        ("atomic_exchange atomic_compare_exchange", replace(_WRITE, atomic=True)),
    ]
    for op in ops.split()
}


@dataclass(eq=False, slots=True)
class Node:
    op: str
    type: Type
    args: tuple[Node, ...] = ()
    attr: Any = None
    body: list[Node] | None = None
    multiple: int = 1
    """A power of two known to divide this integer."""

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.op]

    @property
    def is_data(self) -> bool:
        """Whether it reads memory or a variable, and so may give any value."""
        return OPERATIONS[self.op].accesses or self.op == "get"

    @property
    def adds_constant(self) -> bool:
        """Whether it is `base + constant`. The builder always puts the constant last."""
        return self.op == "add" and self.args[1].op == "constant"

    @property
    def touches_tensor(self) -> bool:
        return OPERATIONS[self.op].accesses and self.attr.space == "buffer"

    @property
    def has_count(self) -> bool:
        """Whether it is a load or a store of only its first lanes."""
        return (self.op, len(self.args)) in (("load", 2), ("store", 3))

    @property
    def data_type(self) -> Type:
        """The type of what a store writes, or else of its result."""
        return self.args[1].type if self.op == "store" else self.type


@dataclass(eq=False, slots=True)
class Memory:
    """An operand of the kernel, or an array that the kernel declares."""

    element: Type
    space: Literal["buffer", "group", "private"]
    size: int = 0
    """Elements in a declared array."""
    aligned: bool = True
    """Whether element 0 lies at a multiple of four elements."""


@dataclass(eq=False)
class Function:
    name: str
    buffers: list[Memory]
    parameters: int
    """How many 32-bit words of run-time arguments it takes."""
    rank: int
    """Axes of its grid."""
    group_size: int | None
    """Invocations in a workgroup. None until lowering, unless the kernel chose."""
    body: list[Node] = field(default_factory=list)
    optimised: bool = False
    """Its loops need none of a compiler's optimisations."""

    def nodes(self) -> list[Node]:
        return walk(self.body)

    def accessed(self) -> list[Memory]:
        """In order of first use."""
        return list(dict.fromkeys(x.attr for x in self.nodes() if OPERATIONS[x.op].accesses))

    def written(self) -> list[Memory]:
        return list(dict.fromkeys(x.attr for x in self.nodes() if OPERATIONS[x.op].writes))

    def arrays(self, space: str) -> list[Memory]:
        return [memory for memory in self.accessed() if memory.space == space]


def walk(block: list[Node]) -> list[Node]:
    """Every statement, each before those in its body."""
    nodes = []
    for node in block:
        nodes.append(node)
        if node.body:
            nodes += walk(node.body)
    return nodes


def breaks_out(node: Node) -> bool:
    """Whether a `break` in this loop's body leaves this loop."""
    return any(n.op == "break" or (n.op == "if" and breaks_out(n)) for n in node.body or [])


def ancestors(roots: list[Node], through: frozenset[str] | None = None) -> set[Node]:
    """`roots` and what they are computed from, following only the given operations."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found and (through is None or node.op in through):
            found.add(node)
            pending += node.args
    return found


def address_arithmetic(function: Function) -> set[Node]:
    """The sums and products that form indices. They never overflow, and compilers may know it.

    Those of loaded values are left out: data can make them wrap before a kernel checks them.
    With `opaque`, a kernel says that it has.
    """
    indices = []
    loaded: set[Node] = set()
    for node in function.nodes():
        if node.operation.accesses or node.op == "prefetch":
            indices.append(node.args[0])
        vouched = node.op == "cast" and node.attr == "opaque"
        if node.operation.accesses or not (vouched or loaded.isdisjoint(node.args)):
            loaded.add(node)
            if node.op == "set":
                loaded.add(node.args[0])
    return ancestors(indices, frozenset({"add", "sub", "mul"})) - loaded


def prune(block: list[Node], used: set[Node]) -> list[Node]:
    """Drop the statements that nothing depends on."""
    kept = []
    for node in reversed(block):
        if node.body is not None:
            node.body = prune(node.body, used)
        if OPERATIONS[node.op].effect or node.body or (node.body is None and node in used):
            used.update(node.args)
            kept.append(node)
    return kept[::-1]
