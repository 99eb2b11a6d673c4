"""The geometry of a sliding window."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Slide(NamedTuple):
    """How a window moves along one axis."""

    size: int = 1
    stride: int = 1
    before: int = 0
    """Padding."""
    after: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def outputs(self, extent: int) -> int:
        return (extent + self.before + self.after - self.span) // self.stride + 1


class Window(NamedTuple):
    y: Slide = Slide()
    x: Slide = Slide()

    @property
    def taps(self) -> int:
        return self.y.size * self.x.size

    def unpadded(self) -> "Window":
        return Window(*(slide._replace(before=0, after=0) for slide in self))


def runs(items: Sequence[T]) -> Iterator[tuple[range, T]]:
    """Each run of equal items, with its indices."""
    start = 0
    for item, run in groupby(items):
        stop = start + len(list(run))
        yield range(start, stop), item
        start = stop
