"""For kernels whose tensors have some or all of their shapes built in."""

from typing import Any

import devmem_shaders as kl


def extents(buffer: kl.Buffer) -> tuple[int, ...]:
    """The shape of a `fixed` tensor."""
    shape: Any = buffer.shape
    return tuple(shape)


def is_one(extent: kl.Index) -> bool:
    """Whether it is built in as 1."""
    return isinstance(extent, int) and extent == 1


def divides(step: kl.Index, extent: kl.Index) -> bool:
    """Whether the extent is known to be a multiple of the step."""
    if not isinstance(step, int):
        return False
    return (extent if isinstance(extent, int) else extent.node.multiple) % step == 0


def remaining(extent: kl.Index, start: kl.Value, step: int) -> kl.Value | None:
    """The `count` of an access at `start`, unless tiles of `step` are known to fill the extent."""
    return None if divides(step, extent) else extent - start
