"""What lies outside an image."""

from typing import NamedTuple

import devmem_shaders as kl


class Border(NamedTuple):
    mirror: kl.Value
    """1 to reflect about the edge pixel, 0 to repeat it. Both share one build."""
    fill: kl.Value | None
    """The value of every pixel outside, if the border is constant."""

    def locate(self, index: kl.Value, extent: kl.Index) -> kl.Value:
        """The row or column to read in place of `index`, which may lie anywhere."""
        last = extent - 1
        if self.fill is not None:
            return kl.clamp(index, 0, last)
        found = kl.variable(kl.select(self.mirror != 0, last - abs(last - abs(index)), index))
        with kl.when((found < 0) & (self.mirror != 0)):  # a small image, reflected many times
            period = kl.convert(2 * last, kl.i32).cast(kl.u32)
            found.set(last - abs((abs(index).cast(kl.u32) % period).cast(kl.i32) - last))
        return kl.clamp(found, 0, last)

    def filled(self, pixels: kl.Value, is_outside: kl.Value, weight: int = 1) -> kl.Value:
        """`pixels` as read through `locate`, or else the constant times `weight`."""
        if self.fill is None:
            return pixels
        return kl.select(is_outside, (self.fill * weight).cast(pixels.type.scalar), pixels)


def outside(index: kl.Value, extent: kl.Index) -> kl.Value:
    return (index < 0) | (index >= extent)
