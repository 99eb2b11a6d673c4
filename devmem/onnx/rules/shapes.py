"""Operators that rearrange."""

from math import prod

from devmem.onnx.rule import Data, rule
from devmem.tensor import Tensor


@rule("Flatten")
def flatten(x: Data, *, axis: int = 1) -> Tensor:
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))
