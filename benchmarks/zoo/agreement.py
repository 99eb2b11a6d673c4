"""Whether a model's outputs are ONNX Runtime's. Each check raises `WrongResult`."""

from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.harness import WrongResult, close_to
from benchmarks.zoo.samples import Array

Agreement = Callable[[Sequence[Array], Sequence[Array]], None]

_TOLERANCE = 1e-3
_LEAST_COSINE = 0.99


def _pairs(results: Sequence[Array], expected: Sequence[Array]) -> list[tuple[Array, Array]]:
    found, wanted = ([f"{x.dtype}{list(x.shape)}" for x in each] for each in (results, expected))
    if found != wanted:
        raise WrongResult(f"{', '.join(found[:4])} instead of {', '.join(wanted[:4])}")
    return list(zip(results, expected, strict=True))


def _slack(expected: Array) -> float:
    return _TOLERANCE * np.abs(expected).max(initial=0) if expected.dtype.kind == "f" else 0


def elementwise(results: Sequence[Array], expected: Sequence[Array]) -> None:
    """Integers are equal, and floats are within a thousandth of the largest of their tensor."""
    for result, wanted in _pairs(results, expected):
        close_to(wanted, _slack(wanted))(result)


def in_direction(results: Sequence[Array], expected: Sequence[Array]) -> None:
    """For few bits, where one rounding that falls the other way spreads."""
    for pair in _pairs(results, expected):
        a, b = (x.ravel().astype(float) for x in pair)
        lengths = np.linalg.norm(a), np.linalg.norm(b)
        if b.any() and not (a @ b >= _LEAST_COSINE * lengths[0] * lengths[1]):
            raise WrongResult(f"a cosine of {a @ b / lengths[0] / lengths[1]:.4f}")
        if not 0.95 * lengths[1] <= lengths[0] <= 1.05 * lengths[1]:
            raise WrongResult(f"a length of {lengths[0]:.4g} instead of {lengths[1]:.4g}")


def as_detections(results: Sequence[Array], expected: Sequence[Array]) -> None:
    """The same boxes, scores and labels. Those whose scores nearly tie may change places."""
    (boxes, their_boxes), (scores, their_scores), (labels, their_labels) = _pairs(results, expected)
    elementwise([scores], [their_scores])
    same = abs(boxes[:, None] - their_boxes).max(-1, initial=0) <= _slack(their_boxes)
    same &= labels[:, None] == their_labels
    same &= abs(scores[:, None] - their_scores) <= _slack(their_scores)
    if missing := np.count_nonzero(~same.any(0)) + np.count_nonzero(~same.any(1)):
        raise WrongResult(f"{missing} boxes have no counterpart, among twice {len(boxes)}")


def in_scores(results: Sequence[Array], expected: Sequence[Array]) -> None:
    """For a detector in few bits: about as many boxes, with about the same scores."""
    ours, theirs = results[1], expected[1]
    if abs(len(ours) - len(theirs)) > len(theirs) / 10:
        raise WrongResult(f"{len(ours)} boxes instead of {len(theirs)}")
    in_direction([ours[: len(theirs)]], [theirs[: len(ours)]])
