"""Operators that only rearrange. Inside a program they move no data unless they must."""

from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import pairwise
from math import prod
from typing import Any, TypeAlias

import numpy as np

from devmem.errors import InvalidArgument, OutOfRange, ShapeError
from devmem.launch.assignment import copy
from devmem.launch.layout import (
    Indices,
    broadcast,
    expanded,
    narrowed,
    permuted,
    picked,
    reshaped,
    view,
)
from devmem.launch.operator import operator
from devmem.launch.reads import Reads, Use, broadcasting, not_local, unknown
from devmem.launch.traits import Arguments, Makes, ignoring, making
from devmem.memory.tensor import Tensor
from devmem.ops.checks import axes_of, axis_of, check_tensor, integer, whole, with_host_options
from devmem.ops.general.shuffles import channels_last_order
from devmem.spec import Shape, checked_shape, dense_strides
from devmem_shaders.sizes import ceil_divide, larger, smaller, varies

Part: TypeAlias = int | Indices | None
"""What is taken of an axis. None adds one."""


def _reads_of_transpose(use: Use) -> Reads:
    axes, rank = use.arguments["axes"], use.operand.ndim
    order = range(rank)[::-1] if axes is None else axes_of("transpose", axes, rank)
    return Reads(order.index(use.axis))


@with_host_options
@operator(reads=_reads_of_transpose, halving=making(Makes.COPIES))
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Permute the axes, or reverse them."""
    check_tensor("transpose: x", x)
    order = range(x.ndim)[::-1] if axes is None else axes_of("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise InvalidArgument(f"transpose: {axes} is not a permutation of {x.ndim} axes.")
    return permuted(x, order)


@with_host_options
@operator(reads=broadcasting, halving=making(Makes.COPIES), without_sizes=ignoring("shape"))
def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    check_tensor("broadcast_to: x", x)
    return broadcast(x, checked_shape(shape))


def flip(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """Reverse the order along these axes, or along all."""
    check_tensor("flip: x", x)
    axes = axes_of("flip", axis, x.ndim)
    return subscript(x, tuple(slice(None, None, -1 if k in axes else 1) for k in range(x.ndim)))


def split(x: Tensor, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut into this many equal parts, or at these indices."""
    check_tensor("split: x", x)
    axis = axis_of("split", axis, x.ndim)
    if not np.iterable(sections):
        count = integer("split: sections", sections, least=1)
        if x.shape[axis] % count or count > larger(x.shape[axis], 1):
            raise ShapeError(f"split: an extent of {x.shape[axis]} has no {count} equal parts.")
        axes, each = _parts(x, ()), x.shape[axis] // count
        parts = (Indices(k * each, each) for k in range(count))
        return list(sliced(x, [(*axes[:axis], part, *axes[axis + 1 :]) for part in parts]))
    cuts = pairwise([None, *sections, None])
    return list(sliced(x, [_parts(x, (*[slice(None)] * axis, slice(*cut))) for cut in cuts]))


def subscript(x: Tensor, key: Any) -> Tensor:
    """x[key], for integers, slices, None and `...`."""
    return sliced(x, [_parts(x, key if isinstance(key, tuple) else (key,))])[0]


def _parts(x: Tensor, key: tuple[Any, ...]) -> tuple[Part, ...]:
    missing = x.ndim - sum(item is not None and item is not ... for item in key)
    ellipses = [k for k, item in enumerate(key) if item is ...] or [len(key)]
    if missing < 0 or len(ellipses) > 1:
        raise OutOfRange(f"The index {key} does not fit a tensor of shape {x.shape}.")
    items = (*key[: ellipses[0]], *[slice(None)] * missing, *key[ellipses[0] + 1 :])
    extents = iter(x.shape)
    return tuple(None if item is None else _part(item, next(extents)) for item in items)


def _part(item: Any, extent: int) -> Part:
    index = None
    with suppress(TypeError, ValueError):
        if isinstance(item, slice):
            return indices_of(item, extent)
        index = None if isinstance(item, bool) else whole(item)
    if index is None:
        raise InvalidArgument(
            f"Cannot index a tensor with {item!r}. Use integers, slices, None, `...` or tensors."
        )
    if not -extent <= index < extent:
        raise OutOfRange(f"The index {item} is outside an axis of extent {extent}.")
    return index + extent if index < 0 else index


def indices_of(part: slice, extent: int) -> Indices:
    """What a slice takes of an axis. Whether it reaches an end of the axis is no condition."""
    if not any(map(varies, (extent, part.start, part.stop))):
        found = range(extent)[part]
        return Indices(found.start, len(found), found.step)
    step = range(0)[:: part.step].step

    def place(index: Any, default: int) -> int:
        if index is None:
            return default
        return whole(index) + (extent if index < 0 else 0)

    if step > 0:
        start, stop = larger(place(part.start, 0), 0), smaller(place(part.stop, extent), extent)
        return Indices(start, larger(ceil_divide(stop - start, step), 0), step)
    start, stop = smaller(place(part.start, extent), extent - 1), larger(place(part.stop, -1), -1)
    return Indices(start, larger(ceil_divide(start - stop, -step), 0), step)


def _starts_and_steps(arguments: Arguments) -> Arguments:
    selections = [
        [(part.start, part.step) if isinstance(part, Indices) else part for part in parts]
        for parts in arguments["selections"]
    ]
    return arguments | {"selections": selections}


def _reads_of_sliced(use: Use) -> Reads:
    parts = use.arguments["selections"][use.number]
    place = [k for k, part in enumerate(parts) if part is not None][use.axis]
    part = parts[place]
    if isinstance(part, int) or part.step < 0:
        raise not_local("reverses a tiled axis, or picks one place of it")
    axis = sum(not isinstance(earlier, int) for earlier in parts[:place])
    return Reads(axis, part.start, part.start, Fraction(part.step))


@operator(reads=_reads_of_sliced, halving=making(Makes.COPIES), without_sizes=_starts_and_steps)
def sliced(x: Tensor, selections: Sequence[Sequence[Part]]) -> list[Tensor]:
    results = []
    for parts in selections:
        result = x
        for k, part in enumerate(parts):
            axis = sum(not isinstance(earlier, int) for earlier in parts[:k])
            if part is None:
                result = expanded(result, [axis])
            elif isinstance(part, Indices):
                result = narrowed(result, axis, part)
            else:
                result = picked(result, axis, part)
        checked_shape(result.shape)
        results.append(result)
    return results


def _reads_of_reshape(use: Use) -> Reads:
    """The tiled axis may be split, or merged with later axes, if it stays the slowest part."""
    old, new = use.operand.shape, use.result.shape
    for axis, extent in enumerate(new):
        if extent > 1 and prod(new[:axis]) == prod(old[: use.axis]):
            stride = Fraction(old[use.axis], extent)
            if 1 in (stride.numerator, stride.denominator):
                return Reads(
                    axis, min(stride, Fraction(1)) - 1, max(stride, Fraction(1)) - 1, stride
                )
    raise unknown("merges a tiled axis into an earlier one")


@operator(reads=_reads_of_reshape, halving=making(Makes.COPIES), without_sizes=ignoring("shape"))
def reshape(x: Tensor, shape: Shape) -> Tensor:
    found = reshaped(x, shape)
    if found is None and (order := channels_last_order(x, shape)):
        found = reshaped(copy(x, order), shape)
    return view(copy(x), shape, dense_strides(shape)) if found is None else found
