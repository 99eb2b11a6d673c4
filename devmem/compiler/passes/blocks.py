"""Keeps weights in blocks packed, where a program dequantises them for a product or a lookup."""

from devmem.compiler.passes.rewriting import TRANSPOSE, Links, order_of, repeated, rewrite
from devmem.compiler.tracing import Graph, Node
from devmem.launch.expression import Expression
from devmem.memory.tensor import Tensor
from devmem.ops.general.indexing import take
from devmem.ops.neural.linear import matrix_product
from devmem.ops.quantized.blocks import BLOCK_MULTIPLE, block_product, unpacked


def keep_blocks_packed(graph: Graph) -> None:
    if any(node.operator is unpacked for node in graph.nodes):
        rewrite(graph, matrix_product, _multiply_packed)
        rewrite(graph, take, _gather_packed)


def _multiply_packed(links: Links, node: Node) -> Tensor | None:
    x, w, bias, transposed = (node.arguments[name] for name in ("a", "b", "bias", "trans_b"))
    if w.ndim != 2 or node.arguments["trans_a"]:
        return None
    while turn := links.producer(w, TRANSPOSE):
        w, transposed = turn.inputs[0], transposed ^ (order_of(turn) == (1, 0))
    source = links.producer(w, unpacked)
    if not source or not transposed or source.arguments["block"] % BLOCK_MULTIPLE:
        return None
    epilogue = node.formula
    if epilogue and bias is not None:
        epilogue = epilogue.inline(None, Expression.result(x.dtype).then("add", bias))
    weights = {name: value for name, value in source.arguments.items() if name != "length"}
    return block_product(x, **weights, quantize_x=False, epilogue=epilogue)


def _gather_packed(links: Links, node: Node) -> Tensor | None:
    table = node.arguments["x"]
    source = links.producer(table, unpacked)
    if not source or node.arguments["elementwise"] or node.arguments["axis"] == table.ndim - 1:
        return None
    rows = {
        name: repeated(node, x=value)
        for name, value in source.arguments.items()
        if isinstance(value, Tensor)
    }
    return repeated(source, **rows)
