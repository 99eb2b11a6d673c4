"""The distinct elements or slices of a tensor, found by sorting."""

from math import prod
from typing import NamedTuple

from devmem.launch.layout import broadcast, without
from devmem.launch.operator import operator
from devmem.launch.primitives import constant, empty, launch
from devmem.memory.tensor import Tensor
from devmem.ops.checks import axis_of, check_tensor
from devmem.ops.general.control import item
from devmem.ops.general.elementwise import cast
from devmem.ops.general.indexing import pad, take
from devmem.ops.general.reductions import cumsum
from devmem.ops.general.scatter import scatter_along
from devmem.ops.general.selection import positions
from devmem.ops.general.sorting import argsort
from devmem.ops.general.views import transpose
from devmem_shaders.kernels import selection as kernels


class Unique(NamedTuple):
    values: Tensor
    indices: Tensor
    """Where each value first occurs."""
    inverse: Tensor
    """For each element or slice of the input, its index in `values`."""
    counts: Tensor


def unique(x: Tensor, axis: int | None = None, *, sorted: bool = True) -> Unique:
    """The distinct slices along `axis`, or elements of the flattened x. All NaN count as one.

    They are `sorted`, or else in the order in which they first occur. The other results are int64.
    """
    check_tensor("unique: x", x)
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis_of("unique", axis, x.ndim))
    keys = _keys(x, axis)
    if x.device.target.serial:  # where there are few values, most elements need no sorting
        firsts, numbers, total = _without_repeats(keys)
        indices, inverse = _distinct(_taken(keys, firsts[: item(total, most=keys.size)]))
        indices, inverse = cast(_taken(firsts, indices), "int64"), _taken(inverse, numbers)
    else:
        indices, inverse = _distinct(keys)
    counts = _occurrences(inverse, indices.size)
    if not sorted:
        shuffle = argsort(indices)
        indices, counts = _taken(indices, shuffle), _taken(counts, shuffle)
        inverse = _taken(argsort(shuffle), inverse)
    return Unique(take(x, indices, axis, False, False), indices, inverse, counts)


def _taken(x: Tensor, indices: Tensor) -> Tensor:
    return take(x, indices, 0, False, False)


def _distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Where each value of a vector first occurs, in the values' order, and each element's rank."""
    order, is_first, ranks = _groups(keys)
    return _taken(order, positions(is_first, "int32")[0]), ranks


def _groups(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The order of a vector, where in it a new value starts, and each element's rank."""
    order = argsort(keys)
    is_first = _changes(keys, order)
    ranks = cumsum(cast(is_first, "int64")) - 1
    return order, is_first, scatter_along("unique", ranks, order, ranks, 0, distinct=True)


def _keys(x: Tensor, axis: int) -> Tensor:
    """A vector that sorts as the slices do. Each round joins the ranks of two columns."""
    count, others = x.shape[axis], without((*range(x.ndim),), [axis])
    width = int(prod(x.shape[k] for k in others))
    keys = transpose(x, (axis, *others)).reshape(count, width)
    while width > 1:
        ranks = _groups(keys.reshape(keys.size))[2].reshape(count, width)
        ranks = pad(ranks, [(0, 0), (0, width % 2)])
        keys, width = ranks[:, ::2] << 32 | ranks[:, 1::2], (width + 1) // 2
    return (keys if width else pad(keys, [(0, 0), (0, 1)])).reshape(count)


@operator
def _changes(keys: Tensor, order: Tensor) -> Tensor:
    out = empty(keys.shape, "bool")
    launch(kernels.mark_changes, keys.shape, out, keys, order)
    return out


@operator
def _without_repeats(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    firsts, numbers = empty(keys.shape, "int32"), empty(keys.shape, "int32")
    total = empty([1], "int32")
    launch(kernels.drop_repeats, [1], firsts, numbers, total, keys)
    return firsts, numbers, total


@operator
def _occurrences(ranks: Tensor, count: int) -> Tensor:
    zeros, ones = (
        broadcast(constant(0, "int64"), (count,)),
        broadcast(constant(1, "int64"), ranks.shape),
    )
    return scatter_along("unique", zeros, ranks, ones, 0, "add")
