"""Finds the normalisations and rotations that transformers spell out between their products."""

from collections.abc import Iterator
from typing import Any

from devmem.compiler.passes.rewriting import Links, repeated, rewrite
from devmem.compiler.tracing import Graph, Node
from devmem.launch.expression import Expression
from devmem.memory.tensor import Tensor
from devmem.ops.general.elementwise import evaluate
from devmem.ops.general.indexing import concat
from devmem.ops.general.reductions import reduce
from devmem.ops.general.views import sliced
from devmem.ops.neural.attention import rotate
from devmem.ops.neural.normalization import normalized
from devmem_shaders.kernels.normalization import ROOT_MEAN_SQUARE
from devmem_shaders.sizes import same, varies


def fuse_between_products(graph: Graph) -> None:
    rewrite(graph, evaluate, _join)


def _join(links: Links, node: Node) -> Tensor | None:
    for rule in (_rms_norm, _scaled_norm, _rotation):
        if (result := rule(links, node.results)) is not None:
            return result
    return None


def _either_order(operands: list[Any] | None) -> list[list[Any]]:
    both = operands and all(isinstance(x, Tensor) for x in operands)
    return [operands, operands[::-1]] if operands and both else []


def _rms_norm(links: Links, y: Tensor) -> Tensor | None:
    """x / sqrt(mean(x**2) + epsilon)."""
    for x, radicand in _quotients_by_roots(links, y):
        terms = links.arguments(radicand, "add")
        for mean, epsilon in (terms, terms[::-1]) if terms else ():
            node, number = links.producer(mean, reduce), links.number(epsilon)
            fits = same(x.shape, y.shape)
            if node and number is not None and fits and _is_mean_square(links, node, x):
                return normalized(x, node.arguments["axes"], ROOT_MEAN_SQUARE, number)
    return None


def _quotients_by_roots(links: Links, y: Tensor) -> Iterator[tuple[Tensor, Any]]:
    """Each x and r for which y is x / sqrt(r)."""
    x, root = links.arguments(y, "divide") or (None, None)
    if isinstance(x, Tensor):
        yield x, links.argument(root, "sqrt")
    for x, factor in _either_order(links.arguments(y, "multiply")):
        one, root = links.arguments(factor, "divide") or (1, links.argument(factor, "reciprocal"))
        yield x, links.argument(factor, "rsqrt")
        if links.number(one) == 1:
            yield x, links.argument(root, "sqrt")


def _is_mean_square(links: Links, node: Node, x: Any) -> bool:
    squares, name, _, keepdims, epilogue = node.arguments.values()
    factors = links.arguments(squares, "square") or links.arguments(squares, "multiply") or [None]
    return name == "mean" and keepdims and not epilogue and all(each is x for each in factors)


def _scaled_norm(links: Links, y: Tensor) -> Tensor | None:
    """A root mean square norm takes in the vector that it is multiplied by."""
    for x, scale in _either_order(links.arguments(y, "multiply")):
        node = links.producer(links.uncast(x, sole=True), normalized, sole=True)
        if node and node.arguments["kind"] == ROOT_MEAN_SQUARE and scale.ndim == 1:
            bare = all(node.arguments[name] is None for name in ("scale", "bias", "stored"))
            if bare and same(x.shape, y.shape):
                return repeated(node, scale=scale, stored=Expression.result(y.dtype))
    return None


def _rotation(links: Links, y: Tensor) -> Tensor | None:
    """x * cos + concat([-x2, x1]) * sin, where x1 and x2 are the halves of x's rows."""
    for plain, turned in _either_order(links.arguments(y, "add")):
        for x, cos in _either_order(links.arguments(plain, "multiply", sole=True)):
            for swapped, sin in _either_order(links.arguments(turned, "multiply", sole=True)):
                rows = all(same(each.shape[-1:], y.shape[-1:]) for each in (cos, sin))
                if rows and same(x.shape, y.shape) and _swaps_halves(links, swapped, x):
                    return rotate(x, cos, sin, x.shape[-1], False)
    return None


def _swaps_halves(links: Links, swapped: Tensor, x: Tensor) -> bool:
    node = links.producer(swapped, concat)
    if not node or len(node.inputs) != 2 or node.arguments["axis"] not in (-1, x.ndim - 1):
        return False
    if x.dtype.kind != "f" or varies(x.shape[-1]) or x.shape[-1] % 2:
        return False
    negated, first = node.inputs
    second = links.argument(negated, "negative")
    return _is_half(links, first, x, 0) and _is_half(links, second, x, x.shape[-1] // 2)


def _is_half(links: Links, half: Any, x: Tensor, start: int) -> bool:
    node = links.producer(half, sliced)
    if (
        not node
        or node.inputs[0] is not x
        or not same(half.shape, (*x.shape[:-1], x.shape[-1] // 2))
    ):
        return False
    (parts,) = (
        p for p, y in zip(node.arguments["selections"], node.outputs, strict=True) if y is half
    )
    return all(getattr(part, "step", 0) == 1 for part in parts) and same(parts[-1].start, start)
