"""Arrays that nobody can change. A read-only flag is not enough: another view may be writable."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devmem.memory.spill import in_memory, is_spilled, pieces, spilled

_WORTH_A_FILE = 32 << 20
"""Each file takes a descriptor, so only few arrays get one."""
_copies: weakref.WeakValueDictionary[bytes, NDArray[Any]] = weakref.WeakValueDictionary()
_digests: dict[int, bytes] = {}
"""Of frozen arrays, by id."""


def is_frozen(array: NDArray[Any]) -> bool:
    owner: Any = array
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    return isinstance(owner, bytes) or is_spilled(array)


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """The array itself if it is frozen, or else a copy, which all equal arrays share."""
    if is_frozen(array):
        return array
    key = digest(array)
    if (copy := frozen_copy(key)) is None:
        copy = spilled([array])[0] if array.nbytes >= _WORTH_A_FILE else in_memory(array)
        _copies[key] = copy
        _remember(copy, key)
    return copy


def frozen_copy(key: bytes) -> NDArray[Any] | None:
    """The copy with this digest, if one is in use."""
    return _copies.get(key)


def digest(array: NDArray[Any]) -> bytes:
    """Equal for equal shapes, dtypes and bytes."""
    import hashlib  # it takes 3 MiB, and a saved program has no use for it

    if known := _digests.get(id(array)):
        return known
    state = hashlib.sha256(repr((array.shape, array.dtype)).encode())
    for _, piece in pieces(array):
        state.update(piece.data)
    if is_frozen(array):
        _remember(array, state.digest())
    return state.digest()


def _remember(array: NDArray[Any], key: bytes) -> None:
    _digests[id(array)] = key
    weakref.finalize(array, _digests.pop, id(array), None).atexit = False
