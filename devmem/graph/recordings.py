"""The dispatches of one schedule. They hold addresses, so there is a list for each set of them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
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
            self._discard(entry.recording)

    def submit(
        self, driver: AnyDriver, queue: int, key: Hashable, make: Callable[[], list[Dispatch]]
    ) -> None:
        entry = self._entries.get(key)
        if entry is None:
            entry = self._entries[key] = _Entry(make())
            if len(self._entries) > _MOST_RECORDINGS:
                self._discard(self._entries.popitem(last=False)[1].recording)
        else:
            self._entries.move_to_end(key)
            if entry.recording is None and self._record:
                self._connection.collect(backlog=_MOST_RECORDINGS)
                entry.recording = driver.record(entry.dispatches)
        if entry.recording is None:
            driver.launch(queue, entry.dispatches)
        else:
            driver.replay(queue, entry.recording)

    def _discard(self, recording: Any) -> None:
        if recording is not None:
            self._connection.defer(lambda driver: driver.discard(recording))
