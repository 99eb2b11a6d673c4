"""Compiled models on disk. Like the cache of kernels, it is disposable.

An entry is a saved program, named by a digest of all that it was made from. Its packed weights lie
in files beside it, so that another executable can join it cheaply. So do copies of the model's own
files, which the compiler reads in their place.
"""

from __future__ import annotations

import copy
import importlib.util
import json
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from devmem.errors import Error, InvalidState, Unsupported
from devmem.hal.cache import evict, private_folder
from devmem.hal.driver import Bytes
from devmem.hal.files import replacing
from devmem.memory.weight_file import WeightFile
from devmem.onnx.cached_files import Copy, digest, remove
from devmem.onnx.files import MAIN, ModelFiles, Source
from devmem.runtime.saved import archive
from devmem.runtime.saved.compatibility import described
from devmem.runtime.saved.content import Content

if TYPE_CHECKING:
    from devmem.memory.device import Device

MAX_BYTES = 4 << 30
_SHARE_OF_FREE_DISK = 4
_LEAST_BYTES = 1 << 20
"""A file counts for at least so much, which also bounds their number."""
_OWN_PACKAGES = "devmem", "devmem_shaders"
_LIBRARIES = "numpy", "onnx", "llvmlite"


class Entry(ModelFiles):
    """The files of one model, with one set of options, for one device. They need not exist."""

    def __init__(
        self, folder: Path, main: Source, constants: Mapping[str, Any], settings: str
    ) -> None:
        super().__init__(main)
        self.constants = copy.deepcopy(constants)
        self._folder = folder
        self._settings = digest(settings, _software(), *_described_constants(constants))
        self._copies: dict[tuple[str, ...], Copy] = {}
        """That of the main file, and one of all external data, by their locations."""
        self._index = self._copy_of([MAIN]).path.with_suffix(".json")
        """It lists the files of external data, which only reading the model would tell."""
        self._storable = True
        self._in_use = False
        """Whether a program came from it, so that only the same model will do."""
        self._weights: weakref.WeakKeyDictionary[WeightFile, Callable[[], object]]
        self._weights = weakref.WeakKeyDictionary()
        """The files of packed weights in use, each with a function that makes it last."""
        with suppress(Error, OSError, TypeError, ValueError):
            self._copy_of(json.loads(self._index.read_bytes()))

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
            if all(each.file for each in self._copies.values()):
                with archive.opened(self._program) as opened:
                    content = opened.content()
                self._weights.update(dict.fromkeys(opened.beside, object))
                for path in self._files:
                    with suppress(OSError):  # the folder may be read-only
                        os.utime(path)
                self.settle()
                return content
        return None

    def read(self, locations: Sequence[str]) -> list[Bytes]:
        with suppress(Error, OSError):
            own = self._copy_of(locations)
            # The packed weights will take as much again.
            if not (contents := own.read()) and self._storable and self._trim(2 * sum(own.sizes)):
                own.write([*map(self.source_at, locations)])
                contents = own.read()
            if contents:
                return contents
        if self._in_use:
            raise InvalidState("The cache's copy of this model was damaged. Load the model again.")
        self._storable = False
        return super().read(locations)

    def settle(self) -> None:
        """From now on the copies are the model, and the caller's bytes are not kept."""
        self._in_use = True
        if isinstance(self.main, bytes):
            self.main = b""

    def write_weights(self, nbytes: int, write: Callable[[IO[bytes]], object]) -> WeightFile:
        """The file goes with its last user, unless `store` comes to need it."""
        from devmem.runtime.packing import unnamed

        if not (self._storable and self._trim(nbytes)):
            return unnamed(nbytes, write)
        path = self._folder / f"{os.urandom(16).hex()}.weights"
        with replacing(path, disposable=True) as file:
            write(file)
        weights = WeightFile.at(path)
        self._weights[weights] = weakref.finalize(weights, remove, path).detach
        return weights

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
            if self._storable and self._trim(sum(inside.values())):
                for locations in self._copies.keys() - {(MAIN,)}:
                    with replacing(self._index, disposable=True) as file:
                        file.write(json.dumps(locations).encode())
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
        names = (each.path.name for each in self._copies.values())
        return self._folder / f"{digest(self._settings, *names)}.devmem"

    @property
    def _files(self) -> tuple[Path, ...]:
        copies = (each.path for each in self._copies.values())
        return self._index, self._program, *copies, *(Path(x.name) for x in self._weights)

    def _copy_of(self, locations: Sequence[str]) -> Copy:
        if (key := tuple(locations)) not in self._copies:
            new = Copy(self._folder, [*map(self.source_at, locations)])
            # A damaged index may have named other files.
            self._copies = {k: x for k, x in self._copies.items() if k == (MAIN,)} | {key: new}
        return self._copies[key]

    def _trim(self, nbytes: int) -> bool:
        """Leave room for this entry to grow by so much. Return False if it never could."""
        from shutil import disk_usage

        disk = disk_usage(self._folder).free + sum(_sizes(self._folder.iterdir()))
        room = min(MAX_BYTES, disk // _SHARE_OF_FREE_DISK) - sum(_sizes(self._files)) - nbytes
        if room >= 0:
            evict(self._folder, room, _LEAST_BYTES, keep=self._files)
        elif not nbytes:
            for path in self._files:
                remove(path)
        return room >= 0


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
    return digest(sys.version, *own, *(_state_of(name, whole=False) for name in _LIBRARIES))


@cache
def _state_of(package: str, *, whole: bool) -> str:
    """That of its first file, which each installation writes anew, or of all its files."""
    if not (spec := importlib.util.find_spec(package)):
        return ""
    folders = spec.submodule_search_locations if whole else None
    paths = [spec.origin or "", *(path for each in folders or () for path in _files_under(each))]
    return digest(repr([(path, (x := os.stat(path)).st_size, x.st_mtime_ns) for path in paths]))


def _files_under(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.is_dir():
            yield entry.path
        elif entry.name != "__pycache__":
            yield from _files_under(entry.path)
