"""Operators that only rearrange. Inside a program they move no data unless they must."""

from collections.abc import Sequence

from devmem.errors import InvalidArgument
from devmem.graph.operator import empty, operator
from devmem.ops.checks import axis_of, check_tensor
from devmem.ops.elementwise import assign
from devmem.ops.layout import permuted, reshaped, view
from devmem.spec import Shape, dense_strides
from devmem.tensor import Tensor


@operator
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Permute the axes, or reverse them."""
    check_tensor("transpose: x", x)
    order = range(x.ndim)[::-1] if axes is None else [axis_of("transpose", k, x.ndim) for k in axes]
    if sorted(order) != list(range(x.ndim)):
        raise InvalidArgument(f"transpose: {axes} is not a permutation of {x.ndim} axes.")
    return permuted(x, order)


@operator
def reshape(x: Tensor, shape: Shape) -> Tensor:
    found = reshaped(x, shape)
    return view(copy(x), shape, dense_strides(shape)) if found is None else found


def copy(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """Inside an operator: a copy with its axes in this order in memory."""
    out = empty(x.shape, x.dtype, order)
    assign(out, x)
    return out


def dense(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """Inside an operator: the tensor itself if it has this layout, else a copy that has."""
    return x if x.strides == dense_strides(x.shape, order) else copy(x, order)
