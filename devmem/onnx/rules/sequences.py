"""Operators on sequences and optionals. Each has one output, which may be a list."""

from itertools import accumulate
from typing import Annotated, Any, TypeAlias

import numpy as np

from devmem import ops
from devmem.errors import DtypeError, InvalidModel, OutOfRange, ShapeError
from devmem.memory.tensor import Tensor
from devmem.onnx import sequences
from devmem.onnx.rule import Value, integers_of, on_device, one_number, rule
from devmem.onnx.sequences import NOTHING, AnySequence, Pieces, length_of, listed, separate
from devmem.onnx.sizes import array_of
from devmem.ops.checks import axis_of
from devmem.ops.general.control import items
from devmem.runtime.lists import place_in
from devmem_shaders.sizes import ceil_divide, example, varies

NAMES = frozenset(
    """
    ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt SequenceConstruct
    SequenceEmpty SequenceErase SequenceInsert SequenceLength SplitToSequence
    """.split()  # noqa: SIM905
)


def _tensor(value: Any) -> Any:
    if not hasattr(value, "shape"):
        raise InvalidModel("It needs a tensor.")
    return value


def _position(value: Any) -> Any:
    """One that is read is guessed to be 0, which most sequences have."""
    if _tensor(value).dtype.kind != "i":
        raise DtypeError(f"A position is an integer, not {value.dtype}.")
    return (
        items(value, 0)[0] if isinstance(value, Tensor) and value.size == 1 else one_number(value)
    )


Element: TypeAlias = Annotated[Value, _tensor]
OptionalElement: TypeAlias = Annotated[Value | None, _tensor]
Series: TypeAlias = Annotated[AnySequence, sequences.checked]
Position: TypeAlias = Annotated[int, _position]
OptionalPosition: TypeAlias = Annotated[int | None, _position]


@rule("SequenceEmpty")
def empty(*, dtype: int = 0) -> AnySequence:
    """Its first element gives it a dtype."""
    return []


@rule("SequenceConstruct")
def construct(*elements: Element) -> AnySequence:
    if len(dtypes := {str(x.dtype) for x in elements}) > 1:
        raise DtypeError(f"A sequence has one dtype, not {' and '.join(sorted(dtypes))}.")
    return [*elements]


@rule("SequenceLength")
def length(sequence: Series) -> Value:
    return array_of([length_of(sequence)], ())


@rule("SequenceAt")
def at(sequence: Series, position: Position) -> Value:
    return sequences.element(sequence, position)


@rule("SequenceInsert")
def insert(sequence: Series, x: Element, position: OptionalPosition = None) -> AnySequence:
    found = separate(sequence)
    position = length_of(found) if position is None else position
    if not isinstance(found, list) or varies(position):
        return listed(found).inserted(x, position)
    k = place_in(len(found), position, end=True)
    return construct(*found[:k], x, *found[k:])


@rule("SequenceErase")
def erase(sequence: Series, position: Position = -1) -> AnySequence:
    if not isinstance(found := separate(sequence), list) or varies(position):
        return listed(found).erased(position)
    k = place_in(len(found), position)
    return found[:k] + found[k + 1 :]


@rule("ConcatFromSequence")
def concat(sequence: Series, *, axis: int, new_axis: int = 0) -> Tensor:
    return sequences.joined(sequence, axis, bool(new_axis))


@rule("SplitToSequence")
def split(data: Element, split: OptionalElement = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    """As in ONNX Runtime, `keepdims` also counts beside a single number."""
    x = on_device(data)
    extent = x.shape[axis := axis_of("SplitToSequence", axis, x.ndim)]
    if split is None or not split.shape:
        if (step := 1 if split is None else one_number(split)) <= 0:
            raise ShapeError(f"Its parts cannot have the extent {step}.")
        return Pieces(x, axis, ceil_divide(extent, step), step if keepdims or step != 1 else None)
    if len(split.shape) != 1 or split.dtype.kind != "i":
        raise InvalidModel("It needs one integer or a vector of them.")
    if not isinstance(split, Tensor) and split.shape[0] <= sequences.MOST_UNROLLED:
        sizes = integers_of(split)
        if sum(sizes) != extent or any(n < 0 for n in sizes):
            raise ShapeError(f"Cannot split an extent of {extent} into {sizes}.")
        return ops.split(x, [*accumulate(sizes[:-1])], axis) if sizes else []
    counts = ops.cast(on_device(split), "int64")
    totals = items(ops.stack([ops.sum(counts), ops.sum(abs(counts))]), example(extent))
    if totals != [extent, extent]:
        raise ShapeError(f"Cannot split an extent of {extent} into parts of {totals[1]} in all.")
    bounds = ops.stack([ops.cumsum(counts, 0) - counts, counts])
    return Pieces(x, axis, counts.shape[0], None, bounds)


@rule("Optional")
def optional(value: Any = NOTHING, *, type: Any = None) -> Any:
    return value


@rule("OptionalHasElement")
def has_element(value: Any = NOTHING) -> Value:
    return np.array(value is not NOTHING)


@rule("OptionalGetElement")
def get_element(value: Any) -> Any:
    if value is NOTHING:
        raise OutOfRange("The optional is empty.")
    return value
