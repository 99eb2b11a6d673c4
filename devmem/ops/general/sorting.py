"""Sorting, and the largest or smallest few. Equal elements keep their order, and NaN is largest."""

from math import prod
from typing import Any

import devmem_shaders as kl
from devmem.errors import ShapeError
from devmem.launch.assignment import copy
from devmem.launch.layout import permuted, reshaped, view, without
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, launch, target
from devmem.launch.reads import across
from devmem.memory.tensor import Tensor
from devmem.ops.checks import axis_of, check_tensor, integer
from devmem.ops.general.bounds import upper_bound, workers_for
from devmem.spec import dense_strides
from devmem_shaders.kernels import sorting as kernels
from devmem_shaders.sizes import at_most, ceil_divide, larger, round_up, same, smaller, varies

_FEWEST_COLLECTED = 16
"""Records that a serial target collects before it sorts them."""


def sort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The elements of each line along `axis`, in order. The sort is stable, and NaN is largest."""
    check_tensor("sort: x", x)
    return first_sorted(x, None, axis_of("sort", axis, x.ndim), bool(descending), "values")[0]


def argsort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The int64 indices along `axis` of the elements that `sort` gives."""
    check_tensor("argsort: x", x)
    return first_sorted(x, None, axis_of("argsort", axis, x.ndim), bool(descending), "indices")[0]


def top_k(x: Tensor, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along `axis`, in order, and their int64 indices."""
    check_tensor("top_k: x", x)
    axis = axis_of("top_k", axis, x.ndim)
    k = k if varies(k) else integer("top_k: k", k, least=0)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"top_k: axis {axis} of the shape {x.shape} has no {k} elements.")
    values, indices = first_sorted(x, k, axis, bool(largest), "both")
    return values, indices


@operator(reads=lambda use: across(use, "a sort", (use.arguments["axis"],)))
def first_sorted(x: Tensor, k: int | None, axis: int, descending: bool, gives: str) -> list[Tensor]:
    """`gives` is "values", "indices" or "both". Without `k`, whole lines are sorted."""
    k = x.shape[axis] if k is None else k
    order = [*without((*range(x.ndim),), [axis]), axis]
    outer = without(x.shape, [axis])
    rows = as_matrix(permuted(x, order), x.ndim - 1)
    values = None if gives == "indices" else empty((prod(outer), k), x.dtype)
    indices = None if gives == "values" else empty((prod(outer), k), "int64")
    sort_rows(rows, values, indices, k, descending=descending)
    shape, back = (*outer, k), [*map(order.index, range(x.ndim))]
    results = (each for each in (values, indices) if each is not None)
    return [permuted(view(each, shape, dense_strides(shape)), back) for each in results]


def as_matrix(x: Tensor, split: int) -> Tensor:
    """Inside an operator: a row for each index of the axes before `split`. It may be a copy."""
    shape = prod(x.shape[:split]), prod(x.shape[split:])
    found = x if x.ndim == 2 and split == 1 else reshaped(x, shape)
    return view(copy(x), shape, dense_strides(shape)) if found is None else found


def any_size(x: Tensor | None) -> Any:
    """For a kernel that is slow to build: as little of the tensor's layout as possible."""
    return kl.general(x) if x is not None and same(x.strides[-1], 1) else x


def sort_rows(
    x: Tensor, values: Tensor | None, indices: Tensor | None, k: int, *, descending: bool = False
) -> None:
    """Inside an operator: fill the results with the first `k` of each sorted row of a matrix."""
    words = 1 + (x.dtype.itemsize == 8)
    job = kernels.Elements(any_size(x), any_size(values), any_size(indices), descending, words)
    sort_records(job, x.shape[0], x.shape[1], k)


def sort_records(job: kernels.Job, lines: int, room: int, keep: int) -> None:
    """Inside an operator: hand a job the first `keep` of each line's at most `room` records.

    A serial target needs one launch. Others sort short spans, and merge them in pairs.
    """
    machine, (workers, share) = target(), workers_for(lines)
    if machine.serial:
        lanes = machine.lanes() // 2 if at_most(2 * room, machine.lanes()) else machine.lanes()
        span, longest, levels = room, room, 30
        capacity = round_up(smaller(room, larger(2 * keep, _FEWEST_COLLECTED)), lanes)
    else:
        lanes, span, longest = 1, 512 if machine.emulated else 32, upper_bound(room)
        levels, capacity = span.bit_length() - 1, smaller(room, span)

    def runs_of(span: int) -> Any:
        if machine.serial or span >= longest:
            return None
        width = smaller(ceil_divide(room, span) * smaller(span, keep), room)
        return kl.general(empty((lines, job.words, width), "int64"))

    parts, runs = 1 if machine.serial else ceil_divide(room, span), runs_of(span)
    scratch = empty((2 * parts * workers, job.words, capacity + 2 * lanes), "int64")
    sizes = map(kl.runtime, (lines, share, room, span, smaller(span, keep)))
    grid = parts * smaller(keep, 1), workers
    spans = kernels.Spans(*sizes, levels, lanes)  # type: ignore[call-arg]
    launch(kernels.sort_spans, grid, job, runs, kl.general(scratch), spans)
    step = 64 if machine.emulated else 8
    while runs is not None:
        merged = runs_of(2 * span)
        boxes = lines, ceil_divide(room, 2 * span), ceil_divide(smaller(2 * span, keep), step)
        launch(kernels.merge_runs, boxes, job, merged, runs, room, span, keep, step)
        runs, span = merged, 2 * span
