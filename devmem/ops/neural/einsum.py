"""Einstein's summation, as views, sums and matrix products."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

from devmem.errors import InvalidArgument, ShapeError
from devmem.launch.layout import view
from devmem.launch.operator import composite, operator
from devmem.launch.traits import Makes, making
from devmem.memory.tensor import Tensor
from devmem.ops.checks import NUMBERS, TensorLike, check_tensor
from devmem.ops.general import reductions
from devmem.ops.general.elementwise import cast, cast_to
from devmem.ops.general.views import transpose
from devmem.ops.neural.linear import matmul
from devmem_shaders.sizes import example, same

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")
_ELLIPSIS = "01234567"
"""The labels of the axes that "..." stands for, aligned at the end."""


class _Term(NamedTuple):
    tensor: Tensor
    labels: str

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """With one axis for each group of labels."""
        extents = dict(zip(self.labels, self.tensor.shape, strict=True))
        ordered = relabelled(self.tensor, self.labels, "".join(map("".join, groups)))
        return ordered.reshape([prod(extents[label] for label in group) for group in groups])


def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """As `numpy.einsum`. Of several operands, the pair with the smallest product goes first."""
    found = isinstance(equation, str) and _EQUATION.fullmatch(equation.replace(" ", ""))
    if not found:
        raise InvalidArgument(f'einsum: {equation!r} is not an equation such as "ij,jk->ik".')
    terms = found[1].split(",")
    if len(terms) != len(operands):
        raise InvalidArgument(
            f"einsum: {equation!r} takes {len(terms)} operands, not {len(operands)}."
        )
    for k, x in enumerate(operands):
        check_tensor(f"einsum: operand {k}", x, dtypes=[operands[0].dtype] if k else NUMBERS)
    inputs = [_spelled_out(term, x) for term, x in zip(terms, operands, strict=True)]
    counts = Counter("".join(inputs))
    once = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    output = "..." + "".join(once) if found[2] is None else found[2]
    output = output.replace("...", "".join(filter(counts.get, _ELLIPSIS)))
    if len(set(output)) != len(output) or set(output) - counts.keys():
        raise InvalidArgument(f"einsum: the result of {equation!r} has a new or repeated label.")
    return _contract(operands, inputs, output)  # type: ignore[arg-type]


def _spelled_out(term: str, x: TensorLike) -> str:
    others = x.ndim - len(term.replace("...", ""))
    if others < 0 or (others and "..." not in term):
        raise ShapeError(f"einsum: {term!r} does not fit the shape {x.shape}.")
    return term.replace("...", _ELLIPSIS[len(_ELLIPSIS) - others :])


@composite
def _contract(operands: Sequence[Tensor], inputs: Sequence[str], output: str) -> Tensor:
    extents, dtype = _extents(operands, inputs), operands[0].dtype
    terms = []
    for x, labels in zip(operands, inputs, strict=True):
        # An axis that broadcasts is dropped.
        whole = (label for label, n in zip(labels, x.shape, strict=True) if same(n, extents[label]))
        kept = "".join(dict.fromkeys(whole))
        terms.append(_Term(relabelled(x, labels, kept), kept))

    def needed(*done: _Term) -> set[str]:
        return set(output).union(*(x.labels for x in terms if not any(x is y for y in done)))

    def labels_after(pair: tuple[_Term, _Term]) -> set[str]:
        return needed(*pair) & {*pair[0].labels, *pair[1].labels}

    steps = len(terms) - 1 + sum(not set(term.labels) <= needed(term) for term in terms)
    if dtype == "float16" and steps > 1:  # so that halves are rounded only once
        terms = [term._replace(tensor=cast(term.tensor, "float32")) for term in terms]
    terms = [_summed(term, needed(term)) for term in terms]
    while len(terms) > 1:
        a, b = min(
            combinations(terms, 2),
            key=lambda pair: prod(example(extents[label]) for label in labels_after(pair)),
        )
        product = _product(a, b, labels_after((a, b)), extents)
        terms = [*(term for term in terms if term is not a and term is not b), product]
    return cast_to(relabelled(*terms[0], output), dtype)


def _extents(operands: Sequence[Tensor], inputs: Sequence[str]) -> dict[str, int]:
    extents: dict[str, int] = {}
    for x, labels in zip(operands, inputs, strict=True):
        own: dict[str, int] = {}
        for label, n in zip(labels, x.shape, strict=True):
            known = extents.setdefault(label, n)
            if own.setdefault(label, n) != n or not (known == n or 1 in (known, n)):
                name = repr(label) if label.isalpha() else 'an axis of "..."'
                shapes = ", ".join(str(each.shape) for each in operands)
                raise ShapeError(f"einsum: the shapes {shapes} disagree on {name}.")
            extents[label] = n if same(known, 1) else known
    return extents


def _summed(term: _Term, needed: set[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    kept = "".join(label for label in term.labels if label in needed)
    return _Term(reductions.sum(term.tensor, axes), kept) if axes else term


def _product(a: _Term, b: _Term, kept: set[str], extents: dict[str, int]) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = "".join((*batch, *rows, *columns))
    if not depth:
        return _Term(relabelled(*a, labels) * relabelled(*b, labels), labels)
    product = matmul(a.arranged(batch, rows, depth), b.arranged(batch, depth, columns))
    return _Term(product.reshape([extents[label] for label in labels]), labels)


def relabelled(x: Tensor, labels: str, wanted: str) -> Tensor:
    """An axis for each wanted label: a diagonal if x repeats it, and a new one if x lacks it."""
    if len(set(labels)) == len(labels) and sorted(labels) == sorted(wanted):
        # In terms that the compiler knows, so that it finds attention.
        return x if labels == wanted else transpose(x, [*map(labels.index, wanted)])
    return _relabelled(x, labels, wanted)


@operator(halving=making(Makes.COPIES))
def _relabelled(x: Tensor, labels: str, wanted: str) -> Tensor:
    axes = [[axis for axis, own in enumerate(labels) if own == label] for label in wanted]
    shape = [x.shape[each[0]] if each else 1 for each in axes]
    return view(x, shape, [sum(x.strides[axis] for axis in each) for each in axes])
