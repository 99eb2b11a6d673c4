"""All of an executable's dispatches as arrays, so that new sizes take no Python for each step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from devmem.hal.connection import AnyDriver
from devmem.hal.driver import TableRow
from devmem.memory.faults import FLAG_BYTES
from devmem.memory.slot import Slot
from devmem.memory.spans import Block
from devmem.runtime.arithmetic import Computed, Values
from devmem.runtime.dispatches import binding_granule

if TYPE_CHECKING:
    from devmem.runtime.loaded import LoadedExecutable

Integers = NDArray[np.int64]


class Table:
    """A binding lies in a *memory*: what a run is given, a pool's region or weights' block."""

    def __init__(self, loaded: LoadedExecutable) -> None:
        homes, blocks = _homes(loaded)
        self._constant_blocks = [block.handle for block in blocks]
        self._granule = binding_granule(loaded.device.limits)
        self.rows: list[TableRow] = []
        self.handle: Any = None
        bindings: list[tuple[int, int, int, int, int, int]] = []
        words: list[int] = []
        groups: list[int] = []
        for step in loaded.executable.steps:
            for part in step.parts:
                start = len(words)
                words += step.arguments
                for x, (reach, _) in zip(step.operands, part.reach, strict=True):
                    bindings.append((*homes[x.slot], reach, x.first, x.itemsize, len(words)))
                    words.append(0)  # the operand's origin
                words += part.words
                groups.append(part.groups)
                memories = tuple(homes[slot][0] for slot in step.slots)
                kernel = loaded.kernels[step.kernel].handle
                self.rows.append(TableRow(kernel, memories, len(words) - start))
        memory, within, reach_start, first, itemsize, origin = zip(*bindings, strict=True)
        self._memory, self._itemsize, self._origin = map(np.array, (memory, itemsize, origin))
        numbers: list[Any] = [*within, *reach_start, *first, *groups, *words]
        self._plain = np.array([0 if type(n) is Computed else n for n in numbers], np.int64)
        computed = {k: n.index for k, n in enumerate(numbers) if type(n) is Computed}
        used, self._indices = np.unique(
            np.array([*computed.values()], np.intp), return_inverse=True
        )
        self._places, self._used = np.array([*computed], np.intp), used.tolist()

    @classmethod
    def of(cls, loaded: LoadedExecutable) -> Table | None:
        """None if the driver takes no tables. One with a watchdog needs paced submissions."""
        device, table = loaded.device, None
        if device.connection.driver.takes_tables and not device.limits.submission_seconds:
            table = cls(loaded)
            table.handle = device.connection.driver.prepare_table(table.rows)
        return table

    def numbers(self, values: Values) -> Integers:
        numbers = self._plain.copy()
        used = map(values.__getitem__, self._used)  # the others need not fit 64 bits
        numbers[self._places] = np.fromiter(used, np.int64, len(self._used))[self._indices]
        return numbers

    def launch(self, driver: AnyDriver, queue: int, numbers: Integers, at: Sequence[Any]) -> None:
        """`at` has the blocks and the offsets of the memories that move, in turns."""
        count, rows = len(self._memory), len(self.rows)
        within, reach, first = numbers[: 3 * count].reshape(3, count)
        groups, words = numbers[3 * count :][:rows], numbers[3 * count + rows :]
        base = np.array([*at[1::2], *[0] * len(self._constant_blocks)])[self._memory] + within
        offsets = (base + reach) & -self._granule
        words[self._origin] = (base + first - offsets) // self._itemsize
        blocks = [block.handle for block in at[::2]] + self._constant_blocks
        driver.launch_table(queue, self.handle, blocks, offsets, words, groups)


def _homes(loaded: LoadedExecutable) -> tuple[dict[Slot, tuple[int, int]], list[Block]]:
    """Each slot's memory and its offset in that, and the blocks of the constants."""
    homes = {slot: (memory, 0) for slot, memory in loaded.given.items()}
    for number, flag in enumerate(loaded.flags):
        homes[flag] = len(loaded.owned) - 1, number * FLAG_BYTES
    moving = len(loaded.given)
    if plan := loaded.executable.plan:
        homes |= {slot: (moving + region, offset) for slot, (region, offset) in plan.places.items()}
        moving += sum(map(len, plan.sizes))
    blocks: dict[Block, int] = {}
    for slot, constant in loaded.constants.items():
        block, offset = constant.place()
        homes[slot] = blocks.setdefault(block, moving + len(blocks)), offset
    return homes, [*blocks]
