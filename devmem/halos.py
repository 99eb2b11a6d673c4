"""The halo with which a program's tiles equal one whole run.

A tile's values are wrong near its cuts, where operators take the cut for the image's edge.
Following those margins through the traced graph gives the halo. Where that fails, as for a user's
own kernel, a halo that the caller gives is tried on noise.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import zip_longest
from math import ceil, floor, lcm
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from devmem.errors import InvalidArgument
from devmem.graph.launch import Slot, slot_of
from devmem.graph.program import Program
from devmem.graph.tracing import Graph
from devmem.graph.trees import tensors_in
from devmem.ops.locality import Use, not_local, reads, unknown
from devmem.spec import Shape, Spec

Array = NDArray[Any]
_NOISE_MARGIN = 16
"""How far beyond the halo the trial looks."""


class Halo(NamedTuple):
    """What tiles need along one axis."""

    pixels: int
    period: int = 1
    """Strides make a program repeat only at multiples of this, so tiles must start at them."""
    travel: int = 0
    """How far a pixel can get if borders mirror it. A chunk must be longer."""


class _Margins(NamedTuple):
    """Where a tiled axis lies in a tensor, and how many elements at each end may be wrong."""

    axis: int
    step: Fraction = Fraction(1)
    """The image's pixels from one element to the next."""
    before: int = 0
    after: int = 0
    travel: int = 0


def derive(small: Graph, large: Graph, axis: int) -> Halo:
    """The halo along an axis of the input, from a program's graphs for two sizes of that axis."""
    found = _follow(small, axis)
    if found != _follow(large, axis):
        raise unknown("makes a tensor, a slice or a padding from the image's size")
    pairs = zip_longest(_fixed_values(small), _fixed_values(large), fillvalue=())
    if not all(a is b or np.array_equal(a, b, equal_nan=True) for a, b in pairs):
        raise not_local("computes values from the image's size, and would see a tile's")
    return found[0]


def _fixed_values(graph: Graph) -> Iterator[Any]:
    """The constants and the formulas' numbers, in the order of their use."""
    for node in graph.nodes:
        yield from (data for x in node.inputs if (data := slot_of(x).data) is not None)
        if expression := node.arguments.get("expression"):
            yield from (x for x in expression.operands if isinstance(x, int | float))


def _follow(graph: Graph, axis: int) -> tuple[Halo, list[Shape]]:
    """Also gives the shapes of the other operands: one that grows with the image tells places."""
    known: dict[Slot, _Margins] = {slot_of(graph.inputs[0]): _Margins(axis)}
    others = []
    for node in graph.nodes:
        others += [x.shape for x in node.inputs if slot_of(x) not in known]
        tiled = [(x, known[slot_of(x)]) for x in node.inputs if slot_of(x) in known]
        if tiled and not node.outputs:
            raise unknown("runs a kernel of your own")
        for number, result in enumerate(node.outputs if tiled else ()):
            use = partial(Use, node.operator.name, node.arguments, result, number)
            known[slot_of(result)] = _widest([_advance(at, use(x, at.axis)) for x, at in tiled])
    results = [known.get(slot_of(result)) for result in tensors_in(graph.results)]
    if None in results:
        raise unknown("has a result that does not come from the image")
    widest = _widest([_Margins(axis), *filter(None, results)])
    period = lcm(*(margins.step.numerator for margins in known.values()))
    return Halo(max(widest.before, widest.after), period, widest.travel), others


def _advance(margins: _Margins, use: Use) -> _Margins:
    """An element is wrong if it reads one that is wrong, or that lies beyond the cut."""
    axis, first, last, stride = reads(use)
    old, new = use.operand.shape[use.axis], use.result.shape[axis]
    first_right = floor((margins.before - 1 - first) / stride) + 1
    first_wrong = ceil((old - margins.after - last) / stride)
    before, after = max(first_right, 0), max(new - first_wrong, 0)
    distance = max(-first, last) + abs(old - new * stride)
    travel = margins.travel + ceil(distance * margins.step)
    return _Margins(axis, margins.step * stride, before, after, travel)


def _widest(all_margins: list[_Margins]) -> _Margins:
    if len({(margins.axis, margins.step) for margins in all_margins}) > 1:
        raise not_local("moves pixels by a distance that grows with their position")
    return all_margins[0]._replace(
        before=max(margins.before for margins in all_margins),
        after=max(margins.after for margins in all_margins),
        travel=max(margins.travel for margins in all_margins),
    )


def try_on_noise(program: Program, tile: Spec, axes: Sequence[int], halo: int) -> None:
    """Move a window by one pixel into other noise. Beyond the halo, its results must not change."""

    def window(start: int, stop: int) -> tuple[slice, ...]:
        return tuple(slice(start, stop) if k in axes else slice(None) for k in range(axes[-1] + 1))

    side = 4 * (halo + _NOISE_MARGIN)
    shape = [side if axis in axes else extent for axis, extent in enumerate(tile.shape)]
    first, second = _noise((2, *shape), tile.dtype)
    start, stop = _NOISE_MARGIN, side - _NOISE_MARGIN
    second[window(start + 1, stop + 1)] = first[window(start, stop)]
    results = ([x.numpy() for x in tensors_in(program(noise))] for noise in (first, second))
    pairs = list(zip(*results, strict=True))

    def suffices(n: int) -> bool:
        here, there = window(start + n, stop - n), window(start + n + 1, stop - n + 1)
        return all(_agree(a[here], b[there]) for a, b in pairs)

    if not suffices(halo):
        needed = next(filter(suffices, range(halo, (stop - start) // 2)), None)
        if needed is None:
            raise InvalidArgument(
                f"A halo of {halo} is too small by far, or the program's results depend on "
                "position or on the whole image. Tiles would differ from one whole run."
            )
        raise too_small(halo, needed)


def too_small(halo: int, needed: int) -> InvalidArgument:
    return InvalidArgument(f"A halo of {halo} is too small: the program reads {needed} pixels.")


def _noise(shape: Shape, dtype: np.dtype[Any]) -> Array:
    rng = np.random.default_rng(0)
    noise = rng.random(shape) if dtype.kind == "f" else rng.integers(0, 256, shape)
    return (noise % 2 if dtype.kind == "b" else noise).astype(dtype)


def _agree(a: Array, b: Array) -> bool:
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    # Sums round differently at other places in a kernel's tile.
    scale = float(np.abs(a[np.isfinite(a)]).max(initial=0))
    tolerance = scale * max(1e-4, 2 * float(np.finfo(a.dtype).eps))
    return np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)
