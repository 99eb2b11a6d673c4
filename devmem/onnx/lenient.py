"""Inputs that onnx's checks refuse and ONNX Runtime takes, restated in the form that onnx wants."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from devmem.onnx.model import Node
from devmem.onnx.rule import on_device
from devmem_shaders.sizes import example


def standard_inputs(node: Node, inputs: list[Any]) -> list[Any]:
    padded: list[Any] = [*inputs, None, None]
    first, second = padded[:2]
    match node.name:
        case "Concat":
            return _with_matching_empties(inputs, node.attributes.get("axis", 1))
        case "Gemm" if len(first.shape) == 1 and node.schema and node.schema.since_version < 29:
            return [on_device(first)[None], *inputs[1:]]
        case "Pad" if isinstance(second, np.ndarray) and second.shape[:-1] == (1,):
            return [first, second[0], *inputs[2:]]
        case "Squeeze" if isinstance(second, np.ndarray) and second.ndim == 1:
            return [first, np.array(sorted({*second}), second.dtype) if second.size else None]
    return inputs


def _with_matching_empties(parts: Sequence[Any], axis: int) -> list[Any]:
    """A part that adds nothing may have any other extents, such as a cache before its first use."""
    shapes = [[*map(example, part.shape)] for part in parts]
    filled = [k for k, shape in enumerate(shapes) if 0 not in shape]
    if not filled or not -len(shapes[filled[0]]) <= axis < len(shapes[filled[0]]):
        return list(parts)
    model, wanted = parts[filled[0]], shapes[filled[0]].copy()
    wanted[axis] = 0

    def matching(part: Any, shape: list[int]) -> Any:
        is_stray = len(shape) == len(wanted) and shape != wanted and shape[axis] == 0
        if not (is_stray and part.dtype == model.dtype and part.shape[axis] == 0):
            return part
        whole = model if isinstance(model, np.ndarray) else on_device(model)
        return whole[(*[slice(None)] * (axis % len(wanted)), slice(0))]

    return [*map(matching, parts, shapes)]
