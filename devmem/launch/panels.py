"""Cuts a launch into panels: boxes of its grid that each need only a piece of a large constant."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from devmem.launch.launch import Launch, slot_of
from devmem.launch.schedule import Schedule
from devmem.launch.size_map import sizes_in
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.runtime.executable import Piece
from devmem_shaders.analysis import Box
from devmem_shaders.sizes import ceil_divide, example, round_up, same, varies

_SHARES = 4, 16, 64
_SMALL_PIECE = 1 << 20
_LARGE_CONSTANT = 2 * _SMALL_PIECE
_MOST_PANELS = 1 << 16
_BYTES_PER_PANEL = 1 << 20
"""One more panel takes about as long as moving this much."""
_ANY_WORD = -(1 << 31), (1 << 31) - 1


class Cut(NamedTuple):
    box: Box
    pieces: tuple[Piece, ...]


class _Axis(NamedTuple):
    """An axis of the grid, in so many pieces."""

    number: int
    pieces: int


def cuts_of(launch: Launch, share: int = _SHARES[-1]) -> list[Cut]:
    """Each needs about 1/`share` of each large constant. Empty if no cut would need less."""
    large = _large_constants(launch)
    if not large:
        return []
    reach = _Reach(launch, large)
    outer, inner = _cheapest(launch, reach, share)
    rows = _boxes(launch.box, outer)
    boxes = [box for row in rows for box in _boxes(row, inner)]
    ends = reach(boxes)
    # What a whole row of panels shares is moved only once.
    of_rows = reach(rows).repeat(len(boxes) // len(rows), axis=2)
    shared = _is_shared(_sizes(ends).max(1), _sizes(of_rows).max(1))
    ends[shared] = of_rows[shared]
    if 2 * _sizes(ends).sum(0).max() > sum(slot.nbytes for slot in large):
        return []
    pieces = ((*map(Piece, large, *each),) for each in ends.transpose(2, 1, 0).tolist())
    return [*map(Cut, boxes, pieces)]


def packing_cuts(schedule: Schedule, total: int) -> dict[Launch, list[Cut]]:
    """Cut each launch of the preparation as coarsely as a `total_limit` allows."""
    inputs = sum(example(slot.nbytes) for slot in schedule.inputs)
    room = (total - inputs) // 2  # the rest is for the driver, and the pool of other shapes
    cuts: dict[Launch, list[Cut]] = {}
    for launch in schedule.preparation:
        cuts[launch], needed = [], sum(slot.nbytes for slot in set(launch.slots))
        for share in _SHARES:
            if needed > room and (found := cuts_of(launch, share)):
                cuts[launch] = found
                needed = max(sum(x.stop - x.start for x in cut.pieces) for cut in found)
    return cuts


def streamed_extent(table: Tensor, axis: int) -> int:
    """How many indices make one panel of a table in which a launch may look anywhere."""
    nbytes, step = slot_of(table).nbytes, abs(table.strides[axis]) * table.dtype.itemsize
    piece = nbytes if nbytes <= _LARGE_CONSTANT else max(nbytes // _SHARES[-1], _SMALL_PIECE)
    return max(piece // step, 1) if step else table.shape[axis]


def _large_constants(launch: Launch) -> list[Slot]:
    pairs = [*zip(launch.slots, launch.operands, strict=True)]
    large = {x: None for x, _ in pairs if x.role == "constant" and x.nbytes > _LARGE_CONSTANT}
    varying = {slot for slot, tensor in pairs if slot in large and _elements_vary(tensor)}
    return [slot for slot in large if slot not in varying]


def _elements_vary(x: Tensor) -> bool:
    """An axis that only repeats them may have any extent."""
    axes = zip(x.shape, x.strides, strict=True)
    return bool(sizes_in([x.offset, *(axis for axis in axes if not same(axis[1], 0))]))


class _Reach:
    """The bytes of each slot that boxes may touch at any size: [slot, start or stop, box]."""

    def __init__(self, launch: Launch, slots: list[Slot]) -> None:
        self.slots = slots
        self._own = [[other is slot for other in launch.slots] for slot in slots]
        words: list[Any] = [_ANY_WORD if varies(word) else word for word in launch.words]
        self._launch = replace(launch.example, words=words) if launch.varies else launch

    def __call__(self, boxes: Sequence[Box]) -> NDArray[np.int64]:
        anywhere = range(_ANY_WORD[1])
        plain = [[axis if type(axis) is range else anywhere for axis in box] for box in boxes]
        reach = self._launch.reach(plain)
        granule, ends = self._launch.device.allocator.granule, []
        for slot, own in zip(self.slots, self._own, strict=True):
            start = reach[own, 0].min(axis=0) // granule * granule
            stop = round_up(reach[own, 1].max(axis=0), granule)
            ends.append((start, np.minimum(stop, slot.nbytes)))
        return np.array(ends)


def _cheapest(launch: Launch, reach: _Reach, share: int) -> tuple[_Axis, _Axis]:
    """Packing transposes, so it needs two axes: one for the source, and one for the result."""
    options = [
        _Axis(number, min(1 << k, len(axis)))
        for number, axis in enumerate(launch.box)
        for k in range(1, (len(axis) - 1).bit_length() + 1 if type(axis) is range else 0)
    ]
    whole = _Axis(0, 1)
    pairs = [(whole, whole), *product(options, [whole])]
    if len(reach.slots) > 1:
        pairs += [(a, b) for a, b in permutations(options, 2) if a.number != b.number]
    pairs = [(a, b) for a, b in pairs if a.pieces * b.pieces <= _MOST_PANELS]
    rows = [_boxes(launch.box, outer, only_middle=True)[0] for outer, _ in pairs]
    boxes = [_boxes(x, b, only_middle=True)[0] for x, (_, b) in zip(rows, pairs, strict=True)]
    of_rows, of_boxes = np.split(_sizes(reach(rows + boxes)), 2, axis=1)
    outers, inners = np.array([(a.pieces, b.pieces) for a, b in pairs]).T
    shared = _is_shared(of_boxes, of_rows)
    of_row = np.where(shared, of_rows, inners * of_boxes).sum(0) + inners * _BYTES_PER_PANEL
    wanted = sum(max(slot.nbytes // share, _SMALL_PIECE) for slot in reach.slots)
    sizes = np.where(shared, of_rows, of_boxes).sum(0)
    # Of those that are small enough, or else of the nearly smallest.
    allowed = sizes <= max(wanted, sizes.min()) * 5 // 4
    return pairs[int(np.where(allowed, outers * of_row, np.inf).argmin())]


def _sizes(ends: NDArray[np.int64]) -> Any:
    return ends[:, 1] - ends[:, 0]


def _is_shared(of_box: Any, of_row: Any) -> Any:
    return 8 * of_box >= 7 * of_row


def _boxes(box: Box, axis: _Axis, *, only_middle: bool = False) -> list[Box]:
    if axis.pieces == 1:
        return [box]
    extent = box[axis.number]
    size = ceil_divide(len(extent), axis.pieces)
    starts = [(len(extent) - size) // 2] if only_middle else range(0, len(extent), size)
    return [[*box[: axis.number], extent[at : at + size], *box[axis.number + 1 :]] for at in starts]
