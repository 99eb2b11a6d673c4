"""Argument checks that many operators share."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from devmem.errors import DtypeError, InvalidArgument, ShapeError
from devmem.tensor import Tensor

T = TypeVar("T")
TensorLike: TypeAlias = Tensor | NDArray[Any]
FLOATS = ("float16", "float32")


def check_tensor(
    what: str,
    value: Any,
    *,
    rank: int | Collection[int] | None = None,
    dtypes: Collection[Any] = (),
) -> None:
    """`what` names the operator and the argument, as in "conv2d: the weights"."""
    if not isinstance(value, Tensor | np.ndarray):
        raise DtypeError(f"{what} must be a tensor or an array, not {type(value).__name__}.")
    if dtypes and not any(value.dtype == dtype for dtype in dtypes):
        raise DtypeError(f"{what} must be {_either(dtypes)}, not {value.dtype}.")
    ranks = [rank] if isinstance(rank, int) else rank
    if ranks is not None and value.ndim not in ranks:
        raise ShapeError(f"{what} must have rank {_either(ranks)}, not the shape {value.shape}.")


def check_shape(what: str, value: TensorLike, shape: Sequence[int]) -> None:
    if value.shape != tuple(shape):
        raise ShapeError(f"{what} must have the shape {tuple(shape)}, not {value.shape}.")


def one_of(what: str, value: T, choices: Collection[T]) -> T:
    if not any(isinstance(value, str | int | np.integer) and value == each for each in choices):
        raise InvalidArgument(f"{what} must be {_either([*map(repr, choices)])}, not {value!r}.")
    return value


def integers(what: str, value: Any, count: int, *, least: int) -> tuple[int, ...]:
    """`count` integers, given one by one or as one for all."""
    try:
        numbers = tuple(map(operator.index, value if np.iterable(value) else [value] * count))
    except TypeError:
        numbers = ()
    if len(numbers) != count or not all(least <= number < 1 << 30 for number in numbers):
        amount = "an integer" if count == 1 else f"one or {count} integers"
        raise InvalidArgument(f"{what} must be {amount} from {least} to 2**30, not {value!r}.")
    return numbers


def real(what: str, value: Any) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise DtypeError(f"{what} must be a number, not {value!r}.")
    return float(value)


def axis_of(what: str, axis: Any, rank: int) -> int:
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise InvalidArgument(f"{what}: a tensor of rank {rank} has no axis {axis!r}.")
    return int(axis) % rank


def _either(choices: Collection[Any]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
