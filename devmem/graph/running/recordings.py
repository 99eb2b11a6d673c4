"""The dispatches of one schedule. They hold addresses, so there is a list for each set of them."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from devmem.connection import AnyDriver, Connection
from devmem.driver import Dispatch
from devmem.interrupts import uninterrupted
from devmem.memory.spans import Block

_MOST_RECORDINGS = 16
Places = tuple[tuple[Block, int], ...]


@dataclass(slots=True)
class _Entry:
    dispatches: list[Dispatch]
    recording: Any = None


class Recordings:
    """With `record`, addresses that come a second time get a recording of the driver's."""

    def __init__(self, connection: Connection, *, record: bool) -> None:
        self._connection = connection
        self._record = record
        self._entries: OrderedDict[Places, _Entry] = OrderedDict()

    @uninterrupted
    def __del__(self) -> None:
        for entry in self._entries.values():
            discard(self._connection, entry.recording)

    def add(self, key: Places, dispatches: list[Dispatch]) -> None:
        self._entries[key] = _Entry(dispatches)
        for block, _ in key:
            block.dependents.add(self)
        if len(self._entries) > _MOST_RECORDINGS:
            discard(self._connection, self._entries.popitem(last=False)[1].recording)

    def repeat(self, driver: AnyDriver, queue: int, key: Places) -> bool:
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

    def forget(self, block: Block) -> None:
        """The block is about to be freed. A list that names it would keep host memory alive."""
        for key in [key for key in self._entries if any(found is block for found, _ in key)]:
            discard(self._connection, self._entries.pop(key).recording)


def discard(connection: Connection, recording: Any) -> None:
    """Release a recording when the queued work has finished."""
    if recording is not None:
        connection.defer(lambda driver: driver.discard(recording))
