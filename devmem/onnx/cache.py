"""Compiled models on disk. Like the cache of kernels, it is disposable.

An entry is a saved program, named by a digest of all that it was made from. Beside it lies a copy
of the model as it was read, because other shapes may need that after the user's file has changed.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from devmem.hal.cache import evict, private_folder
from devmem.hal.files import Stamp, replacing, stamp_of
from devmem.memory.weight_file import WeightFile
from devmem.runtime.saved.compatibility import described

if TYPE_CHECKING:
    from devmem.memory.device import Device

MAX_BYTES = 4 << 30
_SHARE_OF_FREE_DISK = 4
_LEAST_BYTES = 1 << 20
"""A file counts for at least so much, which also bounds their number."""
_SEGMENT_BYTES = 32 << 20
"""One thread hashes so much of a file."""
_OWN_PACKAGES = "devmem", "devmem_shaders"
_LIBRARIES = "numpy", "onnx", "llvmlite"


class Entry:
    """The files of one model, with one set of options, for one device. They need not exist."""

    def __init__(self, folder: Path, source: Path | bytes, settings: tuple[str, str]) -> None:
        self._folder, self._source = folder, source
        self._reading, self._compiling = settings
        self._stamps: dict[Path, Stamp] = {}
        self._main = self._hashed(source) if isinstance(source, Path) else _digest(source)
        self._index = folder / f"{_digest(self._main)}.json"
        self._locations: list[str] = []
        self._content = ""
        """A digest of the model with its external data. Empty while that is unknown."""
        with suppress(OSError, TypeError, ValueError):
            self._include(json.loads(self._index.read_bytes()))

    @classmethod
    def of(
        cls, source: Any, constants: Mapping[str, Any], device: Device, options: Mapping[str, Any]
    ) -> Entry | None:
        """None for what is not cached. Reading the model will name any fault of the arguments."""
        if device.guarded or not isinstance(source, str | os.PathLike | bytes):
            return None
        with suppress(AttributeError, OSError, TypeError, ValueError):
            if folder := private_folder("programs"):
                software = _software(type(device.plugin).__module__.partition(".")[0])
                reading = _digest(software, *_described_constants(constants))
                facts = described(device), device.limits, device.target, device.memory_limit
                settings = reading, _digest(repr((facts, options)))
                return cls(folder, source if isinstance(source, bytes) else Path(source), settings)
        return None

    @property
    def known(self) -> bool:
        return bool(self._content)

    @property
    def program(self) -> Path:
        return self._folder / f"{_digest(self._content, self._reading, self._compiling)}.devmem"

    @property
    def model(self) -> Path:
        return self._folder / f"{_digest(self._content, self._reading)}.model"

    def note_read(self, external: Mapping[str, Stamp]) -> None:
        """The source has been read, with these files. If any changed meanwhile, it is not known."""
        with suppress(OSError):
            if not self.known or self._locations != sorted(external):
                self._include(sorted(external))
            read = {self._beside(location): stamp for location, stamp in external.items()}
            now = {path: stamp_of(path.stat()) for path in self._stamps}
            if self._stamps == now and read.items() <= now.items():
                return
        self._content = ""

    def note_used(self) -> None:
        for path in (self._index, self.model, self.program):
            with suppress(OSError):  # the folder may be read-only
                os.utime(path)

    def make_room(self, nbytes: int) -> bool:
        """For so many bytes in all of this entry's files. Return False if they would not fit."""
        held = sum(_sizes(self._folder))
        most = min(MAX_BYTES, (shutil.disk_usage(self._folder).free + held) // _SHARE_OF_FREE_DISK)
        if (room := most - nbytes - 3 * _LEAST_BYTES) >= 0:
            evict(self._folder, room, _LEAST_BYTES, keep=(self._index, self.model, self.program))
        return room >= 0

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """The program's file."""
        with replacing(self.program, disposable=True) as file:
            yield file
        with replacing(self._index, disposable=True) as file:
            file.write(json.dumps(self._locations).encode())

    def _include(self, locations: list[str]) -> None:
        self._content = ""
        external = [self._hashed(self._beside(location)) for location in locations]
        self._content, self._locations = _digest(self._main, *external), locations

    def _beside(self, location: str) -> Path:
        if not isinstance(self._source, Path):
            raise FileNotFoundError(location)
        return self._source.parent / location

    def _hashed(self, path: Path) -> str:
        """By content, since a file can change and keep its size and its times."""
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe can be read only once
            raise FileNotFoundError(path)
        with path.open("rb") as opened:
            self._stamps[path] = stamp_of(os.fstat(opened.fileno()))
            file = WeightFile(opened, str(path))

        def segment(start: int) -> bytes:
            state = hashlib.sha256()
            for _, piece in file.pieces(start, min(_SEGMENT_BYTES, file.nbytes - start)):
                state.update(piece.data)
            return state.digest()

        if file.nbytes <= 2 * _SEGMENT_BYTES:
            return _digest(*map(segment, range(0, file.nbytes, _SEGMENT_BYTES)))
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            return _digest(*threads.map(segment, range(0, file.nbytes, _SEGMENT_BYTES)))


def _digest(*parts: str | bytes) -> str:
    each = (hashlib.sha256(x if isinstance(x, bytes) else ascii(x).encode()) for x in parts)
    return hashlib.sha256(b"".join(state.digest() for state in each)).hexdigest()


def _described_constants(constants: Mapping[str, Any]) -> Iterator[str | bytes]:
    for name, value in sorted(constants.items(), key=lambda item: item[0]):
        if (array := np.asarray(value)).dtype.kind not in "biuf":
            raise TypeError(name)
        yield from (repr((name, type(value), array.dtype, array.shape)), array.tobytes())


def _sizes(folder: Path) -> Iterator[int]:
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # other processes evict too
            yield entry.stat().st_size


@cache
def _software(plugin: str) -> str:
    """It changes with any file of devmem or the backend, and with the libraries that compile."""
    facts: list[object] = [sys.version]
    for name in (*_OWN_PACKAGES, plugin, *_LIBRARIES):
        if spec := importlib.util.find_spec(name):
            folders = () if name in _LIBRARIES else spec.submodule_search_locations or ()
            for path in [spec.origin, *(path for x in folders for path in _files_under(x))]:
                status = os.stat(path or "")
                facts.append((path, status.st_size, status.st_mtime_ns))
    return _digest(repr(facts))


def _files_under(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.is_dir():
            yield entry.path
        elif entry.name != "__pycache__":
            yield from _files_under(entry.path)
