"""Passes that fold batch norm into weights, and elementwise operators into their producers."""

import typing
from collections import Counter
from typing import Any

from devmem.compiler.passes.attention import fuse_attention
from devmem.compiler.passes.blocks import keep_blocks_packed
from devmem.compiler.passes.siblings import join_sibling_products
from devmem.compiler.passes.transformers import fuse_between_products
from devmem.compiler.passes.unit_axes import delay_reshapes
from devmem.compiler.tracing import Graph, Node
from devmem.compiler.user_kernel import launch_in_place
from devmem.launch.expression import Expression
from devmem.launch.launch import slot_of
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.ops.general.elementwise import evaluate
from devmem.ops.neural.convolution import correlate
from devmem.ops.neural.normalization import rescale, scale_channels
from devmem_shaders.sizes import same

_MOST_TERMS = 48
_MOST_SCALARS = 8
_MOST_TENSORS = 6
_MOST_EPILOGUE_TENSORS = 4
_MOST_EPILOGUE_STATEMENTS = 128
"""A kernel repeats its epilogue for each vector of a tile. An emulated GPU gets half as many."""


def fuse(graph: Graph) -> None:
    keep_blocks_packed(graph)
    fuse_attention(graph)
    fuse_between_products(graph)
    delay_reshapes(graph)
    _fold_channel_scales(graph)
    _Fuser(graph).run()
    join_sibling_products(graph)


def _fold_channel_scales(graph: Graph) -> None:
    """conv(x, w, b) * scale + shift is conv(x, w * scale, b * scale + shift)."""
    uses, nodes, graph.nodes = graph.uses(), graph.nodes, []
    convolutions: dict[Slot, Node] = {}
    replaced: set[Node] = set()
    for node in nodes:
        if node.operator is launch_in_place:
            convolutions.clear()
        if node.operator is not scale_channels:
            graph.nodes.append(node)
            foldable = node.operator is correlate and not node.arguments["channels_last"]
            # Halves could not hold the scaled weights, or a shift that nearly cancels them.
            if foldable and node.results.dtype != "float16" and uses[slot_of(node.results)] == 1:
                convolutions[slot_of(node.results)] = node
            continue
        x, scale, shift = node.arguments.values()
        producer = convolutions.get(slot_of(x))
        graph.source = node.source
        if producer and not any(slot_of(t).varies for t in (*producer.inputs[1:], scale, shift)):
            graph.source = producer.source
            graph.run(_correlate_scaled, producer.arguments, scale, shift)
            replaced.add(producer)
        else:
            graph.run(scale_channels.lower, x, scale, shift)  # as elementwise nodes, which fuse
        graph.nodes[-1].results = node.results
    graph.nodes = [node for node in graph.nodes if node not in replaced]


def _correlate_scaled(arguments: dict[str, Any], scale: Tensor, shift: Tensor) -> None:
    weights, bias = arguments["weights"], arguments["bias"]
    folded: dict[str, Any] = {
        "weights": rescale(weights, scale.reshape(-1, 1, 1, 1)),
        "bias": shift if bias is None else rescale(bias, scale, shift),
    }
    correlate(**(arguments | folded))


class _Fuser:
    """A producer with one consumer moves to the consumer's place, and the two become one node."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._uses: Counter[Slot] = graph.uses()
        self._producers: dict[Slot, Node] = {}
        self._absorbed: set[Node] = set()
        self._most_statements = _MOST_EPILOGUE_STATEMENTS // (1 + graph.device.target.emulated)
        self._epilogue_statements: dict[Node, float] = {}

    def run(self) -> None:
        for node in self._graph.nodes:
            if node.operator is launch_in_place:
                self._producers.clear()  # nothing moves past a write to its operands
            while node.operator is evaluate and self._absorb_one(node):
                pass
            if node.operator is evaluate or "epilogue" in node.operator.traits:
                self._producers[slot_of(node.results)] = node
        self._graph.nodes = [node for node in self._graph.nodes if node not in self._absorbed]

    def _absorb_one(self, node: Node) -> bool:
        expression: Expression = node.arguments["expression"]
        candidates = [self._producer(value, node.results) for value in expression.tensors]
        # Elementwise producers first, since an epilogue ends the node's growth.
        for producer in sorted(filter(None, candidates), key=lambda n: n.operator is not evaluate):
            joined = expression.inline(producer.results, typing.cast(Expression, producer.formula))
            statements = 0.0
            if producer.operator is not evaluate:
                statements = self._epilogue_statements.get(producer, 0) + expression.statements
            if statements <= self._most_statements and self._fits(producer, joined):
                self._epilogue_statements[node] = statements
                self._uses.subtract(
                    {slot_of(x) for x in node.inputs} & set(map(slot_of, producer.inputs))
                )
                node.operator, node.arguments = producer.operator, producer.with_formula(joined)
                if producer.operator is not evaluate:
                    node.source = producer.source
                self._absorbed.add(producer)
                return True
        return False

    def _producer(self, value: Tensor, result: Tensor) -> Node | None:
        slot = slot_of(value)
        same_work = same(value.shape, result.shape) and slot.varies == slot_of(result).varies
        return self._producers.get(slot) if same_work and self._uses[slot] == 1 else None

    def _fits(self, node: Node, expression: Expression) -> bool:
        alone = node.operator is evaluate
        own = 1 if alone else 3  # the result; two more for a product's factors
        return (
            own + len(expression.tensors) <= self._graph.device.target.bindings
            and len(expression.tensors) <= (_MOST_TENSORS if alone else _MOST_EPILOGUE_TENSORS)
            and len(expression.operands) - len(expression.tensors) <= _MOST_SCALARS
            and expression.terms <= _MOST_TERMS
        )
