"""All of an executable's dispatches as arrays, so that new sizes take no Python for each step."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from devmem.hal.connection import AnyDriver
from devmem.hal.driver import TableRow
from devmem.memory.faults import FLAG_BYTES
from devmem.memory.slot import Slot
from devmem.memory.spans import Block
from devmem.runtime.arithmetic import Computed, Values, picker
from devmem.runtime.dispatches import binding_granule

if TYPE_CHECKING:
    from devmem.runtime.loaded import LoadedExecutable


class _Binding(NamedTuple):
    memory: int
    within: int
    """The offset of its slot in that memory."""
    reach: int
    first: int
    itemsize: int


class Table:
    """A binding lies in a *memory*: what a run is given, a pool's region or weights' block."""

    def __init__(self, loaded: LoadedExecutable) -> None:
        homes, blocks = _homes(loaded)
        self._constant_blocks = [block.handle for block in blocks]
        self._granule = binding_granule(loaded.device.limits)
        self.rows: list[TableRow] = []
        self.handle: Any = None
        # Layers repeat each other's figures, so a launch computes only the distinct ones.
        distinct: dict[_Binding, int] = {}
        bindings: list[int] = []
        words: list[Any] = []
        groups: list[int] = []
        for step in loaded.executable.steps:
            for part in step.parts:
                own = [
                    _Binding(*homes[x.slot], reach, x.first, x.itemsize)
                    for x, (reach, _) in zip(step.operands, part.reach, strict=True)
                ]
                bindings += [distinct.setdefault(x, len(distinct)) for x in own]
                words += (row := [*step.arguments, *own, *part.words])
                groups.append(part.groups)
                kernel = loaded.kernels[step.kernel].handle
                self.rows.append(TableRow(kernel, tuple(x.memory for x in own), len(row)))
        memory, *terms, itemsize = zip(*distinct, strict=True)
        found = dict.fromkeys(chain(*terms, words, groups))
        computed = [n for n in found if type(n) is Computed]
        plain = [n for n in found if not isinstance(n, Computed | _Binding)]
        places = {n: k for k, n in enumerate([*computed, *plain, *distinct])}
        self._numbers = np.array([0] * len(computed) + plain + [0] * len(distinct), np.int64)
        """A binding stands there for its operand's origin."""
        self._computed = self._numbers[: len(computed)]
        self._origins = self._numbers[-len(distinct) :]
        self._used = picker([n.index for n in computed])  # the others need not fit 64 bits
        self._terms = np.array([[places[n] for n in each] for each in terms])
        self._words, self._groups = (np.array([places[n] for n in x]) for x in (words, groups))
        self._bindings, self._memory, self._itemsize = map(np.array, (bindings, memory, itemsize))
        self._starts = np.zeros(len(loaded.given) + _pool_regions(loaded) + len(blocks), np.int64)

    @classmethod
    def of(cls, loaded: LoadedExecutable) -> Table | None:
        """None if the driver takes no tables. One with a watchdog needs paced submissions."""
        device, table = loaded.device, None
        if device.connection.driver.takes_tables and not device.limits.submission_seconds:
            table = cls(loaded)
            table.handle = device.connection.driver.prepare_table(table.rows)
        return table

    def launch(self, driver: AnyDriver, queue: int, values: Values, at: Sequence[Any]) -> None:
        """`at` has the blocks and the offsets of the memories that move, in turns.

        The caller holds the connection's lock.
        """
        numbers = self._numbers
        self._computed[:], self._starts[: len(at) // 2] = self._used(values), at[1::2]
        within, reach, first = numbers[self._terms]
        base = self._starts[self._memory] + within
        offsets = (base + reach) & -self._granule
        self._origins[:] = (base + first - offsets) // self._itemsize
        blocks = [block.handle for block in at[::2]] + self._constant_blocks
        words, groups = numbers[self._words], numbers[self._groups]
        driver.launch_table(queue, self.handle, blocks, offsets[self._bindings], words, groups)


def _pool_regions(loaded: LoadedExecutable) -> int:
    return sum(map(len, plan.sizes)) if (plan := loaded.executable.plan) else 0


def _homes(loaded: LoadedExecutable) -> tuple[dict[Slot, tuple[int, int]], list[Block]]:
    """Each slot's memory and its offset in that, and the blocks of the constants."""
    homes = {slot: (memory, 0) for slot, memory in loaded.given.items()}
    for number, flag in enumerate(loaded.flags):
        homes[flag] = len(loaded.owned) - 1, number * FLAG_BYTES
    moving = len(loaded.given)
    if plan := loaded.executable.plan:
        homes |= {slot: (moving + region, offset) for slot, (region, offset) in plan.places.items()}
    moving += _pool_regions(loaded)
    blocks: dict[Block, int] = {}
    for slot, constant in loaded.constants.items():
        block, offset = constant.place()
        homes[slot] = blocks.setdefault(block, moving + len(blocks)), offset
    return homes, [*blocks]
