"""The lifetime managers: each turns one group's lifetimes into places in a pool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from devmem.memory.planning import Buffer


@dataclass(frozen=True)
class Layout:
    sizes: tuple[int, ...]
    """The bytes that the group needs of each of the pool's regions."""
    alignments: tuple[int, ...]
    places: tuple[tuple[int, int], ...]
    """For each buffer: which region, and the offset in it."""
    buffers: tuple[Buffer, ...] = ()


LifetimeManager = Callable[[Sequence["Buffer"], int], Layout]
"""Takes the buffers, and the size of the largest region that the device can allocate."""


def place_at_offsets(buffers: Sequence[Buffer], largest: int) -> Layout:
    """One region. What does not fit in it is planned again, for a further one."""
    from devmem.memory.planning import plan

    sizes: list[int] = []
    places: dict[int, tuple[int, int]] = {}
    while waiting := [k for k in range(len(buffers)) if k not in places]:
        offsets = plan([buffers[k] for k in waiting], time_limit=0).offsets
        ends = {k: offset + buffers[k].size for k, offset in zip(waiting, offsets, strict=True)}
        fitting = {k: end for k, end in ends.items() if end <= largest}
        places |= {k: (len(sizes), end - buffers[k].size) for k, end in fitting.items()}
        sizes.append(max(fitting.values()))
    alignment = max((buffer.alignment for buffer in buffers), default=1)
    ordered = tuple(places[k] for k in range(len(buffers)))
    return Layout(tuple(sizes), (alignment,) * len(sizes), ordered)


def place_in_blobs(buffers: Sequence[Buffer], largest: int) -> Layout:
    """A region for each set of buffers that take turns."""
    blobs = blobs_of(buffers)
    blob_of = {k: number for number, blob in enumerate(blobs) for k in blob}
    sizes = tuple(max(buffers[k].size for k in blob) for blob in blobs)
    alignments = tuple(max(buffers[k].alignment for k in blob) for blob in blobs)
    return Layout(sizes, alignments, tuple((blob_of[k], 0) for k in range(len(buffers))))


def blobs_of(buffers: Sequence[Buffer]) -> list[list[int]]:
    """The numbers of the buffers that share each blob, largest blob first.

    Two assignments compete: by size, which is usually smaller, and in order of time, which never
    has more blobs than there are buffers alive at once.
    """
    by_size = _share(buffers, sorted(range(len(buffers)), key=lambda k: -buffers[k].size))
    by_time = take_turns(buffers)

    def size(blob: list[int]) -> int:
        return max(buffers[k].size for k in blob)

    blobs = min(by_size, by_time, key=lambda blobs: sum(map(size, blobs)))
    return sorted(blobs, key=size, reverse=True)


def _share(buffers: Sequence[Buffer], order: list[int]) -> list[list[int]]:
    blobs: list[list[int]] = []
    busy: list[int] = []  # for each blob, a bit for each step in which it is taken
    for k in order:
        steps = (1 << buffers[k].upper) - (1 << buffers[k].lower)
        number = next((n for n, taken in enumerate(busy) if not taken & steps), len(blobs))
        if number == len(blobs):
            blobs.append([])
            busy.append(0)
        blobs[number].append(k)
        busy[number] |= steps
    return blobs


def take_turns(buffers: Sequence[Buffer]) -> list[list[int]]:
    """An opening lifetime takes the blob that was freed last."""
    ends = [(buffer.upper, False, k) for k, buffer in enumerate(buffers)]
    starts = [(buffer.lower, True, k) for k, buffer in enumerate(buffers)]
    blob_of: dict[int, list[int]] = {}
    free: list[list[int]] = []
    for _, opens, k in sorted(ends + starts):
        if opens:
            blob_of[k] = free.pop() if free else []
            blob_of[k].append(k)
        else:
            free.append(blob_of[k])
    return free


LIFETIME_MANAGERS: dict[str, LifetimeManager] = {"offset": place_at_offsets, "blob": place_in_blobs}
