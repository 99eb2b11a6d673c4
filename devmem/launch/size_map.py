"""Replaces the symbolic sizes in a graph, a schedule or an executable."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import is_
from typing import Any, TypeVar

from devmem.memory.tensor import Tensor
from devmem_shaders.sizes import example, settled
from devmem_shaders.symbolic import Size, size_of
from devmem_shaders.symbols import Symbols

T = TypeVar("T")
_LEAVES = frozenset({int, str, bool, float, bytes, range, type(None)})


@dataclass(frozen=True)
class SymbolicRange:
    """An axis of a box. It has no `len`, which could only give a plain int."""

    start: int
    stop: int


def range_of(start: int, stop: int) -> Any:
    plain = type(start) is int and type(stop) is int
    return range(start, stop) if plain else SymbolicRange(start, stop)


class SizeMap:
    """What holds no size keeps its identity, and what occurs twice is replaced by one object."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, tree: T) -> T:
        if type(tree) in _LEAVES:
            return tree
        if (done := self._done.get(id(tree))) is None:
            done = self._done[id(tree)] = tree, self._mapped(tree)
        mapped: T = done[1]
        return mapped

    def _mapped(self, x: Any) -> Any:
        kind = type(x)
        if kind is Size:
            return self._function(x)
        if isinstance(x, tuple | list):
            items = [*map(self, x)]
            if all(map(is_, items, x)):
                return x
            return kind(*items) if hasattr(x, "_fields") else kind(items)
        if kind is dict:
            return x if self(pairs := [*x.items()]) is pairs else dict(self(pairs))
        if kind is Tensor:
            layout = x.shape, x.dtype, x.storage, x.strides, x.offset
            return x if self(layout) is layout else Tensor(x.device, *self(layout))
        if kind is slice:
            return slice(self(x.start), self(x.stop), self(x.step))
        if kind is SymbolicRange:
            return range_of(self(x.start), self(x.stop))
        fields = ((name, getattr(x, name)) for name in getattr(kind, "__dataclass_fields__", ()))
        changes = {name: new for name, old in fields if (new := self(old)) is not old}
        return replace(x, **changes) if changes else x


def sizes_in(tree: Any) -> list[Size]:
    """Those that vary."""
    found: list[Any] = []

    def note(size: Size) -> Size:
        found.append(settled(size))
        return size

    SizeMap(note)(tree)
    return [size for size in found if type(size) is Size]


def at_examples(tree: T) -> T:
    return SizeMap(example)(tree)


def moved_to(symbols: Symbols) -> SizeMap:
    """Into a copy of their symbols, which has other examples."""
    return SizeMap(lambda size: size_of(symbols, size.polynomial))
