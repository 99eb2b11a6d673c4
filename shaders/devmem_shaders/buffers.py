"""Loads, stores and atomics: a kernel's tensors and the arrays that it declares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Literal, NoReturn, TypeAlias

from devmem_shaders import control
from devmem_shaders.errors import KernelError
from devmem_shaders.ir import VOID, Memory
from devmem_shaders.types import Type, boolean, f16, f32, i32, u8, u16, u32
from devmem_shaders.values import Index, Number, Value, constant, convert, emit, join, variable

Place: TypeAlias = Index | tuple[Index, ...]
"""One index for each axis, or a single offset from the first element."""
_INDEX_LIMIT = 1 << 31


def stored_type(element: Type) -> Type:
    """The type of the bits in memory."""
    return {boolean: u8, f16: u16}.get(element, element)


def _atomic(name: str) -> Callable[[Buffer, Place, Number], Value]:
    return lambda buffer, place, value: buffer._atomic(name, place, value)


class Buffer:
    """A tensor as a kernel sees it. Vectors run along its last axis."""

    def __init__(
        self, memory: Memory, dtype: Type, shape: Sequence[Index], strides: Sequence[Index]
    ) -> None:
        self.memory = memory
        self.dtype = dtype
        self.shape = tuple(shape)
        self.strides = tuple(strides)

    @property
    def value_type(self) -> Type:
        """The type of what `load` gives and `store` takes."""
        return f32 if self.dtype == f16 else self.dtype

    def __getitem__(self, place: Place) -> Value:
        return self.load(_not_negative(place))

    def __setitem__(self, place: Place, value: Number) -> None:
        self.store(_not_negative(place), value)

    def __iter__(self) -> NoReturn:
        raise KernelError("A tensor cannot be iterated. Index it inside `loop(x.shape[0])`.")

    def load(
        self, place: Place, lanes: int = 1, *, count: Index | None = None, when: Value | bool = True
    ) -> Value:
        """Read `lanes` elements. Lanes from `count` on, or all if `when` is false, give 0."""
        if when is not True:
            result = variable(0, self.value_type.with_lanes(lanes))
            with control.when(when):
                result.set(self.load(place, lanes, count=count))
            return result.get()
        offset, step = self._locate(place)
        limit = _limit(count, lanes)
        if lanes > 1 and not _is(step, 1):
            if _is(step, 0) and not limit:
                return convert(self._load(offset, 1, ()), self.value_type.with_lanes(lanes))
            return join([self._load(offset + k * step, 1, _rest(count, k)) for k in range(lanes)])
        return self._load(offset, lanes, limit)

    def gather(self, place: tuple[Index, ...]) -> Value:
        """Read a vector lane by lane. Any of the indices may be a vector."""
        return join([self._load(offset, 1, ()) for offset in self.offset(place)])

    def offset(self, place: Sequence[Index]) -> Value:
        """Of an element from the first. It is a vector if any of the indices is."""
        terms = [index * stride for index, stride in zip(place, self.strides, strict=True)]
        known = constant(sum([term for term in terms if isinstance(term, int)]), i32)
        return reduce(add, [*(term for term in terms if not isinstance(term, int)), known])

    def store(self, place: Place, value: Number, *, count: Index | None = None) -> None:
        """Write a scalar or a vector. Lanes from `count` on are left out."""
        lanes = value.lanes if isinstance(value, Value) else 1
        bits = convert(value, self.value_type.with_lanes(lanes))
        bits = bits.to_half() if self.dtype == f16 else bits.cast(self.memory.element)
        offset, step = self._locate(place)
        if lanes == 1 or _is(step, 1):
            emit("store", VOID, offset, bits, *_limit(count, lanes), attr=self.memory)
            return
        for k in range(min(lanes, count) if isinstance(count, int) else lanes):
            emit("store", VOID, offset + k * step, bits[k], *_rest(count, k), attr=self.memory)

    def prefetch(self, place: Place, *, level: int = 2) -> None:
        """Hint that this element is needed soon, in that cache. It may lie outside the tensor."""
        if control.target().serial:
            emit("prefetch", VOID, self._locate(place)[0], constant(level, i32), attr=self.memory)

    # Each returns the element as it was before.
    atomic_add, atomic_min, atomic_max = _atomic("add"), _atomic("min"), _atomic("max")
    atomic_and, atomic_or, atomic_exchange = _atomic("and"), _atomic("or"), _atomic("exchange")

    def atomic_compare_exchange(self, place: Place, expected: Number, value: Number) -> Value:
        return self._atomic("compare_exchange", place, expected, value)

    def _atomic(self, name: str, place: Place, *operands: Number) -> Value:
        if self.dtype not in (i32, u32) or self.memory.space == "private":
            raise KernelError("Atomics need i32 or u32 elements in a tensor or workgroup array.")
        values = [convert(operand, self.dtype) for operand in operands]
        return emit(f"atomic_{name}", self.dtype, self._locate(place)[0], *values, attr=self.memory)

    def _load(self, offset: Value, lanes: int, limit: tuple[Value, ...]) -> Value:
        bits = emit("load", self.memory.element.with_lanes(lanes), offset, *limit, attr=self.memory)
        if self.dtype == f16:
            return emit("from_half", f32.with_lanes(lanes), bits)
        return bits.cast(self.dtype)

    def _locate(self, place: Place) -> tuple[Value, Index]:
        """The offset of an element, and the distance to the next lane."""
        if not isinstance(place, tuple):
            if len(self.shape) != 1:
                return convert(place, i32), 1
            place = (place,)
        if len(place) != len(self.shape):
            raise KernelError(f"{len(place)} indices were given for {len(self.shape)} axes.")
        indices = [
            k if type(k) is int and abs(k) < _INDEX_LIMIT else convert(k, i32) for k in place
        ]
        return self.offset(indices), self.strides[-1] if place else 0


def group_array(dtype: Type, *shape: int) -> Buffer:
    """Memory that a workgroup shares. It starts undefined."""
    control.member()
    return _array("group", dtype, shape)


def private_array(dtype: Type, *shape: int) -> Buffer:
    """Memory of this invocation alone, which traced values can index. It starts undefined."""
    return _array("private", dtype, shape)


def _array(space: Literal["group", "private"], dtype: Type, shape: tuple[int, ...]) -> Buffer:
    if not all(isinstance(extent, int) and extent > 0 for extent in shape):
        raise KernelError(f"An array's extents must be positive constants, not {shape}.")
    strides = [1]
    for extent in reversed(shape):
        strides.insert(0, strides[0] * extent)
    return Buffer(Memory(stored_type(dtype), space, size=strides[0]), dtype, shape, strides[1:])


def _not_negative(place: Place) -> Place:
    if any(isinstance(k, int) and k < 0 for k in (place if isinstance(place, tuple) else [place])):
        raise KernelError("Negative indices do not count from the end. Use `x.shape[axis] - 1`.")
    return place


def _is(index: Index, number: int) -> bool:
    return isinstance(index, int) and index == number


def _limit(count: Index | None, lanes: int) -> tuple[Value, ...]:
    if count is None or (isinstance(count, int) and count >= lanes):
        return ()
    return (convert(count, i32),)


def _rest(count: Index | None, lane: int) -> tuple[Value, ...]:
    return _limit(None if count is None else count - lane, 1)
