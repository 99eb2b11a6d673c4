"""Reads a saved program's file: a ZIP archive whose weights are aligned, and can be mapped.

Importing zipfile would add a sixth to the time that a small model takes to its first result.
"""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from devmem.errors import DtypeError, Error, InvalidModel, Unsupported
from devmem.memory.weight_file import WeightFile, checksum
from devmem.runtime.saved.content import Content
from devmem.runtime.saved.records import decode

FORMAT = 1
MANIFEST, RECORDS, CODE, WEIGHTS = "manifest.json", "records.jsonl", "code.bin", "weights.bin"
ALIGNMENT = 4096
HEADER = struct.Struct("<4s4xH4xII4xHH")
"""A member's signature, compression, CRC-32 and size, and the sizes of its name and extras."""
Path = str | os.PathLike[str]
_MEMBER, _DIRECTORY, _END, _END_BYTES = b"PK\3\4", b"PK\1\2", b"PK\5\6", 22
_SIZE_IN_EXTRA, _ZIP64_ID = 0xFFFF_FFFF, 1
_DAMAGE = struct.error, LookupError, OSError, TypeError, ValueError


class _Member(NamedTuple):
    start: int
    size: int
    checksum: int


class Archive:
    """An open file, whose manifest has been read."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, self._own = name, WeightFile(file, name)
        self.beside: list[WeightFile] = []
        """Other files that hold its weights, once `content` has opened them."""
        with self._reading():
            self._members = dict(_members(file))
            self._manifest = json.loads(self._read(MANIFEST))
            if (version := self._manifest["format"]) > FORMAT:
                raise self._too_new(f"has format {version}, and this one reads up to {FORMAT}")
            self.device: dict[str, Any] = self._manifest["device"]
            """What `described` said of the device that it was built for."""

    def content(self) -> Content:
        """Every byte is checked first. The weights stay in the file, which may then be closed."""
        with self._reading():
            own, (start, size, _) = self._own, self._members[WEIGHTS]
            if start % ALIGNMENT:
                raise ValueError("its weights have been moved")
            intact = own.checksums(start, size) == self._manifest["checksums"]
            for name, checksums in self._manifest["beside"].items():
                path = os.path.join(os.path.dirname(self.name), os.path.basename(name))
                self.beside.append(WeightFile.at(path))
                intact = intact and self.beside[-1].whole_checksums == checksums
            if not intact:
                raise ValueError("its weights fail their checksum")
            code = self._read(CODE)
            rows = (row for line in self._lines(RECORDS) for row in json.loads(line))
            starts = [(own, start), *((file, 0) for file in self.beside)]
            try:
                content: Content = decode(rows, self._manifest["fields"], code, starts)
            except KeyError as error:
                raise self._too_new(f"holds a {error.args[0]}") from None
            return content

    def _read(self, name: str) -> bytes:
        return b"".join(self._pieces(name))

    def _lines(self, name: str) -> Iterator[bytes]:
        rest = b""
        for piece in self._pieces(name):
            *lines, rest = (rest + piece).split(b"\n")
            yield from lines
        yield from [rest] if rest else []

    def _pieces(self, name: str) -> Iterator[bytes]:
        """Of a member, which is checked first."""
        if name not in self._members:
            raise ValueError(f"it has no {name}")
        start, size, expected = self._members[name]
        if checksum(piece for _, piece in self._own.pieces(start, size)) != expected:
            raise ValueError(f"its {name} fails its checksum")
        return (piece.tobytes() for _, piece in self._own.pieces(start, size))

    def _too_new(self, evidence: str) -> Unsupported:
        return Unsupported(f"{self.name} is from a later release of devmem: it {evidence}.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            if isinstance(error, Error):
                raise
            raise InvalidModel(
                f"{self.name} is truncated, damaged or not a saved program ({error})."
            ) from error


def _members(file: IO[bytes]) -> Iterator[tuple[str, _Member]]:
    """Each starts where the one before ends, so the directory is not needed."""
    end, at = file.seek(0, os.SEEK_END) - _END_BYTES, 0
    if end < 0 or file.seek(end) != end or file.read(len(_END)) != _END:
        raise ValueError("it does not end like a ZIP file")
    while at < end:
        file.seek(at)
        signature, compression, crc, size, *lengths = HEADER.unpack(file.read(HEADER.size))
        if signature == _DIRECTORY:
            return
        if signature != _MEMBER or compression:
            raise ValueError(f"it has no uncompressed member at byte {at:,}")
        name, extra = map(file.read, lengths)
        while size == _SIZE_IN_EXTRA:
            kind, length = struct.unpack_from("<HH", extra)
            size = struct.unpack_from("<Q", extra, 4)[0] if kind == _ZIP64_ID else size
            extra = extra[4 + length :]
        if (at := file.tell() + size) > end:
            raise ValueError("a member reaches past its end")
        yield name.decode(errors="replace"), _Member(at - size, size, crc)


@contextmanager
def opened(path: Path) -> Iterator[Archive]:
    name = checked_path(path)
    try:
        file = open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise InvalidModel(f"Cannot read {name}: {error.strerror}.") from error
    with file:
        yield Archive(file, name)


def checked_path(path: Path) -> str:
    if not isinstance(path, str | os.PathLike):
        raise DtypeError(f"Expected the path of a file, not {type(path).__name__}.")
    return os.fspath(path)
