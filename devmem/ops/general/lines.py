"""Schedules work on lines: reductions, and what needs a line's statistics."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

from devmem.launch.assignment import assign, copy
from devmem.launch.expression import Expression, passing
from devmem.launch.layout import (
    bindable_lanes,
    broadcast,
    layout_of,
    memory_order,
    merged,
    permuted,
    resized,
    vector_lanes,
    view,
    without,
)
from devmem.launch.primitives import empty, launch, target
from devmem.memory.tensor import Tensor
from devmem.spec import Dtype, Shape
from devmem_shaders.kernels.lines import (
    SUM,
    LineTeam,
    Normalization,
    Reduction,
    normalize_lines,
    reduce_lines,
    scan_lines,
)
from devmem_shaders.sizes import ceil_divide, example, is_multiple, larger, same, varies, within

_MOST_STEPS = 512
"""Terms that one lane sums in turn. More would lose accuracy, and exceed a loop budget."""
_FEWEST_STEPS = 16
_GROUP_SIZE = 128


class Lines:
    """Tensors of one shape, rearranged for the kernels of `kernels.lines`.

    The lines run along `axes`, which must merge into one. The first tensor decides the order.
    Unless lines are `shared`, a team is one invocation.
    """

    def __init__(
        self, tensors: Sequence[Tensor], axes: Sequence[int], *, shared: bool = True
    ) -> None:
        order = memory_order(tensors[0])
        kept = _merged_part(tensors, [axis for axis in order if axis not in axes])
        runs = _merged_part(tensors, [axis for axis in order if axis in axes])
        (self.length,), (*self.outer, self.count) = runs[0].shape, kept[0].shape
        step, between = runs[0].strides[0], kept[0].strides[-1]
        closer = 0 < abs(example(step)) < abs(example(between))
        along = same(self.count, 1) or closer or (same(step, 1) and varies(between))
        self.team, self._runs = _team(self, along, shared, runs if along else kept), runs
        self.views = []
        for lines, run in zip(kept, runs, strict=True):
            at = lines.ndim - (not along)
            shape = (*lines.shape[:at], self.length, *lines.shape[at:])
            strides = (*lines.strides[:at], *run.strides, *lines.strides[at:])
            self.views.append(view(lines, shape, strides))

    @property
    def blocks(self) -> int:
        """The extent of the grid's last axis."""
        return ceil_divide(self.count, self.team.lines * self.team.teams)

    @property
    def longest(self) -> int:
        """The most of a line that one team may take."""
        return max(bindable_lanes(self._runs, 0, self.team.stride * _MOST_STEPS), 4)

    @property
    def span(self) -> int:
        """How much of a line one team should reduce, so that the whole device has work."""
        team = self.team
        if target().serial or target().emulated:  # few cores, and launches are costly
            return self.longest
        invocations = example(prod(self.outer) * self.blocks) * (team.group or 1)
        steps = ceil_divide(example(self.length), team.stride)
        wanted = steps * invocations // _enough_invocations()
        return min(team.stride * max(wanted & -4, _FEWEST_STEPS), self.longest)

    def parts(self, span: int, *, first_pass: bool) -> int:
        """How many spans a line has, and at least one.

        Across lines, a span is short. So that a varying length need not stay on one side of it,
        the first pass always leaves the rest to a second.
        """
        length = self.length
        if (first_pass and varies(length) and not self.team.along) or not within(length, span):
            return larger(ceil_divide(length, span), 1)
        return 1

    def shortened(self, x: Tensor, length: int) -> Tensor:
        """One of the views, with lines of another length."""
        return view(x, resized(x.shape, x.ndim - 1 - (not self.team.along), length), x.strides)


def _team(lines: Lines, along: bool, shared: bool, vectors: Sequence[Tensor]) -> LineTeam:
    machine = target()
    extent, lanes = lines.length if along else lines.count, machine.lanes()
    if machine.serial and (shared or not along):
        # Several registers at once hide the latency of a sum.
        typical = 4 * lanes if varies(extent) else extent
        lanes *= next((k for k in (4, 2) if typical >= k * lanes * (2 if along else 1)), 1)
    lanes = vector_lanes(extent, bindable_lanes(vectors, -1, lanes))
    alone = LineTeam(along, lanes, not is_multiple(extent, lanes))
    if along and varies(extent) and lanes > machine.lanes():
        return alone._replace(fewer_lanes=machine.lanes())
    if machine.serial or machine.emulated or not shared:
        return alone
    size = min(_GROUP_SIZE, machine.group_size) if machine.group_size > 1 else _GROUP_SIZE
    members = vector_lanes(ceil_divide(lines.length, alone.stride) // 4, size)
    if not along:
        blocks = ceil_divide(lines.count, lanes)
        crowded = example(prod(lines.outer) * blocks) >= _enough_invocations()
        members = 1 if crowded else min(members, size // vector_lanes(blocks, 8))
    return alone._replace(members=members, teams=size // members) if members > 1 else alone


def _enough_invocations() -> int:
    return target().units * 512


def _merged_part(tensors: Sequence[Tensor], axes: Sequence[int]) -> list[Tensor]:
    return merged([permuted(x, axes) for x in tensors])


def innermost_run(tensors: Sequence[Tensor], axes: Sequence[int]) -> list[int]:
    """The fastest of `axes` that merge into one."""
    run = [axis for axis in memory_order(tensors[0]) if axis in axes]
    while _merged_part(tensors, run)[0].ndim > 1:
        del run[0]
    return run


def _fits_a_binding(tensors: Sequence[Tensor], axes: Sequence[int]) -> bool:
    """Whether a binding holds the few neighbours that a team needs at least."""
    return all(bindable_lanes(tensors, axis, 4) == 4 for axis in axes)


def _with_fastest_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    """x, or a copy in which `axes` are the fastest, if their elements lie too far apart."""
    if _fits_a_binding([x], axes):
        return x
    return copy(x, sorted(memory_order(x), key=axes.__contains__))


def sum_dtype(dtype: Dtype) -> Any:
    return "float32" if dtype.kind == "f" else dtype


def reduce_into(
    views: Sequence[Tensor],
    epilogue: Expression,
    x: Expression,
    shape: Shape,
    axes: Sequence[int],
    reduction: Reduction,
    first_pass: bool = True,
) -> None:
    """Inside an operator: reduce `axes` of x, which has this shape, and store through the epilogue.

    `views` are the epilogue's, with extent 1 on those axes.
    """
    if same(views[0].size, 0):
        return
    x = x.rearranged(lambda each: _with_fastest_axes(broadcast(each, shape), axes))
    sources = x.tensors
    run = innermost_run(sources, axes)
    if len(run) == len(axes) and len(sources) + len(views) <= target().bindings:
        lines = Lines([*sources, *(broadcast(each, shape) for each in views)], run)
        if same(lines.parts(lines.span, first_pass=first_pass), 1):
            results = lines.views[len(sources) :]
            _launch_reduction(lines, results, epilogue, x, reduction, lines.span, 1)
            return
    lines = Lines(sources, run)
    parts = lines.parts(lines.span, first_pass=first_pass)
    partial = reduce_parts(x, shape, run, reduction, lines.span, parts)
    reduce_into(views, epilogue, Expression.of(partial), partial.shape, axes, reduction, False)


def reduce_parts(
    x: Expression, shape: Shape, run: Sequence[int], reduction: Reduction, span: int, parts: int
) -> Tensor:
    """Reduce each `span` elements of a run of axes. The results lie along its last axis."""
    sources = [broadcast(tensor, shape) for tensor in x.tensors]
    partial_shape = resized(without(shape, run, keepdims=True), run[-1], parts) if run else shape
    partial = empty(partial_shape, sum_dtype(x.dtype), memory_order(sources[0]))
    lines = Lines([*sources, _stretched(partial, shape, run)], run)
    unchanged = Expression.result(partial.dtype)
    _launch_reduction(lines, lines.views[-1:], unchanged, x, reduction, span, parts)
    return partial


def _stretched(partial: Tensor, shape: Shape, run: Sequence[int]) -> Tensor:
    """With the source's shape, and the step between parts as that between a line's elements."""
    strides = list(partial.strides)
    for inner, outer in pairwise(reversed(run)):
        strides[outer] = strides[inner] * shape[inner]
    return view(partial, shape, strides)


def _launch_reduction(
    lines: Lines,
    views: Sequence[Tensor],
    epilogue: Expression,
    x: Expression,
    reduction: Reduction,
    span: int,
    parts: int,
) -> None:
    views = [lines.shortened(each, parts) for each in views]
    grid = (*lines.outer, parts, lines.blocks)
    wrap = passing(lines.views, len(grid), 3 + x.numbers + epilogue.numbers)
    operands = epilogue.output(views, wrap), x.input(lines.views, wrap)
    sizes = lines.count, lines.length, span
    launch(reduce_lines, grid, *operands, reduction, lines.team, *sizes, group=lines.team.group)


def scan_into(out: Tensor, x: Tensor, axis: int, reduction: Reduction = SUM) -> None:
    """Inside an operator: running sums. Long lines first get the sum at the end of each span."""
    if same(out.size, 0):
        return
    if not _fits_a_binding([x, out], [axis]):
        order = sorted(memory_order(out), key=lambda each: each == axis)
        sums = empty(out.shape, out.dtype, order)
        scan_into(sums, _with_fastest_axes(x, [axis]), axis, reduction)
        assign(out, sums)
        return
    lines, totals = Lines([x, out], [axis], shared=False), None
    span = lines.span
    parts = lines.parts(span, first_pass=False)
    if not same(parts, 1):
        sums = reduce_parts(Expression.of(x), x.shape, [axis], reduction, span, parts)
        running = empty(sums.shape, sums.dtype, memory_order(sums))
        scan_into(running, sums, axis, reduction)
        lines = Lines([x, out, _stretched(running, x.shape, [axis])], [axis], shared=False)
        totals = lines.shortened(lines.views[2], parts)
    grid = (*lines.outer, parts, lines.blocks)
    wrap = passing(lines.views, len(grid), 3)
    operands = wrap(lines.views[1]), wrap(lines.views[0]), None if totals is None else wrap(totals)
    launch(scan_lines, grid, *operands, lines.team, lines.count, lines.length, span, reduction)


def normalize(
    x: Tensor,
    axes: Sequence[int],
    normalization: Normalization,
    parameter: float,
    epilogue: Expression | None = None,
) -> Tensor:
    """Inside an operator: one launch if the lines are short, else one more for each statistic."""
    epilogue = epilogue or Expression.result(x.dtype)
    out = empty(x.shape, epilogue.dtype, layout_of(x))
    if same(out.size, 0):
        return out
    tensors = [x, *epilogue.views(out)]
    if len(innermost_run(tensors, axes)) == len(axes):
        lines = Lines(tensors, axes)
        if within(lines.length, lines.longest) and _fits_a_binding(tensors, axes):
            grid = (*lines.outer, lines.blocks)
            wrap = passing(lines.views, len(grid), 3 + epilogue.numbers)
            output = epilogue.output(lines.views[1:], wrap)
            output = output._replace(operands=(*output.operands, wrap(lines.views[0])))
            sizes = lines.count, lines.length, parameter
            team = lines.team
            launch(normalize_lines, grid, output, normalization, team, *sizes, group=team.group)
            return out
    known: list[Tensor | float] = [prod(x.shape[axis] for axis in axes), parameter]
    for reduction, term in normalization.statistics:
        statistic = empty(without(x.shape, axes, keepdims=True), "float32", layout_of(x))
        terms = Expression.of(x).then(term, *known)
        reduce_into(
            [statistic], Expression.result(statistic.dtype), terms, x.shape, axes, reduction
        )
        known.append(statistic)
    normalized = Expression.of(x).then(normalization.finish, *known)
    if len(epilogue.tensors) + len(normalized.tensors) >= target().bindings:
        plain = empty(x.shape, "float32", layout_of(x))
        assign(plain, normalized)
        normalized = Expression.of(plain)
    assign(out, epilogue.inline(None, normalized))
    return out
