"""Lets elementwise operators fuse into a producer across a reshape that drops an axis of 1.

A convolution over one axis runs as one over two, and so ends in such a reshape.
"""

from functools import partial

from devmem.compiler.passes.rewriting import Links, rewrite
from devmem.compiler.tracing import Graph, Node
from devmem.launch.expression import Expression
from devmem.launch.launch import slot_of
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.ops.general.elementwise import evaluate
from devmem.ops.general.views import reshape
from devmem.spec import Shape
from devmem_shaders.sizes import same


def delay_reshapes(graph: Graph) -> None:
    """f(reshape(y), z) is reshape(f(y, z with that axis added))."""
    rewrite(graph, evaluate, partial(_before_the_reshape, set()))


def _before_the_reshape(moved: set[Slot], links: Links, node: Node) -> Tensor | None:
    expression: Expression = node.arguments["expression"]
    shape = node.results.shape
    whole = [x for x in expression.tensors if same(x.shape, shape)]
    # A reshape of any other operand would keep its own formula from fusing.
    if any(links.producer(x, evaluate, sole=True) for x in whole):
        return None
    sources = (y for x in whole if (y := _source(links, x)) is not None and _fuses(links, y, moved))
    axis = next((k for y in sources for k in _unit_axes(y.shape, shape)), None)
    if axis is None:
        return None

    def with_the_axis(x: Tensor) -> Tensor:
        padded = (1,) * (len(shape) - x.ndim) + x.shape
        wanted, source = (*padded[:axis], 1, *padded[axis:]), _source(links, x)
        return source if source is not None and same(source.shape, wanted) else reshape(x, wanted)

    operands = (with_the_axis(x) if isinstance(x, Tensor) else x for x in expression.operands)
    result = evaluate(expression._replace(operands=tuple(operands)))
    moved.add(slot_of(result))
    return reshape(result, shape)


def _source(links: Links, x: Tensor) -> Tensor | None:
    node = links.producer(x, reshape)
    return node.inputs[0] if node else None


def _fuses(links: Links, x: Tensor, moved: set[Slot]) -> bool:
    node = links.producers.get(slot_of(x))
    return slot_of(x) in moved or (node is not None and "epilogue" in node.operator.traits)


def _unit_axes(longer: Shape, shape: Shape) -> list[int]:
    """Those without which `longer` is `shape`."""
    return [k for k in range(len(shape) + 1) if same(longer, (*shape[:k], 1, *shape[k:]))]
