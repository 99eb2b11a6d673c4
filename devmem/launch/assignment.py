"""Inside an operator: fills any strided view from a tensor or a formula."""

from collections.abc import Sequence

import numpy as np

from devmem.launch.expression import Expression, passing
from devmem.launch.launch import slot_of
from devmem.launch.layout import (
    bindable_lanes,
    memory_order,
    merged,
    permuted,
    swapped,
    vector_lanes,
    view,
)
from devmem.launch.primitives import empty, launch, target
from devmem.memory.tensor import Tensor
from devmem.spec import Shape, dense_strides
from devmem_shaders.kernels.elementwise import Sweep, elementwise, elementwise_in_tiles
from devmem_shaders.sizes import at_most, capped, ceil_divide, example, is_multiple, same, varies

_SERIAL_SPAN = 4096

_INTERLEAVED = 4
"""Vectors at once in long rows, so that a core overlaps their chains of dependent operations."""

_EMULATED_SPAN = 64


def assign(out: Tensor, source: Tensor | Expression) -> None:
    """Inside an operator: fill any strided view."""
    expression = Expression.of(source) if isinstance(source, Tensor) else source
    views = in_memory_order(expression.views(out))
    crossing = [k for x in views[1:] if not _is_plain(x) for k in _dense_axes(x)]
    tiles_fit = crossing and min(bindable_lanes(views, k, 2) for k in (crossing[0], -1)) > 1
    if tiles_fit and not target().emulated:
        _assign_in_tiles(views, expression, crossing[0])
        return
    grid, sweep = sweep_of(views)
    plain = all(x.dtype == np.float32 and _is_plain(x) for x in views)
    if plain and capped(views[0].shape[-1], sweep.span) >= _SERIAL_SPAN:
        sweep = sweep._replace(lanes=_INTERLEAVED * sweep.lanes) if _is_long(views[0]) else sweep
    wrap = passing(views, len(grid), 1 + expression.numbers)
    launch(elementwise, grid, expression.output(views, wrap), sweep)


def _is_long(x: Tensor) -> bool:
    """Shorter rows would be mostly a tail of very wide vectors."""
    return example(x.shape[-1]) >= _SERIAL_SPAN


def _is_plain(x: Tensor) -> bool:
    """Whether a vector along its last axis is one load."""
    return same(x.strides[-1], 1) or same(x.strides[-1], 0)


def _dense_axes(x: Tensor) -> list[int]:
    return [axis for axis, stride in enumerate(x.strides) if same(stride, 1)]


def in_memory_order(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Merge the axes of tensors of one shape, and order them as in the first one's memory."""
    order = memory_order(tensors[0])
    return merged([permuted(tensor, order) for tensor in tensors])


def sweep_of(views: Sequence[Tensor], *, long_loops: bool = False) -> tuple[Shape, Sweep]:
    """Return a grid over the first view, with a vector width that suits all the views.

    `long_loops` says that each vector runs a loop, so an invocation takes only a few vectors.
    """
    *outer, width = views[0].shape
    lanes = vector_lanes(width, bindable_lanes(views, -1, _most_lanes(views)))
    machine = target()
    most = _SERIAL_SPAN if machine.serial else _EMULATED_SPAN if machine.emulated else lanes
    loops = not at_most(width, lanes) and (machine.serial or not long_loops)
    span = bindable_lanes(views, -1, most) if loops else lanes
    whole_rows = outer and at_most(1, width) and at_most(width, span)
    grid = outer if whole_rows else [*outer, ceil_divide(width, span)]
    return tuple(grid), Sweep(lanes, span)


def _most_lanes(views: Sequence[Tensor]) -> int:
    return target().lanes(max(4, *(tensor.dtype.itemsize for tensor in views)))


def _assign_in_tiles(views: Sequence[Tensor], expression: Expression, axis: int) -> None:
    """For an operand that is contiguous along `axis`, while the result is along its last axis."""
    last = views[0].ndim - 1
    outer = [k for k in range(last) if k != axis]
    out, *sources = views = [permuted(x, [*outer, axis, last]) for x in views]
    *others, height, width = out.shape
    lanes = vector_lanes(width, bindable_lanes(views, -1, _most_lanes(views)))
    # Each row repeats the formula's code. Eight rows of f32 fill a sector of a GPU's cache.
    most = 4 if expression.terms > 8 else max(_most_lanes(views), 8)
    rows = vector_lanes(height, bindable_lanes(views, -2, most))
    crossing = {id(x): x for x in sources if same(x.strides[-2], 1) and not _is_plain(x)}
    few_rows = not varies(height) and height <= min(rows, 4)
    pixels = few_rows and all(same(x.strides[-1], height) for x in crossing.values())
    rows = height if pixels else rows
    grid = (*others, ceil_divide(height, rows), ceil_divide(width, lanes))
    wrap = passing(views, len(grid), 2 + expression.numbers)
    transposed = tuple(wrap(swapped(x)) for x in crossing.values())
    output = expression.output(views, lambda x: None if id(x) in crossing else wrap(x))
    launch(
        elementwise_in_tiles,
        grid,
        output,
        transposed,
        rows,
        lanes,
        not (is_multiple(height, rows) and is_multiple(width, lanes)),
        pixels,
    )


def copy(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """Inside an operator: a copy with its axes in this order in memory."""
    out = empty(x.shape, x.dtype, order)
    assign(out, x)
    return out


def is_dense(x: Tensor, order: Sequence[int] | None = None) -> bool:
    return same(view(x, x.shape, x.strides).strides, dense_strides(x.shape, order))


def dense(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """Inside an operator: the tensor itself if it has this layout, else a copy that has."""
    return x if is_dense(x, order) else copy(x, order)


def as_output(result: Tensor) -> Tensor:
    """A tensor that a schedule can give its caller: dense, and the whole of a slot of its own."""
    slot = slot_of(result)
    whole = same(result.nbytes, slot.nbytes) and is_dense(result)
    if slot.role != "temporary" or not whole:
        result = copy(result)
        slot = slot_of(result)
    slot.role, slot.varies = "output", True
    return result
