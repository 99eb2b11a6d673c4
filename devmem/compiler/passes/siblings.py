"""Joins products of one input with several weights, such as queries, keys and values."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import accumulate
from typing import Any

import numpy as np

from devmem.compiler.tracing import Graph, Node
from devmem.compiler.user_kernel import launch_in_place
from devmem.launch.expression import Expression
from devmem.launch.launch import slot_of
from devmem.memory.tensor import Tensor
from devmem.ops.general.indexing import concat
from devmem.ops.general.views import reshape, split
from devmem.ops.neural.linear import matrix_product
from devmem.ops.quantized.blocks import block_product
from devmem.runtime.trees import tensors_in
from devmem_shaders.kernels.formula import Apply
from devmem_shaders.sizes import same

_MOST_SIBLINGS = 3
"""More tend to belong to several layers, and their results would all be alive at once."""
_MOST_WEIGHT_BYTES = 8 << 20
"""Larger products gain nothing by one launch less, and take more memory while they are packed."""


def join_sibling_products(graph: Graph) -> None:
    """After fusion. It joins only results that are split into heads, which needs no copy."""
    if any(node.operator is launch_in_place for node in graph.nodes):
        return
    plain = {slot_of(x) for node in graph.nodes if not _splits_rows(node) for x in node.inputs}
    plain |= set(map(slot_of, tensors_in(graph.results)))
    uses, families = graph.uses(), defaultdict[Hashable, list[Node]](list)
    for node in graph.nodes:
        kind = _kind(node)
        unshared = kind and all(uses[slot_of(x)] == 1 for x in _weights(node).values())
        if unshared and slot_of(node.results) not in plain:
            families[kind].append(node)
    firsts = {family[0]: family for family in families.values() if _is_worth_joining(family)}
    makers = {slot_of(x): node for node in graph.nodes for x in node.outputs}
    done: set[Node] = set()

    def add(node: Node) -> None:
        done.update(family := firsts.get(node, [node]))
        for x in (x for each in family for x in each.inputs):  # later constants
            if (maker := makers.get(slot_of(x))) and maker not in done:
                add(maker)
        graph.source = node.source
        if len(family) > 1:
            graph.run(_join, family)
            graph.nodes[-1].results = [each.results for each in family]
        else:
            graph.nodes.append(node)

    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if node not in done:
            add(node)


def _splits_rows(node: Node) -> bool:
    if node.operator is not reshape:
        return False
    outer = node.inputs[0].shape[:-1]
    return same(node.results.shape[: len(outer)], outer)


def _weights(node: Node) -> dict[str, Tensor]:
    """The arguments that have something for each column."""
    others = [*node.arguments.items()][1:]
    return {name: x for name, x in others if isinstance(x, Tensor)}


def _kind(node: Node) -> Hashable:
    """Equal for products that can be joined, and None for other nodes."""
    if node.operator not in (matrix_product, block_product) or not node.formula:
        return None
    x, *constants = node.inputs
    if not slot_of(x).varies or any(slot_of(each).varies for each in constants):
        return None
    if constants[0].ndim != 2 or not (node.formula.formula == 0 or _addend(node) is not None):
        return None
    options = [
        getattr(each, "dtype", each) for name, each in node.arguments.items() if name != "epilogue"
    ]
    depth = constants[0].shape[1] if node.operator is block_product else None
    return node.operator, slot_of(x), node.results.dtype, depth, *options


def _addend(node: Node) -> Tensor | None:
    """The vector that its epilogue adds, if it does nothing else."""
    formula, result = node.formula, node.results
    if formula and formula.formula in (Apply("add", (0, 1)), Apply("add", (1, 0))):
        return next((x for x in formula.tensors if x.shape == result.shape[-1:]), None)
    return None


def _is_worth_joining(family: list[Node]) -> bool:
    nbytes = sum(x.nbytes for node in family for x in _weights(node).values())
    return 1 < len(family) <= _MOST_SIBLINGS and nbytes <= _MOST_WEIGHT_BYTES


def _join(family: list[Node]) -> None:
    first, widths = family[0], [node.results.shape[-1] for node in family]
    arguments: dict[str, Any] = first.arguments | {"epilogue": None}
    for name in _weights(first):
        axis = int(name == "b" and not first.arguments["trans_b"])
        arguments[name] = concat([node.arguments[name] for node in family], axis)
    addends, dtype = [*map(_addend, family)], first.results.dtype
    if any(x is not None for x in addends):
        parts: Any = [
            np.zeros(n, dtype) if x is None else x for x, n in zip(addends, widths, strict=True)
        ]
        arguments["epilogue"] = Expression.result(dtype).then("add", concat(parts))
    split(first.operator(**arguments), [*accumulate(widths[:-1])], -1)
