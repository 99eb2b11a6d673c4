"""Einstein's summation, determinants, running products and bits."""

from devmem import ops
from devmem.memory.tensor import Tensor
from devmem.onnx.rule import Data, Int, rule
from devmem.onnx.tensors import dtype_of


@rule("Einsum")
def einsum(*operands: Data, equation: str) -> Tensor:
    return ops.einsum(equation, *operands)


@rule("Det")
def det(x: Data) -> Tensor:
    return ops.det(x)


@rule("CumProd")
def cumulative_product(x: Data, axis: Int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return ops.cumprod(x, axis, exclusive=bool(exclusive), reverse=bool(reverse))


@rule("BitCast")
def bit_cast(x: Data, *, to: int) -> Tensor:
    return ops.bitcast(x, dtype_of(to, "The result"))
