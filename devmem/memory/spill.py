"""Arrays that are seldom read, kept in a file instead of the process's memory.

The file has no name, or is the cache's own, so nobody changes or truncates it.
"""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from devmem_shaders.sizes import round_up

WORTH_A_FILE = 1 << 20
_ALIGNMENT = 64
_PIECE_BYTES = 1 << 20


class Spill(mmap.mmap):
    """Unlike a user's mapping, it is known to hold nothing that its file lacks."""

    @classmethod
    def of(cls, descriptor: int) -> "Spill":
        return cls(descriptor, 0, access=mmap.ACCESS_READ)


def spilled(arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """Read-only copies. They are in memory if they are small, or if no file can be written."""
    if sum(array.nbytes for array in arrays) >= WORTH_A_FILE:
        with suppress(OSError):
            return _in_a_file(arrays)
    return [*map(in_memory, arrays)]


def in_memory(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that cannot be made writable."""
    return np.ndarray(array.shape, array.dtype, array.tobytes())


def is_spilled(array: NDArray[Any]) -> bool:
    return isinstance(_owner(array), Spill)


def _owner(array: NDArray[Any]) -> Any:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array.base


def unnamed_file() -> IO[bytes]:
    """In the cache's folder, since the folder for temporary files is often in memory itself."""
    import tempfile

    from devmem.hal.cache import cache_folder

    cache_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=cache_folder())


def _in_a_file(arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    offsets = []
    with unnamed_file() as file:
        for array in arrays:
            offsets.append(file.tell())
            file.write(array.ravel().view(np.uint8).data)
            file.write(bytes(round_up(array.nbytes, _ALIGNMENT) - array.nbytes))
        file.flush()
        spill = Spill.of(file.fileno())
    return [np.ndarray(x.shape, x.dtype, spill, at) for x, at in zip(arrays, offsets, strict=True)]


def pieces(array: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Its bytes, with their offsets. Each piece of a spilled array leaves memory after its turn."""
    content = array.ravel().view(np.uint8)
    if not is_spilled(array):
        yield 0, content
        return
    for start in range(0, content.size, _PIECE_BYTES):
        yield start, content[start : start + _PIECE_BYTES]
        unload(array)


def unload(array: NDArray[Any]) -> None:
    """If it is spilled, its file's pages leave the process until they are read again."""
    if isinstance(owner := _owner(array), Spill) and hasattr(owner, "madvise"):  # Windows lacks it
        with suppress(OSError):  # a process may have locked its memory
            owner.madvise(mmap.MADV_DONTNEED)
