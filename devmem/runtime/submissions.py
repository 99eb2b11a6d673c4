"""Keeps each submission short, for systems whose watchdog resets a GPU that stays busy.

Long launches are cut, and `signal` ends a submission. Drivers gather at most `MOST_GATHERED` calls
in one, so a call that takes less than its share of the time needs no signal.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from devmem.hal.connection import AnyDriver
from devmem.hal.driver import MOST_GATHERED, Dispatch, Limits
from devmem.runtime.executable import Step

T = TypeVar("T")


def submissions_of(steps: Sequence[Step], limits: Limits) -> list[slice]:
    """The dispatches of each submission. Empty if they all may share one with other calls."""
    limit = limits.submission_seconds
    times = [part.nanoseconds / 1e9 for step in steps for part in step.parts]
    if not limit or sum(times) <= limit / MOST_GATHERED:
        return []
    starts, spent = [0], 0.0
    for number, seconds in enumerate(times):
        if spent and spent + seconds > limit:
            starts.append(number)
            spent = 0.0
        spent += seconds
    return list(map(slice, starts, [*starts[1:], len(times)]))


def submit_each(
    driver: AnyDriver, queue: int, send: Callable[[int, T], None], parts: Iterable[T]
) -> None:
    """Queue each part with `send`, in a submission of its own."""
    driver.signal(queue)
    for part in parts:
        send(queue, part)
        driver.signal(queue)


def launch_paced(
    driver: AnyDriver, queue: int, dispatches: Sequence[Dispatch], submissions: Sequence[slice]
) -> None:
    if submissions:
        submit_each(driver, queue, driver.launch, (dispatches[part] for part in submissions))
    else:
        driver.launch(queue, dispatches)
