"""Built kernels on disk. The cache is disposable: any failure to use it only costs a rebuild."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 512 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("DEVMEM_CACHE") or platformdirs.user_cache_dir("devmem"))


def cached_builds(
    toolchain: str, sources: Sequence[str], build: Callable[[list[str]], Sequence[bytes]]
) -> list[bytes]:
    """Give each source's binary, and call `build` once for all that are not cached.

    `toolchain` names everything besides the source that a binary depends on: the compiler, its
    version and options, and the processor.
    """
    folder = cache_folder() / "kernels"
    paths = {s: folder / hashlib.sha256(f"{toolchain}\0{s}".encode()).hexdigest() for s in sources}
    found = {source: binary for source, path in paths.items() if (binary := _load(path))}
    if missing := [source for source in paths if source not in found]:
        found.update(zip(missing, build(missing), strict=True))
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for source in missing:
                _store(paths[source], found[source])
            # One name in 256 starts like this, which spreads the cost of listing the folder.
            if any(paths[source].name.startswith("00") for source in missing):
                _evict(folder)
    return [found[source] for source in sources]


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
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(_seal(path, binary) + binary)
    os.replace(file.name, path)


def _evict(folder: Path) -> None:
    entries = [(path.stat(), path) for path in folder.iterdir()]
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
        kept += status.st_size
        if kept > MAX_BYTES:
            path.unlink(missing_ok=True)
