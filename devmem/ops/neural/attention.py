"""Attention, and the rotation that gives its queries and keys their positions."""

import math
from collections.abc import Sequence

import devmem_shaders as kl
from devmem.errors import OutOfRange, ShapeError
from devmem.launch.assignment import assign
from devmem.launch.expression import Expression
from devmem.launch.layout import (
    bindable_extent,
    broadcast,
    broadcast_shapes,
    expanded,
    layout_of,
    narrowed,
    permuted,
    vector_lanes,
)
from devmem.launch.operator import operator
from devmem.launch.primitives import constant, empty, fault_flag, launch, new_result, target
from devmem.launch.reads import Reads, Use, broadcasting, not_local
from devmem.launch.traits import Makes, making
from devmem.memory.tensor import Tensor
from devmem.ops.checks import FLOATS, TensorLike, check_tensor, positive, ranks_from, real
from devmem_shaders.kernels import attention as kernels
from devmem_shaders.kernels.attention import Problem, Tiling, Zeroed
from devmem_shaders.kernels.formula import Input, Output
from devmem_shaders.sizes import ceil_divide, example, larger, pinned, same, smaller

OWN_BINDINGS = 3
"""The result, the keys and the values. The queries can do without one."""
WIDEST_HEAD = 512
"""Beyond it a tile's queries leave the cache."""
_FEWEST_KEYS_OF_A_SPLIT = 128
_MOST_SPLITS_FOR_SPEED = 32


def attention(
    q: Tensor,
    k: TensorLike,
    v: TensorLike,
    mask: TensorLike | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    softcap: float | None = None,
) -> Tensor:
    """softmax(scale * q @ k.T + mask) @ v, in memory that is linear in both lengths.

    q is (..., heads, queries, depth), k (..., key heads, keys, depth) and v (..., key heads, keys,
    width). Each key head serves heads / key heads neighbouring heads. `scale` is 1 / sqrt(depth)
    by default. A `softcap` c turns each scaled product s into c * tanh(s / c).

    `mask` broadcasts to (..., heads, queries, keys). It is added, or is False for hidden keys.
    With `causal`, the queries stand for the last keys, and each sees none after its own. A query
    that sees no key gets zeros.
    """
    check_tensor("attention: q", q, rank=ranks_from(2), dtypes=FLOATS)
    for name, x in (("k", k), ("v", v)):
        check_tensor(f"attention: {name}", x, rank=q.ndim, dtypes=[q.dtype])
    grouped = q.ndim == 2 or q.shape[-3] == k.shape[-3] or _divides(k.shape[-3], q.shape[-3])
    if k.shape[:-1] != v.shape[:-1] or k.shape[-1] != q.shape[-1] or not grouped:
        raise ShapeError(f"attention: q {q.shape}, k {k.shape} and v {v.shape} do not fit.")
    scoring: Expression = Expression.result(q.dtype)
    if softcap is not None:
        cap = positive("attention: softcap", softcap)
        scoring = scoring.then("multiply", 1 / cap).then("tanh").then("multiply", cap)
    if mask is not None:
        check_tensor("attention: mask", mask, dtypes=["bool", *FLOATS])
        given = Expression.of(mask)  # type: ignore[arg-type]
        choices = given, scoring, Expression.number("attention", -math.inf, q.dtype)
        is_flag = mask.dtype.kind == "b"
        scoring = (
            Expression.apply("where", choices, q.dtype) if is_flag else scoring.then("add", mask)
        )
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else real("attention: scale", scale)
    return attend(q, k, v, scoring, scale, Zeroed.HIDDEN, bool(causal))  # type: ignore[arg-type]


def _divides(divisor: int, number: int) -> bool:
    return 0 < divisor <= number and number % divisor == 0


def _reads_of_attend(use: Use) -> Reads:
    from_end, arguments = use.operand.ndim - use.axis, use.arguments
    is_memory = any(use.operand is arguments[name] for name in "kv")
    if from_end == 1 or (from_end == 2 and (is_memory or arguments["causal"])):
        raise not_local("attends along a tiled axis")
    return broadcasting(use)


@operator(reads=_reads_of_attend, formula="stored", halving=making(Makes.FOLDS, "v"))
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Expression,
    scale: float,
    zeroed: Zeroed,
    causal: bool,
    stored: Expression | None = None,
) -> Tensor:
    """`scoring` makes the scores of the products of k and scale * q. Outer axes broadcast."""
    stored = stored or Expression.result(q.dtype)
    heads, key_heads = ((1, *x.shape)[-3] for x in (q, k))
    outer = (*broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3]), heads)
    (queries, depth), (keys, columns) = q.shape[-2:], v.shape[-2:]
    depth, columns = pinned(depth), pinned(columns)
    shape = (*outer, queries, columns)[q.ndim == 2 :]
    out = empty(shape, stored.dtype, _like(q) if q.ndim == len(shape) else None)
    masks = [broadcast(x, (*shape[:-1], keys)) for x in scoring.tensors]
    if columns == 0:
        return out
    if depth == 0:  # every product is 0
        q, k = (broadcast(constant(0, q.dtype), (*x.shape[:-1], 1)) for x in (q, k))
        depth = 1
    group = 1 if same(heads, key_heads) or same(key_heads, 1) else pinned(heads // key_heads)
    shared = (*outer[:-1], heads if group == 1 else key_heads, keys)
    q, k, v = (
        broadcast(q, (*outer, queries, depth)),
        broadcast(k, (*shared, depth)),
        broadcast(v, (*shared, columns)),
    )
    views = [broadcast(x, (*outer, queries, columns)) for x in stored.views(out)]
    masks = [broadcast(x, (*outer, queries, keys)) for x in masks]
    problem = Problem(
        q=kl.shaped(q),
        k=kl.shaped(k),
        v=kl.shaped(v),
        scoring=_built_in(scoring, masks),
        scale=kl.runtime(scale),
        group=group,
        zeroed=zeroed,
        diagonal=kl.shaped(keys - queries) if causal else None,
    )
    _schedule(stored.output(views, kl.shaped), views, problem, q, k, v, masks)
    return out


def _built_in(scoring: Expression, masks: list[Tensor]) -> Input:
    """Its floats are constants, which leaves a launch's words to the sizes."""
    formula, operands = scoring.input(masks, kl.shaped)
    pairs = zip(scoring.operands, operands, strict=True)
    return Input(formula, tuple(own if isinstance(own, float) else x for own, x in pairs))


def _schedule(
    final: Output,
    views: list[Tensor],
    problem: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: list[Tensor],
) -> None:
    (*rows, depth), columns, tiling = q.shape, v.shape[-1], _tiling()
    splits, span = _splits(q, k, v, masks)
    tiled = max(depth, columns) <= WIDEST_HEAD and all(
        _fits_a_binding(x, smaller(tiling.width, rows[-1])) for x in (q, *views, *masks)
    )
    room = target().bindings - OWN_BINDINGS - len(masks)
    if same(splits, 1) and room >= len(views):
        _launch(final, rows, problem, columns, tiled)
        return
    shape = splits, *rows, max(columns + 2, 0 if room else depth)
    partial = empty(shape, "float32", [*range(1, q.ndim), 0, q.ndim])
    if not room:
        assign(narrowed(partial, q.ndim, range(depth)), q)
    problem = problem._replace(q=problem.q if room else None, span=kl.shaped(span))
    _launch(Output(kl.shaped(partial), 0, (None,)), shape[:-1], problem, columns, tiled)
    lanes = vector_lanes(columns, tiling.lanes)
    grid = *rows, ceil_divide(columns, lanes)
    launch(kernels.join_splits, grid, final, kl.shaped(partial), problem.zeroed, lanes)


def _like(x: Tensor) -> list[int] | None:
    """x's layout, so that heads which were split off a row can be joined again as a view."""
    order = layout_of(x)
    return order if order and order[-1] == x.ndim - 1 else None


def _tiling() -> Tiling:
    machine = target()
    if machine.serial:
        sums = 8 if machine.registers >= 32 else 6
        return Tiling(machine.lanes(), 2, sums, 8 * sums)
    return (
        Tiling(machine.lanes(), 2, 8, 64) if machine.emulated else Tiling(machine.lanes(), 1, 8, 32)
    )


def _launch(out: Output, rows: Sequence[int], problem: Problem, columns: int, tiled: bool) -> None:
    """A few queries after the last whole tile go one by one. So no length needs a condition."""
    (*outer, queries), tiling = rows, _tiling()
    tiles = (queries + tiling.width - 1 - tiling.width // 4) // tiling.width if tiled else 0
    launch(kernels.attend_in_tiles, (*outer, tiles), out, problem, tiling)
    top = tiles * tiling.width
    tiling = tiling._replace(vectors=vector_lanes(ceil_divide(columns, tiling.lanes), 4))
    grid = *outer, larger(queries - top, 0)
    launch(kernels.attend_by_rows, grid, out, problem, tiling, kl.shaped(top))


def _splits(q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor]) -> tuple[int, int]:
    """How many parts the keys are cut into, and their length."""
    machine, tiling, keys = target(), _tiling(), k.shape[-2]
    enough = machine.units * (1 if machine.serial else 32 if machine.emulated else 512)
    heads, splits = math.prod(q.shape[:-2]), 1
    if 2 * example(heads) <= enough:  # too few to keep the device busy, unless queries are many
        invocations = larger(heads * ceil_divide(q.shape[-2], tiling.width), 1)
        useful = smaller(enough // invocations, keys // _FEWEST_KEYS_OF_A_SPLIT)
        splits = larger(smaller(useful, _MOST_SPLITS_FOR_SPEED), 1)
    limits = [bindable_extent(x, -2) for x in (k, v) if not _fits_a_binding(x, keys)]
    if machine.loop_budget:
        passes = 16 + (k.shape[-1] + v.shape[-1]) // 2 + 2 * len(masks)  # for a key, at most
        limits.append(machine.loop_budget // passes - 2 * tiling.block)
    if limits:
        splits = larger(splits, ceil_divide(keys, max(min(limits), 1)))
    return splits, ceil_divide(keys, splits)


def _fits_a_binding(x: Tensor, rows: int) -> bool:
    return rows * abs(x.strides[-2]) * x.dtype.itemsize <= x.device.limits.max_binding // 2


def rotary_embedding(
    x: Tensor, cos: TensorLike, sin: TensorLike, *, interleaved: bool = False
) -> Tensor:
    """Turn each pair (a, b) of the last axis into (a * cos - b * sin, b * cos + a * sin).

    `cos` and `sin` have one value for each of n pairs, and their other axes broadcast to x's.
    Pair i is the elements i and n + i, or 2i and 2i + 1 if `interleaved`. Later elements are kept.
    """
    check_tensor("rotary_embedding: x", x, rank=ranks_from(1), dtypes=FLOATS)
    for name, table in (("cos", cos), ("sin", sin)):
        check_tensor(f"rotary_embedding: {name}", table, rank=ranks_from(1), dtypes=FLOATS)
    if cos.shape[-1] != sin.shape[-1] or 2 * cos.shape[-1] > x.shape[-1]:
        raise ShapeError(
            f"rotary_embedding: cos {cos.shape} and sin {sin.shape} do not fit x {x.shape}."
        )
    return rotate(x, cos, sin, 2 * cos.shape[-1], bool(interleaved))  # type: ignore[arg-type]


def _reads_of_rotate(use: Use) -> Reads:
    if use.axis == use.operand.ndim - 1:
        raise not_local("rotates pairs along a tiled axis")
    return broadcasting(use)


@operator(reads=_reads_of_rotate, halving=making(Makes.BLENDS))
def rotate(x: Tensor, cos: Tensor, sin: Tensor, length: int, interleaved: bool) -> Tensor:
    """The first `length` elements of each row. The tables may also have a value for each one."""
    out, last, length = new_result(x.shape, x.dtype, _like(x)), x.ndim - 1, pinned(length)
    tables = [broadcast(each, (*x.shape[:-1], each.shape[-1])) for each in (cos, sin)]
    if length < x.shape[-1]:
        assign(*(narrowed(each, last, range(length, x.shape[-1])) for each in (out, x)))
    if length:
        views = [*(narrowed(each, last, range(length)) for each in (out, x)), *tables]
        order = [axis for axis in layout_of(out) or range(last) if axis != last]
        views = [expanded(permuted(each, [*order, last]), [] if order else [0]) for each in views]
        lanes = vector_lanes(length // 2, target().lanes())
        operands = map(kl.shaped, views)
        launch(kernels.rotate_pairs, views[0].shape[:-1], *operands, interleaved, lanes)
    return out


@operator
def checked_positions(starts: Tensor, lowest: int, highest: int) -> Tensor:
    """A copy of the places in a cache at which each sequence's new keys start."""
    problem = (
        "a sequence's length does not fit its cache. New keys must lie within the total length "
        "and, in a batch of one whose cache grows by them, follow all the past ones."
    )
    out, flag = empty((starts.size,), starts.dtype), fault_flag(OutOfRange, problem)
    bounds = kl.runtime(lowest), kl.runtime(highest)
    launch(kernels.check_positions, out.shape, out, starts.reshape(starts.size), flag, *bounds)
    return out.reshape(starts.shape)
