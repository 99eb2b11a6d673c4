"""Which element stands for an index that lies outside an axis."""

from typing import NamedTuple

import devmem_shaders as kl


def reflected(index: kl.Value, extent: kl.Index, *, repeats: bool) -> kl.Value:
    """Mirror about the edge elements. Without `repeats`, an index too far out gives below 0."""
    period, index = kl.convert(kl.maximum(2 * extent - 2, 1), kl.i32), abs(index)
    if repeats:
        index = (index.cast(kl.u32) % period.cast(kl.u32)).cast(kl.i32)
    return kl.minimum(index, period - index)


def outside(index: kl.Value, extent: kl.Index) -> kl.Value:
    return (index < 0) | (index >= extent)


class Padding(NamedTuple):
    """The border of one axis in `pad`."""

    before: kl.Index
    mode: str
    """"none" for an axis without padding."""
    repeats: bool
    """Whether it is so wide that it needs more than one copy of the axis."""

    def locate(self, at: kl.Value, extent: kl.Index) -> kl.Value:
        """The element to read for index `at` of the padded axis."""
        if self.mode == "none":
            return at
        at = at - self.before
        if self.mode == "reflect":
            at = reflected(at, extent, repeats=self.repeats)
        elif self.mode == "wrap" and self.repeats:
            at = at % extent
        elif self.mode == "wrap":
            at = kl.select(at < 0, at + extent, kl.select(at < extent, at, at - extent))
        return kl.clamp(at, 0, extent - 1)


class Border(NamedTuple):
    """The border of an image. It is given at run time."""

    mirror: kl.Value
    """1 to reflect about the edge pixel, 0 to repeat it. Both share one build."""
    fill: kl.Value | None
    """The value of every pixel outside, if the border is constant."""

    def locate(self, index: kl.Value, extent: kl.Index) -> kl.Value:
        """The row or column to read in place of `index`, which may lie anywhere."""
        if self.fill is None:
            mirrors = self.mirror != 0
            found = kl.variable(kl.select(mirrors, reflected(index, extent, repeats=False), index))
            with kl.when((found < 0) & mirrors):  # a small image, reflected many times
                found.set(reflected(index, extent, repeats=True))
            index = found
        return kl.clamp(index, 0, extent - 1)

    def filled(self, pixels: kl.Value, is_outside: kl.Value, weight: int = 1) -> kl.Value:
        """`pixels` as read through `locate`, or else the constant times `weight`."""
        if self.fill is None:
            return pixels
        return kl.select(is_outside, (self.fill * weight).cast(pixels.type.scalar), pixels)
