"""The geometry of a sliding window."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

import devmem_shaders as kl
from devmem_shaders.sizes import at_most

T = TypeVar("T")
Extent = TypeVar("Extent", int, "kl.Value", "kl.Index")


class Slide(NamedTuple):
    """How a window moves along one axis."""

    size: int = 1
    stride: int = 1
    before: int = 0
    """Padding. Where it is negative, that much of the input is left out."""
    after: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def outputs(self, extent: Extent) -> Extent:
        return (extent + self.before + self.after - self.span) // self.stride + 1

    @property
    def is_padded(self) -> bool:
        """Whether it may be, if the padding varies."""
        return any(isinstance(n, kl.Value) or not at_most(n, 0) for n in (self.before, self.after))

    def taps_inside(self, output: kl.Index, extent: kl.Index) -> tuple[kl.Index, kl.Index]:
        """In a kernel: the range of taps that an output reads from the input, not its padding."""
        start = output * self.stride - self.before
        first, last = (kl.ceil_divide(end - start, self.dilation) for end in (0, extent))
        return kl.maximum(first, 0), kl.minimum(last, self.size)


class Window(NamedTuple):
    y: Slide = Slide()
    x: Slide = Slide()

    @property
    def taps(self) -> int:
        return self.y.size * self.x.size

    @property
    def is_padded(self) -> bool:
        return self.y.is_padded or self.x.is_padded

    def shaped(self) -> Window:
        """As a kernel's argument, which takes the padding at run time if it varies."""
        return Window(*(Slide(*map(kl.shaped, slide)) for slide in self))

    def unpadded(self) -> Window:
        return Window(*(slide._replace(before=0, after=0) for slide in self))


def runs(items: Sequence[T]) -> Iterator[tuple[range, T]]:
    """Each run of equal items, with its indices."""
    start = 0
    for item, run in groupby(items):
        stop = start + len(list(run))
        yield range(start, stop), item
        start = stop
