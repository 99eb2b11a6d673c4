"""The thread that owns a context.

GL calls work only where their context is current. Making ours current on the caller's thread
would displace the application's, and cannot be done at all beside a GLX context.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from OpenGL import GLES3 as gl
from OpenGL.error import GLError

from devmem.vendor import DeviceLost, DriverError, OutOfDeviceMemory
from devmem_gles.egl import Context, Display

T = TypeVar("T")
CONTEXT_LOST = 0x0507
_ERRORS = {gl.GL_OUT_OF_MEMORY: OutOfDeviceMemory, CONTEXT_LOST: DeviceLost}


class Worker:
    def __init__(self, display: Display, *, desktop: bool = False) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        # A daemon, unlike an executor's thread, still serves while the interpreter exits.
        self._thread = threading.Thread(target=self._serve, name="devmem-gles", daemon=True)
        self._thread.start()
        try:
            self._context = self._run(partial(Context, display, desktop=desktop))
        except BaseException:
            self._jobs.put(None)
            raise

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run a function that makes GL calls, and raise any error that they left."""
        return self._run(partial(checked, function, *args))

    def close(self) -> None:
        with suppress(DriverError):  # the application may have terminated the display
            self._run(self._context.close)
        self._jobs.put(None)
        self._thread.join()

    def _run(self, job: Callable[[], T]) -> T:
        outcome: Future[T] = Future()
        self._jobs.put((job, outcome))
        return outcome.result()

    def _serve(self) -> None:
        for job, outcome in iter(self._jobs.get, None):
            try:
                outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)
            del job, outcome  # they hold the caller's arrays


def checked(function: Callable[..., T], *args: Any) -> T:
    """The application decides whether PyOpenGL raises errors, so GL is asked as well."""
    try:
        result = function(*args)
    except GLError as error:
        raise _translate(error.err) from error
    if code := gl.glGetError():
        raise _translate(code)
    return result


def _translate(code: int) -> Exception:
    kind = _ERRORS.get(code, DriverError)
    return kind(f"OpenGL ES reported error {code:#06x}.")
