"""Queues and events, and the ordering that makes memory safe to pass between queues.

Each queue's work is cut into epochs by its events. A span remembers the epoch in which each queue
last used it, also after it is freed, and a queue waits for those epochs before it uses the span.
None of this costs anything until a second queue is used.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from devmem.errors import DtypeError
from devmem.graph.context import require_device
from devmem.interrupts import uninterrupted

if TYPE_CHECKING:
    from devmem.device import Device
    from devmem.region import Backing

_EVENTS_REMEMBERED = 16


@dataclass(frozen=True, eq=False)
class Event:
    """The end of the work that a queue held when the event was recorded."""

    queue: Queue
    epoch: int
    token: Any = field(repr=False)

    def done(self) -> bool:
        """Whether that work has finished. This does not wait for it."""
        with self.queue.device.connection as driver:
            return driver.poll(self.token)

    def wait(self) -> None:
        with self.queue.device.connection as driver:
            driver.wait(self.token)


class Queue:
    """Work runs in order within a queue. `with queue:` sends this thread's work to it."""

    def __init__(self, device: Device, number: int) -> None:
        self.device = device
        self.number = number
        self.epoch = 1
        self._events: deque[Event] = deque(maxlen=_EVENTS_REMEMBERED)
        self._behind = [0] * device.limits.queues
        """For each queue, the last epoch that this one already waits for."""

    def __repr__(self) -> str:
        return f"<Queue {self.number} of {self.device.id}>"

    @uninterrupted
    def __enter__(self) -> Queue:
        self.device.queues.enter(self)
        return self

    @uninterrupted
    def __exit__(self, *_: object) -> None:
        self.device.queues.leave()

    def record(self) -> Event:
        """Start the queued work, and give an event for its end."""
        with self.device.connection as driver:
            event = Event(self, self.epoch, driver.signal(self.number))
            self._events.append(event)
            self.epoch += 1
        return event

    def wait(self, event: Event) -> None:
        """Make this queue's later work wait for the event. The host goes on."""
        if not isinstance(event, Event):
            raise DtypeError(f"Expected an event from `queue.record()`, not {event!r}.")
        require_device(self.device, event.queue.device)
        with self.device.connection as driver:
            if event.queue is not self and self._behind[event.queue.number] < event.epoch:
                driver.order(self.number, event.token)
                self._behind[event.queue.number] = event.epoch

    def synchronize(self) -> None:
        self.record().wait()

    def native(self) -> Any:
        """The API's own queue or stream. Work on it is in order with this queue's."""
        from devmem.interop.lending import exchange_of

        with self.device.connection as driver:
            return exchange_of(self.device, driver).native_queue(self.number)

    def follow(self, other: Queue, epoch: int) -> None:
        """Wait for an epoch of another queue, through the earliest event that covers it."""
        if self._behind[other.number] < epoch:
            covering = (event for event in other._events if event.epoch >= epoch)
            self.wait(next(covering, None) or other.record())


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[Queue] = []


class Queues:
    def __init__(self, device: Device) -> None:
        self.all = [Queue(device, number) for number in range(device.limits.queues)]
        self.several = False
        """Whether any queue but the first was ever entered."""
        self._connection = device.connection
        self._entered = _Entered()

    @property
    def current(self) -> Queue:
        return (self._entered.stack or self.all[:1])[-1]

    def enter(self, queue: Queue) -> None:
        if queue.number and not self.several:
            with self._connection:
                self._connection.synchronize()  # no span has noted its uses so far
                self.several = True
        self._entered.stack.append(queue)

    def leave(self) -> None:
        self._entered.stack.pop()

    def now(self) -> tuple[int, ...]:
        """The epochs of a span that any queue may have used."""
        return tuple(queue.epoch for queue in self.all) if self.several else ()

    def claim(self, regions: Iterable[Backing]) -> int:
        """The number of this thread's queue, now ordered after all other uses of the regions.

        The caller holds the connection's lock until it has queued its work.
        """
        if not self.several:
            return 0
        queue = self.current
        own = tuple(queue.epoch if other is queue else 0 for other in self.all)
        for region in regions:
            span = region.locate()[0].span
            for other, epoch in zip(self.all, span.epochs, strict=False):
                if other is not queue:
                    queue.follow(other, epoch)
            span.epochs = own
        return queue.number
