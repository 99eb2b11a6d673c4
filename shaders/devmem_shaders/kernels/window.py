"""The geometry of a sliding window."""

from typing import NamedTuple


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
