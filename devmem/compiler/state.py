"""Compiles a function for `stateful`: a state that grows is appended to, and never copied."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from devmem.compiler.fixed_function import FixedFunction
from devmem.compiler.tracing import Graph, append
from devmem.errors import InvalidArgument, OutOfRange, ShapeError
from devmem.launch.launch import slot_of
from devmem.memory.context import active
from devmem.memory.tensor import Tensor
from devmem.ops.general.indexing import concat
from devmem.ops.general.views import transpose
from devmem.runtime.inputs import Signatures
from devmem.runtime.state import Feed, SizeNames, listed
from devmem.spec import Spec


def probe(
    trace: Callable[[Signatures], Graph],
    examples: Signatures,
    state: Sequence[int],
    free: SizeNames,
) -> Graph:
    """A trace that shows how results relate to inputs. Guessed sizes of a state may not fit."""
    known = {name for (number, _), name in free.items() if number not in state} - {"?"}
    unknown = {axis for axis, name in free.items() if axis[0] in state and name not in known}
    for size in (0, 1) if unknown else ():
        shapes = (
            tuple(size if (k, axis) in unknown else n for axis, n in enumerate(x[0]))
            for k, x in enumerate(examples)
        )
        with suppress(ShapeError, OutOfRange, InvalidArgument):
            graph = trace(tuple((a, *x[1:]) for a, x in zip(shapes, examples, strict=True)))
            if not graph.failure and all(x.size for x in listed(graph.results)):
                return graph
    return trace(examples)


def with_state(
    examples: list[Spec], names: SizeNames, feeds: Sequence[Feed]
) -> tuple[list[Spec], SizeNames]:
    """The inputs, and the axes that vary, when each state's growing axis comes first."""
    examples, moved = [*examples], dict(names)
    for number, _, start, outermost in feeds:
        x, order = examples[number], order_of(len(start), outermost)
        examples[number] = Spec([dict(x.ranges).get(k, x.shape[k]) for k in order], x.dtype)
        moved = {axis: name for axis, name in moved.items() if axis[0] != number}
        for place, axis in enumerate(order):
            if (number, axis) in names or start[axis] == 0:
                moved[number, place] = names.get((number, axis), "?")
    return examples, moved


def order_of(rank: int, outermost: int) -> list[int]:
    return sorted(range(rank), key=lambda axis: axis != outermost)


class WithState:
    """The function, with each state's growing axis first in its input and its result."""

    def __init__(self, function: FixedFunction, feeds: Sequence[Feed]) -> None:
        self._function, self._feeds = function, feeds

    def __call__(self, *inputs: Tensor) -> Any:
        graph, given = active(), [*inputs]
        assert isinstance(graph, Graph)
        for feed in self._feeds:
            given[feed.input] = _moved_back(inputs[feed.input], feed.outermost)
        results = self._function.inline(graph.device, given)
        flat = listed(results)
        for feed in self._feeds:
            held, old, new = inputs[feed.input], given[feed.input], flat[feed.result]
            flat[feed.result] = _next_state(graph, held, old, new, feed.outermost)
        return dict(zip(results, flat, strict=True)) if isinstance(results, dict) else tuple(flat)


def _next_state(graph: Graph, held: Tensor, old: Tensor, new: Tensor, axis: int) -> Tensor:
    order = order_of(new.ndim, axis)
    if not all(node.outputs for node in graph.nodes if not node.transfers):
        return transpose(new, order)  # a kernel may write to either
    if slot_of(new) is slot_of(old):
        return append(held, [])
    joins = (k for k, x in enumerate(graph.nodes) if x.operator is concat and x.results is new)
    if (place := next(joins, None)) is not None:
        first, *rest = (join := graph.nodes[place]).arguments["tensors"]
        if first is old and join.arguments["axis"] % new.ndim == axis:
            later, graph.nodes = graph.nodes[place + 1 :], graph.nodes[:place]
            grown = append(held, [transpose(x, order) for x in rest])
            _moved_back(grown, axis, always=True)
            graph.nodes[-1].results = new
            for node in graph.nodes[place:]:
                node.stage = join.stage
            graph.nodes += later
            return grown
    return transpose(new, order) if axis else new


def _moved_back(x: Tensor, axis: int, *, always: bool = False) -> Tensor:
    order = order_of(x.ndim, axis)
    return transpose(x, [order.index(k) for k in range(x.ndim)]) if axis or always else x
