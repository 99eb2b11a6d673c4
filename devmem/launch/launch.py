"""A launch: a kernel on a box of its grid, with operands in slots that have no memory yet."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress
from math import ceil, prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from devmem.errors import InvalidState, KernelError
from devmem.launch.library import Build, specialise
from devmem.launch.size_map import at_examples, range_of, sizes_in
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.spec import Shape, strided_span
from devmem_shaders import Kernel
from devmem_shaders.analysis import Box, Effort, Work
from devmem_shaders.cached import cached_property
from devmem_shaders.kernel import Fixed
from devmem_shaders.kernels.formula import Output
from devmem_shaders.sizes import larger, varies

if TYPE_CHECKING:
    from devmem.memory.device import Device

HALO = "halo of "
"""How the label of a copy between bands begins."""


def slot_of(tensor: Tensor) -> Slot:
    if not isinstance(tensor.storage, Slot):
        raise InvalidState(f"{tensor} must be passed to the operator as an argument.")
    return tensor.storage


@dataclass(eq=False)
class Launch:
    device: Device
    kernel: Kernel
    build: Build
    box: Box
    words: list[int]
    operands: list[Tensor]
    """The tensors that the kernel uses, in the order of its bindings."""
    overwrites: list[tuple[int, int]]
    """Pairs of operands: a result, and one that is read only where that result is stored."""
    operator: str

    @classmethod
    def of(
        cls,
        device: Device,
        kernel: Kernel,
        grid: Shape,
        arguments: Sequence[Any],
        group: int | None,
        operator: str,
    ) -> Launch:
        call = kernel.bind(arguments)
        try:
            build = specialise(device, kernel, call, len(grid), group)
        except KernelError:
            if not any(map(varies, call.words)):
                raise
            # Sizes have taken the words that fusion counted on for an epilogue's numbers.
            call = kernel.bind(arguments, saves_words=True)
            build = specialise(device, kernel, call, len(grid), group)
        operands: list[Any] = [call.operands[k] for k in build.module.grid.operands]
        numbers = {id(tensor): k for k, tensor in enumerate(operands)}
        overwrites = []
        for output in (argument for argument in arguments if isinstance(argument, Output)):
            tensors = (
                x.operand if isinstance(x, Fixed) else x for x in (output.buffer, *output.operands)
            )
            result, *others = (numbers.get(id(tensor)) for tensor in tensors)
            overwrites += [(result, k) for k in others if result is not None and k is not None]
        box = [range_of(0, extent) for extent in grid]
        return cls(device, kernel, build, box, call.words, operands, overwrites, operator)

    @cached_property
    def slots(self) -> list[Slot]:
        return [slot_of(tensor) for tensor in self.operands]

    @cached_property
    def written(self) -> list[Slot]:
        """Without flags, which launches may set in any order."""
        return [x for x in compress(self.slots, self.build.module.writes) if x.role != "flag"]

    @cached_property
    def varies(self) -> bool:
        """Whether it has symbolic sizes. What estimates or cuts a launch needs plain ones."""
        return bool(sizes_in((self.box, self.words, self.operands)))

    @cached_property
    def example(self) -> Launch:
        """For estimates: with plain sizes, and a box that is not empty."""
        return with_a_position(at_examples(self))

    @cached_property
    def effort(self) -> Effort:
        return self.build.module.analysis.effort(self.box, self.words)

    @cached_property
    def work(self) -> Work:
        """Of one position."""
        return self.build.module.analysis.work(self.box, self.words)

    @property
    def positions(self) -> int:
        return prod(map(len, self.box))

    def nanoseconds(self, positions: int, position_seconds: float) -> int:
        """Too few positions to fill the device take as long as enough would."""
        if not position_seconds:
            return 0
        target, members = self.device.target, self.build.module.traced.group_size or 1
        filled = larger(positions, ceil(target.units * target.lockstep / members))
        picoseconds = filled * ceil(position_seconds * 1e12)
        return picoseconds // 1000 + ceil(target.launch_microseconds * 1000)

    def moved(self, places: Mapping[Slot, tuple[Slot, int]], box: Box | None = None) -> Launch:
        """The launch on other slots, each of which holds the old one's bytes from an offset on."""
        operands = []
        for x in self.operands:
            slot, start = places.get(slot_of(x), (slot_of(x), 0))
            offset = x.offset - start // x.dtype.itemsize
            operands.append(Tensor(x.device, x.shape, x.dtype, slot, x.strides, offset))
        launch = replace(self, operands=operands, box=box or self.box)
        for name in vars(self).keys() & {"effort", "example"}:  # they serve any part of the box
            setattr(launch, name, getattr(self, name))
        return launch

    def extents(self) -> list[range]:
        """For each operand, the bytes of its slot that it spans."""
        extents = []
        for tensor, slot in zip(self.operands, self.slots, strict=True):
            span = strided_span(tensor.shape, tensor.strides)
            start = (tensor.offset + span.start) * tensor.dtype.itemsize
            stop = (tensor.offset + span.stop) * tensor.dtype.itemsize
            extents.append(
                range(max(start, 0), min(stop, slot.nbytes)) if tensor.size else range(0)
            )
        return extents

    def reach(self, boxes: Sequence[Box]) -> NDArray[np.int64]:
        """The bytes of its slot that each operand may touch: [operand, start or stop, box]."""
        module = self.build.module
        footprints = module.analysis.footprints(boxes, self.words)
        reach = np.empty((len(self.operands), 2, len(boxes)), np.int64)
        for k, (tensor, extent) in enumerate(zip(self.operands, self.extents(), strict=True)):
            (first, last), size = footprints[module.buffers[k]], tensor.dtype.itemsize
            final = max(extent.stop - size, extent.start)
            reach[k, 0] = np.clip((first + tensor.offset) * size, extent.start, final)
            reach[k, 1] = np.clip((last + tensor.offset) * size, reach[k, 0], final) + size
            reach[k, 1, first > last] = extent.start  # an empty range, in nobody's way
        return reach


def with_a_position(launch: Launch) -> Launch:
    return replace(launch, box=[axis or range(1) for axis in launch.box])


def with_slots_moved(
    launches: Sequence[Launch], places: Mapping[Slot, tuple[Slot, int]]
) -> list[Launch]:
    """The launches, with those that use any of these slots `moved`."""
    return [x.moved(places) if places.keys() & x.slots else x for x in launches]


def lifetimes(launches: Sequence[Launch]) -> dict[Slot, range]:
    """The launches during which each temporary is alive."""
    spans: dict[Slot, range] = {}
    for step, launch in enumerate(launches):
        for slot in launch.slots:
            if slot.role == "temporary":
                spans[slot] = range(spans[slot].start if slot in spans else step, step + 1)
    return spans


def live_bytes(spans: Iterable[tuple[int, int, int]], steps: int) -> list[int]:
    """The bytes that are alive at each step, given each buffer's (start, stop, bytes)."""
    changes = [0] * (steps + 1)
    for start, stop, nbytes in spans:
        changes[start] += nbytes
        changes[stop] -= nbytes
    return list(accumulate(changes[:-1]))


def temporary_bytes(launches: Sequence[Launch]) -> list[int]:
    """The bytes of temporaries that are alive during each launch."""
    spans = ((x.start, x.stop, slot.nbytes) for slot, x in lifetimes(launches).items())
    return live_bytes(spans, len(launches))
