"""Determinants."""

from math import prod

import devmem_shaders as kl
from devmem.errors import ShapeError
from devmem.launch.assignment import dense
from devmem.launch.expression import Expression
from devmem.launch.layout import picked
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.checks import FLOATS, check_tensor, ranks_from
from devmem.ops.general.reductions import reduce
from devmem_shaders.kernels.elimination import eliminate
from devmem_shaders.sizes import pinned, same


@operator
def det(x: Tensor) -> Tensor:
    """The determinant of each square matrix in the last two axes."""
    check_tensor("det: x", x, rank=ranks_from(2), dtypes=FLOATS)
    if x.shape[-2] != x.shape[-1]:
        raise ShapeError(f"det: the matrices of the shape {x.shape} are not square.")
    count, size = prod(x.shape[:-2]), pinned(x.shape[-1])
    if same(count, 0):
        return empty(x.shape[:-2], x.dtype)
    matrices, pivots = dense(x).reshape(count, size, size), empty((size, count), "float32")
    for left in range(size, 0, -1):
        rest = empty((count, left - 1, left - 1), "float32") if left > 1 else None
        operands = rest, picked(pivots, 0, left - 1), matrices
        general = [None if each is None else kl.general(each) for each in operands]
        launch(eliminate, (count, left), *general, target().lanes())
        matrices = matrices if rest is None else rest
    return reduce(pivots, "prod", (0,), False, Expression.result(x.dtype)).reshape(x.shape[:-2])
