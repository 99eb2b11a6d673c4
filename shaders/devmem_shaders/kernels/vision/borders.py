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
        found = kl.variable(index)
        with kl.when(outside(index, extent) & (self.mirror != 0)):
            found.set(last - abs(index % (2 * last) - last))
        return kl.clamp(found, 0, last)

    def filled(self, pixels: kl.Value, is_outside: kl.Value, weight: int = 1) -> kl.Value:
        """`pixels` as read through `locate`, or else the constant times `weight`."""
        if self.fill is None:
            return pixels
        return kl.select(is_outside, (self.fill * weight).cast(pixels.type.scalar), pixels)


def outside(index: kl.Value, extent: kl.Index) -> kl.Value:
    return (index < 0) | (index >= extent)
