"""The layout for a reshape that shuffles an image's pixels or channels, as `DepthToSpace` does."""

from devmem.launch.layout import CHANNELS_LAST
from devmem.memory.tensor import Tensor
from devmem.spec import Shape
from devmem_shaders.sizes import example

_MOST_COLOURS = 4
"""An image of colours is usually a result, which lies in planes."""


def channels_last_order(x: Tensor, shape: Shape) -> list[int] | None:
    """An order for a copy of x that keeps a channels-last image so, and thus its rows in bands.

    `shape` is NCHW, and merges axes of x. None: the channels do not change fastest in x.
    """
    if len(shape) != 4 or example(shape[1]) <= _MOST_COLOURS:
        return None
    extents, groups = [*map(example, x.shape)], list[list[int]]()
    axes = iter([axis for axis, extent in enumerate(extents) if extent != 1])
    for wanted in map(example, shape):
        groups.append([])
        while wanted > 1:
            if (axis := next(axes, None)) is None or not extents[axis] or wanted % extents[axis]:
                return None
            groups[-1].append(axis)
            wanted //= extents[axis]
    if not all(groups[1:]):
        return None
    longest = (max(group, key=extents.__getitem__) for group in groups[1:])
    channel, *pixel = (abs(example(x.strides[axis])) for axis in longest)
    if not 0 < channel < min(pixel):
        return None
    order = [axis for k in CHANNELS_LAST for axis in groups[k]]
    return [axis for axis in range(x.ndim) if axis not in order] + order
