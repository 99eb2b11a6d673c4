"""Operators whose indices address several axes, or say where to write.

Updates for one place take effect in their order, so every device and run gives the same result.
"""

import operator as python
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import devmem_shaders as kl
from devmem.errors import ShapeError
from devmem.launch.assignment import assign, copy, sweep_of
from devmem.launch.expression import Expression, passing
from devmem.launch.layout import (
    broadcast,
    expanded,
    merged,
    permuted,
    picked,
    resized,
    stacked,
    view,
    without,
)
from devmem.launch.operator import operator
from devmem.launch.primitives import constant, empty, launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.checks import NUMBERS, TensorLike, axis_of, check_tensor, integer, one_of
from devmem.ops.general.bounds import upper_bound
from devmem.ops.general.elementwise import cast
from devmem.ops.general.indexing import binding_parts, index_check, index_tensor, take
from devmem.ops.general.sorting import as_matrix, sort_rows
from devmem.spec import Shape, dense_strides
from devmem_shaders.kernels import scatter as kernels
from devmem_shaders.kernels.scatter import Combine
from devmem_shaders.sizes import larger

_COMBINE: dict[str, tuple[Combine | None, Combine | None]] = {
    "none": (None, None),
    "add": (python.add, python.or_),
    "mul": (python.mul, python.and_),
    "max": (kl.maximum, python.or_),
    "min": (kl.minimum, python.and_),
}
"""For numbers, and for bool."""


def gather_nd(x: TensorLike, indices: Tensor | ArrayLike, batch_dims: int = 0) -> Tensor:
    """The slices of x at the tuples of indices that lie along the last axis of `indices`.

    The first `batch_dims` axes of both are the same, and the tuples address the axes after them.
    """
    check_tensor("gather_nd: x", x)
    found = index_tensor("gather_nd", indices)
    batch = integer("gather_nd: batch_dims", batch_dims, least=0)
    fits = batch < found.ndim and 1 <= found.shape[-1] <= x.ndim - batch
    if not fits or found.shape[:batch] != x.shape[:batch]:
        raise ShapeError(f"gather_nd: indices of shape {found.shape} do not fit {x.shape}.")
    return _gather_nd(x, found, batch)  # type: ignore[arg-type]


@operator
def _gather_nd(x: Tensor, indices: Tensor, batch: int) -> Tensor:
    depth = int(indices.shape[-1])
    if depth == 1 and not batch:
        return take(x, picked(indices, indices.ndim - 1, 0), 0, False, True)
    split = batch + depth
    steps = dense_strides(x.shape[:split])
    slopes = (*steps[:batch], *[0] * (indices.ndim - 1 - batch))
    rows = row_numbers("gather_nd", x, _tuples(indices), range(batch, split), steps, slopes)
    taken = take(as_matrix(x, split), view(rows, [rows.size], [1]), 0, False, False)
    shape = (*rows.shape, *x.shape[split:])
    return view(taken, shape, _split_strides(taken, rows.shape, x.shape[split:]))


def _split_strides(matrix: Tensor, *shapes: Shape) -> list[int]:
    """For a view in which each axis is split into the axes of a shape."""
    pairs = zip(matrix.strides, shapes, strict=True)
    return [stride * step for stride, shape in pairs for step in dense_strides(shape)]


def scatter_nd(
    x: TensorLike, indices: Tensor | ArrayLike, updates: TensorLike, reduction: str = "none"
) -> Tensor:
    """A copy of x, with updates for the slices that `gather_nd` would read.

    `reduction` is "none", which replaces, or "add", "mul", "max", "min" or "mean".
    """
    found = _checked("scatter_nd", x, indices, updates, reduction)
    if not found.ndim or found.shape[-1] > x.ndim:
        raise ShapeError(f"scatter_nd: indices of shape {found.shape} do not fit {x.shape}.")
    if updates.shape != (shape := (*found.shape[:-1], *x.shape[int(found.shape[-1]) :])):
        raise ShapeError(f"scatter_nd: updates must have the shape {shape}, not {updates.shape}.")
    return _scatter_nd(x, found, updates, reduction)  # type: ignore[arg-type]


@operator
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    depth = int(indices.shape[-1])
    steps, slopes = dense_strides(x.shape[:depth]), [0] * (indices.ndim - 1)
    rows = row_numbers("scatter_nd", x, _tuples(indices), range(depth), steps, slopes)
    return _scattered(x, depth, rows, updates, reduction)


def scatter_elements(
    x: TensorLike,
    indices: Tensor | ArrayLike,
    updates: TensorLike,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    """A copy of x, with updates for the elements that `gather_elements` would read.

    `reduction` is "none", which replaces, or "add", "mul", "max", "min" or "mean".
    """
    found = _checked("scatter_elements", x, indices, updates, reduction)
    axis = axis_of("scatter_elements", axis, x.ndim)
    extents = zip(without(found.shape, [axis]), without(x.shape, [axis]), strict=False)
    if found.ndim != x.ndim or any(wanted > extent for wanted, extent in extents):
        raise ShapeError(f"scatter_elements: indices of shape {found.shape} do not fit {x.shape}.")
    if updates.shape != found.shape:
        raise ShapeError(
            f"scatter_elements: updates must have the shape {found.shape}, not {updates.shape}."
        )
    return scatter_along("scatter_elements", x, found, updates, axis, reduction)  # type: ignore[arg-type]


@operator
def scatter_along(
    name: str,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int,
    reduction: str = "none",
    *,
    from_end: bool = True,
    distinct: bool = False,
) -> Tensor:
    """Like `scatter_elements`, but x and the updates may have more axes, which are taken whole.

    Negative indices count `from_end`, or else are faults. The caller may know that the indices
    of each line are `distinct`.
    """
    steps = dense_strides(x.shape[: indices.ndim])
    indices = expanded(broadcast(indices, updates.shape[: indices.ndim]), [0])
    rows = row_numbers(name, x, indices, [axis], steps, resized(steps, axis, 0), from_end)
    return _scattered(x, rows.ndim, rows, updates, reduction, distinct)


def _checked(name: str, x: TensorLike, indices: Any, updates: TensorLike, reduction: str) -> Any:
    check_tensor(f"{name}: x", x)
    check_tensor(f"{name}: the updates", updates, dtypes=[x.dtype])
    if one_of(f"{name}: reduction", reduction, (*_COMBINE, "mean")) == "mean":
        check_tensor(f"{name}: x, for a mean,", x, dtypes=NUMBERS)
    return index_tensor(name, indices)


def _tuples(indices: Tensor) -> Tensor:
    return permuted(indices, [indices.ndim - 1, *range(indices.ndim - 1)])


def row_numbers(
    name: str,
    x: Tensor,
    indices: Tensor,
    axes: Sequence[int],
    steps: Sequence[int],
    slopes: Sequence[int],
    from_end: bool = True,
) -> Tensor:
    """The int32 row of each tuple along the first axis of `indices`, which address x's `axes`.

    One step along an axis of x, or along one of the result, passes `steps` or `slopes` rows.
    """
    rows = empty(indices.shape[1:], "int32")
    out, first, ramp = merged([rows, picked(indices, 0, 0), view(rows, rows.shape, slopes)])
    views = [out, stacked(first, len(axes), indices.strides[0])]
    grid, sweep = sweep_of([out, first])
    numbers = [x.shape[k] for k in axes], [steps[k] for k in axes], ramp.strides
    wrap = passing(views, len(grid), 2 + sum(map(len, numbers)))
    tables = (tuple(map(kl.runtime if len(axes) + out.ndim < 6 else kl.shaped, x)) for x in numbers)
    check = index_check(name, x, axes, from_end=from_end)
    launch(kernels.number_rows, grid, *map(wrap, views), check, *tables, sweep)
    return rows


def _scattered(
    x: Tensor, split: int, rows: Tensor, updates: Tensor, reduction: str, distinct: bool = False
) -> Tensor:
    """A row is all that has one index of x's axes before `split`."""
    if reduction == "mean":
        means = _means(
            as_matrix(x, split), view(rows, [rows.size], [1]), as_matrix(updates, rows.ndim)
        )
        return view(_converted(means, x.dtype), x.shape, dense_strides(x.shape))
    sums_halves = x.dtype == np.float16 and reduction in ("add", "mul")
    out = _converted(x, "float32") if sums_halves else copy(x)
    matrix, updates = as_matrix(out, split), as_matrix(updates, rows.ndim)
    rows, combine = view(rows, [rows.size], [1]), _COMBINE[reduction][x.dtype.kind == "b"]
    if distinct or target().serial:
        share = 1 if distinct else rows.size
        spread = updates if distinct else view(updates, (1, updates.shape[1]), updates.strides)
        grid, sweep = sweep_of([spread])
        for first, part in binding_parts(matrix, 0):
            launch(kernels.scatter_rows, grid, part, updates, rows, combine, sweep, first, share)
    else:
        _scatter_sorted(matrix, rows, updates, combine)
    return _converted(out, x.dtype) if sums_halves else out


def _means(x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """Terms are divided before they are summed, so nothing overflows. Integers round down."""
    wide = "float32" if x.dtype.kind == "f" else f"{x.dtype.kind}8"
    x, updates, one = cast(x, wide), cast(updates, wide), constant(1, "int32")
    ones = broadcast(one, (x.shape[0], 1)), broadcast(one, (rows.size, 1))
    counts = cast(_scattered(ones[0], 1, rows, ones[1], "add"), wide)
    shares = take(counts, rows, 0, False, False)
    if x.dtype.kind == "f":
        return _scattered(x / counts, 1, rows, updates / shares, "add")
    rest = _scattered(x % counts, 1, rows, updates % shares, "add")
    return _scattered(x // counts, 1, rows, updates // shares, "add") + rest // counts


def _converted(x: Tensor, dtype: Any) -> Tensor:
    out = empty(x.shape, dtype)
    assign(out, Expression.of(x).cast(out.dtype))
    return out


def _scatter_sorted(out: Tensor, rows: Tensor, updates: Tensor, combine: Combine | None) -> None:
    """Sorting brings the updates for each row together, so that one position can take them all."""
    count, budget = rows.size, target().loop_budget
    ranked, numbers = empty((1, count), "int32"), empty((1, count), "int32")
    sort_rows(expanded(rows, [0]), ranked, numbers, count)
    order = kernels.Sorted(*(kl.general(view(x, [count], [1])) for x in (ranked, numbers)))
    (_, *across), sweep = sweep_of([updates], long_loops=True)
    steps = count if budget is None else budget - 8
    for skip in range(0, upper_bound(count), steps) if combine and budget else [0]:
        grid = larger(count - skip, 0), *across
        for first, part in binding_parts(out, 0):
            tensors = part, updates, order
            launch(kernels.scatter_runs, grid, *tensors, combine, sweep, first, skip, steps)
