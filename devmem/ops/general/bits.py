"""Reads a tensor's bits as another dtype."""

from numpy.typing import DTypeLike

from devmem.errors import DtypeError
from devmem.launch.assignment import assign
from devmem.launch.expression import Expression
from devmem.launch.layout import layout_of
from devmem.launch.operator import operator
from devmem.launch.primitives import empty
from devmem.memory.tensor import Tensor
from devmem.ops.checks import check_tensor
from devmem.spec import checked_dtype


@operator
def bitcast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """The same bits as a dtype of the same size. Any byte but 0 becomes True."""
    check_tensor("bitcast: x", x)
    dtype = checked_dtype(dtype)
    if dtype.itemsize != x.dtype.itemsize:
        raise DtypeError(f"bitcast: {x.dtype} and {dtype} differ in size.")
    out = empty(x.shape, dtype, layout_of(x))
    if dtype.kind == "b":
        assign(out, Expression.of(x).cast(dtype))
    else:
        assign(_as_integers(out), _as_integers(x))
    return out


def _as_integers(x: Tensor) -> Tensor:
    """A kernel would widen halves, and might change a NaN."""
    dtype = checked_dtype(f"u{x.dtype.itemsize}")
    return Tensor(x.device, x.shape, dtype, x.storage, x.strides, x.offset)
