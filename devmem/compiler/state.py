"""Compiles a function for `stateful`: a state that grows is appended to, and never copied."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from devmem.compiler.fixed_function import FixedFunction
from devmem.compiler.tracing import Graph, append
from devmem.errors import InvalidArgument
from devmem.launch.generalising import UNRELATED_TO_SIZES, all_symbolic, extents_of, with_extents
from devmem.launch.launch import slot_of
from devmem.launch.size_map import at_examples
from devmem.memory.context import active
from devmem.memory.tensor import Tensor
from devmem.ops.general.indexing import concat
from devmem.ops.general.views import transpose
from devmem.runtime.inputs import Signatures
from devmem.runtime.state import Feed, Follows, SizeNames, StatePlan, listed, matching, plan_state
from devmem.runtime.trees import tensors_in
from devmem.spec import Signature, Spec
from devmem_shaders.sizes import same, varies
from devmem_shaders.symbols import Symbols


class Trace(Protocol):
    def __call__(self, signatures: Signatures, symbols: Symbols | None = None) -> Graph: ...


def traced_plan(
    trace: Trace,
    examples: Mapping[str, Signature],
    mapping: Mapping[str, str | int],
    outputs: Sequence[str],
    free: SizeNames,
) -> StatePlan:
    """It has no program yet."""
    state = [number for pattern in mapping for number in matching(pattern, [*examples])]
    graph = _probe(trace, (*examples.values(),), state, free)
    inputs = dict(zip(examples, graph.signatures, strict=True))
    plan = plan_state(mapping, inputs, at_examples(graph.results), outputs, free)
    if any(type(n) is Follows for feed in plan.feeds for n in feed.start):
        return plan  # the names of its sizes have told
    return plan._replace(feeds=_with_batches(trace, (*graph.signatures,), plan.feeds))


def _probe(trace: Trace, examples: Signatures, state: Sequence[int], free: SizeNames) -> Graph:
    """A trace that shows how results relate to inputs. Guessed sizes of a state may not fit."""
    known = {name for (number, _), name in free.items() if number not in state} - {"?"}
    unknown = {axis for axis, name in free.items() if axis[0] in state and name not in known}
    for size in (0, 1) if unknown else ():
        with suppress(InvalidArgument):
            graph = trace(with_extents(examples, dict.fromkeys(unknown, size)))
            if not graph.failure and all(x.size for x in tensors_in(graph.results)):
                return graph
    return trace(examples)


def _with_batches(trace: Trace, examples: Signatures, feeds: tuple[Feed, ...]) -> tuple[Feed, ...]:
    """An axis of a state follows another input's, if the function requires them to be equal."""
    symbols = Symbols()
    general = all_symbolic(examples, symbols)
    try:
        trace(general, symbols)
    except UNRELATED_TO_SIZES:
        raise
    except Exception:  # it takes only plain sizes
        return feeds
    state = {feed.input for feed in feeds}
    others = {axis: n for axis, n in extents_of(general).items() if axis[0] not in state}

    def start(feed: Feed, axis: int) -> int | Follows:
        size = general[feed.input][0][axis]
        tied = [other for other, n in others.items() if varies(n) and same(n, size)]
        if not tied or not feed.start[axis]:
            return feed.start[axis]
        if feed.start[axis] == 1:  # it may be meant to stay 1, and broadcast
            with suppress(InvalidArgument):
                wider = trace(with_extents(examples, dict.fromkeys(tied, 2)))
                if same(listed(wider.results)[feed.result].shape[axis], 1):
                    return 1
        return Follows(*tied[0])

    return tuple(x._replace(start=tuple(start(x, k) for k in range(len(x.start)))) for x in feeds)


def with_state(
    examples: list[Spec], names: SizeNames, feeds: Sequence[Feed]
) -> tuple[list[Spec], SizeNames]:
    """The inputs, and the axes that vary, when each state's growing axis comes first."""
    examples, moved = [*examples], dict(names)
    for number, _, start, outermost in feeds:
        x, order = examples[number], _order_of(len(start), outermost)
        examples[number] = Spec([dict(x.ranges).get(k, x.shape[k]) for k in order], x.dtype)
        moved = {axis: name for axis, name in moved.items() if axis[0] != number}
        for place, axis in enumerate(order):
            if (number, axis) in names or start[axis] == 0:
                moved[number, place] = names.get((number, axis), "?")
    return examples, moved


def _order_of(rank: int, outermost: int) -> list[int]:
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
    order = _order_of(new.ndim, axis)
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
    order = _order_of(x.ndim, axis)
    return transpose(x, [order.index(k) for k in range(x.ndim)]) if axis or always else x
