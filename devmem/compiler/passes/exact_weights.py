"""Holds a product's f32 weights in 16 bits where that changes none of them.

Many models are trained in f16 or bf16, and only widened by their exporter. A product with few rows
takes as long as reading its weights does.
"""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

import devmem_shaders as kl
from devmem.compiler.passes.rewriting import TRANSPOSE, Links, repeated, rewrite
from devmem.compiler.tracing import Graph, Node
from devmem.launch.expression import Expression
from devmem.launch.launch import slot_of
from devmem.memory.spill import pieces
from devmem.memory.tensor import Tensor
from devmem.ops.general.elementwise import cast, evaluate
from devmem.ops.general.indexing import concat
from devmem.ops.general.views import reshape
from devmem.ops.neural.linear import matrix_product
from devmem.ops.quantized.blocks import block_product
from devmem_shaders.sizes import varies

_FEWEST_BYTES = 256 << 10
"""Smaller weights stay in the cache."""
_FIRST_LOOK = 256
_LARGEST_HALF = 65504
_scanned: dict[int, str | None] = {}
"""What `_scan` found, by the id of a frozen array."""


def narrow_exact_weights(graph: Graph) -> None:
    if graph.device.target.serial:
        rewrite(graph, matrix_product, _narrowed)
        rewrite(graph, block_product, _with_narrow_scales)


def _narrowed(links: Links, node: Node) -> Tensor | None:
    x, w, bias = (node.arguments[name] for name in ("a", "b", "bias"))
    is_matrix = w.ndim == 2 and w.dtype == np.float32 and not any(map(varies, w.shape))
    if not is_matrix or w.nbytes < _FEWEST_BYTES or 1 in w.shape or not slot_of(x).varies:
        return None
    if not (format := _format(links, w)) or not (epilogue := node.formula):
        return None
    if bias is not None:  # it would be packed with the weights
        epilogue = epilogue.inline(None, Expression.result(w.dtype).then("add", bias))
    return repeated(node, b=_converted(w, format), bias=None, epilogue=epilogue)


def _with_narrow_scales(links: Links, node: Node) -> Tensor | None:
    scales = node.arguments["scales"]
    format = scales.dtype == np.float32 and _format(links, scales)
    return repeated(node, scales=_converted(scales, format)) if format else None


def _converted(w: Tensor, format: str) -> Tensor:
    upper = Expression.apply(_upper_half, [Expression.of(w)], np.dtype("uint16"))
    return cast(w, "float16") if format == "f16" else evaluate(upper)


def _upper_half(x: kl.Value) -> kl.Value:
    return (x.bitcast(kl.u32) >> 16).cast(kl.u16)


def _format(links: Links, w: Tensor) -> str | None:
    """One that holds all its values: "bf16" or "f16"."""
    if node := links.producer(w, TRANSPOSE, reshape, concat):
        first, *others = {_format(links, x) for x in node.inputs}
        return None if others else first
    if (data := slot_of(w).data) is None:
        return None
    if id(data) not in _scanned:
        _scanned[id(data)] = _scan(data)
        weakref.finalize(data, _scanned.pop, id(data), None).atexit = False
    return _scanned[id(data)]


def _scan(data: NDArray[Any]) -> str | None:
    for name, holds in (("bf16", _is_bfloat16), ("f16", _is_float16)):
        parts = (piece.view(np.float32) for _, piece in pieces(data))
        if holds(data.ravel()[:_FIRST_LOOK]) and all(map(holds, parts)):
            return name
    return None


def _used_bits(values: NDArray[Any]) -> int:
    return int(np.bitwise_or.reduce(values.view(np.uint32)))


def _is_bfloat16(values: NDArray[Any]) -> bool:
    return not _used_bits(values) & 0xFFFF


def _is_float16(values: NDArray[Any]) -> bool:
    if _used_bits(values) & 0x1FFF or not abs(values).max(initial=0) <= _LARGEST_HALF:
        return False
    steps = values * 2.0**24  # of the smallest f16
    return bool((steps == np.rint(steps)).all())
