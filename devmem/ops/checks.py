"""Argument checks that many operators share."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence, Sized
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from devmem.errors import DtypeError, InvalidArgument, ShapeError
from devmem.memory.tensor import Tensor
from devmem.spec import MAX_RANK, Dtype, checked_dtype
from devmem_shaders.kernels.window import Slide
from devmem_shaders.sizes import varies

P = ParamSpec("P")
T = TypeVar("T")
TensorLike: TypeAlias = Tensor | NDArray[Any]
FLOATS = ("float16", "float32")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = (*FLOATS, *INTEGERS)
_LARGEST = (1 << 30) - 1
# A union that is written in a function would be built on each eager call.
_TENSORS, _WHOLE, _REAL = (
    (Tensor, np.ndarray),
    (int, np.integer),
    (int, float, np.integer, np.floating),
)


def with_host_options(function: Callable[P, T]) -> Callable[P, T]:
    """For an operator of one tensor: arrays among its other arguments stay on the host."""

    def listed(option: Any) -> Any:
        if isinstance(option, list | tuple):
            items = [*map(listed, option)]
            return type(option)(*items) if hasattr(option, "_fields") else items
        return option.tolist() if isinstance(option, np.ndarray) else option

    def call(x: Any, *args: Any, **kwargs: Any) -> T:
        options = {name: listed(option) for name, option in kwargs.items()}
        return function(x, *map(listed, args), **options)

    wrapper: Callable[..., T] = functools.update_wrapper(call, function, updated=())
    return wrapper


def check_tensor(
    what: str,
    value: Any,
    *,
    rank: int | Collection[int] | None = None,
    dtypes: Collection[Any] = (),
) -> None:
    """`what` names the operator and the argument, as in "conv2d: the weights"."""
    if not isinstance(value, _TENSORS):
        raise DtypeError(f"{what} must be a tensor or an array, not {type(value).__name__}.")
    if dtypes and value.dtype not in tuple(dtypes):
        raise DtypeError(f"{what} must be {_either(dtypes)}, not {value.dtype}.")
    ranks = [rank] if isinstance(rank, int) else rank
    if ranks is not None and value.ndim not in ranks:
        raise ShapeError(f"{what} must have rank {_either(ranks)}, not the shape {value.shape}.")


def check_shape(what: str, value: TensorLike, shape: Sequence[int]) -> None:
    if value.shape != tuple(shape):
        raise ShapeError(f"{what} must have the shape {tuple(shape)}, not {value.shape}.")


def check_bias(name: str, bias: TensorLike | None, dtype: Dtype, shape: Sequence[int]) -> None:
    if bias is not None:
        check_tensor(f"{name}: bias", bias, dtypes=[dtype])
        check_shape(f"{name}: bias", bias, shape)


def ranks_from(lowest: int) -> range:
    return range(lowest, MAX_RANK + 1)


def is_channels_last(name: str, layout: str) -> bool:
    return one_of(f"{name}: layout", layout, ("nchw", "nhwc")) == "nhwc"


def one_of(what: str, value: T, choices: Collection[T]) -> T:
    if not any(isinstance(value, str | int | np.integer) and value == each for each in choices):
        raise InvalidArgument(f"{what} must be {_either([*map(repr, choices)])}, not {value!r}.")
    return value


def dtype_among(what: str, dtype: DTypeLike, choices: Collection[str]) -> Dtype:
    found = checked_dtype(dtype)
    if found not in choices:
        raise DtypeError(f"{what} must be {_either(choices)}, not {found}.")
    return found


def integers(
    what: str, value: Any, count: int, *, least: int, most: int = _LARGEST
) -> tuple[int, ...]:
    """`count` integers, given one by one or as one for all."""
    try:
        numbers = tuple(map(whole, value if np.iterable(value) else [value] * count))
    except TypeError:
        numbers = ()
    if len(numbers) != count or not all(least <= number <= most for number in numbers):
        amount = "an integer" if count == 1 else f"one or {count} integers"
        raise InvalidArgument(f"{what} must be {amount} from {least:,} to {most:,}, not {value!r}.")
    return numbers


def whole(value: Any) -> int:
    """`operator.index`, which leaves a size symbolic."""
    return value if varies(value) else operator.index(value)


def count_of(value: Any) -> int:
    """How many items an option has. A single number is one."""
    return len(value) if isinstance(value, Sized) else 1


def integer(what: str, value: Any, *, least: int, most: int = _LARGEST) -> int:
    return integers(what, value, 1, least=least, most=most)[0]


def slides_of(
    name: str, rank: int, size: Any, strides: Any, pads: Any, dilations: Any
) -> tuple[Slide, ...]:
    """How a window moves along `rank` axes. `pads` lists all starts, then all ends."""
    padding = integers(f"{name}: pads", pads, 2 * rank, least=0)
    return tuple(map(
        Slide,
        integers(f"{name}: the window's size", size, rank, least=1),
        integers(f"{name}: strides", strides, rank, least=1),
        padding[:rank],
        padding[rank:],
        integers(f"{name}: dilations", dilations, rank, least=1),
    ))  # fmt: skip


def real(what: str, value: Any) -> float:
    if not isinstance(value, _REAL):
        raise DtypeError(f"{what} must be a number, not {value!r}.")
    return float(value)


def positive(what: str, value: Any) -> float:
    if not 0 < real(what, value) < math.inf:
        raise InvalidArgument(f"{what} must be positive and finite, not {value}.")
    return float(value)


def axis_of(what: str, axis: Any, rank: int) -> int:
    if not isinstance(axis, _WHOLE) or not -rank <= axis < rank:
        raise InvalidArgument(f"{what}: a tensor of rank {rank} has no axis {axis!r}.")
    return int(axis) % rank


def axes_of(what: str, axes: Any, rank: int) -> tuple[int, ...]:
    """One axis, several different ones, or None for all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(axis_of(what, axis, rank) for axis in (axes if np.iterable(axes) else [axes]))
    if len(set(found)) != len(found):
        raise InvalidArgument(f"{what}: {axes} names an axis twice.")
    return found


def _either(choices: Collection[Any]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
