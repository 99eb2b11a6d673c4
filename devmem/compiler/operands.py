"""Separates a branch or a loop's body from the traced tensors and sizes that it uses.

Those become its inputs, so that it can be traced again when they are long gone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import is_
from types import CellType, FunctionType
from typing import Any

from devmem.memory.device import Device
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem_shaders.sizes import settled
from devmem_shaders.symbolic import Size


@dataclass(frozen=True, eq=False)
class _Placeholder:
    kind: str
    value: Any
    """The number of a tensor or a size, or else a constant's array."""


class Operands:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.sizes: list[int] = []
        self._known: dict[int, _Placeholder] = {}

    def taken_from(self, tree: Any) -> Any:
        """The tree with placeholders. It follows containers, partials, closures and defaults."""
        return _mapped(tree, self._placeholder, set())

    def _placeholder(self, leaf: Any) -> Any:
        if id(leaf) in self._known:
            return self._known[id(leaf)]
        if type(leaf) is Size:
            if type(plain := settled(leaf)) is int:
                return plain
            kind, values = "size", self.sizes
        elif type(leaf) is Tensor and isinstance(leaf.storage, Slot):
            if leaf.storage.data is not None:
                return _Placeholder("constant", leaf.storage.data)
            kind, values = "tensor", self.tensors  # type: ignore[assignment]
        else:
            return leaf
        self._known[id(leaf)] = _Placeholder(kind, len(values))
        values.append(leaf)
        return self._known[id(leaf)]


def filled(tree: Any, device: Device, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
    def value(leaf: Any) -> Any:
        if type(leaf) is not _Placeholder:
            return leaf
        if leaf.kind == "constant":
            return device.tensor(leaf.value)
        return sizes[leaf.value] if leaf.kind == "size" else tensors[leaf.value]

    return _mapped(tree, value, set())


def _mapped(tree: Any, leaf: Callable[[Any], Any], entered: set[int]) -> Any:
    kind: Any = type(tree)
    if id(tree) in entered:
        return tree
    if isinstance(tree, tuple | list):
        parts, make = [*tree], (lambda items: kind(*items)) if hasattr(tree, "_fields") else kind
    elif kind is dict:
        parts, make = [*tree.values()], lambda items: dict(zip(tree, items, strict=True))
    elif kind is partial:
        parts, make = [tree.func, tree.args, tree.keywords], lambda x: partial(x[0], *x[1], **x[2])
    elif kind is FunctionType:
        parts = [tree.__defaults__, tree.__kwdefaults__, *map(_contents, tree.__closure__ or ())]
        make = partial(_function_like, tree)
    else:
        return leaf(tree)
    entered.add(id(tree))
    items = [_mapped(part, leaf, entered) for part in parts]
    entered.remove(id(tree))
    # A new function also keeps its variables from later assignments.
    return tree if all(map(is_, items, parts)) else make(items)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return None


def _function_like(function: FunctionType, parts: list[Any]) -> FunctionType:
    defaults, named, *variables = parts
    closure = tuple(map(CellType, variables))
    new = FunctionType(function.__code__, function.__globals__, None, defaults, closure)
    new.__kwdefaults__ = named
    return new
