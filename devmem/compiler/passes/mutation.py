"""Makes a user's kernel change the same tensors in a program as it does eagerly.

Eagerly, `reshape` always shares its input's memory and no other operator does. In a program an
operator may return a view, and `reshape` may copy, which only a write can tell.
"""

import functools
from typing import Any

from devmem.compiler.tracing import Graph
from devmem.compiler.user_kernel import launch_in_place
from devmem.launch.assignment import copy, dense
from devmem.launch.launch import slot_of
from devmem.launch.operator import Operator
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.ops.general.views import reshape
from devmem.runtime.trees import map_tensors, tensors_in


def with_aliases(graph: Graph, slots: set[Slot]) -> set[Slot]:
    """These values, and those that share their memory through `reshape`."""
    found, reshapes = {*slots}, [node for node in graph.nodes if node.operator is reshape]
    for node in [*reversed(reshapes), *reshapes]:  # up to each origin, then down to all its aliases
        ends = {slot_of(x) for x in (*node.inputs, *node.outputs)}
        if ends & found:
            found |= ends
    return found


def isolate_kernel_operands(graph: Graph) -> None:
    launches = [node for node in graph.nodes if node.operator is launch_in_place]
    exposed = with_aliases(graph, {slot_of(x) for node in launches for x in node.inputs})
    for node in graph.nodes:
        reads, makes = (
            any(slot_of(x) in exposed for x in xs) for xs in (node.inputs, node.outputs)
        )
        if (reads or makes) and node.operator not in (reshape, launch_in_place):
            node.operator = _without_views(node.operator, dense_results=makes)


def _without_views(original: Operator[..., Any], *, dense_results: bool) -> Operator[..., Any]:
    @functools.wraps(original.lower)
    def lower(**arguments: Any) -> Any:
        taken = {slot_of(x) for x in tensors_in(arguments)}

        def own(result: Tensor) -> Tensor:
            if slot_of(result) in taken:
                return copy(result)
            return dense(result) if dense_results else result

        return map_tensors(own, original.lower(**arguments))

    return Operator(lower)
