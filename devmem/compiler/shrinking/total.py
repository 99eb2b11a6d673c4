"""Fits a pool into what a `total_limit` leaves beside the inputs, the results and some weights."""

from collections.abc import Callable
from typing import NamedTuple

from devmem.errors import LimitTooSmall
from devmem.launch.launch import Launch, slot_of
from devmem.launch.panels import Cut, cuts_of, packing_cuts
from devmem.launch.schedule import Schedule
from devmem.memory.device import Device
from devmem.memory.slot import Slot
from devmem.runtime.executable import Panel
from devmem.runtime.pools import Managers, Pools
from devmem.runtime.report import MemoryReport, memory_report
from devmem.runtime.streaming.packing import packing_total
from devmem.runtime.streaming.plan import Weights, least_total
from devmem.runtime.streaming.streamer import Streamer
from devmem.runtime.trees import tensors_in

_Fit = Callable[[int | None], Schedule]
"""Gives a schedule within a limit on the pool."""


class _Unbuilt(NamedTuple):
    slots: list[Slot]
    panels: list[Panel]

    @classmethod
    def of(cls, launch: Launch, cuts: list[Cut]) -> "_Unbuilt":
        return cls(launch.slots, [Panel(cut.pieces, ()) for cut in cuts])


def _needs(device: Device, schedule: Schedule, total: int) -> tuple[Weights, list[_Unbuilt]]:
    """The weights of the runs, and the steps that pack them."""
    weights = Weights(device, [_Unbuilt.of(x, cuts_of(x)) for x in schedule.launches])
    return weights, [_Unbuilt.of(*pair) for pair in packing_cuts(schedule, total).items()]


def streamed_report(streamer: Streamer, schedule: Schedule, whole: MemoryReport) -> MemoryReport:
    return streamer.report(whole, *_needs(streamer.device, schedule, streamer.limit))


def fit_total(fit: _Fit, managers: Managers, limit: int | None, total: int) -> Schedule:
    found = _attempt(fit, managers, limit, total)
    if isinstance(found, Schedule):
        return found
    # Other algorithms have other weights, so only a success shows that a limit works.
    while not isinstance(larger := _attempt(fit, managers, limit, found), Schedule):
        found = larger
    raise LimitTooSmall(total, found, "total_limit")


def _attempt(fit: _Fit, managers: Managers, limit: int | None, total: int) -> Schedule | int:
    """A schedule that fits, or else a larger total that may."""
    device, schedule = managers.transitions.device, fit(limit)
    while True:
        results = [*map(slot_of, tensors_in(schedule.results))]
        whole = memory_report(device, schedule, Pools(schedule.lifetimes(), managers).plan, results)
        weights, preparation = _needs(device, schedule, total)
        if (least := least_total(whole, weights)) <= total:
            packing = packing_total(device, whole, preparation)
            return schedule if packing <= total else packing
        others = least - whole.pool_bytes
        if not whole.pool_bytes:
            return least
        try:
            schedule = fit(max(total - others, 0))
        except LimitTooSmall as error:
            return others + error.smallest
