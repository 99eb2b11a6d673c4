"""The executables of one function, each for the shapes that meet its conditions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from math import inf
from typing import TYPE_CHECKING, Any, Protocol

from devmem.runtime.matching import Pattern, flattened
from devmem.spec import DenseForm, Signature

if TYPE_CHECKING:
    from devmem.memory.map import MemoryMap
    from devmem.runtime.executable import Executable
    from devmem.runtime.inputs import InputData
    from devmem.runtime.pools import Pools
    from devmem.runtime.report import MemoryReport

Bare = tuple[Sequence[DenseForm], Sequence[Any]]
"""The forms of tensors, and their memory."""


class Runnable(Protocol):
    """A variant for one set of shapes."""

    pooled: Pools | None
    """The pools that its caller must hold, if it needs any."""

    def run(self, inputs: list[InputData], pools: Any = ()) -> Any: ...

    @property
    def executables(self) -> Sequence[Executable]: ...

    @property
    def memory(self) -> MemoryReport: ...

    def memory_map(self, title: str) -> MemoryMap: ...


class Variant(Protocol):
    pattern: Pattern

    @property
    def executables(self) -> Sequence[Executable]: ...

    def instance(self, symbols: Sequence[int]) -> Runnable | None: ...

    def refusal(self, symbols: Sequence[int]) -> str: ...


def call(runnable: Runnable, inputs: list[InputData]) -> Any:
    pools = runnable.pooled
    return pools.holding(runnable.run, inputs) if pools else runnable.run(inputs)


class Variants:
    """The oldest that serves a shape gets it, so that a shape's results do not change with time."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._clock = count()
        self._last_used: dict[Variant, int] = {}
        self._kept: set[Variant] = set()

    def __iter__(self) -> Iterator[Variant]:
        return iter([*self._last_used])

    def __len__(self) -> int:
        return len(self._last_used)

    def add(self, variant: Variant, *, kept: bool = False) -> None:
        """Of those that are not `kept`, the one that was used longest ago may go."""
        if kept:
            self._kept.add(variant)
        self._last_used[variant] = next(self._clock)
        others = {x: time for x, time in [*self._last_used.items()] if x not in self._kept}
        if len(others) > self._most:
            self._last_used.pop(min(others, key=others.__getitem__), None)

    def find(self, signatures: Sequence[Signature], room: float = inf) -> Runnable | None:
        """`room` is the most that its pools may take."""
        given = flattened(signatures)
        for variant in self:
            symbols = variant.pattern.symbols(given)
            found = None if symbols is None else variant.instance(symbols)
            if found and (room == inf or not found.pooled or found.pooled.pool_bytes <= room):
                self._last_used[variant] = next(self._clock)
                return found
        return None

    def refusal(self, signatures: Sequence[Signature]) -> str:
        """Why `find` gives nothing."""
        given = flattened(signatures)
        for variant in reversed([*self]):
            if (symbols := variant.pattern.symbols(given)) is not None:
                return f"its nearest executable requires that {variant.refusal(symbols)}"
        return "it has no executable with these extents"
