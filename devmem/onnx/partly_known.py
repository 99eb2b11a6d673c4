"""Shapes that exporters join from numbers which the host knows and numbers which depend on data.

The device computes all of such a shape. If the host forgot its own part, a tensor's channels would
depend on data merely because its height does.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from devmem.memory.tensor import Tensor
from devmem.onnx.model import Node
from devmem.onnx.rule import Rule, SizeArray, Value, integers_of, on_device
from devmem.onnx.sizes import MOST_SIZES, MOVING, Sizes, fold_sizes
from devmem.onnx.tensors import Array
from devmem_shaders.sizes import varies

_FOLLOWED = {*MOVING, "Cast", "Equal", "Where"}
"""What lies between such a Concat and the Reshape, Resize, Pad or Expand that takes it."""


class PartlyKnown(SizeArray):
    """Its `values` hold None for what only the tensor holds."""

    def __init__(self, values: Array, tensor: Tensor) -> None:
        self.values, self._tensor = values, tensor
        self.shape, self.dtype = values.shape, tensor.dtype

    def numbers(self) -> list[Any]:
        pairs = zip(self.values.flat, integers_of(self._tensor), strict=True)
        return [read if known is None else known for known, read in pairs]

    def tensor(self) -> Tensor:
        return self._tensor


def with_known_parts(
    rule: Rule, node: Node, inputs: Sequence[Any], results: Sequence[Any]
) -> Sequence[Value]:
    """Return the device's results, with what the host knows of them."""
    starts = node.name == "Concat" or any(isinstance(x, PartlyKnown) for x in inputs)
    if not (starts and node.name in _FOLLOWED and all(map(_may_be_a_shape, [*inputs, *results]))):
        return results
    known = fold_sizes(rule, node, [*map(_known_part, inputs)])
    return results if known is None else [*map(_joined, known, results)]


def _may_be_a_shape(x: Any) -> bool:
    if x is None:
        return True
    is_small = not any(map(varies, x.shape)) and prod(x.shape) <= MOST_SIZES
    return is_small and x.dtype in (np.int64, bool)


def _known_part(x: Any) -> Any:
    if isinstance(x, PartlyKnown):
        return Sizes(x.values, x.dtype)
    return Sizes(np.full(x.shape, None), x.dtype) if isinstance(x, Tensor) else x


def _joined(known: Value, result: Any) -> Any:
    if not isinstance(known, Sizes) or all(n is not None for n in known.values.flat):
        return known
    if all(n is None for n in known.values.flat):
        return on_device(result)
    return PartlyKnown(known.values, on_device(result))
