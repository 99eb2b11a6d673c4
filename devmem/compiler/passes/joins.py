"""Lets a `concat` continue an earlier one, so that a dense block copies nothing.

A tensor can be written in place into only one join. `concat([a, b, c])` after `concat([a, b])`
therefore becomes the join of that result and c.
"""

from devmem.compiler.tracing import Graph
from devmem.launch.launch import slot_of
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.ops.general.indexing import concat


def continue_joins(graph: Graph) -> None:
    joined: dict[tuple[int, tuple[Slot, ...]], Tensor] = {}
    if not all(node.outputs for node in graph.nodes):  # a kernel may write to a part or a join
        return
    for node in graph.nodes:
        if node.operator is concat:
            tensors = node.arguments["tensors"]
            axis, parts = node.arguments["axis"] % node.results.ndim, (*map(slot_of, tensors),)
            for count in range(len(parts) - 1, 1, -1):
                if (earlier := joined.get((axis, parts[:count]))) is not None:
                    node.arguments["tensors"] = [earlier, *tensors[count:]]
                    break
            joined[axis, parts] = node.results
