"""Arguments and results are trees: tuples, lists and dicts with tensors among their leaves.

A library such as optree takes about three times as long just to flatten a call's arguments.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from devmem.errors import DtypeError
from devmem.memory.tensor import Tensor
from devmem.runtime.executable import Result

_OWN_KEYS = frozenset({int, str, type(None)})
_LEAVES = Tensor, np.ndarray
_MAPPED = *_LEAVES, Result
_NUMBERS = float, int, np.generic
_SEQUENCES = tuple, list


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    """Replace each tensor, each NumPy array and each result of an executable."""
    return map_leaves(lambda x: function(x) if isinstance(x, _MAPPED) else x, tree)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Replace whatever is no tuple, list or dict."""
    if isinstance(tree, dict):
        return {name: map_leaves(function, item) for name, item in tree.items()}
    if isinstance(tree, _SEQUENCES):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def outline(items: Iterable[Any], leaves: list[Any]) -> tuple[Any, ...]:
    """A key for everything in these trees but the tensors, which are appended to `leaves`."""
    key: list[Any] = []
    for item in items:
        kind = type(item)
        if kind in _OWN_KEYS:
            key.append(item)
        elif isinstance(item, _LEAVES):
            leaves.append(item)
            key.append(Tensor)
        elif isinstance(item, _NUMBERS):
            key.append((kind, repr(item)))  # Python holds 1, 1.0 and True equal, and 0.0 and -0.0
        elif isinstance(item, _SEQUENCES):
            key.append((kind, outline(item, leaves)))
        elif isinstance(item, dict):
            key.append((dict, *item, outline(item.values(), leaves)))
        elif kind.__hash__ is None:
            raise DtypeError(f"An operator cannot take a {kind.__name__}.")
        else:
            key.append(item)
    return tuple(key)
