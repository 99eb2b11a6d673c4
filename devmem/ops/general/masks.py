"""`x[key]` where the key holds tensors: masks of bool, and indices. The rules are NumPy's."""

from typing import Any

import numpy as np

from devmem.errors import OutOfRange, ShapeError
from devmem.launch.layout import broadcast_shapes
from devmem.memory.tensor import Tensor
from devmem.ops.general.elementwise import cast
from devmem.ops.general.indexing import gather, index_tensor, stack
from devmem.ops.general.scatter import gather_nd
from devmem.ops.general.selection import compress, positions
from devmem.ops.general.views import broadcast_to, subscript, transpose
from devmem.spec import host_array


def indexed(x: Tensor, key: Any) -> Tensor:
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(isinstance(item, Tensor | np.ndarray | list) for item in items):
        return subscript(x, key)
    items = [item if _is_basic(item) else _array(item) for item in items]
    places = [k for k, item in enumerate(items) if not _is_basic(item)]
    spare = x.ndim - sum(map(_axes_taken, items))
    if spare < 0:
        raise OutOfRange(f"The index {key} does not fit a tensor of shape {x.shape}.")
    basic: list[Any] = []
    starts, axis = [], 0
    for item in items:
        width = spare if item is ... else max(_axes_taken(item), 1)
        if _is_basic(item):
            basic.append(item)
        else:
            basic += [slice(None)] * _axes_taken(item) or [None]
            starts.append(axis)
        axis += width
    if not all(map(_is_whole, basic)) or basic.count(...) > 1:  # eagerly, it would copy x
        x = subscript(x, tuple(basic))
    arrays = [items[k].reshape(1) if _is_mask(items[k], rank=0) else items[k] for k in places]
    for start, array in zip(starts, arrays, strict=True):
        if _is_mask(array) and array.shape != (shape := x.shape[start : start + array.ndim]):
            raise ShapeError(f"A mask of shape {array.shape} cannot select from axes of {shape}.")
    if len(arrays) == 1:
        return _along_one(x, arrays[0], starts[0])
    in_place = places == [*range(places[0], places[-1] + 1)]
    return _along_several(x, arrays, starts, starts[0] if in_place else 0)


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, slice)


def _is_whole(item: Any) -> bool:
    return item is ... or (item is not None and item.start is item.stop is item.step is None)


def _is_mask(array: Any, rank: int | None = None) -> bool:
    return bool(array.dtype == np.bool_) and rank in (None, array.ndim)


def _array(item: Any) -> Any:
    if isinstance(item, list) and not item:
        return np.zeros(0, np.int64)
    array = item if isinstance(item, Tensor) else host_array(item)
    return array if _is_mask(array) else index_tensor("Indexing a tensor", array)


def _axes_taken(item: Any) -> int:
    if _is_basic(item):
        return int(isinstance(item, slice))
    return int(item.ndim) if _is_mask(item) else 1


def _along_one(x: Tensor, array: Any, axis: int) -> Tensor:
    if not _is_mask(array):
        return gather(x, array, axis)
    flat = x.reshape(*x.shape[:axis], array.size, *x.shape[axis + array.ndim :])
    return compress(flat, array if array.ndim == 1 else array.reshape(array.size), axis)


def _along_several(x: Tensor, arrays: list[Any], starts: list[int], place: int) -> Tensor:
    """The axes of the broadcast indices come at `place` in the result."""
    indices: dict[int, Tensor] = {}
    for start, array in zip(starts, arrays, strict=True):
        tensor = array if isinstance(array, Tensor) else x.device.tensor(array)
        if _is_mask(tensor):
            found = positions(tensor, "int64")
            indices |= {start + k: found[k] for k in range(tensor.ndim)}
        else:
            indices[start] = cast(tensor, "int64")
    shape = broadcast_shapes(*(each.shape for each in indices.values()))
    tuples = stack([broadcast_to(each, shape) for each in indices.values()], -1)
    found = gather_nd(
        transpose(x, [*indices, *(k for k in range(x.ndim) if k not in indices)]), tuples
    )
    others = range(len(shape), found.ndim)
    return transpose(found, [*others[:place], *range(len(shape)), *others[place:]])
