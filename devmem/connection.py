"""Guards a driver: one call at a time, and none after a fork, a lost device or closing."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any

from devmem.driver import Adapter, Backend, Driver
from devmem.errors import DeviceLost, DriverError, Error, InvalidState

if TYPE_CHECKING:
    from devmem.memory.lease import HostView

AnyDriver = Driver[Any, Any, Any]
_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


class Connection:
    """`with connection as driver:` opens the driver on first use and holds its lock."""

    def __init__(self, name: str, backend: Backend, adapter: Adapter) -> None:
        self._name = name
        self._backend = backend
        self._adapter = adapter
        self._driver: AnyDriver | None = None
        self._lock = threading.RLock()
        self._refusal: tuple[type[Error], str] | None = None
        self._deferred: deque[Callable[[AnyDriver], None]] = deque()
        self.views: weakref.WeakSet[HostView] = weakref.WeakSet()
        """NumPy views of the driver's memory. It outlives them, even if the device is closed."""
        _connections.add(self)

    def __enter__(self) -> AnyDriver:
        self._lock.acquire()
        if self._driver is not None and self._refusal is None:
            return self._driver
        try:
            if self._refusal is not None:
                raise self._refusal[0](self._refusal[1])
            self._driver = self._backend.open(self._adapter)
            return self._driver
        except BaseException:
            self._lock.release()
            raise

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if kind is not None and isinstance(error, DeviceLost) and self._refusal is None:
            self._refusal = DeviceLost, f"{self._name} was lost and accepts no more work: {error}"
        self._lock.release()

    @property
    def usable(self) -> bool:
        return self._refusal is None

    @property
    def opened(self) -> bool:
        return self._driver is not None

    def synchronize(self) -> None:
        """Wait for every queue, then release what was waiting for that."""
        with self as driver:
            cleanups = len(self._deferred)
            for queue in range(self._adapter.limits.queues):
                driver.wait(driver.signal(queue))
            for _ in range(cleanups):
                self._deferred.popleft()(driver)

    def defer(self, cleanup: Callable[[AnyDriver], None]) -> None:
        """Run `cleanup` when the queued work has finished. Finalisers may call this."""
        self._deferred.append(cleanup)

    def collect(self, backlog: int = 0) -> None:
        """Run the deferred cleanups if more than `backlog` are waiting."""
        if len(self._deferred) > backlog and self.usable:
            self.synchronize()

    def close(self) -> None:
        with self._lock:
            if self._driver is not None:
                with suppress(DriverError):
                    self.synchronize()
                driver, self._driver = self._driver, None
                _close_after(list(self.views), driver)
            self._refusal = InvalidState, f"{self._name} is closed."

    def _abandon_after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._driver is not None:
            _inherited.append(self._driver)  # its finalisers must not run in the child
            self._driver = None
            self._refusal = InvalidState, (
                f"{self._name} was opened before this process was forked, and drivers do not "
                "survive a fork. Start processes with the 'spawn' method."
            )  # fmt: skip


_inherited: list[AnyDriver] = []


def _close_after(views: list[HostView], driver: AnyDriver) -> None:
    remaining, process = {id(view) for view in views}, os.getpid()

    def forget(view: int) -> None:
        remaining.remove(view)
        if not remaining and os.getpid() == process:
            driver.close()

    for view in views:
        weakref.finalize(view, forget, id(view)).atexit = False
    if not views:
        driver.close()


@atexit.register
def _close_all() -> None:
    for connection in list(_connections):
        with suppress(DriverError):
            connection.close()


def _abandon_all() -> None:
    for connection in _connections:
        connection._abandon_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
