"""Lets operators write their results straight into the tensor that joins them.

A dry run of a graph notes which results end up as parts of others. The real run then hands those
operators strided views of the whole, and the copies fall away.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

from devmem.launch.launch import slot_of
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem_shaders.sizes import same


class _Part(NamedTuple):
    seen_as: Tensor
    whole: Slot
    axis: int
    start: int


class Placements:
    def __init__(self) -> None:
        self._results: dict[Slot, tuple[Hashable, Tensor]] = {}
        self._parts: dict[Slot, _Part] = {}
        self.wanted = False
        """Whether anything is joined at all."""

    def note_result(self, key: Hashable, result: Tensor) -> None:
        self._results[slot_of(result)] = key, result

    def note_part(self, part: Tensor, whole: Tensor, axis: int, start: int) -> None:
        slot, self.wanted = slot_of(part), True
        if slot in self._results and slot_of(whole) in self._results and not same(part.size, 0):
            self._parts.setdefault(slot, _Part(part, slot_of(whole), axis, start))

    def resolve(self, affords: Callable[[int, str], bool]) -> dict[Hashable, Tensor]:
        """For each result's key, the tensor to write.

        A whole is alive from its first part on. Under a limit that part is copied in later, which
        also lets a chain of bands end with it. Under the tightest limits, all parts are.
        """
        wholes = {part.whole for part in self._parts.values()}
        views: dict[Slot, Tensor] = {}
        first_parts: dict[Slot, Slot] = {}
        for slot, (_, result) in reversed(self._results.items()):  # wholes before their parts
            part = self._parts.get(slot)
            axes = _axes_in(part.seen_as, result) if part and slot.varies else None
            if part and axes is not None and part.whole in views:
                whole = views[part.whole]
                strides = tuple(0 if axis is None else whole.strides[axis] for axis in axes)
                offset = whole.offset + part.start * whole.strides[part.axis]
                views[slot] = _like(result, slot_of(whole), strides, offset)
                first_parts[slot_of(whole)] = slot
            elif slot in wholes and affords(slot.nbytes // 16, slot.name):
                views[slot] = _like(result, replace(slot, varies=False), result.strides, 0)
        for storage, slot in first_parts.items():
            if not affords(2 * storage.nbytes, storage.name):
                del views[slot]
        return {self._results[slot][0]: view for slot, view in views.items()}


def _like(tensor: Tensor, slot: Slot, strides: tuple[int, ...], offset: int) -> Tensor:
    return Tensor(tensor.device, tensor.shape, tensor.dtype, slot, strides, offset)


def _axes_in(view: Tensor, result: Tensor) -> list[int | None] | None:
    """Where each of the result's axes is in the view, if the view only permutes them."""
    own, seen = ([*zip(x.shape, x.strides, strict=True)] for x in (result, view))
    if view.dtype != result.dtype or not same(view.offset, 0):
        return None
    free = [k for k, (extent, _) in enumerate(seen) if not same(extent, 1)]
    axes: list[int | None] = []
    for axis in own:
        axes.append(next((k for k in free if same(seen[k], axis)), None))
        if axes[-1] is None and not same(axis[0], 1):
            return None
        free = [k for k in free if k != axes[-1]]
    return None if free else axes
