"""From a Python function and its arguments to a traced, specialised `Function`.

Each argument, also inside tuples and named tuples, is one of three things:

- A tensor becomes a `Buffer`. Its shape and strides are run-time values, unless it is `fixed` or
  `shaped`.
- A number that is `runtime`, or given for an `Int` or `Float` parameter, becomes a `Value`.
- Anything else is a constant: the kernel is built again for each one.
"""

from __future__ import annotations

import inspect
import operator
import re
import struct
import traceback
import typing
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np

from devmem_shaders import polynomials
from devmem_shaders.buffers import Buffer, stored_type
from devmem_shaders.builder import build
from devmem_shaders.cached import cached_property
from devmem_shaders.errors import KernelError
from devmem_shaders.ir import Function, Memory
from devmem_shaders.operand import Operand
from devmem_shaders.sizes import is_multiple, same, settled, varies
from devmem_shaders.symbolic import Size, size_of
from devmem_shaders.targets import Target
from devmem_shaders.types import ELEMENT_TYPES, Type, f32, i32
from devmem_shaders.values import Value, constant, emit

Int: TypeAlias = Annotated[Value, i32]
Float: TypeAlias = Annotated[Value, f32]


@dataclass(frozen=True)
class Fixed:
    operand: Operand
    pins: bool = True


@dataclass(frozen=True)
class _Extent:
    size: int


@dataclass(frozen=True)
class Alias:
    """The elements of an earlier tensor of the call. Through one binding, reads see all writes."""

    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class _General:
    operand: Operand


@dataclass(frozen=True)
class _Runtime:
    word: int
    type: Type


def fixed(operand: Operand) -> Any:
    """Build this tensor's shape and strides into the kernel."""
    return Fixed(operand)


def shaped(x: Operand | int) -> Any:
    """Build in an integer, or a tensor's extents and strides, except for those that vary."""
    return Fixed(x, pins=False) if isinstance(x, Operand) else _Extent(x)


def general(operand: Operand) -> Any:
    """Assume only that this tensor's last axis is dense: one build serves every size and place."""
    if operand.strides[-1] != 1 and operand.shape[-1] != 1:
        raise KernelError(f"`general` needs a dense last axis, not the strides {operand.strides}.")
    return _General(operand)


def runtime(number: float) -> Any:
    """Pass a number at run time, as an i32 or f32, so that one build serves every value."""
    return _runtime(number, f32 if isinstance(number, float | np.floating) else i32)


def _runtime(number: Any, type: Type) -> _Runtime:
    try:
        if type == f32:
            with np.errstate(over="ignore"):
                return _Runtime(struct.unpack("i", np.float32(float(number)).tobytes())[0], f32)
        word = number if varies(number) else operator.index(number)
        if i32.lowest <= word <= i32.highest:
            return _Runtime(word, i32)
    except (TypeError, ValueError):
        pass
    raise KernelError(f"{number!r} is not a value of {type}.")


@dataclass
class Call:
    """A kernel's arguments, split into what selects a build and what a launch passes to it."""

    key: Hashable = None
    """Equal for calls that can share one build."""
    operands: list[Operand] = field(default_factory=list)
    words: list[int] = field(default_factory=list)
    """Run-time arguments, as the bits of i32."""
    saves_words: bool = False
    """Whether numbers are built in unless they vary, for a kernel that would take too many."""
    _shared: dict[Hashable, int] = field(default_factory=dict)

    def describe(self, argument: Any) -> tuple[Any, ...]:
        """Take the run-time parts out of an argument. `_recreate` is the inverse."""
        if isinstance(argument, tuple):
            return "tuple", type(argument), tuple(map(self.describe, argument))
        if isinstance(argument, _Runtime):
            if self.saves_words and not varies(argument.word):
                return "bits", int(argument.word), argument.type
            self.words.append(argument.word)
            return "word", len(self.words) - 1, argument.type, 1
        if isinstance(argument, Operand | Alias):
            shape = [self.describe(runtime(extent)) for extent in argument.shape[:-1]]
            shape += [self._multiple(extent) for extent in argument.shape[-1:]]
            strides = [self._stride(stride) for stride in argument.strides]
            if isinstance(argument, Operand):
                return self._operand(argument, shape, strides)
            element = ELEMENT_TYPES[self.operands[argument.number].dtype]
            return "alias", element, argument.number, tuple(shape), tuple(strides)
        if isinstance(argument, Fixed):
            operand, extent = argument.operand, self.describe if argument.pins else self._extent
            shape, strides = (list(map(extent, s)) for s in (operand.shape, operand.strides))
            return self._operand(operand, shape, strides)
        if isinstance(argument, _Extent):
            return self._extent(argument.size)
        if type(argument) is Size:
            return self.describe(int(argument))
        if isinstance(argument, _General):
            operand = argument.operand
            shape = [self.describe(runtime(extent)) for extent in operand.shape]
            strides = [self.describe(runtime(stride)) for stride in operand.strides[:-1]]
            return self._operand(operand, shape, [*strides, self.describe(1)], aligned=False)
        if not isinstance(argument, Hashable):
            raise KernelError(f"A kernel cannot take a {type(argument).__name__} as a constant.")
        # 1, 1.0 and True are equal in Python, as are 0.0 and -0.0, but not in a kernel.
        is_number = isinstance(argument, int | float | np.generic)
        return "constant", argument, (type(argument), repr(argument)) if is_number else None

    def _stride(self, stride: int) -> tuple[Any, ...]:
        plain = same(stride, 0) or same(stride, 1)
        return self.describe(stride) if plain else self._multiple(stride)

    def _extent(self, extent: int) -> tuple[Any, ...]:
        """Multiples of one size share its word."""
        if type(size := settled(extent)) is not Size:
            return self.describe(size)
        base, factor = polynomials.split_factor(size.polynomial)
        if base not in self._shared:
            self._shared[base] = self.describe(runtime(size_of(size.symbols, base)))[1]
        return "word", self._shared[base], i32, factor

    def _multiple(self, number: int) -> tuple[Any, ...]:
        """Multiples of four get a build of their own, in which vectors are aligned and whole."""
        multiple = 4 if is_multiple(number, 4) else 1
        self.words.append(number // multiple)
        return "word", len(self.words) - 1, i32, multiple

    def _operand(
        self, operand: Operand, shape: list[Any], strides: list[Any], aligned: bool = True
    ) -> tuple[Any, ...]:
        self.operands.append(operand)
        element = ELEMENT_TYPES[operand.dtype]
        return "operand", element, aligned and operand.aligned, tuple(shape), tuple(strides)


def _recreate(
    description: tuple[Any, ...], buffers: list[Memory], buffer: Callable[..., Buffer]
) -> Any:
    match description:
        case "tuple", cls, items:
            values = [_recreate(item, buffers, buffer) for item in items]
            return cls(*values) if hasattr(cls, "_fields") else tuple(values)
        case "word", number, type, multiple:
            word = emit("parameter", i32, attr=number)
            return word.bitcast(f32) if type == f32 else word * multiple
        case "bits", bits, type:
            return constant(bits, i32).bitcast(type)
        case "operand", element, aligned, shape, strides:
            buffers.append(Memory(stored_type(element), "buffer", aligned=aligned))
            return _recreate(("alias", element, -1, shape, strides), buffers, buffer)
        case "alias", element, number, shape, strides:
            layout = ([_recreate(item, buffers, buffer) for item in x] for x in (shape, strides))
            return buffer(buffers[number], element, *layout)
    return description[1]


class Kernel:
    """A Python function to be traced into device code."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.name = re.sub(r"[^A-Za-z0-9]+", "_", function.__name__).strip("_")[:40]

    @cached_property
    def _runtime_types(self) -> list[Type | None]:
        hints = typing.get_type_hints(self.function, include_extras=True)
        names = inspect.signature(self.function).parameters
        types: dict[object, Type] = {Int: i32, Float: f32}
        return [types.get(hints.get(name)) for name in names]

    def bind(self, arguments: Sequence[Any], *, saves_words: bool = False) -> Call:
        arguments = list(arguments)
        for number, type in enumerate(self._runtime_types[: len(arguments)]):
            if type is not None and not isinstance(arguments[number], _Runtime):
                arguments[number] = _runtime(arguments[number], type)
        call = Call(saves_words=saves_words)
        call.key = call.describe(tuple(arguments))
        return call

    def trace(
        self,
        call: Call,
        rank: int,
        group_size: int | None,
        target: Target,
        buffer: Callable[..., Buffer] = Buffer,
    ) -> Function:
        function = Function(f"kernel_{self.name}", [], len(call.words), rank, group_size)

        def body() -> None:
            description = typing.cast(tuple[Any, ...], call.key)
            if self.function(*_recreate(description, function.buffers, buffer)) is not None:
                raise KernelError("A kernel returns nothing. Store its result in a tensor.")

        try:
            build(function, target, body)
        except KernelError as error:
            raise KernelError(f"{self._failing_line(error)}: {error}").with_traceback(
                error.__traceback__
            ) from None
        return function

    def _failing_line(self, error: Exception) -> str:
        """The innermost line outside the language itself."""
        code = self.function.__code__
        file, line = code.co_filename, code.co_firstlineno
        for frame in traceback.extract_tb(error.__traceback__):
            path = Path(frame.filename)
            if path.parent != Path(__file__).parent and path.name != "contextlib.py":
                file, line = frame.filename, frame.lineno or line
        return f"{file}:{line}, in kernel {self.function.__name__}"
