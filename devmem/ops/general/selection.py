"""Operators whose result's size depends on the data. Only that size goes to the host."""

from typing import Any

import numpy as np

import devmem_shaders as kl
from devmem.launch.assignment import dense
from devmem.launch.layout import view
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, launch, target
from devmem.memory.context import active
from devmem.memory.tensor import Tensor
from devmem.ops.checks import TensorLike, axis_of, check_tensor, ranks_from
from devmem.ops.general.control import item
from devmem.ops.general.indexing import take
from devmem.ops.general.lines import scan_into
from devmem_shaders.kernels import selection as kernels
from devmem_shaders.sizes import at_most, capped, ceil_divide, round_up, same, smaller

_SHORTEST_SPAN = 256
_MOST_SPANS = 4096


def nonzero(x: Tensor) -> Tensor:
    """The int64 indices of the elements that are not 0, in row-major order: (x.ndim, count)."""
    check_tensor("nonzero: x", x, rank=ranks_from(1))
    return positions(x, "int64")


def compress(x: TensorLike, condition: TensorLike, axis: int | None = None) -> Tensor:
    """The slices along `axis`, or the elements of the flattened x, at which a condition holds.

    The condition is a vector of bool. If it is shorter than the axis, the rest is left out.
    """
    check_tensor("compress: x", x)
    check_tensor("compress: the condition", condition, rank=1, dtypes=["bool"])
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis_of("compress", axis, x.ndim))
    if isinstance(condition, np.ndarray):
        found: Any = np.flatnonzero(condition)
    else:
        found = positions(condition, "int32")[0]
    return take(x, found, axis, False, not at_most(condition.size, x.shape[axis]))  # type: ignore[arg-type]


def positions(x: Tensor, dtype: str) -> Tensor:
    """All that one mask selects has one count, which is read once."""
    context = active()
    return _list(x, *(context.once(_counted, x) if context else _counted(x)), dtype)


def _counted(x: Tensor) -> tuple[Tensor, int]:
    totals = _count(x)
    return totals, last_total(totals, x.size)


def last_total(totals: Tensor, most: int) -> int:
    return item(totals if same(totals.size, 1) else totals[totals.size - 1], most=most)


def _search(x: Tensor, spans: int) -> kernels.Search:
    lanes = target().lanes()
    span = round_up(ceil_divide(x.size, spans), lanes)
    return kernels.Search(kl.general(view(dense(x), [x.size], [1])), kl.runtime(span), lanes)


@operator
def _count(x: Tensor) -> Tensor:
    """The finds up to the end of each span. A serial target reads faster than it could share."""
    spans = 1 if target().serial else capped(ceil_divide(x.size, _SHORTEST_SPAN), _MOST_SPANS)
    counts = empty([max(spans, 1)], "int32")
    launch(kernels.count_found, counts.shape, kl.general(counts), _search(x, counts.size))
    return running_totals(counts)


def running_totals(counts: Tensor) -> Tensor:
    """Inside an operator: the running sums of a vector."""
    if same(counts.size, 1):
        return counts
    totals = empty(counts.shape, counts.dtype)
    scan_into(totals, counts, 0)
    return totals


@operator
def _list(x: Tensor, totals: Tensor, count: int, dtype: str) -> Tensor:
    spans, search = totals.size, _search(x, totals.size)
    out = empty((x.ndim, count), dtype)
    extents = tuple(map(kl.runtime, x.shape[1:]))
    grid = [spans * smaller(count, 1)]
    launch(kernels.list_found, grid, kl.general(out), kl.general(totals), search, extents)
    return out
