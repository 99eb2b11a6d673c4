"""Matrix products."""

from math import prod

from devmem.errors import ShapeError
from devmem.graph.operator import empty, operator
from devmem.ops import product
from devmem.ops.checks import FLOATS, TensorLike, check_shape, check_tensor, real
from devmem.ops.elementwise import add, multiply
from devmem.ops.expression import Expression
from devmem.ops.layout import broadcast, permuted
from devmem.tensor import Tensor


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
    rows, depth = a.shape[:: -1 if trans_a else 1]
    other_depth, columns = b.shape[:: -1 if trans_b else 1]
    if depth != other_depth:
        raise ShapeError(f"gemm: cannot multiply {rows}x{depth} by {other_depth}x{columns}.")
    if c is not None:
        check_tensor("gemm: c", c, rank=(0, 1, 2), dtypes=[a.dtype])
        if any(n not in (1, m) for n, m in zip(c.shape[::-1], (columns, rows), strict=False)):
            raise ShapeError(f"gemm: c of shape {c.shape} does not broadcast to {rows}x{columns}.")
    result = matrix_product(a, b, None, bool(trans_a), bool(trans_b))  # type: ignore[arg-type]
    result = result if alpha == 1 else result * alpha
    if c is None or beta == 0:
        return result
    c = c if isinstance(c, Tensor) else result.device.tensor(c)
    return add(result, c if beta == 1 else multiply(c, beta))


def fully_connected(
    x: Tensor, w: TensorLike, bias: TensorLike | None = None, *, transpose_weights: bool = True
) -> Tensor:
    """x, flattened to (N, K), times w (M, K) transposed, plus bias (M).

    Without `transpose_weights`, w is (K, M).
    """
    check_tensor("fully_connected: x", x, rank=range(1, 9), dtypes=FLOATS)
    check_tensor("fully_connected: w", w, rank=2, dtypes=[x.dtype])
    outputs, depth = w.shape[:: 1 if transpose_weights else -1]
    if prod(x.shape[1:]) != depth:
        raise ShapeError(f"fully_connected: x of shape {x.shape} needs {depth} values in a row.")
    if bias is not None:
        check_tensor("fully_connected: bias", bias, dtypes=[x.dtype])
        check_shape("fully_connected: bias", bias, (outputs,))
    return matrix_product(x.reshape(x.shape[0], depth), w, bias, False, bool(transpose_weights))  # type: ignore[arg-type]


@operator
def matrix_product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    trans_a: bool,
    trans_b: bool,
    epilogue: Expression | None = None,
) -> Tensor:
    epilogue = epilogue or Expression.result(a.dtype)
    a, b = (permuted(x, (1, 0)) if flip else x for x, flip in ((a, trans_a), (b, trans_b)))
    out = empty((a.shape[0], b.shape[1]), epilogue.dtype)

    def lifted(matrix: Tensor) -> Tensor:
        return broadcast(matrix, (1, 1, 1, *matrix.shape))

    bias = None if bias is None else broadcast(bias, (1, bias.size))
    product.multiply([*map(lifted, epilogue.views(out))], epilogue, lifted(a), lifted(b), bias)
    return out
