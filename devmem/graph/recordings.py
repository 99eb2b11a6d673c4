"""The recordings of one schedule. They hold addresses, so there is one for each set of them."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from devmem.connection import AnyDriver, Connection
from devmem.driver import Dispatch

_MOST_RECORDINGS = 16


class Recordings:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._recorded: dict[Hashable, Any] = {}

    def __del__(self) -> None:
        for recording in self._recorded.values():
            self._connection.defer(partial(_discard, recording))

    def get(
        self, driver: AnyDriver, key: Hashable, dispatches: Callable[[], list[Dispatch]]
    ) -> Any:
        recording = self._recorded.pop(key, None)
        if recording is None:
            if len(self._recorded) >= _MOST_RECORDINGS:
                oldest = self._recorded.pop(next(iter(self._recorded)))
                self._connection.defer(partial(_discard, oldest))
            self._connection.collect(backlog=_MOST_RECORDINGS)
            recording = driver.record(dispatches())
        self._recorded[key] = recording  # the most recently used come last
        return recording


def _discard(recording: Any, driver: AnyDriver) -> None:
    driver.discard(recording)
