"""Turns launches into steps, with parts that each respect the device's limits and its watchdog."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf

from devmem.hal.driver import MOST_GATHERED
from devmem.launch.grid_parts import parts_of, step_of
from devmem.launch.launch import Launch
from devmem.launch.library import build
from devmem.launch.numbering import Numbering
from devmem.launch.panels import Cut
from devmem.launch.speed import speed_of
from devmem.launch.symbolic_parts import Timing, groups_and_words, whole_part
from devmem.memory.slot import Slot
from devmem.runtime.executable import Panel, Step
from devmem_shaders.analysis import Work

_SLOWEST_GPU = Work(arithmetic=1e9, tensor_accesses=2.5e8, group_accesses=2.5e8)
_SLOWEST_LARGE_GPU = Work(arithmetic=1e12, tensor_accesses=2.5e11, group_accesses=2.5e11)
"""The weakest such cards fall short of this, but by less than a desktop's watchdog allows."""
_SMALL_GPU_MARGIN = 2
"""Kernels fall short of the timed rates, and a small GPU's watchdog forgives little."""


def steps_of(
    runs: Sequence[Sequence[Launch]],
    numbering: Numbering | None = None,
    cuts: Mapping[Launch, list[Cut]] = {},
) -> list[list[Step]]:
    """Each run is queued by one call. All are checked first, and then built together.

    Launches whose sizes vary need a `numbering`, for the limits on those. `cuts` become panels.
    """
    timings = [_timing(run) for run in runs]
    parts = {
        launch: parts_of(launch, timing(launch.work) if timing else 0.0)
        for run, timing in zip(runs, timings, strict=True)
        for launch in run
        if not (numbering and launch.varies)
    }
    if launches := [launch for run in runs for launch in run]:
        build(launches[0].device, [launch.build for launch in launches])
    for run, timing in zip(runs, timings, strict=True):
        for launch in run:
            if numbering and launch.varies:
                parts[launch] = (whole_part(launch, numbering, timing),)

    def step(launch: Launch, timing: Timing | None) -> Step:
        whole = step_of(launch, parts[launch])
        panels = tuple(_panel(launch, whole, cut, timing) for cut in cuts.get(launch, ()))
        return replace(whole, panels=panels) if panels else whole

    return [[step(x, timing) for x in run] for run, timing in zip(runs, timings, strict=True)]


def _panel(launch: Launch, whole: Step, cut: Cut, timing: Timing | None) -> Panel:
    if launch.varies:
        groups, words = groups_and_words(launch, cut.box)
        parts = [x._replace(groups=groups, words=words) for x in whole.parts]
    else:
        parts = [*parts_of(launch.moved({}, cut.box), timing(launch.work) if timing else 0.0)]
    ends = {piece.slot: piece[1:] for piece in cut.pieces}

    def narrowed(slot: Slot, reach: tuple[int, int]) -> tuple[int, int]:
        if slot not in ends:
            return reach
        start, stop = (min(max(end, ends[slot][0]), ends[slot][1]) for end in reach)
        return start, stop

    within = (x._replace(reach=(*map(narrowed, launch.slots, x.reach),)) for x in parts)
    return Panel(cut.pieces, (*within,))


def _timing(launches: Sequence[Launch]) -> Timing | None:
    """None where no submission can be too long."""
    if not launches or not (limit := launches[0].device.limits.submission_seconds):
        return None
    device = launches[0].device
    is_large = device.adapter.is_large_gpu
    slowest = _SLOWEST_LARGE_GPU if is_large else _SLOWEST_GPU
    seconds = (inf if x.varies else x.positions * x.work.seconds(slowest) for x in launches)
    if sum(seconds) <= limit / MOST_GATHERED:
        return None
    margin = 1 if is_large else _SMALL_GPU_MARGIN
    return lambda work: margin * work.seconds(speed_of(device))
