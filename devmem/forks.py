"""Native drivers do not survive a fork, and harm one another after it.

Mesa's exit handler, for one, joins threads that the child lacks, and hangs if another driver's
threads have taken their ids. So once any has started, a forked child may start none.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from devmem.driver import Backend
from devmem.errors import BackendUnavailable

_started_in: set[int] = set()


@contextmanager
def starting(backend: Backend) -> Iterator[None]:
    """Surrounds listing a backend's devices, and opening one."""
    if not backend.fork_safe and _started_in - {os.getpid()}:
        raise BackendUnavailable(
            "A driver was started before this process was forked, and drivers do not survive a "
            "fork. Start processes with the 'spawn' method."
        )
    yield
    if not backend.fork_safe:
        _started_in.add(os.getpid())
