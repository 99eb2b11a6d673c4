"""Sequences and optionals, in the forms that a trace gives them.

A sequence is a Python list where the trace knows its length. An optional is its value, or NOTHING.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from devmem import ops
from devmem.compiler.bodies import Unknown, guessed
from devmem.compiler.control import FlowGraph
from devmem.errors import DtypeError, InvalidModel, ShapeError
from devmem.memory.context import active
from devmem.memory.tensor import Tensor
from devmem.onnx.rule import Value, on_device
from devmem.ops.checks import axis_of
from devmem.ops.general.control import items, loop
from devmem.runtime.flow import LIST
from devmem.runtime.lists import place_in
from devmem.spec import Dtype
from devmem_shaders.sizes import example, larger, varies

MOST_UNROLLED = 64


class _Empty(Enum):
    OPTIONAL = 0


NOTHING = _Empty.OPTIONAL


class Elements:
    """What a trace has seen of a list's tensors. The extents are guesses, which a run corrects."""

    def __init__(self) -> None:
        self.dtype: Dtype = np.dtype("float32")
        self.extents: list[int | Unknown] | None = None

    def note(self, x: Value) -> None:
        self._add(x.dtype, [Unknown(example(n)) if varies(n) else example(n) for n in x.shape])

    def merge(self, other: Elements) -> None:
        if other.extents is not None:
            self._add(other.dtype, other.extents)

    def _add(self, dtype: Dtype, extents: list[int | Unknown]) -> None:
        if self.extents is None:
            self.dtype, self.extents = dtype, extents
        elif dtype != self.dtype:
            raise DtypeError(f"A sequence of {self.dtype} cannot hold {dtype}.")
        elif len(extents) == len(self.extents):
            pairs = zip(self.extents, extents, strict=True)
            self.extents = [a if a == b else Unknown(max(guessed(a), guessed(b))) for a, b in pairs]


class Listed(NamedTuple):
    """A list that a run keeps."""

    handle: Tensor
    elements: Elements

    @property
    def length(self) -> int:
        return self.handle.shape[0]

    def inserted(self, x: Value, position: int) -> Listed:
        self.elements.note(x)
        operands = [self.handle, on_device(x)]
        return Listed(_step("insert", [position], operands, LIST, [self.length + 1]), self.elements)

    def erased(self, position: int) -> Listed:
        length = larger(self.length - 1, 0)
        return Listed(_step("erase", [position], [self.handle], LIST, [length]), self.elements)

    def at(self, position: int) -> Tensor:
        dtype, extents = self.elements.dtype, self.elements.extents or []
        return _step("take", [position], [self.handle], dtype, extents)


class Pieces(NamedTuple):
    """The parts of a tensor, which are cut only when they are needed."""

    x: Tensor
    axis: int
    length: int
    step: int | None
    """Of equal parts. It is None for single indices, and where there are `bounds`."""
    bounds: Tensor | None = None
    """The start and the extent of each part."""

    def at(self, position: int) -> Tensor:
        index = place_in(self.length, position)
        part: Any = index
        if self.bounds is not None:
            guess = example(self.x.shape[self.axis]) // example(self.length)
            (start,), (count,) = (
                items(self.bounds[0, index], 0),
                items(self.bounds[1, index], guess),
            )
            part = slice(start, start + count)
        elif self.step is not None:
            part = slice(index * self.step, (index + 1) * self.step)
        return self.x[(*[slice(None)] * self.axis, part)]


AnySequence: TypeAlias = list[Value] | Listed | Pieces


def _step(*arguments: Any) -> Tensor:
    graph = active()
    assert isinstance(graph, FlowGraph)
    return graph.list_step(*arguments)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | Listed | Pieces)


def checked(value: Any) -> AnySequence:
    if not is_sequence(value):
        raise InvalidModel("It needs a sequence.")
    sequence: AnySequence = value
    return sequence


def length_of(sequence: AnySequence) -> int:
    return len(sequence) if isinstance(sequence, list) else sequence.length


def element(sequence: AnySequence, position: int) -> Value:
    if not isinstance(sequence, list):
        return sequence.at(position)
    if varies(position):
        return listed(sequence).at(position)
    return sequence[place_in(len(sequence), int(position))]


def separate(sequence: AnySequence) -> list[Value] | Listed:
    return mapped(lambda x: [x], [sequence], 1)[0] if isinstance(sequence, Pieces) else sequence


def listed(sequence: AnySequence) -> Listed:
    if isinstance(found := separate(sequence), Listed):
        return found
    elements = Elements()
    for x in found:
        elements.note(x)
    tensors = [*map(on_device, found)]
    return Listed(_step("new", [], tensors, LIST, [len(tensors)]), elements)


def mapped(
    function: Callable[..., Sequence[Value]], inputs: list[Any], count: int
) -> list[list[Value] | Listed]:
    """The sequences of a function's `count` results. Inputs that are tensors go to each call."""
    length = length_of(checked(inputs[0]))
    if any(length_of(x) != length for x in inputs[1:] if is_sequence(x)):
        raise InvalidModel("Its sequences differ in length.")

    def results(position: int, inputs: list[Any]) -> Sequence[Value]:
        return function(*(element(x, position) if is_sequence(x) else x for x in inputs))

    if isinstance(inputs[0], list) or (not varies(length) and length <= MOST_UNROLLED):
        rows = [results(position, inputs) for position in range(length)]
        return [[row[k] for row in rows] for k in range(count)]
    given = [
        listed(x) if isinstance(x, list) else x if is_sequence(x) else on_device(x) for x in inputs
    ]
    empty = [listed([]) for _ in range(count)]
    elements = [x.elements for x in empty]

    def trip(number: int, handles: list[Tensor], rows: list[Tensor]) -> Any:
        pairs = zip(map(Listed, handles, elements), results(number, given), strict=True)
        return None, [each.inserted(x, each.length).handle for each, x in pairs], []

    return [*map(Listed, loop(trip, length, [x.handle for x in empty])[0], elements)]


def joined(sequence: AnySequence, axis: int, new_axis: bool) -> Tensor:
    if isinstance(found := separate(sequence), list):
        if not found:
            raise ShapeError("An empty sequence cannot be joined.")
        return (ops.stack if new_axis else ops.concat)([*map(on_device, found)], axis)
    if not new_axis and axis != 0:
        found = listed(mapped(lambda x: [_moved(x, axis, 0)], [found], 1)[0])
    extents = found.elements.extents or [Unknown(1)] * (not new_axis)
    if new_axis:
        shape = [found.length, *extents]
    elif isinstance(extents[0], Unknown):
        shape = [Unknown(example(found.length) * extents[0].guess), *extents[1:]]
    else:
        shape = [found.length * extents[0], *extents[1:]]
    return _moved(
        _step("join", [int(new_axis)], [found.handle], found.elements.dtype, shape), 0, axis
    )


def _moved(x: Tensor, source: int, target: int) -> Tensor:
    source, target = (axis_of("ConcatFromSequence", k, x.ndim) for k in (source, target))
    order = [k for k in range(x.ndim) if k != source]
    return x if source == target else ops.transpose(x, [*order[:target], source, *order[target:]])


def as_result(value: Any) -> Any:
    """In the form in which a graph gives it to its caller."""
    if is_sequence(value):
        found = separate(value)
        return [*map(on_device, found)] if isinstance(found, list) else found
    return value if value is None or value is NOTHING else on_device(value)
