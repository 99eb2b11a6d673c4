"""Files that other processes may be using too."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from devmem.errors import InvalidArgument


@contextmanager
def replacing(path: str | os.PathLike[str], *, disposable: bool = False) -> Iterator[IO[bytes]]:
    """Readers see the old file or the new one, and never a part.

    A `disposable` file is private, and a power cut may damage it.
    """
    target = os.path.realpath(path)
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(target).st_mode):
            raise InvalidArgument(f"Cannot write {os.fspath(path)}: it is not a regular file.")
    draft = os.path.join(os.path.dirname(target), f"devmem-{os.urandom(8).hex()}.draft")
    mode = 0o600 if disposable else 0o666
    try:
        with open(draft, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if not disposable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.filename == draft:
            error.filename = os.fspath(path)
        raise
    finally:
        with suppress(OSError):
            os.unlink(draft)
