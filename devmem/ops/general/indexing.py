"""Operators that copy elements to new places: joining, repeating, padding and gathering."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import devmem_shaders as kl
from devmem.errors import InvalidArgument, OutOfRange, ShapeError
from devmem.launch.assignment import assign, in_memory_order, sweep_of
from devmem.launch.expression import Expression, passing
from devmem.launch.layout import (
    Indices,
    bindable_extent,
    broadcast,
    expanded,
    layout_of,
    memory_order,
    narrowed,
    permuted,
    picked,
    resized,
    stacked,
    view,
    without,
)
from devmem.launch.operator import operator
from devmem.launch.panels import streamed_extent
from devmem.launch.primitives import (
    empty,
    fault_flag,
    is_constant,
    launch,
    new_result,
    note_part,
    streams,
)
from devmem.launch.reads import Reads, Use, not_local, unknown
from devmem.launch.traits import FEWEST_FEATURES, Arguments, Halving, Makes, is_ordinary, making
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    INTEGERS,
    TensorLike,
    axis_of,
    check_tensor,
    count_of,
    integer,
    integers,
    one_of,
    with_host_options,
)
from devmem.spec import host_array
from devmem_shaders.kernels import indexing as kernels
from devmem_shaders.kernels.borders import Padding
from devmem_shaders.kernels.flags import IndexCheck
from devmem_shaders.sizes import at_most, example, larger, same, varies

PAD_MODES = ("constant", "reflect", "edge", "wrap")


def _joining(arguments: Arguments) -> Halving:
    return Halving(Makes.COPIES, arguments["tensors"])


def _reads_of_concat(use: Use) -> Reads:
    if use.arguments["axis"] % use.result.ndim == use.axis:
        raise unknown("joins tensors along a tiled axis, as a roll does (`ops.pad` can shift)")
    return Reads(use.axis)


@operator(reads=_reads_of_concat, halving=_joining)
def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    _check_alike("concat", tensors)
    first = tensors[0]
    axis = axis_of("concat", axis, first.ndim)
    if any(
        x.ndim != first.ndim or without(x.shape, [axis]) != without(first.shape, [axis])
        for x in tensors
    ):
        shapes = ", ".join(str(x.shape) for x in tensors)
        raise ShapeError(f"concat: the shapes {shapes} differ outside axis {axis}.")
    shape = resized(first.shape, axis, sum(x.shape[axis] for x in tensors))
    out = new_result(shape, first.dtype, next(filter(None, map(layout_of, tensors)), None))
    start = 0
    for x in tensors:
        note_part(x, out, axis, start)
        place = narrowed(out, axis, Indices(start, x.shape[axis]))
        is_there = same((place.offset, *place.strides), (x.offset, *x.strides))
        if place.storage is not x.storage or not is_there:
            assign(place, x)
        start += x.shape[axis]
    return out


def _reads_of_stack(use: Use) -> Reads:
    return Reads(use.axis + (use.arguments["axis"] % use.result.ndim <= use.axis))


@operator(reads=_reads_of_stack, halving=_joining)
def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    _check_alike("stack", tensors)
    axis = axis_of("stack", axis, tensors[0].ndim + 1)
    if any(x.shape != tensors[0].shape for x in tensors):
        shapes = sorted({x.shape for x in tensors})
        raise ShapeError(f"stack needs tensors of one shape, not {shapes}.")
    return concat([expanded(x, [axis]) for x in tensors], axis)


def _check_alike(name: str, tensors: Sequence[Tensor]) -> None:
    if not isinstance(tensors, list | tuple) or not tensors:
        raise InvalidArgument(f"{name} needs a list of at least one tensor.")
    for k, x in enumerate(tensors):
        check_tensor(f"{name}: tensor {k}", x, dtypes=[tensors[0].dtype] if k else ())


def _reads_of_tile(use: Use) -> Reads:
    axis = use.axis + use.result.ndim - use.operand.ndim
    if use.operand.shape[use.axis] != use.result.shape[axis]:
        raise not_local("repeats the image along a tiled axis")
    return Reads(axis)


@with_host_options
@operator(reads=_reads_of_tile, halving=making(Makes.COPIES))
def tile(x: Tensor, repeats: int | Sequence[int]) -> Tensor:
    """Repeat the whole tensor `repeats` times along each of its last axes."""
    check_tensor("tile: x", x)
    counts = extents_of("tile: repeats", repeats)
    x = expanded(x, range(len(counts) - x.ndim))
    counts = (1,) * (x.ndim - len(counts)) + counts
    out = empty([count * n for count, n in zip(counts, x.shape, strict=True)], x.dtype)
    shape: list[int] = []
    strides: list[int] = []
    for count, extent, stride in zip(counts, x.shape, out.strides, strict=True):
        shape += count, extent
        strides += extent * stride, stride
    assign(view(out, shape, strides), expanded(x, range(0, 2 * x.ndim, 2)))
    return out


def extents_of(what: str, value: Any) -> tuple[int, ...]:
    """One or more integers that are not negative. Those that vary are left to do so."""
    if not any(map(varies, given := tuple(value) if np.iterable(value) else (value,))):
        return integers(what, value, count_of(value), least=0)
    return tuple(n if varies(n) and n >= 0 else integer(what, n, least=0) for n in given)


def _padding(arguments: Arguments) -> Halving | None:
    return Halving(Makes.COPIES, [arguments["x"]]) if is_ordinary(arguments["value"]) else None


def _reads_of_pad(use: Use) -> Reads:
    before, after = pad_widths(use.arguments["pad_width"], use.operand.ndim)[use.axis]
    if use.arguments["mode"] == "wrap" and max(before, after) > 0:
        raise not_local("pads one edge with the opposite one")
    return Reads(use.axis, -before, -before)


@with_host_options
@operator(reads=_reads_of_pad, halving=_padding)
def pad(x: Tensor, pad_width: Any, mode: str = "constant", value: float = 0) -> Tensor:
    """Extend each axis. `pad_width` is (before, after) for each axis or for all, or one number.

    A negative width crops. "reflect" mirrors without repeating the edge.
    """
    check_tensor("pad: x", x)
    one_of("pad: mode", mode, PAD_MODES)
    filler = Expression.number("pad", value, x.dtype)
    widths = pad_widths(pad_width, x.ndim)
    for axis, (before, after) in enumerate(widths):
        start = larger(-before, 0)
        if (kept := x.shape[axis] - start - larger(-after, 0)) < 0:
            raise ShapeError(f"pad: cannot crop {(before, after)} from {x.shape[axis]} elements.")
        x = narrowed(x, axis, Indices(start, kept))
        widths[axis] = larger(before, 0), larger(after, 0)
    out = empty(
        [n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)], x.dtype, layout_of(x)
    )
    padded = [axis for axis, pair in enumerate(widths) if not same(pair, (0, 0))]
    if mode != "constant" and any(x.shape[k] == 0 and out.size for k in padded):
        raise ShapeError(f"pad: the mode {mode!r} cannot extend the empty shape {x.shape}.")
    if not padded or same(x.size, 0):
        assign(out, filler if padded else x)
        return out
    order = [k for k in memory_order(out) if k in padded or not same(out.shape[k], 1)]
    paddings = tuple(
        Padding(
            kl.shaped(widths[k][0]),
            mode if k in padded else "none",
            not at_most(larger(*widths[k]) + 1, x.shape[k]) and k in padded,
        )
        for k in order
    )
    views = [permuted(out, order), permuted(x, order)]
    grid, sweep = sweep_of(views)
    wrap = passing(views, len(grid), 2 + len(order) + sum(varies(pair[0]) for pair in widths))
    launch(kernels.pad, grid, *map(wrap, views), paddings, filler.input([]), sweep)
    return out


def pad_widths(pad_width: Any, rank: int) -> list[tuple[int, int]]:
    def spread(value: Any, count: int) -> list[Any]:
        items = list(value) if np.iterable(value) and not isinstance(value, str) else [value]
        return items * count if len(items) == 1 else items

    is_nested = np.iterable(pad_width) and all(isinstance(x, list | tuple) for x in pad_width)
    pairs = [spread(pair, 2) for pair in spread(pad_width if is_nested else [pad_width], rank)]
    numbers = [n for pair in pairs for n in pair]
    whole = all(isinstance(n, int | np.integer) and not isinstance(n, bool) for n in numbers)
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs) or not whole:
        raise InvalidArgument(f"pad: {pad_width!r} is not (before, after) for each of {rank} axes.")
    numbers = [n if varies(n) else int(n) for n in numbers]
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def gather(x: TensorLike, indices: Tensor | ArrayLike, axis: int = 0) -> Tensor:
    """The slices at these indices of an axis, as `numpy.take`. Negative ones count from the end.

    An index outside the axis raises `OutOfRange`, at the latest when the result is read.
    """
    found, axis, unchecked = _checked_indices("gather", x, indices, axis)
    return take(x, found, axis, False, unchecked)  # type: ignore[arg-type]


def gather_elements(x: TensorLike, indices: Tensor | ArrayLike, axis: int = 0) -> Tensor:
    """One element for each index, as `numpy.take_along_axis`. The result has the indices' shape."""
    found, axis, unchecked = _checked_indices("gather_elements", x, indices, axis)
    extents = zip(without(found.shape, [axis]), without(x.shape, [axis]), strict=False)
    if found.ndim != x.ndim or any(wanted > extent for wanted, extent in extents):
        raise ShapeError(f"gather_elements: indices of shape {found.shape} do not fit {x.shape}.")
    return take(x, found, axis, True, unchecked)  # type: ignore[arg-type]


def index_tensor(name: str, indices: Any) -> Any:
    """A tensor or an array of integers."""
    indices = indices if isinstance(indices, Tensor) else host_array(indices)
    check_tensor(f"{name}: the indices", indices, dtypes=INTEGERS)
    return indices


def _checked_indices(name: str, x: TensorLike, indices: Any, axis: int) -> tuple[Any, int, bool]:
    """The indices, the axis, and whether the kernel still has to check them."""
    check_tensor(f"{name}: x", x)
    axis, indices = axis_of(name, axis, x.ndim), index_tensor(name, indices)
    extent = x.shape[axis]
    if same(extent, 0) and at_most(1, indices.size):
        raise OutOfRange(f"{name}: any index is outside the empty axis {axis} of {x.shape}.")
    if isinstance(indices, Tensor) or varies(extent):
        return indices, axis, True
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -extent <= index < extent:
            raise OutOfRange(f"{name}: the index {index} is outside an axis of {extent}.")
    return indices, axis, False


def index_check(name: str, x: Tensor, axes: Sequence[int], *, from_end: bool = True) -> IndexCheck:
    """Inside an operator: a check of indices into these axes, with a flag of its own."""
    shape = str(tuple("?" if varies(n) else example(n) for n in x.shape)).replace("'", "")
    where = " or ".join(map(str, axes))
    # A flag of 0 means no fault, so it cannot tell of the index 0 into an empty axis.
    tells = all(at_most(1, x.shape[axis]) for axis in axes)
    problem = f"{name}: an index is outside axis {where} of the shape {shape}."
    flag: Any = fault_flag(OutOfRange, problem, tells_value=tells)
    return IndexCheck(flag, tells, from_end)


def binding_parts(x: Tensor, axis: int) -> Iterator[tuple[int, Tensor]]:
    """Parts of an axis that one binding can hold, each with its first index. Any index may come."""
    extent, most = x.shape[axis], bindable_extent(x, axis)
    if streams() and is_constant(x) and not varies(extent):
        most = min(most, streamed_extent(x, axis))
    if extent <= most:
        yield 0, x
        return
    for first in range(0, extent, most):
        yield first, narrowed(x, axis, range(extent)[first : first + most])


def _looking_up(arguments: Arguments) -> Halving:
    """Count a constant table with long rows as an embedding, whose weights may be halved."""
    x = arguments["x"]
    takes_rows = not arguments["elementwise"] and arguments["axis"] < x.ndim - 1
    embeds = takes_rows and is_constant(x) and at_most(4 * FEWEST_FEATURES, x.shape[-1])
    return Halving(Makes.COPIES, [x], x if embeds else None)


def _reads_of_take(use: Use) -> Reads:
    x, indices, axis = (use.arguments[key] for key in ("x", "indices", "axis"))
    elementwise = use.arguments["elementwise"]
    if use.operand is not x:  # the image indexes a table
        if elementwise and use.axis != axis and x.shape[use.axis] != indices.shape[use.axis]:
            raise not_local("looks pixels up in a table for each row or column")
        return Reads(use.axis if elementwise else use.axis + axis)
    if use.axis == axis:
        raise unknown("gathers along a tiled axis")
    return Reads(use.axis if elementwise or use.axis < axis else use.axis + indices.ndim - 1)


@operator(reads=_reads_of_take, halving=_looking_up)
def take(x: Tensor, indices: Tensor, axis: int, elementwise: bool, unchecked: bool) -> Tensor:
    """The kernel checks the indices if they are still `unchecked`."""
    extent, step, source = x.shape[axis], x.strides[axis], picked(x, axis, 0)
    if elementwise:
        out = empty(indices.shape, x.dtype)
        source = view(source, out.shape, expanded(source, [axis]).strides)
    else:
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        out = empty(shape, x.dtype, layout_of(x) if indices.ndim == 1 else None)
        source = expanded(source, range(axis, axis + indices.ndim))
        indices = expanded(indices, range(indices.ndim, out.ndim - axis))
    if same(out.size, 0):
        return out
    name = "gather_elements" if elementwise else "gather"
    check = index_check(name, x, [axis]) if unchecked else IndexCheck(None)
    views = in_memory_order([out, broadcast(source, out.shape), broadcast(indices, out.shape)])
    grid, sweep = sweep_of(views)
    filled = at_most(1, extent)
    for first, part in binding_parts(stacked(views[1], extent, step), 0):
        operands = [views[0], part, views[2]]
        wrap, sizes = passing(operands, len(grid), 6), (extent, first)
        launch(kernels.gather, grid, *map(wrap, operands), check, sweep, *sizes, first > 0, filled)
    return out
