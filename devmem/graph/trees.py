"""Arguments and results are trees: tuples, lists and dicts with tensors among their leaves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from devmem.errors import DtypeError
from devmem.tensor import Tensor

_OWN_KEYS = frozenset({int, str, type(None)})


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    """Replace each tensor and NumPy array."""
    if isinstance(tree, Tensor | np.ndarray):
        return function(tree)
    if isinstance(tree, dict):
        return {name: map_tensors(function, item) for name, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_tensors(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def outline(tree: Any, leaves: list[Any]) -> Any:
    """A key for everything but the tensors, which are appended to `leaves`."""
    if isinstance(tree, (tuple, list)):
        key: list[Any] = [type(tree)]
        for item in tree:  # The usual items are spared a call.
            if type(item) is Tensor:
                leaves.append(item)
                key.append(Tensor)
            else:
                key.append(item if type(item) in _OWN_KEYS else outline(item, leaves))
        return tuple(key)
    if isinstance(tree, (Tensor, np.ndarray)):
        leaves.append(tree)
        return Tensor
    if isinstance(tree, dict):
        return dict, *tree, outline([*tree.values()], leaves)
    if isinstance(tree, (int, float, np.generic)):
        return type(tree), repr(tree)  # Python holds 1, 1.0 and True equal, and 0.0 and -0.0
    if type(tree).__hash__ is None:
        raise DtypeError(f"An operator cannot take a {type(tree).__name__}.")
    return tree
