"""A model's files, as mapped copies that take no memory, and that nobody can change or truncate."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path, PurePath
from typing import IO

import numpy as np

from devmem.errors import InvalidModel
from devmem.hal.driver import Bytes
from devmem.memory.spill import WORTH_A_FILE, Spill, unnamed_file

Source = Path | bytes
MAIN = ""
"""The location of the model's own file. The others are those of its external data."""
_PIECE_BYTES = 256 << 10


class ModelFiles:
    def __init__(self, main: Source) -> None:
        self.main = main

    def read(self, locations: Sequence[str]) -> list[Bytes]:
        """Return their contents. One file holds them all, since a model may have thousands."""
        sources = [*map(self.source_at, locations)]
        with suppress(OSError):  # they can lie in memory too
            sizes = (x.stat().st_size if isinstance(x, Path) else len(x) for x in sources)
            if sum(sizes) >= WORTH_A_FILE:
                with unnamed_file() as file:
                    return mapped(file.fileno(), join(sources, file))
        try:
            contents = [x.read_bytes() if isinstance(x, Path) else x for x in sources]
        except OSError as error:
            raise InvalidModel(f"Cannot read {error.filename}: {error.strerror}.") from error
        return [np.frombuffer(content, np.uint8) for content in contents]

    def source_at(self, location: str) -> Source:
        if location == MAIN:
            return self.main
        if not isinstance(self.main, Path):
            raise InvalidModel(f"Some weights lie in {location}. Load the model by its path.")
        folder = self.main.parent
        # In Hugging Face's cache, the model and its data are both links into one other folder.
        allowed = folder.resolve(), self.main.resolve().parent
        try:
            path = (folder / location).resolve()
            if PurePath(location).anchor or not any(map(path.is_relative_to, allowed)):
                raise ValueError(f"{location} is, or leads, outside the model's folder.")
            if not path.is_file():
                raise ValueError(f"There is no file {folder / location}.")
        except (OSError, RuntimeError, ValueError) as error:
            raise InvalidModel(f"The model's external data cannot be read: {error}") from error
        return path


def join(sources: Sequence[Source], file: IO[bytes]) -> list[int]:
    """Write them end to end, and return their sizes."""
    sizes = []
    for source in sources:
        start = file.tell()
        if isinstance(source, Path):
            with source.open("rb") as original:
                while piece := original.read(_PIECE_BYTES):
                    file.write(piece)
        else:
            file.write(source)
        sizes.append(file.tell() - start)
    file.flush()
    return sizes


def mapped(descriptor: int, sizes: Sequence[int]) -> list[Bytes]:
    """The parts of a file that `join` wrote."""
    content = np.ndarray(sum(sizes), np.uint8, Spill.of(descriptor) if any(sizes) else b"")
    return np.split(content, [*accumulate(sizes[:-1])])
