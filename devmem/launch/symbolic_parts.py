"""The one part of a launch whose sizes vary, and the limits within which one part is enough."""

from collections.abc import Callable, Sequence
from math import ceil, prod
from typing import Any

from devmem.launch.launch import Launch
from devmem.launch.numbering import Numbering
from devmem.runtime.dispatches import binding_granule
from devmem.runtime.executable import Part
from devmem_shaders.analysis import Box, Work
from devmem_shaders.sizes import example, larger, smaller, varies

_GROWTHS = (1, 4, 16, 256, 4096, 1 << 31)
_LARGEST_WORD = (1 << 31) - 1
_WORST_OVERESTIMATE = 4
_ELEMENTS_PER_STATEMENT = 8
Timing = Callable[[Work], float]
"""The seconds that a position adds."""


def whole_part(launch: Launch, numbering: Numbering, timing: Timing | None) -> Part:
    device, positions = launch.device, prod(_extents(launch.box))
    groups, words = groups_and_words(launch, launch.box)
    numbering.limit(groups, device.limits.max_groups, f"{launch.operator} fits one dispatch")
    room = device.limits.max_binding - 2 * binding_granule(device.limits)
    reach = _reach(launch, room)
    for start, stop in reach:
        numbering.limit(stop - start, room, f"the operands of {launch.operator} fit a binding")
    nanoseconds = 0
    if timing or device.target.loop_budget:
        seconds = _bound_loops(launch, numbering, timing)
        if timing and (limit := device.limits.submission_seconds):
            nanoseconds = launch.nanoseconds(positions, seconds)
            numbering.limit(nanoseconds, ceil(limit * 1e9), f"{launch.operator} ends in time")
    return Part(groups, words, reach, nanoseconds)


def groups_and_words(launch: Launch, box: Box) -> tuple[int, tuple[int, ...]]:
    grid, extents = launch.build.module.grid, _extents(box)
    positions = prod(extents)
    # Loops grow with the largest tensor, as those over a cache do, though the grid stays.
    elements = max((x.size for x in launch.operands), key=example, default=0)
    statements = positions * launch.example.effort.statements
    density = _ELEMENTS_PER_STATEMENT * example(statements) // max(example(elements), 1)
    grown = elements * (max(density, 1) if varies(elements) else 1) // _ELEMENTS_PER_STATEMENT
    groups = grid.groups(positions, larger(statements, grown))
    return groups, (*grid.box_words([axis.start for axis in box], extents, groups),)


def _extents(box: Box) -> list[int]:
    return [larger(axis.stop - axis.start, 0) for axis in box]


def _reach(launch: Launch, room: int) -> tuple[tuple[int, int], ...]:
    """Whole slots, which take no arithmetic, unless they are too large."""
    reach = []
    for x, slot in zip(launch.operands, launch.slots, strict=True):
        if example(slot.nbytes) <= room:
            reach.append((0, slot.nbytes))
            continue
        ends = [(n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True)]
        start = (x.offset + sum(smaller(end, 0) for end in ends)) * x.dtype.itemsize
        stop = (x.offset + sum(larger(end, 0) for end in ends) + 1) * x.dtype.itemsize
        reach.append((larger(start, 0), smaller(stop, slot.nbytes)))
    return tuple(reach)


def _bound_loops(launch: Launch, numbering: Numbering, timing: Timing | None) -> float:
    """Let the words grow as far as the loop budget and a useful estimate of time allow."""
    used = {*launch.build.module.analysis.control_words}
    words = [x if k in used else 0 for k, x in enumerate(launch.words)]
    numbers = [*words, *(axis.stop for axis in launch.box)]
    exact = [(example(n), example(n)) for n in numbers]
    best, seconds = exact, timing(launch.example.work) if timing else 0.0
    most_seconds = _WORST_OVERESTIMATE * seconds
    for lowest in (0, 1):  # a divisor must stay above 0
        for growth in _GROWTHS:
            wider = [_widened(n, lowest, growth) for n in numbers]
            fits, work = _cost(launch, wider[: len(words)], wider[len(words) :], bool(timing))
            if not fits or (timing and timing(work) > most_seconds):
                break
            best, seconds = wider, max(seconds, timing(work)) if timing else 0.0
        if best is not exact:
            break
    text = f"the loops of {launch.operator} stay short"
    if not _cost(launch, best[: len(words)], best[len(words) :], False)[0]:
        numbering.limit(1, 0, text)
    for n, (low, high) in zip(numbers, best, strict=True):
        numbering.limit(low, n, text)
        if high < _LARGEST_WORD:
            numbering.limit(n, high, text)
    return seconds


def _widened(n: int, lowest: int, growth: int) -> tuple[int, int]:
    value = example(n)
    if not varies(n):
        return value, value
    low = max(value * growth, -_LARGEST_WORD) if value < 0 else min(lowest, value)
    return low, min(max(value, 1) * growth, _LARGEST_WORD)


def _cost(
    launch: Launch, words: Sequence[Any], stops: Sequence[tuple[int, int]], timed: bool
) -> tuple[bool, Work]:
    """Whether the loops fit the budget for all words in these intervals, and the most work."""
    build, budget = launch.build, launch.device.target.loop_budget
    box, analysis = [range(max(high, 1)) for _, high in stops], build.module.analysis
    fits = budget is None or (build.smaller or analysis).iterations(box, words) <= budget
    return fits, analysis.work(box, words) if timed else Work(0, 0, 0)
