"""The compiled loop of the search: is there a plan within one capacity?

Any plan can be pushed down until each buffer rests on another, so buffers are placed from the
bottom up, each on the skyline. A node takes a buffer that can lie lowest and tries two branches:
it lies there, or it is *refuted* there and has to wait for another buffer to lift it. A branch
fails as soon as the pieces that cannot lie below some level do not fit above it.

This module keeps to what numba understands.
"""

from collections.abc import Sequence
from typing import NamedTuple

from devmem.memory.planning.native import Ints

PAUSED, SOLVED, EXHAUSTED, GAVE_UP = range(4)

_UNPLACED = -1
_NOWHERE = 2**62


class Task(NamedTuple):
    """What stays the same during one descent. The arrays are named as in `Problem`.

    Attributes:
        room: The capacity, rounded up as `padded` is.
        earliest, latest: The range of each buffer's offset.
        family: Equal for buffers that can swap places when one lies on the other.
        priority: Which buffer to try first.
        snugness: What a buffer's priority gains for each edge that lines up with the skyline.
        backjump: Whether to skip the other branch of a choice far in time from the failure. That
            finds plans much sooner, but can miss one, so `EXHAUSTED` then proves nothing.
    """

    size: Ints
    alignment: Ints
    earliest: Ints
    latest: Ints
    family: Ints
    owner: Ints
    lower: Ints
    upper: Ints
    start: Ints
    stop: Ints
    padded: Ints
    room: int
    priority: Sequence[float]
    snugness: float
    backjump: bool


class Node(NamedTuple):
    """What is worked out afresh at each node.

    Attributes:
        rest: For each buffer, its offset if it were put on the skyline now.
        least: For each piece, the lowest byte at which it can start; -1 if it is placed.
        order: The pieces by falling `least`.
        demand, floor: For each section, the bytes still to place and the least of their `least`.
        choices: For each section, how many buffers could go there next.
    """

    rest: Ints
    least: Ints
    order: Ints
    demand: Ints
    floor: Ints
    choices: Ints


class Path(NamedTuple):
    """The choices made so far.

    Attributes:
        cells: The skyline's height in each section, then each buffer's offset, then the last
            offset at which each was refuted. They share an array so that one trail undoes all.
        trail_cell, trail_value: The cells that were overwritten, and what they held.
        piece, mark: For each choice, what it is about and how long the trail was before it.
        blame_lower, blame_upper: The sections in which its first branch failed; empty until then.
            After `EXHAUSTED`, the first entries hold the sections of the whole failure.
        counters: The number of choices, the trail's length, and the failures still allowed.
    """

    cells: Ints
    trail_cell: Ints
    trail_value: Ints
    piece: Ints
    mark: Ints
    blame_lower: Ints
    blame_upper: Ints
    counters: Ints


_DEPTH, _TRAIL, _PATIENCE = range(3)


def descend(task: Task, node: Node, path: Path, steps: int) -> tuple[int, int]:
    """Visit up to `steps` nodes; return the outcome and their number. `PAUSED` can be resumed."""
    sections, count = len(node.floor), len(task.size)
    skyline = path.cells[:sections]
    offsets = path.cells[sections : sections + count]
    refuted = path.cells[sections + count :]
    counters = path.counters
    for step in range(steps):
        if counters[_TRAIL] + len(path.cells) > len(path.trail_cell):
            return GAVE_UP, step
        level, lowest_top = _rest_on_skyline(task, node, skyline, offsets, refuted)
        lower, upper = _find_stranded(task, node, offsets, refuted, level, lowest_top)
        if lower == upper:
            if level == _NOWHERE:
                return SOLVED, step
            lower, upper = _find_overflow(task, node, skyline)
        if lower == upper:
            piece = _choose(task, node, skyline, refuted, level)
            depth = counters[_DEPTH]
            path.piece[depth], path.mark[depth] = piece, counters[_TRAIL]
            path.blame_lower[depth] = path.blame_upper[depth] = 0
            counters[_DEPTH] += 1
            _place(task, path, sections, task.owner[piece], level)
        elif not _backtrack(task, path, sections, lower, upper):
            return EXHAUSTED, step
        else:
            counters[_PATIENCE] -= 1
            if counters[_PATIENCE] < 0:
                return GAVE_UP, step
    return PAUSED, steps


def _rest_on_skyline(
    task: Task, node: Node, skyline: Ints, offsets: Ints, refuted: Ints
) -> tuple[int, int]:
    """Fill `node.rest`; return the lowest offset and top among the buffers that may rest there."""
    rest = node.rest
    for buffer in range(len(rest)):
        rest[buffer] = task.earliest[buffer]
    for piece, buffer in enumerate(task.owner):
        if offsets[buffer] == _UNPLACED:
            heights = skyline[task.lower[piece] : task.upper[piece]]
            height = 0
            for section in range(len(heights)):
                height = max(height, heights[section])
            offset = max(rest[buffer], height - task.start[piece])
            if task.alignment[buffer] > 1:
                offset += -offset % task.alignment[buffer]
            rest[buffer] = offset
    level = lowest_top = _NOWHERE
    for piece, buffer in enumerate(task.owner):
        if offsets[buffer] == _UNPLACED and refuted[buffer] != rest[buffer]:
            level = min(level, rest[buffer])
            lowest_top = min(lowest_top, rest[buffer] + task.stop[piece])
    return level, lowest_top


def _find_stranded(
    task: Task, node: Node, offsets: Ints, refuted: Ints, level: int, lowest_top: int
) -> tuple[int, int]:
    """Fill `node.least`; return the sections of a buffer that has no offset left, if any."""
    for piece, buffer in enumerate(task.owner):
        node.least[piece] = -1
        if offsets[buffer] == _UNPLACED:
            offset = node.rest[buffer]
            if refuted[buffer] == offset:
                # With room under all the others, it could drop to where it was refuted.
                fits_below = offset + task.size[buffer] <= level
                offset = _NOWHERE if fits_below else max(offset + 1, lowest_top)
            if offset > task.latest[buffer]:
                return task.lower[piece], task.upper[piece]
            node.least[piece] = offset + task.start[piece]
    return 0, 0


def _find_overflow(task: Task, node: Node, skyline: Ints) -> tuple[int, int]:
    """Fill `node.demand` and `node.floor`; return the sections to blame if one overflows."""
    _, least, order, demand, floor, _ = node
    # Insertion sort, since little changes from one node to the next.
    for end in range(1, len(order)):
        piece, position = order[end], end
        while position and least[order[position - 1]] < least[piece]:
            order[position] = order[position - 1]
            position -= 1
        order[position] = piece
    for section in range(len(floor)):
        demand[section], floor[section] = 0, _NOWHERE
    for position, piece in enumerate(order):
        level, size = least[piece], task.padded[piece]
        if level < 0:
            break
        lower, upper = task.lower[piece], task.upper[piece]
        demands, floors = demand[lower:upper], floor[lower:upper]
        most = 0
        for section in range(len(demands)):
            demands[section] += size
            floors[section] = level
            most = max(most, demands[section])
        if level + most > task.room:
            while level + demand[lower] <= task.room:
                lower += 1
            return _blame(task, skyline, order[: position + 1], lower, level)
    return 0, 0


def _blame(task: Task, skyline: Ints, pieces: Ints, full: int, level: int) -> tuple[int, int]:
    """The sections from `full` to the nearest walls that hold its pieces at `level` or above."""
    blame_lower, blame_upper = full, full + 1
    for piece in pieces:
        lower, upper = task.lower[piece], task.upper[piece]
        if lower <= full < upper:
            for distance in range(max(upper - full, full - lower + 1)):
                if full - distance >= lower and skyline[full - distance] >= level:
                    lower, upper = full - distance, full
                    break
                if full + distance < upper and skyline[full + distance] >= level:
                    lower, upper = full, full + distance + 1
                    break
            blame_lower, blame_upper = min(blame_lower, lower), max(blame_upper, upper)
    return blame_lower, blame_upper


def _choose(task: Task, node: Node, skyline: Ints, refuted: Ints, level: int) -> int:
    """Of the pieces that can lie at `level`, the most promising one in the fullest section."""
    rest, least, _, demand, floor, choices = node
    for section in range(len(choices)):
        choices[section] = 0
    for piece, buffer in enumerate(task.owner):
        if rest[buffer] == level and least[piece] >= 0 and refuted[buffer] != level:
            for section in range(task.lower[piece], task.upper[piece]):
                choices[section] += 1
    fullest, urgency = 0, (0, 0)
    for section in range(len(choices)):
        if choices[section] and (demand[section], -choices[section]) > urgency:
            fullest, urgency = section, (demand[section], -choices[section])

    chosen, best_score = -1, 0.0
    for piece, buffer in enumerate(task.owner):
        lower, upper = task.lower[piece], task.upper[piece]
        ready = rest[buffer] == level and least[piece] >= 0 and refuted[buffer] != level
        if ready and lower <= fullest < upper:
            edges = 0
            for beside in (lower - 1, upper):
                if 0 <= beside < len(floor):
                    edges += floor[beside] != level
                    edges += skyline[beside] == level + task.stop[piece]
                else:
                    edges += 1
            score = task.priority[buffer] + task.snugness * edges
            if chosen < 0 or score > best_score:
                chosen, best_score = piece, score
    return chosen


def _place(task: Task, path: Path, sections: int, buffer: int, offset: int) -> None:
    _write(path, sections + buffer, offset)
    for piece, owner in enumerate(task.owner):
        if owner == buffer:
            for section in range(task.lower[piece], task.upper[piece]):
                _write(path, section, offset + task.stop[piece])
    # A relative that failed here would fail on top of this buffer too, since they could swap.
    refutations = sections + len(task.size)
    for other, family in enumerate(task.family):
        if family == task.family[buffer] and path.cells[refutations + other] == offset:
            _write(path, refutations + other, offset + task.size[buffer])


def _backtrack(task: Task, path: Path, sections: int, lower: int, upper: int) -> bool:
    """After a failure in `[lower, upper)`, take the nearest open branch, if there is one."""
    counters = path.counters
    while counters[_DEPTH]:
        depth = counters[_DEPTH] - 1
        piece = path.piece[depth]
        buffer = task.owner[piece]
        offset = path.cells[sections + buffer]
        while counters[_TRAIL] > path.mark[depth]:
            counters[_TRAIL] -= 1
            path.cells[path.trail_cell[counters[_TRAIL]]] = path.trail_value[counters[_TRAIL]]
        if not task.backjump or (task.lower[piece] < upper and lower < task.upper[piece]):
            if path.blame_lower[depth] == path.blame_upper[depth]:
                path.blame_lower[depth] = min(lower, task.lower[piece])
                path.blame_upper[depth] = max(upper, task.upper[piece])
                for twin, family in enumerate(task.family):
                    if family == task.family[buffer] and task.size[twin] == task.size[buffer]:
                        _write(path, sections + len(task.size) + twin, offset)
                return True
            lower, upper = min(lower, path.blame_lower[depth]), max(upper, path.blame_upper[depth])
        counters[_DEPTH] = depth
    path.blame_lower[0], path.blame_upper[0] = lower, upper
    return False


def _write(path: Path, cell: int, value: int) -> None:
    length = path.counters[_TRAIL]
    path.trail_cell[length], path.trail_value[length] = cell, path.cells[cell]
    path.counters[_TRAIL] = length + 1
    path.cells[cell] = value
