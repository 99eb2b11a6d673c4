"""A saved program's file: a ZIP archive whose weights are aligned, so that they can be mapped."""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import IO, TYPE_CHECKING, Any, NamedTuple
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from devmem.errors import DtypeError, Error, InvalidModel, Unsupported
from devmem.hal.files import replacing
from devmem.memory.weight_file import WeightFile
from devmem.runtime.executable import Executable
from devmem.runtime.inputs import Signatures
from devmem.runtime.report import MemoryReport
from devmem.runtime.saved.compatibility import described
from devmem.runtime.saved.records import Encoder, decode
from devmem.spec import Spec

if TYPE_CHECKING:
    from devmem.memory.device import Device

FORMAT = 1
Path = str | os.PathLike[str]
_MANIFEST, _RECORDS, _CODE, _WEIGHTS = "manifest.json", "records.jsonl", "code.bin", "weights.bin"
_ALIGNMENT = 4096
_HEADER = struct.Struct("<26xHH")
"""A member's local header, which ends with the sizes of the name and extra fields that follow."""
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<HHH")
_PADDING_ID = 0xD935
"""Android's, for the same purpose. The field holds the alignment, and then zeros."""
_ROWS_IN_A_LINE = 1000
"""Each line is parsed and dropped in its turn."""
_DAMAGE = (
    *(BadZipFile, struct.error, zlib.error),
    *(EOFError, LookupError, OSError, OverflowError, RuntimeError, TypeError, ValueError),
)


class Content(NamedTuple):
    inputs: dict[str, Spec]
    executables: list[Executable]
    signatures: Signatures | None
    """The shapes that it describes until its first call."""
    memory: MemoryReport | None
    attributes: dict[str, Any]


def save(path: Path, device: Device, content: Content) -> None:
    with replacing(checked_path(path)) as file:
        write(file, device, content)


def write(file: IO[bytes], device: Device, content: Content) -> None:
    from devmem.runtime.packing import write_weights

    encoder = _encoded(content)
    with ZipFile(file, "w") as archive:
        weights = _member(_WEIGHTS)
        room = _ALIGNMENT - _HEADER.size - len(_WEIGHTS) - _ZIP64_FIELD_BYTES
        weights.extra = _PADDING_FIELD.pack(_PADDING_ID, room - 4, _ALIGNMENT).ljust(room, b"\0")
        with archive.open(weights, "w", force_zip64=True) as member:
            encoder.place(write_weights(member, device, encoder.constants))
        weights.extra = b""  # the directory needs no padding
        rows, size = encoder.rows, _ROWS_IN_A_LINE
        lines = (rows[start : start + size] for start in range(0, len(rows), size))
        manifest = {"format": FORMAT, "device": described(device), "fields": encoder.fields}
        archive.writestr(_member(_CODE), encoder.code)
        archive.writestr(_member(_RECORDS), "".join(f"{_compact(line)}\n" for line in lines))
        archive.writestr(_member(_MANIFEST), json.dumps(manifest, indent=1))


def _encoded(content: Content) -> Encoder:
    # Nothing is packed any more, so the first run takes what any other does.
    memory = content.memory and asdict(content.memory) | {
        "first_run_bytes": content.memory.total_bytes
    }
    (encoder := Encoder()).add(content._asdict() | {"memory": memory})
    return encoder


def _member(name: str) -> ZipInfo:
    member = ZipInfo(name)  # with a fixed date, so that equal programs give equal files
    member.external_attr = 0o644 << 16
    return member


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class Archive:
    """An open file, whose manifest has been read."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, self._file = name, file
        with self._reading():
            self._archive = ZipFile(file)
            if any(member.compress_type != ZIP_STORED for member in self._archive.infolist()):
                raise ValueError("a member is compressed")
            self._manifest = json.loads(self._archive.read(_MANIFEST))
            if (version := self._manifest["format"]) > FORMAT:
                raise self._too_new(f"has format {version}, and this one reads up to {FORMAT}")
            self.device: dict[str, Any] = self._manifest["device"]
            """What `described` said of the device that it was built for."""

    def content(self) -> Content:
        """Every byte is checked first. The weights stay in the file, which may then be closed."""
        with self._reading():
            weights = WeightFile(self._file, self.name)
            start = self._checked_weights(weights)
            code, lines = self._archive.read(_CODE), self._archive.read(_RECORDS).splitlines()
            rows = (row for line in lines for row in json.loads(line))
            try:
                parts = decode(rows, self._manifest["fields"], code, weights, start)
            except KeyError as error:
                raise self._too_new(f"holds a {error.args[0]}") from None
            memory = parts["memory"] and MemoryReport(**parts["memory"])
            return Content(**parts | {"memory": memory})

    def _checked_weights(self, file: WeightFile) -> int:
        """Return where they start."""
        member = self._archive.getinfo(_WEIGHTS)
        self._file.seek(member.header_offset)
        start = member.header_offset + _HEADER.size
        start += sum(_HEADER.unpack(self._file.read(_HEADER.size)))
        if start % _ALIGNMENT or member.file_size != member.compress_size:
            raise ValueError("its weights have been moved")
        if file.checksum(start, min(member.file_size, file.nbytes - start)) != member.CRC:
            raise ValueError("its weights fail their checksum")
        return start

    def _too_new(self, evidence: str) -> Unsupported:
        return Unsupported(f"{self.name} is from a later release of devmem: it {evidence}.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            if isinstance(error, Error):
                raise
            cause = str(error.args[-1] if error.args else type(error).__name__).rstrip(".")
            raise InvalidModel(
                f"{self.name} is truncated, damaged or not a saved program ({cause})."
            ) from error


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
