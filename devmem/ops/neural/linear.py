"""Matrix products."""

from math import prod

from devmem.errors import ShapeError
from devmem.launch.assignment import assign
from devmem.launch.expression import Expression
from devmem.launch.layout import (
    broadcast,
    broadcast_shapes,
    expanded,
    permuted,
    picked,
    reshaped,
    swapped,
    view,
    without,
)
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, is_constant
from devmem.launch.reads import in_product
from devmem.launch.traits import Arguments, Halving, layer
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    NUMBERS,
    TensorLike,
    check_bias,
    check_shape,
    check_tensor,
    ranks_from,
    real,
)
from devmem.ops.general import product
from devmem.ops.general.geometry import Pair, window_of
from devmem.ops.general.indexing import pad
from devmem.ops.general.lines import reduce_into
from devmem_shaders.kernels.lines import SUM
from devmem_shaders.sizes import example, same


def gemm(
    a: TensorLike,
    b: TensorLike,
    c: TensorLike | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    """alpha * a @ b + beta * c. `c` broadcasts to the result, and is not read when beta is 0."""
    check_tensor("gemm: a", a, rank=2, dtypes=FLOATS)
    check_tensor("gemm: b", b, rank=2, dtypes=[a.dtype])
    alpha, beta = real("gemm: alpha", alpha), real("gemm: beta", beta)
    rows, depth = a.shape[::-1] if trans_a else a.shape
    other_depth, columns = b.shape[::-1] if trans_b else b.shape
    if depth != other_depth:
        raise ShapeError(f"gemm: cannot multiply {rows}x{depth} by {other_depth}x{columns}.")
    if c is not None:
        check_tensor("gemm: c", c, rank=(0, 1, 2), dtypes=[a.dtype])
        pairs = zip(c.shape[::-1], (columns, rows), strict=False)
        if any(not same(n, 1) and n not in (m, 1) for n, m in pairs):
            raise ShapeError(f"gemm: c of shape {c.shape} does not broadcast to {rows}x{columns}.")
    # One formula, so that halves are rounded only once.
    epilogue = Expression.result(a.dtype)
    epilogue = epilogue if alpha == 1 else epilogue.then("multiply", alpha)
    if c is not None and beta != 0:
        addend = Expression.of(c)  # type: ignore[arg-type]
        addend = addend if beta == 1 else addend.then("multiply", beta)
        epilogue = Expression.apply("add", [epilogue, addend], a.dtype)
    return matrix_product(a, b, None, bool(trans_a), bool(trans_b), epilogue)  # type: ignore[arg-type]


def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    """NumPy's `a @ b`: the last two axes are matrices, and the others broadcast."""
    check_tensor("matmul: a", a, rank=ranks_from(1), dtypes=NUMBERS)
    check_tensor("matmul: b", b, rank=ranks_from(1), dtypes=[a.dtype])
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"matmul: cannot multiply the shapes {a.shape} and {b.shape}.")
    return matrix_product(a, b, None, False, False)  # type: ignore[arg-type]


def fully_connected(
    x: Tensor,
    w: TensorLike,
    bias: TensorLike | None = None,
    *,
    transpose_weights: bool = True,
    weights_reshaped: bool = False,
    retain_weights: bool = False,
) -> Tensor:
    """x, flattened to (N, K), times w (M, K) transposed, plus bias (M).

    w is (K, M) without `transpose_weights`, or with `weights_reshaped`. A program retains its
    weights with or without `retain_weights`.
    """
    check_tensor("fully_connected: x", x, rank=ranks_from(1), dtypes=FLOATS)
    check_tensor("fully_connected: w", w, rank=2, dtypes=[x.dtype])
    transposed = bool(transpose_weights) and not weights_reshaped
    outputs, depth = w.shape if transposed else w.shape[::-1]
    if prod(x.shape[1:]) != depth:
        raise ShapeError(f"fully_connected: x of shape {x.shape} needs {depth} values in a row.")
    check_bias("fully_connected", bias, x.dtype, (outputs,))
    return matrix_product(x.reshape(x.shape[0], depth), w, bias, False, transposed)  # type: ignore[arg-type]


@operator
def locally_connected(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, strides: Pair = 1, pads: Pair = 0
) -> Tensor:
    """As `conv2d`, with filters w (OH, OW, M, C, kh, kw) and bias (OH, OW, M) for each position."""
    name = "locally_connected"
    check_tensor(f"{name}: x", x, rank=4, dtypes=FLOATS)
    check_tensor(f"{name}: w", w, rank=6, dtypes=[x.dtype])
    batch, channels, *size = x.shape
    down, across = window_of(name, size, w.shape[4:], strides, pads, 1)
    positions, filters = (down.outputs(size[0]), across.outputs(size[1])), w.shape[2]
    check_shape(f"{name}: w", w, (*positions, filters, channels, *w.shape[4:]))
    check_bias(name, bias, x.dtype, (*positions, filters))
    epilogue = None
    if bias is not None:
        epilogue = Expression.result(x.dtype).then("add", expanded(bias, [2]))
    margins = [(0, 0), (0, 0), (down.before, down.after), (across.before, across.after)]
    x = pad(x, margins) if any(map(any, margins)) else x
    steps = x.strides[2] * down.stride, x.strides[3] * across.stride
    patches = view(x, (*positions, batch, *w.shape[3:]), (*steps, *x.strides))
    depth = prod(w.shape[3:])
    a, b = patches.reshape(*positions, batch, depth), w.reshape(*positions, filters, depth)
    return permuted(matrix_product(a, b, None, False, True, epilogue), (2, 3, 0, 1))


def _halving(arguments: Arguments) -> Halving:
    a, b, bias = (arguments[name] for name in ("a", "b", "bias"))
    return layer(a, b, bias, lambda matrix: min((1, *matrix.shape)[-2:]))


@operator(reads=in_product, halving=_halving, epilogue="epilogue")
def matrix_product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    trans_a: bool,
    trans_b: bool,
    epilogue: Expression | None = None,
) -> Tensor:
    """`bias` has one value for each column. A vector is one row of a, or one column of b."""
    epilogue = epilogue or Expression.result(a.dtype)
    row, column = a.ndim == 1, b.ndim == 1
    a = expanded(a, [0]) if row else swapped(a) if trans_a else a
    b = expanded(b, [1]) if column else swapped(b) if trans_b else b
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = empty((*batch, a.shape[-2], b.shape[-1]), epilogue.dtype)
    dropped = [axis for axis, drop in enumerate((row, column), len(batch)) if drop]
    result = view(out, without(out.shape, dropped), without(out.strides, dropped))
    views = [expanded(each, dropped) for each in epilogue.views(result)]
    thin = same(b.shape[-1], 1) or (not is_constant(b) and a.shape[-2] == 1)
    if not same(out.size, 0):
        method = _multiply_in_lines if thin or a.dtype.kind != "f" else _multiply_in_tiles
        method(views, epilogue, a, b, bias)
    return result


def _multiply_in_lines(
    views: list[Tensor], epilogue: Expression, a: Tensor, b: Tensor, bias: Tensor | None
) -> None:
    """A reduction of products. It reads a matrix where it lies, when packing would not pay."""
    depth_axis = views[0].ndim - 1
    shape = (*views[0].shape[:-1], *b.shape[-2:])
    factors = [expanded(a, [a.ndim]), expanded(b, [b.ndim - 2])]
    larger, smaller = factors if example(a.size) > example(b.size) else factors[::-1]
    if bias is not None:
        biased = Expression.result(a.dtype).then("add", bias)
        epilogue = epilogue.with_tensors(views[1:]).inline(None, biased)
        views = epilogue.views(views[0])
    views = [expanded(each, [depth_axis]) for each in views]
    terms = Expression.of(larger).then("multiply", smaller)
    reduce_into(views, epilogue, terms, shape, [depth_axis], SUM)


def _multiply_in_tiles(
    views: list[Tensor], epilogue: Expression, a: Tensor, b: Tensor, bias: Tensor | None
) -> None:
    batch, count = views[0].shape[:-2], prod(views[0].shape[:-2])
    stacks = [reshaped(each, (count, *each.shape[-2:])) for each in views]
    if any(stack is None for stack in stacks):  # an operand broadcasts along some of the batch
        plain = empty(views[0].shape, "float32")
        _multiply_in_tiles([plain], Expression.result(plain.dtype), a, b, bias)
        assign(views[0], epilogue.with_tensors(views[1:]).inline(None, Expression.of(plain)))
        return
    a, b = (broadcast(x, (*batch, *x.shape[-2:])).reshape(count, *x.shape[-2:]) for x in (a, b))
    # Matrices that share b are rows of one image; otherwise each is a group.
    shared = same(b.strides[0], 0)
    a, *views = (expanded(x, (0, 1) if shared else (1, 2)) for x in (a, *stacks) if x is not None)
    filters = expanded(picked(b, 0, 0), (0, 1, 2)) if shared else expanded(b, (1, 2))
    bias = None if bias is None else broadcast(bias, (a.shape[0], bias.size))
    product.multiply(views, epilogue, a, filters, bias)
