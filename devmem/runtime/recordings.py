"""The dispatches of one schedule. They hold addresses, so there is a list for each set of them."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any

from devmem.hal.connection import AnyDriver, Connection
from devmem.hal.driver import Dispatch
from devmem.memory.spans import Block
from devmem.runtime.submissions import launch_paced, submit_each

_MOST_RECORDINGS = 16
Places = tuple[Any, ...]
"""Blocks and offsets, in turns."""


class Recordings:
    """With `record`, addresses that come a second time get a recording of the driver's."""

    def __init__(
        self,
        connection: Connection,
        submissions: Sequence[slice],
        ready: dict[Places, Any],
        *,
        record: bool,
    ) -> None:
        self.ready = ready
        """The recordings that need only a `replay`, and no submissions of their own."""
        self._connection = connection
        self._submissions = submissions
        self._record = record
        self._dispatches: OrderedDict[Places, list[Dispatch]] = OrderedDict()
        """The one that was used longest ago comes first."""
        self._recorded: dict[Places, list[tuple[Any, object]]] = {}
        """Each recording, with what owns it."""
        self._passed: deque[int] = deque(maxlen=_MOST_RECORDINGS)

    def passes(self, key: Places) -> bool:
        """Whether addresses keep changing, as in a scan, and these have not come lately."""
        if len(self._dispatches) < _MOST_RECORDINGS or key in self._dispatches:
            return False
        again = (number := hash(key)) in self._passed
        self._passed.append(number)
        return not again

    def add(self, driver: AnyDriver, queue: int, key: Places, dispatches: list[Dispatch]) -> None:
        """Queue the dispatches, and keep them for these addresses."""
        for block in key[::2]:
            block.dependents.add(weakref.ref(self, block.dependents.discard))
        self._dispatches[key] = dispatches
        self.ready.clear()  # so that the next use of each goes through `repeat`, which notes it
        if len(self._dispatches) > _MOST_RECORDINGS:
            self._drop(next(iter(self._dispatches)))
        launch_paced(driver, queue, dispatches, self._submissions)

    def repeat(self, driver: AnyDriver, queue: int, key: Places) -> bool:
        """Queue the dispatches that were added for these addresses, if there are any."""
        dispatches = self._dispatches.get(key)
        if dispatches is None:
            return False
        self._dispatches.move_to_end(key)
        if not self._record:
            launch_paced(driver, queue, dispatches, self._submissions)
            return True
        recorded = self._recorded.setdefault(key, [])
        for part in (self._submissions or [slice(None)])[len(recorded) :]:
            recording = driver.record(dispatches[part])
            recorded.append((recording, self._connection.owner_of(recording, "discard")))
        if self._submissions:
            submit_each(driver, queue, driver.replay, (recording for recording, _ in recorded))
        else:
            self.ready[key] = recorded[0][0]
            driver.replay(queue, self.ready[key])
        return True

    def forget(self, block: Block) -> None:
        """The block is about to be freed. A list that names it would keep host memory alive."""
        for key in [key for key in self._dispatches if block in key]:
            self._drop(key)

    def _drop(self, key: Places) -> None:
        self.ready.pop(key, None)
        self._recorded.pop(key, None)
        del self._dispatches[key]
