"""Two ways to run a random kernel: by tracing it, and on NumPy arrays of all its invocations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import devmem_shaders as kl
from devmem_conformance.cases._common import Array
from devmem_shaders.types import ELEMENT_TYPES

ROW = 21
"""The elements that an invocation owns. It is odd, so neighbours share words."""
GROUP = 8
Machine: TypeAlias = "Traced | Arrays"
_Body: TypeAlias = Callable[[Machine], Any]


class Traced:
    library: Any = kl
    select: Any = staticmethod(kl.select)

    def __init__(self, row: kl.Value, rows: kl.Buffer, starts: Sequence[kl.Value]) -> None:
        self.counters = [row]
        """The invocation's number, then the counters of the loops around."""
        self._rows = rows
        self._variables = [kl.variable(start) for start in starts]

    def constant(self, number: int, form: tuple[str, int]) -> Any:
        return kl.constant(number, ELEMENT_TYPES[np.dtype(form[0])].with_lanes(form[1]))

    @staticmethod
    def cast(value: Any, dtype: str) -> Any:
        return value.cast(ELEMENT_TYPES[np.dtype(dtype)])

    def pick(self, value: Any, lanes: list[int]) -> Any:
        return value[lanes]

    def get(self, number: int) -> Any:
        return self._variables[number]

    def set(self, number: int, value: Any) -> None:
        self._variables[number].set(value)

    def load(self, place: Any, lanes: int, count: Any) -> Any:
        return self._rows.load((self.counters[0], place), lanes, count=count)

    def store(self, place: Any, value: Any, count: Any) -> None:
        self._rows.store((self.counters[0], place), value, count=count)

    def from_neighbour(self, value: Any) -> Any:
        shared = kl.group_array(value.type.scalar, GROUP, value.lanes)
        shared[kl.member(), 0] = value
        kl.barrier()
        taken = shared.load(((kl.member() + 1) % GROUP, 0), value.lanes)
        kl.barrier()
        return taken

    def when(self, condition: Any, body: _Body) -> None:
        with kl.when(condition):
            body(self)

    def loop(self, start: Any, stop: Any, step: int, body: _Body, leave: _Body | None) -> None:
        for counter in kl.loop(start, stop, step):
            self.counters.append(counter)
            body(self)
            if leave:
                kl.break_if(leave(self))
            self.counters.pop()


class Arrays:
    """A value is an array of invocations by lanes. A mask says which invocations take part."""

    library: Any = np
    select: Any = staticmethod(np.where)

    def __init__(self, rows: Array, starts: Sequence[Array]) -> None:
        self.rows = rows.copy()
        self.counters = [np.arange(len(rows), dtype=np.int32)[:, None]]
        self._variables = list(starts)
        self._active = np.ones((len(rows), 1), bool)

    def constant(self, number: int, form: tuple[str, int]) -> Any:
        return np.full((len(self.rows), form[1]), number, form[0])

    @staticmethod
    def cast(value: Any, dtype: str) -> Any:
        return value.astype(dtype)

    def pick(self, value: Any, lanes: list[int]) -> Any:
        return value[:, lanes]

    def get(self, number: int) -> Any:
        return self._variables[number]

    def set(self, number: int, value: Any) -> None:
        self._variables[number] = np.where(self._active, value, self._variables[number])

    def load(self, place: Any, lanes: int, count: Any) -> Any:
        wanted = np.arange(lanes) < (lanes if count is None else count)
        return np.take_along_axis(self.rows, place + np.arange(lanes), 1) * wanted

    def store(self, place: Any, value: Any, count: Any) -> None:
        lanes = value.shape[1]
        wanted = self._active & (np.arange(lanes) < (lanes if count is None else count))
        merged = np.where(wanted, value, self.load(place, lanes, None))
        np.put_along_axis(self.rows, place + np.arange(lanes), merged, 1)

    def from_neighbour(self, value: Any) -> Any:
        return np.roll(value.reshape(-1, GROUP, value.shape[1]), -1, 1).reshape(value.shape)

    def when(self, condition: Any, body: _Body) -> None:
        outer = self._active
        self._active = outer & condition
        body(self)
        self._active = outer

    def loop(self, start: Any, stop: Any, step: int, body: _Body, leave: _Body | None) -> None:
        outer = self._active
        self.counters.append(start)
        while (running := self._active & (self.counters[-1] < stop)).any():
            self._active = running
            body(self)
            if leave:
                self._active = running & ~leave(self)
            self.counters[-1] = self.counters[-1] + step
        self.counters.pop()
        self._active = outer
