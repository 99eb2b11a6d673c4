"""Finds attention that is spelled out as two products and a softmax, and makes it one operator."""

from math import prod
from typing import NamedTuple

import devmem_shaders as kl
from devmem.compiler.passes.rewriting import (
    BROADCAST,
    TRANSPOSE,
    Links,
    operator_of,
    order_of,
    rewrite,
)
from devmem.compiler.tracing import Graph, Node
from devmem.launch.expression import Expression
from devmem.launch.launch import slot_of
from devmem.memory.tensor import Tensor
from devmem.ops.general.indexing import tile
from devmem.ops.general.views import broadcast_to, reshape, sliced, transpose
from devmem.ops.neural.attention import OWN_BINDINGS, WIDEST_HEAD, attend
from devmem.ops.neural.linear import matrix_product
from devmem.ops.neural.normalization import normalized
from devmem.spec import Dtype, Shape
from devmem_shaders.kernels.attention import Zeroed
from devmem_shaders.kernels.formula import Apply
from devmem_shaders.kernels.normalization import SOFTMAX, SOFTMAX_IN_HALVES
from devmem_shaders.sizes import same, varies

_MOST_TERMS = 48
_MOST_TENSORS = 3
_MOST_NUMBERS = 6
_CHEAP = {
    *("add", "subtract", "multiply", "negative", "minimum", "maximum", "where", "abs"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "invert"),
}
_TILE = operator_of(tile)


def fuse_attention(graph: Graph) -> None:
    rewrite(graph, matrix_product, _join)
    rewrite(graph, attend, _absorb_operands)


class _Scores(NamedTuple):
    product: Node
    scoring: Expression
    shapes: list[tuple[Tensor, Shape]]
    """Each tensor of `scoring`, and the shape that the scores have where it comes in."""


def _join(links: Links, node: Node) -> Tensor | None:
    """`node` is the product of the weights and the values, or of their transposes."""
    if not _is_plain(node) or node.arguments["epilogue"]:
        return None
    a, b, trans_b = (node.arguments[name] for name in ("a", "b", "trans_b"))
    shape, dtype = node.results.shape, node.results.dtype
    if (result := _attention(links, a, b, trans_b, shape, dtype)) is not None:
        return result
    if not trans_b:
        turn = links.producer(b, TRANSPOSE, sole=True)
        if not turn or order_of(turn) != _last_two_swapped(b):
            return None
        b = turn.inputs[0]
    result = _attention(links, b, a, True, (*shape[:-2], shape[-1], shape[-2]), dtype)
    return None if result is None else _swapped(result)


def _attention(
    links: Links, weights: Tensor, v: Tensor, is_transposed: bool, shape: Shape, dtype: Dtype
) -> Tensor | None:
    """weights @ v, which has this shape, if the weights come from a softmax of a product."""
    softmax, zeroed = _softmax(links, weights)
    found = softmax and _scores(links, softmax.arguments["x"], _MOST_TERMS)
    if not (softmax and found and _is_head(shape[-1]) and same(shape[:-1], weights.shape[:-1])):
        return None
    product, scoring, shapes = found
    if (beta := softmax.arguments["parameter"]) != 1:
        if beta > 1 and scoring.terms > 1:  # a mask of the lowest number would overflow
            return None
        scoring = scoring.then("multiply", beta)
    if not _fits(links, scoring) or len(shapes) != len(scoring.tensors):
        return None
    # Axes that an exporter merged for a product can be split again as views.
    own = {id(x): level for x, level in shapes}
    outer = max([product.results.shape, softmax.results.shape, shape, *own.values()], key=len)[:-2]
    scoring = scoring.rearranged(lambda x: _regrouped(x, own[id(x)], outer))
    q, k = (_regrouped(product.arguments[name], product.results.shape, outer) for name in "ab")
    k = k if product.arguments["trans_b"] else _swapped(k)
    v = _regrouped(_swapped(v) if is_transposed else v, shape, outer)
    q, k, v = (_with_outer(x, outer) for x in (q, k, v))
    result = attend(q, k, v, scoring, 1.0, zeroed, False, Expression.result(dtype))
    return result if same(result.shape, shape) else reshape(result, shape)


def _is_plain(product: Node) -> bool:
    a, b, bias, trans_a = (product.arguments[name] for name in ("a", "b", "bias", "trans_a"))
    matrices = min(a.ndim, b.ndim) >= 2 and a.dtype.kind == "f"
    return bool(matrices and bias is None and not trans_a and slot_of(product.results).varies)


def _is_head(extent: int) -> bool:
    return not varies(extent) and 0 < extent <= WIDEST_HEAD


def _fits(links: Links, scoring: Expression) -> bool:
    room = min(links.graph.device.target.bindings - OWN_BINDINGS, _MOST_TENSORS)
    small = scoring.terms <= _MOST_TERMS and scoring.numbers <= _MOST_NUMBERS
    return small and len(scoring.tensors) <= room


def _regrouping(links: Links, x: Tensor) -> Tensor | None:
    """What x is a reshape of, if that keeps the matrices and nothing else reads x."""
    node = links.producer(x, reshape, sole=True)
    return node.inputs[0] if node and same(node.inputs[0].shape[-2:], x.shape[-2:]) else None


def _softmax(links: Links, x: Tensor) -> tuple[Node | None, Zeroed]:
    """The softmax over rows that nothing but x needs, and what x makes of its NaNs."""
    x = links.uncast(x, sole=True)
    if (earlier := _regrouping(links, x)) is not None:
        return _softmax(links, earlier)
    zeroed, readers = Zeroed.NONE, 1
    if guard := links.arguments(x, "where", sole=True):
        shape, (condition, zero, x) = x.shape, guard
        tested = links.argument(condition, "isnan", sole=True)
        if tested is not x or links.number(zero) != 0 or not same(x.shape, shape):
            return None, zeroed
        zeroed, readers = Zeroed.UNDEFINED, 2
    node = links.producer(x, normalized)
    if not node or links.uses[slot_of(x)] != readers or x.ndim < 2:
        return None, zeroed
    is_softmax = node.arguments["kind"] in (SOFTMAX, SOFTMAX_IN_HALVES)
    return node if is_softmax and node.arguments["axes"] == (x.ndim - 1,) else None, zeroed


def _scores(links: Links, x: Tensor, depth: int) -> _Scores | None:
    """The product that x is an elementwise formula of."""
    if node := links.producer(x, matrix_product, sole=True):
        if not _is_plain(node) or not _is_head(node.arguments["a"].shape[-1]) or not node.formula:
            return None
        return _Scores(node, node.formula, [(each, x.shape) for each in node.formula.tensors])
    if depth and (earlier := _regrouping(links, x)) is not None:
        return _scores(links, earlier, depth - 1)
    expression = links.expression(x, sole=True) if depth else None
    if not expression:
        return None
    expression = _with_numbers(links, expression)
    for operand in expression.tensors:
        if same(operand.shape, x.shape) and (found := _scores(links, operand, depth - 1)):
            others = {id(each): each for each in expression.tensors if each is not operand}
            shapes = [*found.shapes, *((each, x.shape) for each in others.values())]
            return _Scores(found.product, expression.inline(operand, found.scoring), shapes)
    return None


def _last_two_swapped(x: Tensor) -> tuple[int, ...]:
    return *range(x.ndim - 2), x.ndim - 1, x.ndim - 2


def _swapped(x: Tensor) -> Tensor:
    return transpose(x, _last_two_swapped(x))


def _with_outer(x: Tensor, outer: Shape) -> Tensor:
    return x if same(x.shape[:-2], outer) else broadcast_to(x, (*outer, *(1, 1, *x.shape)[-2:]))


def _regrouped(x: Tensor, shape: Shape, outer: Shape) -> Tensor:
    """x, whose outer axes broadcast to those of `shape`, for the same matrices under `outer`."""
    if same(shape[:-2], outer) or x.ndim <= 2:
        return x
    return reshape(_with_outer(x, shape[:-2]), (*outer, *x.shape[-2:]))


def _absorb_operands(links: Links, node: Node) -> Tensor:
    """Read queries, keys, values and masks at their sources, with no copies of them."""
    arguments, shape = dict(node.arguments), node.results.shape
    q, k = (_source(links, arguments[name], scaled=True) for name in "qk")
    v = _source(links, arguments["v"], scaled=False)
    if not same(q.shape[-3:], arguments["q"].shape[-3:]):
        q = _Source.of(arguments["q"])
    if not same(k.shape[-3:-2], v.shape[-3:-2]):
        k, v = (_Source.of(arguments[name]) for name in "kv")
    arguments["scoring"] = _with_masks(links, arguments["scoring"], (shape[-2], k.shape[-2]))
    arguments["scale"] *= q.scale * k.scale
    arguments |= {"q": _with_outer(q.view(), shape[:-2]), "k": k.view(), "v": v.view()}
    return attend(**arguments)


def _with_masks(links: Links, scoring: Expression, matrix: Shape) -> Expression:
    """Compute in the kernel each mask that is as large as the scores, if that is cheap."""
    pending = scoring.tensors
    while pending:
        mask = pending.pop()
        inner = _mask_formula(links, mask) if same(mask.shape[-2:], matrix) else None
        inner = inner and _with_numbers(links, inner)
        if inner and _fits(links, joined := scoring.inline(mask, inner)):
            scoring = joined
            pending += inner.tensors
    return scoring


def _with_numbers(links: Links, expression: Expression) -> Expression:
    """Constant floats of one value need no binding."""
    for x in expression.tensors:
        if x.dtype.kind == "f" and (number := links.number(x)) is not None:
            expression = expression.inline(x, Expression.number("attention", number, x.dtype))
    return expression


def _mask_formula(links: Links, mask: Tensor) -> Expression | None:
    node = links.producer(mask, BROADCAST, sliced)
    if node and (node.operator is BROADCAST or _takes_all(node, mask)):
        return Expression.of(node.inputs[0])
    expression = links.expression(mask)
    if expression and isinstance(expression.formula, Apply):
        function = expression.formula.function
        return expression if isinstance(function, kl.Type) or function in _CHEAP else None
    return None


def _takes_all(node: Node, result: Tensor) -> bool:
    forwards = all(
        getattr(part, "step", 0) == 1 for parts in node.arguments["selections"] for part in parts
    )
    return forwards and same(node.inputs[0].shape, result.shape)


_Factor = tuple[int | None, int]
"""A part of an axis: the source's axis or None for a repetition, and its extent."""


class _Source(NamedTuple):
    """A tensor that is `scale` times a view of x, in which each head may stand for several."""

    x: Tensor
    axes: list[list[_Factor]]
    scale: float = 1.0

    @classmethod
    def of(cls, x: Tensor) -> "_Source":
        return cls(x, [[] if same(n, 1) else [(axis, n)] for axis, n in enumerate(x.shape)])

    @property
    def shape(self) -> Shape:
        """Without the repetitions."""
        return tuple(prod(n for axis, n in parts if axis is not None) for parts in self.axes)

    @property
    def is_simple(self) -> bool:
        """Whether each axis is one of x's, or is outer and repeated, or holds grouped heads."""
        for from_end, parts in enumerate(reversed(self.axes)):
            own = [axis is not None for axis, _ in parts]
            if any(own[1:]) or (not all(own) and from_end != 2 and (from_end < 2 or any(own))):
                return False
        return True

    def view(self) -> Tensor:
        order = [axis for parts in self.axes for axis, _ in parts if axis is not None]
        x = self.x
        if order != sorted(order):
            x = transpose(x, [*order, *(axis for axis in range(x.ndim) if axis not in order)])
        return x if same(x.shape, self.shape) else reshape(x, self.shape)

    def through(self, node: Node) -> "_Source | None":
        shape, axes = node.results.shape, self.axes
        if node.operator is TRANSPOSE:
            return self._replace(axes=[axes[k] for k in order_of(node)])
        if node.operator is not reshape:
            axes = [[]] * (len(shape) - len(axes)) + axes
            extents = [prod(n for _, n in parts) for parts in axes]
            return self._replace(axes=[
                parts if same(n, old) else [(None, n // old), *parts]
                for parts, n, old in zip(axes, shape, extents, strict=True)
            ])  # fmt: skip
        factors, axes = [factor for parts in axes for factor in parts], []
        for extent in shape:
            axes.append([])
            while not same(prod(n for _, n in axes[-1]), extent):
                if not factors:
                    return None
                axes[-1].append(factors.pop(0))
        return None if factors else self._replace(axes=axes)


def _source(links: Links, x: Tensor, *, scaled: bool) -> _Source:
    """The earliest tensor that x is a simple view of or, if `scaled`, a multiple of one."""
    best, steps, scale = _Source.of(x), list[Node](), 1.0
    while True:
        if node := links.producer(x, TRANSPOSE, BROADCAST, _TILE, reshape):
            x, steps = node.inputs[0], [node, *steps]
        elif scaled and (found := _scaling(links, x)):
            x, scale = found[0], scale * found[1]
        else:
            return best
        source: _Source | None = _Source.of(x)._replace(scale=scale)
        for step in steps:
            source = source and source.through(step)
        best = source if source and source.is_simple else best


def _scaling(links: Links, x: Tensor) -> tuple[Tensor, float] | None:
    """What x is a moderate multiple of, and the factor."""
    operands = links.arguments(x, "multiply") or []
    candidates = [(operands, 1), (operands[::-1], 1), (links.arguments(x, "divide"), -1)]
    for pair, power in candidates:
        if pair and isinstance(pair[0], Tensor) and same(pair[0].shape, x.shape):
            number = links.number(pair[1])
            if number is not None and 2**-12 <= abs(number) <= 2**12:
                return pair[0], number**power
    return None
