"""Arithmetic and activations."""

from devmem import ops
from devmem.onnx.rule import Data, rule
from devmem.tensor import Tensor


@rule("Add")
def add(a: Data, b: Data) -> Tensor:
    return a + b


@rule("Relu")
def relu(x: Data) -> Tensor:
    return ops.relu(x)
