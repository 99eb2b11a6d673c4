"""Comparisons for cases. Unlike `assert`, they survive `python -O` and say where results differ."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from devmem import Tensor

Result = Tensor | ArrayLike
_RELATIVE_TOLERANCE = {np.dtype("float32"): 1e-5, np.dtype("float16"): 2e-3}


class Mismatch(AssertionError):
    """A promise was not kept."""


def that(condition: object, otherwise: str) -> None:
    if not condition:
        raise Mismatch(otherwise)


def equal(actual: object, expected: object, what: str) -> None:
    """For plain Python values."""
    that(actual == expected, f"{what}: got {actual!r}, expected {expected!r}")


def exact(actual: Result, expected: ArrayLike, what: str = "the result") -> None:
    """The same shape, dtype and values. NaN equals NaN."""
    got, wanted = _arrays(actual, expected, what)
    equal(got.dtype, wanted.dtype, f"the dtype of {what}")
    _report(_same(got, wanted), got, wanted, what)


def within(
    actual: Result, expected: ArrayLike, tolerance: ArrayLike, what: str = "the result"
) -> None:
    """|error| <= tolerance. NaN and infinities must match."""
    got, wanted = _arrays(actual, expected, what)
    with np.errstate(invalid="ignore"):
        error = np.abs(got.astype(np.float64) - wanted.astype(np.float64))
        near = np.isfinite(error) & (error <= np.asarray(tolerance))
    _report(near | _same(got, wanted), got, wanted, what)


def close(actual: Result, expected: ArrayLike, what: str = "the result") -> None:
    """Tolerance F: |error| <= t (1 + |expected|), with t = 1e-5 for f32 and 2e-3 for f16."""
    dot(actual, expected, np.abs(np.asarray(expected, np.float64)), what)


def dot(
    actual: Result, expected: ArrayLike, magnitude: ArrayLike, what: str = "the result"
) -> None:
    """Tolerance D: as F, with the sum of the terms' magnitudes in place of |expected|."""
    got, wanted = _arrays(actual, expected, what)
    that(got.dtype in _RELATIVE_TOLERANCE, f"{what} is {got.dtype}, not float32 or float16")
    within(got, wanted, _RELATIVE_TOLERANCE[got.dtype] * (1 + np.asarray(magnitude)), what)


@contextmanager
def raises(kind: type[Exception], match: str = "") -> Iterator[None]:
    """The block must raise `kind`, with a message in which the pattern `match` is found."""
    try:
        yield
    except kind as error:
        that(re.search(match, str(error)), f"the message {str(error)!r} does not say {match!r}")
        error.__traceback__ = None  # in Python 3.12 it is a cycle, which keeps the block's tensors
    else:
        raise Mismatch(f"{kind.__name__} was not raised")


def _arrays(actual: Result, expected: ArrayLike, what: str) -> tuple[NDArray[Any], NDArray[Any]]:
    got = actual.numpy() if isinstance(actual, Tensor) else np.asarray(actual)
    wanted = np.asarray(expected)
    equal(got.shape, wanted.shape, f"the shape of {what}")
    return got, wanted


def _same(got: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray((got == wanted) | ((got != got) & (wanted != wanted)))


def _report(right: NDArray[np.bool_], got: NDArray[Any], wanted: NDArray[Any], what: str) -> None:
    if not right.all():
        first = tuple(map(int, np.unravel_index(np.argmin(right), right.shape)))
        raise Mismatch(
            f"{what} is wrong in {right.size - np.count_nonzero(right):,} of {right.size:,} "
            f"places; at {list(first)} it is {got[first]!s}, expected {wanted[first]!s}"
        )
