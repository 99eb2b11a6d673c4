"""The dispatches of one schedule. They hold addresses, so there is a list for each set of them."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from devmem.connection import AnyDriver, Connection
from devmem.driver import Dispatch
from devmem.interrupts import uninterrupted

_MOST_RECORDINGS = 16


@dataclass(slots=True)
class _Entry:
    dispatches: list[Dispatch]
    recording: Any = None


class Recordings:
    """With `record`, addresses that come a second time get a recording of the driver's."""

    def __init__(self, connection: Connection, *, record: bool) -> None:
        self._connection = connection
        self._record = record
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    @uninterrupted
    def __del__(self) -> None:
        for entry in self._entries.values():
            discard(self._connection, entry.recording)

    def add(self, key: Hashable, dispatches: list[Dispatch]) -> None:
        self._entries[key] = _Entry(dispatches)
        if len(self._entries) > _MOST_RECORDINGS:
            discard(self._connection, self._entries.popitem(last=False)[1].recording)

    def repeat(self, driver: AnyDriver, queue: int, key: Hashable) -> bool:
        """Queue the dispatches that were added for these addresses, if there are any."""
        entry = self._entries.get(key)
        if entry is None:
            return False
        self._entries.move_to_end(key)
        if entry.recording is None and self._record:
            self._connection.collect(backlog=_MOST_RECORDINGS)
            entry.recording = driver.record(entry.dispatches)
        if entry.recording is None:
            driver.launch(queue, entry.dispatches)
        else:
            driver.replay(queue, entry.recording)
        return True


def discard(connection: Connection, recording: Any) -> None:
    """Release a recording when the queued work has finished."""
    if recording is not None:
        connection.defer(lambda driver: driver.discard(recording))
