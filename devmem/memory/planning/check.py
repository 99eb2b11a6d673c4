"""Checks offsets by a sweep through time. It shares no logic with the planner."""

from collections.abc import Sequence

from devmem.memory.planning.buffer import Buffer


def label(buffers: Sequence[Buffer], index: int) -> str:
    """A buffer's name, or else its position."""
    name = buffers[index].name
    return str(index if name is None else name)


def find_fault(buffers: Sequence[Buffer], offsets: Sequence[int | None]) -> str | None:
    """Why these offsets are not a valid plan, or None. Buffers without an offset are left out."""
    from sortedcontainers import SortedList  # an install for saved programs lacks it

    events = []
    for index, (buffer, offset) in enumerate(zip(buffers, offsets, strict=True)):
        if offset is None:
            continue
        if offset < 0 or offset % buffer.alignment or buffer.offset not in (None, offset):
            return f"buffer {label(buffers, index)!r} may not lie at offset {offset:,}"
        for lower, upper, start, stop in buffer.pieces():
            extent = (offset + start, offset + stop, index)
            events += [(lower, True, extent), (upper, False, extent)]
    alive = SortedList()
    for time, begins, extent in sorted(events):
        if not begins:
            alive.remove(extent)
            continue
        start, stop, index = extent
        position = alive.bisect(extent)
        for other_start, other_stop, other in alive.islice(max(position - 1, 0), position + 1):
            if start < other_stop and other_start < stop:
                return (
                    f"buffers {label(buffers, other)!r} and {label(buffers, index)!r} share "
                    f"byte {max(start, other_start):,} at time {time}"
                )
        alive.add(extent)
    return None
