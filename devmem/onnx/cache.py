"""Compiled models on disk. Like the cache of kernels, it is disposable.

An entry is a saved program, named by a digest of all that it was made from. Its packed weights lie
in files beside it, so that another executable can join it cheaply. So does a copy of the model as
it was read, because other shapes may need that after the user's file has changed.
"""

from __future__ import annotations

import copy
import hashlib
import importlib.util
import json
import os
import stat
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import numpy as np

from devmem.errors import Error, Unsupported
from devmem.hal.cache import evict, private_folder
from devmem.hal.driver import Bytes
from devmem.hal.files import Stamp, replacing, stamp_of
from devmem.memory.weight_file import WeightFile
from devmem.runtime.saved import archive
from devmem.runtime.saved.compatibility import described
from devmem.runtime.saved.content import Content

if TYPE_CHECKING:
    from devmem.memory.device import Device

T = TypeVar("T")
MAX_BYTES = 4 << 30
_SHARE_OF_FREE_DISK = 4
_LEAST_BYTES = 1 << 20
"""A file counts for at least so much, which also bounds their number."""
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
        self._source_bytes = len(source) if isinstance(source, bytes) else 0
        main = self._hashed(source) if isinstance(source, Path) else _digest(source)
        self._main = _digest(main, _software(), *_described_constants(constants))
        self._index = folder / f"{self._main}.json"
        """It lists the files of external data, which only reading the model would tell."""
        self._locations: list[str] = []
        self._content = ""
        """A digest of the model as it is read. Empty while that is unknown."""
        self._copy: WeightFile | None = None
        """It stays readable even if another process evicts it."""
        self._weights: weakref.WeakKeyDictionary[WeightFile, Callable[[], object]]
        self._weights = weakref.WeakKeyDictionary()
        """The files of packed weights in use, each with a function that makes it last."""
        with suppress(Error, OSError, TypeError, ValueError):
            self._include(json.loads(self._index.read_bytes()))
            self._copy = _opened(self._model)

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

    def content(self) -> Content | None:
        """None unless the entry is there and whole."""
        with suppress(Error):
            if self._copy:
                with archive.opened(self._program) as opened:
                    content = opened.content()
                self._weights.update(dict.fromkeys(opened.beside, object))
                for path in self._files:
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
            _remove(self._model)
        return None

    def write_copy(self, external: Mapping[str, Stamp], write: Callable[[IO[bytes]], None]) -> bool:
        """The source was read, with these files. If one changed meanwhile, nothing is stored."""
        with suppress(Error, OSError):
            if not self._content or self._locations != sorted(external):
                self._include(sorted(external))
            read = {self._beside(location): stamp for location, stamp in external.items()}
            unchanged = read.items() <= self._stamps.items() and self.unchanged()
            if unchanged and self._trim(2 * self._source_bytes):
                with replacing(self._model, disposable=True) as file:
                    write(file)
                with replacing(self._index, disposable=True) as file:
                    file.write(json.dumps(self._locations).encode())
                self._copy = _opened(self._model)
                return self._trim(0)
        self._content = ""
        return False

    def write_weights(self, nbytes: int, write: Callable[[IO[bytes]], object]) -> WeightFile:
        """The file goes with its last user, unless `store` comes to need it."""
        from devmem.runtime.packing import unnamed

        if not (self._content and self._trim(nbytes)):
            return unnamed(nbytes, write)
        with replacing(
            path := self._folder / f"{os.urandom(16).hex()}.weights", disposable=True
        ) as file:
            write(file)
        weights = _opened(path)
        self._weights[weights] = weakref.finalize(weights, _remove, path).detach
        return weights

    def unchanged(self) -> bool:
        """Whether the user's files are as they were when they were hashed."""
        with suppress(OSError):
            return all(stamp_of(path.stat()) == stamp for path, stamp in self._stamps.items())
        return False

    def store(self, device: Device, content: Content) -> bool:
        """Return False if it cannot be stored, or is too large for the cache."""
        import logging

        from devmem.runtime.saved.writing import write

        beside = [file for file in self._weights if os.path.exists(file.name)]
        slots = (slot for each in content.every_executable() for slot in each.slots("constant"))
        inside = {
            x.stored or x: x.nbytes for x in slots if not x.stored or x.stored.file not in beside
        }
        try:
            if self._content and self._trim(sum(inside.values())):
                with replacing(self._program, disposable=True) as file:
                    for weights in write(file, device, content, beside):
                        self._weights[weights]()
                if self._trim(0):
                    return True
        except (OSError, Unsupported) as error:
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
        return self._index, self._model, self._program, *(Path(x.name) for x in self._weights)

    def _trim(self, nbytes: int) -> bool:
        """Leave room for this entry to grow by so much. Return False if it never could."""
        from shutil import disk_usage

        disk = disk_usage(self._folder).free + sum(_sizes(self._folder.iterdir()))
        room = min(MAX_BYTES, disk // _SHARE_OF_FREE_DISK) - sum(_sizes(self._files)) - nbytes
        if room >= 0:
            evict(self._folder, room, _LEAST_BYTES, keep=self._files)
        elif not nbytes:
            for path in self._files:
                _remove(path)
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
        file = _opened(path)
        self._stamps[path] = stamp_of(os.fstat(file.descriptor))
        self._source_bytes += file.nbytes
        return _digest(b"".join(file.segments(_hash, 0, file.nbytes)))


def _opened(path: Path) -> WeightFile:
    with path.open("rb") as file:
        return WeightFile(file, str(path))


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that is open, until it is evicted
        path.unlink()


def _hash(pieces: Iterator[Bytes]) -> bytes:
    state = hashlib.sha256()
    for piece in pieces:
        state.update(piece.data)
    return state.digest()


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
