"""Sizes that depend on data."""

from devmem.memory.tensor import Tensor


def item(x: Tensor, *, most: int) -> int:
    """The one integer that x holds, which is from 0 to `most`."""
    return int(x.numpy().item())
