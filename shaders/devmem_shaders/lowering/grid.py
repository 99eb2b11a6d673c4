"""Maps a kernel's grid onto a row of workgroups, and lets a launch cover any box of the grid.

The lowered kernel takes these words: the run-time arguments that it uses, each buffer's origin,
the box's first position, the box's extents and, on a serial target, the positions in a workgroup.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from math import prod
from typing import Self

from devmem_shaders.control import loop, when
from devmem_shaders.ir import Function, Node
from devmem_shaders.lowering.rewriter import Rewriter
from devmem_shaders.math import maximum, minimum
from devmem_shaders.sizes import ceil_divide, larger, smaller
from devmem_shaders.targets import Target
from devmem_shaders.types import i32, u32
from devmem_shaders.values import Value, constant, emit, select, variable

_GROUP_SIZE = 128
_EMULATED_GROUP_SIZE = 16  # small, so that a few heavy invocations still spread over the cores
_GROUPS_PER_CORE = 32
_STATEMENTS_WORTH_A_GROUP = 8000


class GridMapping:
    """How one kernel's positions become workgroups, for both the kernel and its launches."""

    def __init__(self, function: Function, target: Target) -> None:
        self._target = target
        self.arguments = sorted({n.attr for n in function.nodes() if n.op == "parameter"})
        """Which of the traced kernel's run-time arguments it uses."""
        accessed = function.accessed()
        self.operands = [k for k, buffer in enumerate(function.buffers) if buffer in accessed]
        """Which of its tensors it uses."""
        self.explicit = function.group_size is not None
        self.serial = target.serial and not self.explicit
        automatic = min(_EMULATED_GROUP_SIZE if target.emulated else _GROUP_SIZE, target.group_size)
        self.group_size = function.group_size or (1 if self.serial else automatic)
        self.turns = 1
        """Positions that each invocation visits, unless the target is serial."""

    def with_group_size(self, size: int) -> Self:
        """The same workgroups and words, with a divisor of the invocations."""
        smaller = copy(self)
        smaller.group_size, smaller.turns = size, 1 if self.explicit else self.group_size // size
        return smaller

    def groups(self, positions: int, statements: int) -> int:
        """How many workgroups cover so many positions, which take so many statements in all."""
        if not self.serial:
            return ceil_divide(positions, 1 if self.explicit else self.group_size * self.turns)
        worthwhile = statements // _STATEMENTS_WORTH_A_GROUP
        wanted = larger(1, smaller(worthwhile, self._target.units * _GROUPS_PER_CORE))
        return ceil_divide(positions, larger(ceil_divide(positions, wanted), 1))

    def box_words(self, starts: Sequence[int], extents: Sequence[int], groups: int) -> list[int]:
        words = [*starts, *extents]
        return [*words, ceil_divide(prod(extents), larger(groups, 1))] if self.serial else words


class MapGrid(Rewriter):
    def __init__(self, function: Function, mapping: GridMapping) -> None:
        buffers = [function.buffers[k] for k in mapping.operands]
        self._box_word = len(mapping.arguments) + len(buffers)
        parameters = self._box_word + 2 * function.rank + mapping.serial
        super().__init__(
            replace(function, buffers=buffers, parameters=parameters, group_size=mapping.group_size)
        )
        self._mapping = mapping
        self._position: list[Value] = []

    def body(self) -> None:
        rank = self.source.rank
        extents = [_word(self._box_word + rank + axis) for axis in range(rank)]
        group = emit("group", i32)
        if self._mapping.explicit:
            self._visit(_unravel(group, extents))
        elif self._mapping.serial:
            self._visit_in_turn(group, extents)
        else:
            turns = self._mapping.turns
            for turn in loop(turns) if turns > 1 else [0]:
                self._visit_side_by_side(group * turns + turn, extents)

    def _visit_side_by_side(self, group: Value, extents: list[Value]) -> None:
        size = self._mapping.group_size
        place = _unravel(group * size + emit("member", i32) if size > 1 else group, extents)
        with when(place[0] < extents[0]):
            self._visit(place)

    def _visit_in_turn(self, group: Value, extents: list[Value]) -> None:
        """Divide once for the workgroup, and count from there on."""
        share = _word(self.source.parameters - 1)
        *outer, width = extents
        first = group * share
        end = first + minimum(share, prod(outer, start=width) - first)
        counters = [variable(at) for at in _unravel(_divide(first, width), outer)]
        for row in loop(_divide(first, width), _divide(end - 1, width) + 1):
            place = [counter.get() for counter in counters]
            for column in loop(maximum(first - row * width, 0), minimum(end - row * width, width)):
                self._visit([*place, column])
            carry = constant(1, i32)
            for counter, extent in zip(counters[::-1], outer[::-1], strict=True):
                following = counter + carry
                counter.set(select(following == extent, 0, following))
                carry = (following == extent).cast(i32)

    def _visit(self, place: list[Value]) -> None:
        self._position = [_word(self._box_word + axis) + at for axis, at in enumerate(place)]
        self.block(self.source.body)

    def on_position(self, node: Node) -> Value:
        return self._position[int(node.attr)]

    def on_parameter(self, node: Node) -> Value:
        return _word(self._mapping.arguments.index(node.attr))

    def other(self, node: Node, *args: Value) -> Value:
        if node.op == "prefetch" and node.attr not in self.source.buffers:
            return args[0]
        if (node.operation.accesses or node.op == "prefetch") and node.attr.space == "buffer":
            origin = _word(len(self._mapping.arguments) + self.source.buffers.index(node.attr))
            args = (args[0] + (origin & -4 if node.attr.aligned else origin), *args[1:])
        return self.copy(node, *args)


def _word(number: int) -> Value:
    return emit("parameter", i32, attr=number)


def _divide(a: Value, b: Value) -> Value:
    return (a.cast(u32) // b.cast(u32)).cast(i32)


def _unravel(flat: Value, extents: list[Value]) -> list[Value]:
    place: list[Value] = []
    for extent in reversed(extents[1:]):
        outer = _divide(flat, extent)
        place.insert(0, flat - outer * extent)
        flat = outer
    return [flat, *place] if extents else []
