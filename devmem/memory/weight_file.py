"""A file that holds packed weights, which devices map or read piece by piece."""

from __future__ import annotations

import mmap
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import IO, TypeVar

import numpy as np

from devmem.errors import InvalidModel
from devmem.hal.driver import Bytes

T = TypeVar("T")
SEGMENT_BYTES = 4 << 20
_MOST_THREADS = 4
_PIECE_BYTES = 256 << 10
"""It stays in a core's cache between the read and its use."""


class WeightFile:
    """It has a descriptor of its own, so the file may be closed, renamed or deleted.

    On Windows, using it moves the file's position.
    """

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.nbytes = os.fstat(self.descriptor).st_size

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> WeightFile:
        with open(path, "rb") as file:
            return cls(file, os.fspath(path))

    @cached_property
    def mapped(self) -> Bytes:
        """The whole file. Processes share its pages, and only those that are used take memory."""
        # Drivers import only writable memory.
        pages = mmap.mmap(self.descriptor, self.nbytes, access=mmap.ACCESS_COPY)
        return np.frombuffer(pages, np.uint8)

    def read_into(self, offset: int, out: Bytes) -> None:
        """From any thread. The file's own pages do not become part of the process."""
        while out.size:
            if not (count := self._read_some(offset, out)):
                raise InvalidModel(f"{self.name} was cut short while it was in use.")
            offset, out = offset + count, out[count:]

    def pieces(self, offset: int, nbytes: int) -> Iterator[tuple[int, Bytes]]:
        """These bytes, with their offsets from the first. Each piece overwrites the one before."""
        buffer = np.empty(min(nbytes, _PIECE_BYTES), np.uint8)
        for start in range(0, nbytes, _PIECE_BYTES):
            self.read_into(offset + start, piece := buffer[: nbytes - start])
            yield start, piece

    def checksums(self, offset: int, nbytes: int) -> list[int]:
        """The CRC-32 of each segment of these bytes."""
        return self.segments(checksum, offset, nbytes)

    @cached_property
    def whole_checksums(self) -> list[int]:
        return self.checksums(0, self.nbytes)

    def segments(self, digest: Callable[[Iterator[Bytes]], T], offset: int, nbytes: int) -> list[T]:
        """Call `digest` with the pieces of each segment of these bytes, on several threads."""
        starts = range(offset, offset + nbytes, SEGMENT_BYTES)
        waiting, digests = iter(starts), dict[int, T]()

        def work(starts_left: Iterable[int]) -> None:
            for start in starts_left:
                pieces = self.pieces(start, min(SEGMENT_BYTES, starts.stop - start))
                digests[start] = digest(piece for _, piece in pieces)

        def assist() -> None:
            with suppress(InvalidModel, OSError):  # the caller meets it again
                work(waiting)

        count = min(os.cpu_count() or 1, len(starts) // 2, _MOST_THREADS)
        helpers = [threading.Thread(target=assist, daemon=True) for _ in range(count - 1)]
        for helper in helpers:
            helper.start()
        work(waiting)
        for helper in helpers:
            helper.join()
        work(start for start in starts if start not in digests)
        return [digests[start] for start in starts]

    def _read_some(self, offset: int, out: Bytes) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.descriptor, [out.data], offset)
        # Windows lacks it, and a seek would move the position for all threads.
        start, stop = offset & -mmap.ALLOCATIONGRANULARITY, min(offset + out.size, self.nbytes)
        if stop <= offset:
            return 0
        with mmap.mmap(self.descriptor, stop - start, access=mmap.ACCESS_READ, offset=start) as x:
            out[: stop - offset] = np.frombuffer(x, np.uint8)[offset - start :]
        return stop - offset


def checksum(pieces: Iterable[Bytes]) -> int:
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece.data, crc)
    return crc


class Stored:
    """Where a constant's packed bytes start. The offset is a multiple of the device's granule."""

    def __init__(self, file: WeightFile, offset: int) -> None:
        self.file, self.offset = file, offset
