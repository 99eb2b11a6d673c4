"""Shapes and element types, and their limits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from devmem.errors import DtypeError, InvalidArgument, LimitExceeded, ShapeError
from devmem_shaders.sizes import example, same, varies
from devmem_shaders.types import ELEMENT_TYPES

Shape = tuple[int, ...]
Dtype = np.dtype[Any]
Signature = tuple[Shape, Dtype, bool]
"""What a schedule assumes of an input: its shape, its dtype and whether it is aligned."""

MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 2**20
"""Kernels index with i32, and their last tile may reach past the end."""
_any_size = ContextVar("whether tensors may have any size", default=False)


@dataclass(frozen=True, init=False)
class Spec:
    """A tensor's shape and dtype, without its data. For `compile`, an extent may be a range."""

    shape: Shape
    """With the largest extent of each range."""
    dtype: Dtype
    ranges: tuple[tuple[int, range], ...] = field(default=(), repr=False)
    """Each axis that has one, with its range."""

    def __init__(
        self, shape: int | range | Sequence[int | range], dtype: DTypeLike = "float32"
    ) -> None:
        shape = (shape,) if type(shape) is range else shape
        if isinstance(shape, tuple | list) and range in map(type, shape):
            ranges = {k: _checked_range(n) for k, n in enumerate(shape) if isinstance(n, range)}
            object.__setattr__(self, "ranges", tuple(ranges.items()))
            shape = [ranges[k][-1] if k in ranges else n for k, n in enumerate(shape)]
        object.__setattr__(self, "shape", checked_shape(shape))
        object.__setattr__(self, "dtype", checked_dtype(dtype))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(slots=True)
class DenseForm:
    shape: Shape
    dtype: Dtype
    strides: Shape
    nbytes: int
    signature: Signature

    def __str__(self) -> str:
        return f"tensor {self.dtype}{list(self.shape)}"


def dense_form(shape: Any, dtype: Any) -> DenseForm:
    """All that a new tensor needs. Checking it takes longer than allocating, so it is cached."""
    try:
        # As keys, 2.0 and 2 are equal, but only one of them is an extent.
        if type(shape) is int or (type(shape) is tuple and type(sum(shape)) is int):
            return _dense_form(shape, dtype)
    except TypeError:  # something unhashable, which the checks will name
        pass
    return _dense_form(checked_shape(shape), checked_dtype(dtype))


@lru_cache(maxsize=256)
def _dense_form(shape: Any, dtype: Any) -> DenseForm:
    """Among thousands of sizes most calls come here, so one pass checks and lays out a shape."""
    extents, dtype = (shape,) if type(shape) is int else shape, _known_dtype(dtype)
    strides: Shape = ()
    size = 1
    for extent in extents[::-1]:
        strides = (size if extent > 1 else 0, *strides)
        size *= extent if type(extent) is int and extent > 0 else 0
    if not 0 < size <= MAX_ELEMENTS or len(extents) > MAX_RANK:
        extents = checked_shape(extents)
        strides, size = dense_strides(extents), math.prod(extents)
    return DenseForm(extents, dtype, strides, size * dtype.itemsize, (extents, dtype, True))


def whole_number(value: Any, what: str) -> int:
    if not isinstance(value, int | np.integer) or value < 0:
        raise InvalidArgument(f"{what} must be a whole number, not {value!r}.")
    return int(value)


def checked_shape(shape: Any) -> Shape:
    try:
        extents = tuple(map(_extent, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise ShapeError(f"A shape is a sequence of integers, not {shape!r}.") from None
    if any(n < 0 for n in extents):
        raise ShapeError(f"The shape {extents} has a negative extent.")
    if len(extents) > MAX_RANK:
        raise LimitExceeded(f"The shape {extents} has more than {MAX_RANK} axes.")
    if math.prod(n for n in extents if not same(n, 0)) > MAX_ELEMENTS and not _any_size.get():
        raise LimitExceeded(f"The shape {extents} has more than {MAX_ELEMENTS:,} elements.")
    return extents


def _checked_range(extents: range) -> range:
    if not extents or extents.start < 0 or extents.step < 0:
        raise ShapeError(f"A range of extents must rise from 0 or more, and not be {extents}.")
    return extents


def shape_text(shape: Shape) -> str:
    """Unlike `repr`, it pins no size."""
    return f"[{', '.join('?' if varies(n) else str(example(n)) for n in shape)}]"


def _extent(n: Any) -> int:
    return n if type(n) is int or varies(n) else operator.index(n)


@contextmanager
def any_size() -> Iterator[None]:
    """Lift the limit on elements, for a trace that is only read and never run."""
    token = _any_size.set(True)
    try:
        yield
    finally:
        _any_size.reset(token)


def checked_dtype(dtype: DTypeLike) -> Dtype:
    try:
        found = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise DtypeError(f"{dtype!r} is not a dtype.") from None
    if found not in ELEMENT_TYPES:
        raise DtypeError(
            f"Tensors cannot hold {found}. Convert to one of {', '.join(map(str, ELEMENT_TYPES))}."
        )
    return found


_known_dtype: Callable[[Any], Dtype] = lru_cache(maxsize=64)(checked_dtype)


def require_native_order(dtype: DTypeLike) -> None:
    """For a dtype that describes bytes which are used as they are."""
    if not (found := np.dtype(dtype)).isnative:
        raise DtypeError(
            f"Devices use the host's byte order, and {found} does not. Convert the values with "
            "`device.tensor(array)` or `array.astype(array.dtype.newbyteorder('='))`, or view "
            "them as uint8 to keep their bytes."
        )


def checked_precision(precision: DTypeLike) -> Dtype:
    """The dtype in which f32 is stored. No kernel computes in f16, so "f16" equals "mixed"."""
    for name, others in (("float32", ["f32"]), ("float16", ["f16", "mixed"])):
        dtype = np.dtype(name)
        if precision is dtype or precision in (name, dtype.type, *others):
            return dtype
    raise InvalidArgument(
        f"precision must be 'float32' ('f32'), 'float16' ('f16') or 'mixed', not {precision!r}."
    )


def host_array(data: ArrayLike, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """A dense array of a supported dtype. Python's floats become f32; an array keeps its dtype."""
    if type(data) is np.ndarray and dtype is None and data.dtype in ELEMENT_TYPES:
        if not data.flags.c_contiguous:
            checked_shape(data.shape)  # before a copy that may be of any size
        return np.asarray(data, order="C")
    try:
        array = np.asarray(data, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        hint = " Try `device.from_dlpack`." if hasattr(data, "__dlpack__") else ""
        message = f"Cannot make a tensor of this {type(data).__name__}: {error}{hint}"
        raise DtypeError(message) from error
    checked_shape(array.shape)
    if dtype is None and array.dtype == np.float64 and not hasattr(data, "dtype"):
        array = array.astype(np.float32)
    native = checked_dtype(array.dtype)
    # The same object where possible, because read-only constants are shared by identity.
    return np.asarray(array, None if native == array.dtype else native, order="C")


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides in elements, with the axes of `order` from slowest to fastest.

    An axis of extent 1 gets stride 0, so that equal layouts have equal strides.
    """
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        if not same(shape[axis], 1):
            strides[axis] = step
            step *= shape[axis]
    return tuple(strides)


def strided_span(shape: Shape, strides: Shape) -> range:
    """The offsets from the first element, from the lowest to the highest, of a non-empty view."""
    ends = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return range(sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + 1)
