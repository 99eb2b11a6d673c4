"""Built kernels on disk. The cache is disposable: any failure to use it only costs a rebuild.

diskcache would add about 14 ms of imports to each process, and keeps no checksum of its entries.
"""

import hashlib
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from devmem.hal.files import replacing

MAX_BYTES = 512 << 20
_SHELVES = 64
"""Each subfolder keeps to its share of the bytes, so that a store lists only a few entries."""
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("DEVMEM_CACHE"):
        return Path(chosen)
    import platformdirs

    return Path(platformdirs.user_cache_dir("devmem"))


def private_folder(name: str) -> Path | None:
    """A folder of the cache, unless it cannot be trusted."""
    folder = cache_folder() / name
    return folder if _make_private(folder) else None


def cached_builds(
    toolchain: str, sources: Sequence[str], build: Callable[[list[str]], Sequence[bytes]]
) -> list[bytes]:
    """Give each source's binary, and call `build` once for all that are not cached.

    `toolchain` names everything besides the source that a binary depends on: the compiler, its
    version and options, and the processor.
    """
    return streamed_builds(toolchain, sources, lambda missing: build([*missing]))


def streamed_builds(
    toolchain: str, sources: Iterable[str], build: Callable[[Iterator[str]], Sequence[bytes]]
) -> list[bytes]:
    """As `cached_builds`, but it holds no source, and `build` can start before the last is made."""
    folder = cache_folder() / "kernels"
    usable, paths = _make_private(folder), []
    found: dict[Path, bytes] = {}

    def is_missing(source: str) -> bool:
        paths.append(path := _path(folder, toolchain, source))
        if path in found:
            return False
        found[path] = (usable and _load(path)) or b""
        return not found[path]

    missing = filter(is_missing, sources)
    if (first := next(missing, None)) is not None:
        built = build(chain([first], missing))
        for path, binary in zip([x for x in found if not found[x]], built, strict=True):
            found[path] = binary
            if usable:
                with suppress(OSError):
                    _store(path, binary)
    return [found[path] for path in paths]


def _make_private(folder: Path) -> bool:
    """Entries are code that will run, so a folder that others can write to is left unused."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    if not hasattr(os, "geteuid"):  # on Windows, the user's own folders are private
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _path(folder: Path, toolchain: str, source: str) -> Path:
    digest = hashlib.sha256(f"{toolchain}\0{source}".encode()).digest()
    return folder / f"{digest[0] % _SHELVES:02}" / digest.hex()


def _seal(path: Path, binary: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + binary).digest()


def _load(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    seal, binary = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return binary if seal == _seal(path, binary) else None


def _store(path: Path, binary: bytes) -> None:
    content = _seal(path, binary) + binary
    room = MAX_BYTES // _SHELVES - len(content)
    if room < 0:
        return
    path.parent.mkdir(mode=0o700, exist_ok=True)
    evict(path.parent, room)
    with replacing(path, disposable=True) as file:
        file.write(content)


def evict(shelf: Path, room: int, least: int = 0, keep: Container[Path] = ()) -> None:
    """Leave `room` bytes of what was used last, besides `keep`. Each file counts for `least`.

    The drafts of killed processes go like any entry.
    """
    entries = []
    for path in shelf.iterdir():
        with suppress(FileNotFoundError):  # other processes evict and rename too
            status = path.stat()
            if path not in keep:
                entries.append((status.st_atime, max(status.st_size, least), path))
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with suppress(FileNotFoundError, PermissionError):  # Windows keeps a file that is open
                path.unlink()
