"""The cache's copies of a model's files. Other shapes may need them after the originals changed."""

import hashlib
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from devmem.errors import Error
from devmem.hal.driver import Bytes
from devmem.hal.files import replacing
from devmem.memory.weight_file import SEGMENT_BYTES, WeightFile
from devmem.onnx.files import Source, join, mapped


class Copy:
    """Some files, end to end, in one that is named by their content. It need not exist."""

    def __init__(self, folder: Path, sources: Sequence[Source]) -> None:
        self._parts = [*map(_hashed, sources)]
        self.sizes = [size for size, _ in self._parts]
        self.path = folder / f"{digest(repr(self._parts))}.model"
        self.file: WeightFile | None = None
        """It stays readable even if another process evicts it."""
        with suppress(OSError):
            self.file = WeightFile.at(self.path)

    def read(self) -> list[Bytes] | None:
        """None if it is missing, or is not what was hashed."""
        if file := self.file:
            with suppress(Error, OSError):
                places = zip(accumulate([0, *self.sizes]), self.sizes, strict=False)
                if [_hashed_part(file, *place) for place in places] == self._parts:
                    return mapped(file.descriptor, self.sizes)
            self.file = file = None
            remove(self.path)
        return None

    def write(self, sources: Sequence[Source]) -> None:
        with replacing(self.path, disposable=True) as file:
            join(sources, file)
        self.file = WeightFile.at(self.path)


def digest(*parts: str | bytes) -> str:
    each = (hashlib.sha256(x if isinstance(x, bytes) else ascii(x).encode()) for x in parts)
    return hashlib.sha256(b"".join(state.digest() for state in each)).hexdigest()


def remove(path: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that is open, until it is evicted
        path.unlink()


def _hashed(source: Source) -> tuple[int, str]:
    """Its size and a digest of its content, since a file can change and keep its times."""
    if isinstance(source, bytes):
        view, starts = memoryview(source), range(0, len(source), SEGMENT_BYTES)
        return len(source), digest(*(_hash([view[at : at + SEGMENT_BYTES]]) for at in starts))
    if not stat.S_ISREG(os.stat(source).st_mode):  # a pipe can be read only once
        raise FileNotFoundError(source)
    file = WeightFile.at(source)
    return _hashed_part(file, 0, file.nbytes)


def _hashed_part(file: WeightFile, offset: int, nbytes: int) -> tuple[int, str]:
    return nbytes, digest(*file.segments(_hash, offset, nbytes))


def _hash(pieces: Iterable[Bytes | memoryview]) -> bytes:
    state = hashlib.sha256()
    for piece in pieces:
        state.update(memoryview(piece))  # type: ignore[arg-type]
    return state.digest()
