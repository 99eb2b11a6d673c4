"""Stacks the small tensors that a stage leaves for later ones, so that few cross between them.

Each costs a run an allocation, and each that is read a transfer. A detector may have hundreds.
"""

from collections.abc import Callable, Container
from typing import Any

from devmem.compiler.control import Reading
from devmem.compiler.tracing import Graph, Node, transfer
from devmem.launch.launch import slot_of
from devmem.launch.layout import Indices
from devmem.launch.size_map import sizes_in
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.ops.general.indexing import stack
from devmem.ops.general.views import sliced
from devmem.runtime.trees import map_tensors, tensors_in

_FEWEST_STACKED = 4
_MOST_BYTES = 1 << 16
"""Copying a larger one would take longer than allocating it."""


def stack_crossings(graph: Graph, movable: Container[Slot]) -> None:
    """Tensors share a stack if they are alike, and the same stages make, use and read them."""
    users: dict[Slot, list[Node]] = {}
    for node in graph.nodes:
        for slot in dict.fromkeys(map(slot_of, node.inputs)):
            users.setdefault(slot, []).append(node)
    returned, groups = {*map(slot_of, tensors_in(graph.results))}, dict[Any, list[Tensor]]()
    for node in graph.nodes:
        for x in () if node.transfers else node.outputs:
            later = [n for n in users.get(slot_of(x), ()) if n.stage > node.stage or n.transfers]
            is_small = not sizes_in(x.shape) and 0 < x.nbytes <= _MOST_BYTES
            stays = slot_of(x) in returned or not _at_most_one_read(later)
            if later and is_small and slot_of(x) in movable and not stays:
                uses = frozenset((n.stage, n.transfers) for n in later)
                groups.setdefault((node.stage, uses, x.shape, x.dtype), []).append(x)
    before: list[Node] = []
    after: list[Node] = []
    dropped: set[Node] = set()
    for (made, uses, shape, _), parts in groups.items():
        if len(parts) < _FEWEST_STACKED:
            continue
        after.append(stacking := _node(graph, made, stack, parts))
        for stage, is_read in sorted(uses):
            found = [n for x in parts for n in users[slot_of(x)]]
            found = [n for n in found if (n.stage, n.transfers) == (stage, is_read)]
            if is_read:
                dropped.update(found)
                after.append(_one_read(stacking.results, found))
            else:
                rows = [(k, *(Indices(0, n) for n in shape)) for k in range(len(parts))]
                before.append(slicing := _node(graph, stage, sliced, stacking.results, rows))
                _substitute(found, dict(zip(map(slot_of, parts), slicing.results, strict=True)))
    if after:
        kept = (node for node in graph.nodes if node not in dropped)
        graph.nodes = sorted([*before, *kept, *after], key=lambda node: node.stage)


def _at_most_one_read(users: list[Node]) -> bool:
    """Branches, loops and lists take whole tensors."""
    return [type(n.arguments["what"]) for n in users if n.transfers] in ([], [Reading])


def _node(graph: Graph, stage: int, operator: Callable[..., Any], *arguments: Any) -> Node:
    graph.run(operator, *arguments)
    (node := graph.nodes.pop()).stage = stage
    return node


def _one_read(whole: Tensor, reads: list[Node]) -> Node:
    reading = Reading()
    reading.symbols += (number for node in reads for number in node.arguments["what"].symbols)
    return Node(transfer, {"what": reading, "tensors": [whole]}, [], stage=reads[0].stage)


def _substitute(nodes: list[Node], values: dict[Slot, Tensor]) -> None:
    for node in dict.fromkeys(nodes):
        node.arguments = map_tensors(lambda x: values.get(slot_of(x), x), node.arguments)
