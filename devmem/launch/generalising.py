"""Chooses which extents of a call's inputs become symbols."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from devmem.errors import DriverError
from devmem.runtime.arithmetic import Computed
from devmem.runtime.inputs import Signatures
from devmem_shaders.symbolic import size_of
from devmem_shaders.symbols import Symbols

Axis = tuple[int, int]
"""The number of an input, and one of its axes."""
Bounds = Mapping[Axis, tuple[int, float]]
"""The lowest and the highest extent of each axis that may vary."""
UNBOUNDED = 0, inf
UNRELATED_TO_SIZES = OSError, MemoryError, DriverError
"""Any other exception in a trace may come from code that takes only plain ints."""


class Generalised(NamedTuple):
    symbols: Symbols
    signatures: Signatures
    """With a `Size` for each symbol."""
    template: Signatures
    """The same, as an executable has them."""


def generalised(
    signatures: Signatures,
    bounds: Bounds,
    symbols: Symbols,
    names: Sequence[str] = (),
    *,
    any_size: bool = False,
) -> Generalised:
    """Extents of 0 and 1 stay plain, since one row deserves other kernels than many do.

    A range from 0 is a count, such as a cache's length, and one executable may serve all of it.
    With `any_size` no extent stays plain, and the last signature holds integers of either sign.
    """
    shapes: list[list[Any]] = [[*shape] for shape, _, _ in signatures]
    template: list[list[Any]] = [[*shape] for shape in shapes]
    for (number, axis), (low, high) in sorted(bounds.items()):
        if axis >= len(shapes[number]) or (shapes[number][axis] < 2 and not any_size):
            continue
        template[number][axis] = Computed(len(symbols.given))
        name = f"{names[number] if names else f'input {number}'}.shape[{axis}]"
        lowest = -inf if any_size and number == len(shapes) - 1 else 0
        size = size_of(symbols, symbols.symbol(name, shapes[number][axis], lowest))
        shapes[number][axis] = size
        if not any_size:
            is_count = low == 0 and high < inf
            _ = size >= (0 if is_count else max(low, 2))  # which records it
            _ = high == inf or size <= high
    return Generalised(
        symbols, _with_shapes(signatures, shapes), _with_shapes(signatures, template)
    )


def all_symbolic(signatures: Signatures, symbols: Symbols) -> Signatures:
    """A symbol for every extent, in order, to learn how a function relates them."""
    shapes = [[size_of(symbols, symbols.symbol("", n)) for n in x[0]] for x in signatures]
    return _with_shapes(signatures, shapes)


def with_extents(signatures: Signatures, extents: Mapping[Axis, int]) -> Signatures:
    shapes = [
        [extents.get((number, axis), n) for axis, n in enumerate(x[0])]
        for number, x in enumerate(signatures)
    ]
    return _with_shapes(signatures, shapes)


def extents_of(signatures: Signatures) -> dict[Axis, Any]:
    return {(k, axis): n for k, x in enumerate(signatures) for axis, n in enumerate(x[0])}


def _with_shapes(signatures: Signatures, shapes: list[list[int]]) -> Signatures:
    pairs = zip(shapes, signatures, strict=True)
    return tuple((tuple(shape), dtype, aligned) for shape, (_, dtype, aligned) in pairs)


class History:
    """The axes whose extents have differed between calls."""

    def __init__(self, varied: Bounds | None = None) -> None:
        self._first: Signatures | None = None
        self._varied = dict(varied or {})

    @property
    def is_empty(self) -> bool:
        return self._first is None

    def note(self, signatures: Signatures) -> None:
        """A call with these has succeeded."""
        self._varied = self.varying(signatures)
        self._first = self._first or signatures

    def varying(self, signatures: Signatures) -> dict[Axis, tuple[int, float]]:
        varied = dict(self._varied)
        for number, (old, new) in enumerate(zip(self._first or (), signatures, strict=False)):
            pairs = enumerate(zip(old[0], new[0], strict=False))
            varied |= {(number, axis): UNBOUNDED for axis, (a, b) in pairs if a != b}
        return varied
