"""Writes a saved program's file."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Container
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any
from zipfile import ZipFile, ZipInfo

from devmem.hal.files import replacing
from devmem.memory.weight_file import WeightFile
from devmem.runtime.packing import write_weights
from devmem.runtime.saved import archive
from devmem.runtime.saved.compatibility import described
from devmem.runtime.saved.content import Content
from devmem.runtime.saved.records import Encoder

if TYPE_CHECKING:
    from devmem.memory.device import Device

_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<HHH")
_PADDING_ID = 0xD935
"""Android's, for the same purpose. The field holds the alignment, and then zeros."""
_ROWS_IN_A_LINE = 250
"""Each line is parsed and dropped in its turn."""


def save(path: archive.Path, device: Device, content: Content) -> None:
    with replacing(archive.checked_path(path)) as file:
        write(file, device, content)


def write(
    file: IO[bytes], device: Device, content: Content, beside: Container[WeightFile] = ()
) -> list[WeightFile]:
    """Weights in files that will lie `beside` this one stay there. Return those that it needs."""
    encoder = Encoder(beside)
    # Nothing is packed any more, so the first run takes what any other does.
    memory = content.memory and replace(content.memory, first_run_bytes=content.memory.total_bytes)
    encoder.add(content._replace(memory=memory))
    with ZipFile(file, "w") as zipped:
        weights = _member(archive.WEIGHTS)
        room = archive.ALIGNMENT - archive.HEADER.size - len(archive.WEIGHTS) - _ZIP64_FIELD_BYTES
        padding = _PADDING_FIELD.pack(_PADDING_ID, room - 4, archive.ALIGNMENT)
        weights.extra = padding.ljust(room, b"\0")
        with zipped.open(weights, "w", force_zip64=True) as member:
            encoder.place(write_weights(member, device, encoder.constants, archive.ALIGNMENT))
        weights.extra = b""  # the directory needs no padding
        file.flush()
        written = WeightFile(file, "The new file")
        manifest = {
            "format": archive.FORMAT,
            "device": described(device),
            "fields": encoder.fields,
            "checksums": written.checksums(archive.ALIGNMENT, weights.file_size),
            "beside": {os.path.basename(x.name): x.whole_checksums for x in encoder.files},
        }
        rows, size = encoder.rows, _ROWS_IN_A_LINE
        lines = (_compact(rows[start : start + size]) for start in range(0, len(rows), size))
        zipped.writestr(_member(archive.CODE), encoder.code)
        zipped.writestr(_member(archive.RECORDS), "".join(f"{line}\n" for line in lines))
        zipped.writestr(_member(archive.MANIFEST), json.dumps(manifest, indent=1))
    return [*encoder.files]


def _member(name: str) -> ZipInfo:
    member = ZipInfo(name)  # with a fixed date, so that equal programs give equal files
    member.external_attr = 0o644 << 16
    return member


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
