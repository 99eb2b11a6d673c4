"""A function as it was at one moment, whatever happens later to the values that it uses.

Nothing of the caller's is changed. If the function must run after a change, what leads from it to
the changed values is copied, and all else is shared.
"""

import contextvars
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from devmem.compiler.snapshot.contents import Contents, Reach
from devmem.compiler.snapshot.copies import Copies
from devmem.errors import Error, InvalidState
from devmem.memory.frozen import digest, frozen, frozen_copy
from devmem.memory.tensor import Tensor

_MOST_COPIED_BYTES = 128 << 20
"""Of arrays that are no constants. Further ones, such as a data set, are only watched."""


class _Values(NamedTuple):
    digest: bytes
    copy: NDArray[Any] | None
    shape: tuple[int, ...]


class Snapshot:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._reach = Reach(function)
        self._values: dict[int, _Values] = {}
        room = _MOST_COPIED_BYTES
        for key, (item, _) in self._reach.found.items():
            if (array := _elements(item)) is not None:
                found = digest(array)
                copy = frozen_copy(found)
                if copy is None and array.nbytes <= room:
                    copy, room = frozen(array), room - array.nbytes
                self._values[key] = _Values(found, copy, item.shape)

    @property
    def empty(self) -> bool:
        """Whether nothing that the function uses can change."""
        return not self._reach.found

    @property
    def asks_for_types(self) -> bool:
        return self._reach.names("type")

    def changed(self) -> bool:
        return next(self._changes(), None) is not None

    def restored(self, *, by_value: bool = False) -> Callable[..., Any]:
        """The function itself, or a copy if anything has changed.

        With `by_value`, all of the user's code is copied, so that a pickle takes its globals along.
        """
        stale = self._leading_to({*self._changes(), *(self._code() if by_value else ())})
        # In an empty context, tensors are real even while another function is being traced.
        arrays = {
            k: contextvars.Context().run(self._revived, k) for k in stale & self._values.keys()
        }
        function: Callable[..., Any] = Copies(self._reach, stale, arrays)(self.function)
        return function

    def _changes(self) -> Iterator[int]:
        for key, (item, contents) in self._reach.found.items():
            if key in self._values:
                now, before = _elements(item), self._values[key]
                if now is None or (digest(now), item.shape) != (before.digest, before.shape):
                    yield key
            elif not _same(self._reach.contents(item) or {}, contents):
                yield key

    def _code(self) -> Iterator[int]:
        for key, (item, _) in self._reach.found.items():
            if isinstance(item, FunctionType | type | ModuleType) and self._reach.is_users(item):
                yield key

    def _leading_to(self, keys: set[int]) -> set[int]:
        holders = defaultdict(list)
        for key, (_, contents) in self._reach.found.items() if keys else ():
            for value in contents.values():
                holders[id(value)].append(key)
        pending = [*keys]
        while pending:
            fresh = set(holders.pop(pending.pop(), ())) - keys
            keys |= fresh
            pending += fresh
        return keys

    def _revived(self, key: int) -> Tensor | NDArray[Any]:
        original, (_, copy, shape) = self._reach.found[key][0], self._values[key]
        if copy is None:
            raise InvalidState(
                f"The function uses an array of shape {shape} that has changed since it was "
                "compiled, and was too large to be copied then. Compile it again."
            )
        if isinstance(original, Tensor):
            return original.device.tensor(copy)
        return np.array(copy) if copy.shape == shape else np.broadcast_to(copy, shape)


def _same(a: Contents, b: Contents) -> bool:
    return a.keys() == b.keys() and all(map(operator.is_, map(a.get, b), b.values()))


def _elements(item: Any) -> NDArray[Any] | None:
    """Those of an array or a tensor, without the repeats of a broadcast."""
    if isinstance(item, np.ndarray):
        array = np.asarray(item)
        once = [slice(None if stride else 1) for stride in array.strides]
        return array if all(array.strides) else array[tuple(once)]
    try:
        return item.numpy() if isinstance(item, Tensor) else None
    except Error:  # freed or unwritten, so that the function cannot use it either
        return None
