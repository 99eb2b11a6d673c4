"""The dispatches of one schedule. They hold addresses, so there is a list for each set of them."""

from typing import Any

from devmem.connection import AnyDriver, Connection
from devmem.driver import Dispatch
from devmem.interrupts import uninterrupted
from devmem.memory.spans import Block

_MOST_RECORDINGS = 16
Places = tuple[Any, ...]
"""Blocks and offsets, in turns."""


class Recordings:
    """With `record`, addresses that come a second time get a recording of the driver's."""

    def __init__(self, connection: Connection, *, record: bool) -> None:
        self.ready: dict[Places, Any] = {}
        """The driver's recordings."""
        self._connection = connection
        self._record = record
        self._dispatches: dict[Places, list[Dispatch]] = {}

    @uninterrupted
    def __del__(self) -> None:
        for recording in self.ready.values():
            discard(self._connection, recording)

    def add(self, key: Places, dispatches: list[Dispatch]) -> None:
        self._dispatches[key] = dispatches
        for block in key[::2]:
            block.dependents.add(self)
        if len(self._dispatches) > _MOST_RECORDINGS:
            self._drop(next(iter(self._dispatches)))

    def repeat(self, driver: AnyDriver, queue: int, key: Places) -> bool:
        """Queue the dispatches that were added for these addresses, if there are any."""
        dispatches = self._dispatches.get(key)
        if dispatches is None:
            return False
        if self._record:
            self._connection.collect(backlog=_MOST_RECORDINGS)
            self.ready[key] = driver.record(dispatches)
            driver.replay(queue, self.ready[key])
        else:
            driver.launch(queue, dispatches)
        return True

    def forget(self, block: Block) -> None:
        """The block is about to be freed. A list that names it would keep host memory alive."""
        for key in [key for key in self._dispatches if block in key]:
            self._drop(key)

    def _drop(self, key: Places) -> None:
        del self._dispatches[key]
        discard(self._connection, self.ready.pop(key, None))


def discard(connection: Connection, recording: Any) -> None:
    """Release a recording when the queued work has finished."""
    if recording is not None:
        connection.defer(lambda driver: driver.discard(recording))
