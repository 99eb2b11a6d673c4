"""Greedy suppression, and its use on boxes that overlap."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import devmem_shaders as kl
from devmem.errors import InvalidArgument, ShapeError
from devmem.launch.assignment import assign
from devmem.launch.expression import Expression
from devmem.launch.layout import view
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.checks import FLOATS, INTEGERS, TensorLike, check_tensor, real
from devmem.ops.general.bounds import upper_bound, workers_for
from devmem.ops.general.selection import last_total, running_totals
from devmem.ops.general.sorting import any_size, as_matrix, sort_records
from devmem_shaders.kernels import boxes as kernels
from devmem_shaders.kernels.suppression import TEAM, Job, suppress_in_teams, suppress_in_turn
from devmem_shaders.sizes import at_most, ceil_divide, larger, smaller, varies

_MOST_IN_A_BLOCK = 1024
_BYTES_FOR_A_BOX = 32
"""Of workgroup memory. Its corners take half, which leaves room for a team's other arrays."""
_NO_LIMIT = 2**31 - 1


def suppress(
    job: Job, lines: int, room: int, block: int, prepare: Callable[[int], Any] = lambda first: None
) -> None:
    """Inside an operator: decide the at most `room` candidates of each line.

    A serial target needs one launch. Others need one for each `block` of candidates. Before each
    but the first, `prepare` may close those that conflict with what earlier launches kept.
    """
    if target().serial:
        workers, share = workers_for(lines)
        launch(suppress_in_turn, [workers], job, lines, share)
        return
    launch(suppress_in_teams, [lines], job, 0, block, group=TEAM)
    for first in range(block, upper_bound(room), block):
        prepare(first)
        grid = [lines * smaller(larger(room - first, 0), 1)]
        launch(suppress_in_teams, grid, job, first, block, group=TEAM)


def non_max_suppression(
    boxes: TensorLike,
    scores: TensorLike,
    limit: int | TensorLike | None = None,
    iou_threshold: float | TensorLike = 0.0,
    score_threshold: float | TensorLike | None = None,
    *,
    centred: bool = False,
) -> Tensor:
    """The int64 rows (image, class, box) of the boxes that no better, kept box overlaps too much.

    `boxes` is (images, boxes, 4): two opposite corners, or else the `centred` place and size.
    `scores` is (images, classes, boxes). Each class of each image keeps up to `limit` boxes that
    score above `score_threshold`, best first. Each of the three numbers may be a tensor.
    """
    name = "non_max_suppression"
    check_tensor(f"{name}: boxes", boxes, rank=3, dtypes=FLOATS)
    check_tensor(f"{name}: scores", scores, rank=3, dtypes=FLOATS)
    images, classes, count = scores.shape
    if boxes.shape != (images, count, 4):
        raise ShapeError(
            f"{name}: scores of shape {scores.shape} need boxes of shape {(images, count, 4)}, "
            f"not {boxes.shape}."
        )
    limit = _checked_limit(f"{name}: limit", limit)
    overlap = _checked_number(f"{name}: iou_threshold", iou_threshold)
    if isinstance(overlap, float) and not 0 <= overlap <= 1:
        raise InvalidArgument(f"{name}: iou_threshold must be from 0 to 1, not {overlap}.")
    least = score_threshold
    least = None if least is None else _checked_number(f"{name}: score_threshold", least)
    order, totals = _kept_boxes(boxes, scores, limit, overlap, least, bool(centred))  # type: ignore[arg-type]
    most = _most_kept(count, limit)
    return _listed(order, totals, classes, most, last_total(totals, images * classes * most))


def _single(what: str, option: Any, dtypes: tuple[str, ...]) -> Any:
    check_tensor(what, option, dtypes=dtypes)
    if option.size != 1:
        raise ShapeError(f"{what} must be one number, not of shape {option.shape}.")
    return option.item() if isinstance(option, np.ndarray) else option


def _checked_number(what: str, option: Any) -> Any:
    is_array = isinstance(option, Tensor | np.ndarray)
    return _single(what, option, FLOATS) if is_array else real(what, option)


def _checked_limit(what: str, limit: Any) -> Any:
    if limit is None:
        return _NO_LIMIT
    if not isinstance(limit, int | np.integer):
        limit = _single(what, limit, INTEGERS)
    if isinstance(limit, Tensor):
        return limit
    return larger(limit, 0) if varies(limit) else min(max(int(limit), 0), _NO_LIMIT)


def _most_kept(count: int, limit: Any) -> int:
    return count if isinstance(limit, Tensor) else smaller(count, limit)


@operator
def _kept_boxes(
    boxes: Tensor, scores: Tensor, limit: Any, overlap: Any, least: Any, centred: bool
) -> tuple[Tensor, Tensor]:
    """The `order` of `kernels.boxes`, and the running totals of its counts."""
    images, classes, count = scores.shape
    lines, most, words = images * classes, _most_kept(count, limit), empty([3], "int32")
    for k, option in enumerate((limit, overlap, -math.inf if least is None else least)):
        given = view(option, [1], [0]) if isinstance(option, Tensor) else kl.runtime(option)
        launch(kernels.store_option, [1], kl.general(view(words, [1], [1], k)), given)
    # An empty batch gets a line too, so that it has a total.
    order = empty((larger(lines, 1), 1 + count), "int32")
    counts = view(order, order.shape[:1], order.strides[:1])
    if not at_most(1, lines):
        assign(counts, Expression.number("non_max_suppression", 0, order.dtype))
    state, options = kl.general(order), kl.general(words)
    ranking = kernels.Scores(
        any_size(as_matrix(scores, 2)), state, None if least is None else options
    )
    sort_records(ranking, lines, count, count)
    block = min(_MOST_IN_A_BLOCK, target().group_memory // _BYTES_FOR_A_BOX)
    corners: Any = block
    if target().serial:
        corners = kl.general(empty((workers_for(lines)[0], 4, most), "float32"))
    job = kernels.Boxes(any_size(boxes), state, options, kl.runtime(classes), centred, corners)

    def drop_overlapping(first: int) -> None:
        parts = ceil_divide(smaller(first, most), block)
        grid = lines, parts, smaller(larger(count - first, 0), block)
        launch(kernels.drop_overlapping, grid, job, first, block)

    suppress(job, lines, count, block, drop_overlapping)
    return order, running_totals(counts)


@operator
def _listed(order: Tensor, totals: Tensor, classes: int, most: int, count: int) -> Tensor:
    out = empty((count, 3), "int64")
    share = 4096 if target().serial else 16
    grid = order.shape[0] * smaller(count, 1), ceil_divide(most, share)
    launch(kernels.list_kept, grid, *map(any_size, (out, order, totals)), classes, share)
    return out
