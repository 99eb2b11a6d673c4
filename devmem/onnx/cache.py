"""Compiled models on disk. Like the cache of kernels, it is disposable.

An entry is a saved program, named by a digest of all that it was made from. Beside it lies a copy
of the model as it was read, because other shapes may need that after the user's file has changed.
"""

from __future__ import annotations

import copy
import hashlib
import importlib.util
import json
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import numpy as np

from devmem.errors import Error, Unsupported
from devmem.hal.cache import evict, private_folder
from devmem.hal.files import Stamp, replacing, stamp_of
from devmem.memory.weight_file import WeightFile
from devmem.runtime.saved import archive
from devmem.runtime.saved.compatibility import described

if TYPE_CHECKING:
    from devmem.memory.device import Device

T = TypeVar("T")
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

    def __init__(
        self, folder: Path, source: Path | bytes, constants: Mapping[str, Any], settings: str
    ) -> None:
        self.path = source if isinstance(source, Path) else None
        self.constants = copy.deepcopy(constants)
        self._folder, self._settings = folder, settings
        self._stamps: dict[Path, Stamp] = {}
        main = self._hashed(source) if isinstance(source, Path) else _digest(source)
        self._main = _digest(main, _software(), *_described_constants(constants))
        self._index = folder / f"{self._main}.json"
        """It lists the files of external data, which only reading the model would tell."""
        self._locations: list[str] = []
        self._content = ""
        """A digest of the model as it is read. Empty while that is unknown."""
        self._copy: WeightFile | None = None
        """It stays readable even if another process evicts it."""
        with suppress(Error, OSError, TypeError, ValueError):
            self._include(json.loads(self._index.read_bytes()))
            with self._model.open("rb") as file:
                self._copy = WeightFile(file, str(self._model))

    @classmethod
    def of(
        cls,
        source: Any,
        constants: Mapping[str, Any] | None,
        device: Device,
        shapes: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> Entry | None:
        """None for what is not cached. Compiling the model names any fault of the arguments."""
        if device.guarded or not isinstance(source, str | os.PathLike | bytes):
            return None
        with suppress(AttributeError, Error, OSError, TypeError, ValueError):
            if folder := private_folder("programs"):
                plugin = _state_of(type(device.plugin).__module__.partition(".")[0], whole=True)
                facts = plugin, described(device), device.limits, device.target, device.memory_limit
                extents = sorted((name, [*shape]) for name, shape in shapes.items())
                source = source if isinstance(source, bytes) else Path(source).absolute()
                return cls(folder, source, constants or {}, repr((facts, extents, options)))
        return None

    def content(self) -> archive.Content | None:
        """None unless the entry is there and whole."""
        with suppress(Error):
            if self._copy:
                with archive.opened(self._program) as opened:
                    content = opened.content()
                for path in (self._index, self._model, self._program):
                    with suppress(OSError):  # the folder may be read-only
                        os.utime(path)
                return content
        return None

    def read_copy(self, read: Callable[[WeightFile], T | None]) -> T | None:
        """None if there is none, or if `read` finds it damaged."""
        if self._copy and (model := read(self._copy)):
            return model
        if self._copy:
            self._copy = None
            with suppress(OSError):
                self._model.unlink()
        return None

    def note_read(self, external: Mapping[str, Stamp]) -> None:
        """The source was read, with these files. If one changed meanwhile, nothing is stored."""
        with suppress(Error, OSError):
            if not self._content or self._locations != sorted(external):
                self._include(sorted(external))
            read = {self._beside(location): stamp for location, stamp in external.items()}
            if read.items() <= self._stamps.items() and self.unchanged():
                return
        self._content = ""

    def unchanged(self) -> bool:
        """Whether the user's files are as they were when they were hashed."""
        with suppress(OSError):
            return all(stamp_of(path.stat()) == stamp for path, stamp in self._stamps.items())
        return False

    def store(
        self, device: Device, content: archive.Content, write_copy: Callable[[IO[bytes]], None]
    ) -> bool:
        """Return False if it cannot be stored, or is too large for the cache."""
        slots = {slot for each in content.executables for slot in each.slots("constant")}
        weights = sum({slot.stored or slot: slot.nbytes for slot in slots}.values())
        try:
            if self._content and self._trim(2 * weights):
                if not self._model.exists():
                    with replacing(self._model, disposable=True) as file:
                        write_copy(file)
                with replacing(self._program, disposable=True) as file:
                    archive.write(file, device, content)
                with replacing(self._index, disposable=True) as file:
                    file.write(json.dumps(self._locations).encode())
                if self._trim(sum(_sizes(self._files))):
                    return True
                for path in self._files:
                    path.unlink()
        except (OSError, Unsupported) as error:
            import logging

            logging.getLogger("devmem").info("The model is not cached: %s", error)
        return False

    @property
    def _program(self) -> Path:
        return self._folder / f"{_digest(self._content, self._settings)}.devmem"

    @property
    def _model(self) -> Path:
        return self._folder / f"{self._content}.model"

    @property
    def _files(self) -> tuple[Path, ...]:
        return self._index, self._model, self._program

    def _trim(self, nbytes: int) -> bool:
        """Leave room for this entry to take so much. Return False if it never could."""
        disk = shutil.disk_usage(self._folder).free + sum(_sizes(self._folder.iterdir()))
        room = min(MAX_BYTES, disk // _SHARE_OF_FREE_DISK) - nbytes
        if room >= 0:
            evict(self._folder, room, _LEAST_BYTES, keep=self._files)
        return room >= 0

    def _include(self, locations: list[str]) -> None:
        self._content = ""
        external = [self._hashed(self._beside(location)) for location in locations]
        self._content, self._locations = _digest(self._main, *external), locations

    def _beside(self, location: str) -> Path:
        if self.path is None:
            raise FileNotFoundError(location)
        return self.path.parent / location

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


def _sizes(paths: Iterable[Path]) -> Iterator[int]:
    for path in paths:
        with suppress(FileNotFoundError):  # other processes evict too
            yield path.stat().st_size


def _software() -> str:
    """It changes with any file of devmem, and with the libraries that read and compile."""
    own = (_state_of(name, whole=True) for name in _OWN_PACKAGES)
    return _digest(sys.version, *own, *(_state_of(name, whole=False) for name in _LIBRARIES))


@cache
def _state_of(package: str, *, whole: bool) -> str:
    """That of its first file, which each installation writes anew, or of all its files."""
    if not (spec := importlib.util.find_spec(package)):
        return ""
    folders = spec.submodule_search_locations if whole else None
    paths = [spec.origin or "", *(path for each in folders or () for path in _files_under(each))]
    return _digest(repr([(path, *stamp_of(os.stat(path))[2:]) for path in paths]))


def _files_under(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.is_dir():
            yield entry.path
        elif entry.name != "__pycache__":
            yield from _files_under(entry.path)
