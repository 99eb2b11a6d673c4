"""Remembers runs whose reads all follow from small arrays. Equal ones lead to the same steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from devmem.lru import Lru
from devmem.runtime.arithmetic import Values, value_of
from devmem.runtime.flow import Register
from devmem.runtime.inputs import InputData
from devmem.runtime.trees import map_leaves, map_tensors

_MOST_PATHS = 16
_MOST_DECIDING_BYTES = 256
Collect = Callable[[Any, Values], Any]


def collector(results: Any) -> Collect:
    """A function that fills a tree of registers and numbers."""
    if (kind := type(results)) is Register:
        return lambda registers, _: registers[results.index]
    if kind in (tuple, list) and all(type(x) is Register for x in results):
        indices = [x.index for x in results]
        return lambda registers, _: kind(map(registers.__getitem__, indices))
    return lambda registers, values: map_leaves(
        lambda x: registers[x.index] if type(x) is Register else value_of(x, values), results
    )


def run_segment(instance: Any, registers: Any, operands: Sequence[int]) -> Any:
    data = [getattr(x := registers[k], "storage", x) for k in operands]
    pools = instance.pooled
    return pools.holding(instance.run, data) if pools else instance.run(data)


class _Step(NamedTuple):
    instance: Any
    operands: list[int]
    results: range


class Path:
    """Segments, one after the other. The inputs and then each result have a register."""

    def __init__(self, steps: list[_Step], results: Any, returned: set[int], usage: Any) -> None:
        self.usage, self._collect = usage, collector(results)
        self._steps: list[tuple[Any, list[int], slice, set[int]]] = []
        self._unfilled = [None] * sum(len(step.results) for step in steps)
        needed = {*returned}
        for instance, operands, made in reversed(steps):
            if not needed.isdisjoint(made):  # else it served a read, or a flow that was left
                dead = {*operands, *made} - needed
                self._steps.insert(0, (instance, operands, slice(made.start, made.stop), dead))
                needed.update(operands)

    def run(self, inputs: list[InputData]) -> Any:
        registers: list[Any] = [*inputs, *self._unfilled]
        for instance, operands, made, dead in self._steps:
            registers[made] = run_segment(instance, registers, operands)
            for k in dead:
                registers[k] = None
        return self._collect(registers, ())


class Recorder:
    """Follows one run's tensors by their ids, so that it keeps only its inputs alive.

    It must be stopped before the run makes or changes a tensor other than by a segment.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._numbers = {id(x): k for k, x in enumerate(inputs)}
        self._inputs = inputs
        self._sources = [{k} for k in range(len(inputs))]
        """For each register, the inputs that it is computed from."""
        self._steps: list[_Step] = []
        self.stopped = False
        self.deciding: set[int] = set()
        """The small inputs that reads have depended on."""

    def note_segment(self, instance: Any, operands: Iterable[Any], results: Sequence[Any]) -> None:
        if not self.stopped:
            used = [self._numbers[id(x)] for x in operands]
            made = range(len(self._sources), len(self._sources) + len(results))
            self._steps.append(_Step(instance, used, made))
            self._numbers.update(zip(map(id, results), made, strict=True))
            self._sources += [{k for number in used for k in self._sources[number]}] * len(made)

    def note_read(self, x: Any) -> None:
        if self.stopped:
            return
        sources = self._sources[self._numbers[id(x)]]
        self.stopped = any(self._inputs[k].nbytes > _MOST_DECIDING_BYTES for k in sources)
        if not self.stopped:
            self.deciding |= sources
            self.stopped = any(type(self._inputs[k]) is not ndarray for k in sources)

    def path(self, results: Any, usage: Any) -> Path | None:
        """The results must be distinct, and none an input."""
        returned: set[int] = set()

        def register(x: Any) -> Register:
            returned.add(number := self._numbers[id(x)])
            return Register(number)

        if self.stopped:
            return None
        return Path(self._steps, map_tensors(register, results), returned, usage)


class Paths:
    """By the contents of the inputs that reads have depended on."""

    def __init__(self, deciding: frozenset[int] = frozenset()) -> None:
        self.deciding = deciding
        self._known: Lru[Path | None] = Lru(_MOST_PATHS)

    def outcomes(self, inputs: list[InputData]) -> list[Path | None]:
        """The caller appends those of the first two runs, and records only the second."""
        key = [type(x := inputs[k]) is ndarray and x.tobytes() for k in self.deciding]
        return self._known.entry(*key)
