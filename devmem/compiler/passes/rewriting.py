"""Replaces groups of a graph's nodes by other operator calls."""

import inspect
from collections.abc import Callable
from typing import Any

import devmem_shaders as kl
from devmem.compiler.tracing import Graph, Node
from devmem.compiler.user_kernel import launch_in_place
from devmem.launch.expression import Expression
from devmem.launch.launch import slot_of
from devmem.launch.operator import Operator
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.ops.checks import axes_of
from devmem.ops.general import views
from devmem.ops.general.elementwise import evaluate
from devmem.runtime.trees import tensors_in
from devmem_shaders.kernels.formula import Apply
from devmem_shaders.sizes import same, varies


def operator_of(function: Callable[..., Any]) -> Operator[..., Any]:
    """The operator that a public function wraps."""
    found: Operator[..., Any] = inspect.unwrap(function, stop=lambda f: isinstance(f, Operator))
    return found


TRANSPOSE, BROADCAST = operator_of(views.transpose), operator_of(views.broadcast_to)


def order_of(transposition: Node) -> tuple[int, ...]:
    axes, rank = transposition.arguments["axes"], transposition.results.ndim
    return tuple(range(rank))[::-1] if axes is None else axes_of("transpose", axes, rank)


class Links:
    """What a rule knows of a node, and of those before it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers: dict[Slot, Node] = {}
        self.uses = graph.uses()

    def note(self, node: Node) -> None:
        self.producers |= dict.fromkeys(map(slot_of, node.outputs), node)

    def producer(self, x: Any, *operators: Operator[..., Any], sole: bool = False) -> Node | None:
        """The node that made x, if it is of one of these. With `sole`, only one node reads x."""
        node = self.producers.get(slot_of(x)) if isinstance(x, Tensor) else None
        found = node and node.operator in operators and (not sole or self.uses[slot_of(x)] <= 1)
        return node if found else None

    def expression(self, x: Any, *, sole: bool = False) -> Expression | None:
        node = self.producer(x, evaluate, sole=sole)
        return node.formula if node else None

    def arguments(self, x: Any, function: Any, *, sole: bool = False) -> list[Any] | None:
        """The tensors and numbers that x is this elementwise function of."""
        expression = self.expression(x, sole=sole)
        if not expression or isinstance(expression.formula, int):
            return None
        leaves = [_without_cast(each, expression) for each in expression.formula.arguments]
        if expression.formula.function != function or not all(isinstance(k, int) for k in leaves):
            return None
        return [expression.operands[k] for k in leaves]

    def argument(self, x: Any, function: Any, *, sole: bool = False) -> Any:
        """The same for a function of one argument."""
        return (self.arguments(x, function, sole=sole) or [None])[0]

    def number(self, x: Any) -> float | None:
        """The one value that x is known to hold everywhere."""
        if not isinstance(x, Tensor):
            return None if x is None or varies(x) else float(x)
        if node := self.producer(x, BROADCAST, views.reshape):
            return self.number(node.inputs[0])
        data = slot_of(x).data
        return float(data.item()) if data is not None and same(x.size, 1) else None

    def uncast(self, x: Tensor, *, sole: bool = False) -> Tensor:
        """The floats that x was converted from, or x."""
        for type in (kl.f32, kl.f16):
            source = self.argument(x, type, sole=sole)
            if isinstance(source, Tensor) and source.dtype.kind == "f":
                return self.uncast(source, sole=sole)
        return x


def _without_cast(formula: Any, whole: Expression) -> Any:
    """A number stands under a cast, which gives it its type."""
    if isinstance(formula, Apply) and isinstance(formula.function, kl.Type):
        (leaf,) = formula.arguments
        if isinstance(leaf, int) and not isinstance(whole.operands[leaf], Tensor):
            return leaf
    return formula


def repeated(node: Node, **changes: Any) -> Tensor:
    """Call the node's operator again, with some other arguments."""
    result: Tensor = node.operator(**node.arguments | changes)
    return result


Rule = Callable[[Links, Node], Tensor | None]
"""Returns the result of its last operator call, which replaces the node's. Or it calls none."""


def rewrite(graph: Graph, operator: Operator[..., Any], rule: Rule) -> None:
    """Apply the rule to each call of the operator, and drop what only the replaced nodes needed."""
    if not any(node.operator is operator for node in graph.nodes):
        return
    links, nodes, graph.nodes = Links(graph), graph.nodes, []
    released: set[Slot] = set()
    for node in nodes:
        start, graph.source = len(graph.nodes), node.source
        if node.operator is launch_in_place:
            links.producers.clear()  # nothing moves past a write to its operands
        links.note(node)
        if node.operator is operator and graph.run(rule, links, node) is not None:
            graph.nodes[-1].results = node.results
            released.update(map(slot_of, node.inputs))
        else:
            graph.nodes.append(node)
        for added in graph.nodes[start:]:
            links.note(added)
    needed, kept = {*map(slot_of, tensors_in(graph.results))}, []
    for node in reversed(graph.nodes):
        results = {*map(slot_of, node.outputs)}
        is_unused = results & released and not results & needed
        (released if is_unused else needed).update(map(slot_of, node.inputs))
        kept += [] if is_unused else [node]
    graph.nodes = kept[::-1]
