"""For kernels whose tensors have their shapes built in."""

from typing import Any

import devmem_shaders as kl


def extents(buffer: kl.Buffer) -> tuple[int, ...]:
    """The shape of a `fixed` tensor."""
    shape: Any = buffer.shape
    return tuple(shape)


def remaining(extent: int, start: kl.Value, step: int) -> kl.Value | None:
    """The `count` of an access at `start`, if tiles of `step` do not divide the extent."""
    return extent - start if extent % step else None
