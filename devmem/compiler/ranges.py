"""Compiles a function until its executables cover all the shapes of its inputs' ranges."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np

from devmem.errors import Error, LimitExceeded
from devmem.launch.generalising import Axis, Generalised
from devmem.runtime.arithmetic import OPERATIONS, Computed
from devmem.runtime.inputs import Signatures
from devmem.spec import Spec
from devmem_shaders import polynomials
from devmem_shaders.polynomials import Polynomial
from devmem_shaders.symbols import Symbols

Point = dict[Axis, Any]
"""The extent of each axis that has a range, or arrays of many."""
Attempt = Callable[[Signatures], tuple[Generalised, Error | None]]
"""Compiles for these shapes. Its symbols then hold the conditions for that outcome."""
MOST_AHEAD = 512
_MOST_POINTS = 1 << 18
_MOST_REPAIRS = 8
_MOST_INDEPENDENT = 9
_FOR_ARRAYS = OPERATIONS | {"min": np.minimum, "max": np.maximum}


def ranges_of(examples: Sequence[Spec]) -> dict[Axis, range]:
    return {(k, axis): sizes for k, x in enumerate(examples) for axis, sizes in x.ranges}


def cover(examples: Sequence[Spec], attempt: Attempt) -> Signatures:
    """Shapes that the function refuses are left out. Return large ones that it takes."""
    ranges = ranges_of(examples)

    def signatures(point: Point) -> Signatures:
        shapes = (
            [point.get((k, a), n) for a, n in enumerate(x.shape)] for k, x in enumerate(examples)
        )
        return tuple(
            (tuple(shape), x.dtype, True) for shape, x in zip(shapes, examples, strict=True)
        )

    start, first = _first_success(ranges, lambda point: attempt(signatures(point)))
    grid, left = _grid(ranges, first)
    latest, made = first, 1
    while (served := left & _served(latest, grid)).any() or left.any():
        left &= ~served
        too_many = made > 3 and left.sum() > (MOST_AHEAD - made) * max(served.sum(), 1)
        if too_many and _pins(latest):
            raise LimitExceeded(
                f"These ranges would take over {MOST_AHEAD} executables, since the function "
                f"requires that {_pins(latest)}. Give narrower ranges."
            )
        if not left.any() or made >= MOST_AHEAD:
            break
        place = np.unravel_index(np.flatnonzero(left)[-1], left.shape)
        left[place] = False
        point = {axis: int(np.broadcast_to(x, left.shape)[place]) for axis, x in grid.items()}
        (latest, _), made = attempt(signatures(point)), made + 1
    return signatures(start)


def _first_success(
    ranges: dict[Axis, range], attempt: Callable[[Point], tuple[Generalised, Error | None]]
) -> tuple[Point, Generalised]:
    """An input's axes start unequal, so that no equality between them is found by chance."""
    point: Point = {}
    for axis, sizes in ranges.items():
        taken = [n for other, n in point.items() if other[0] == axis[0]]
        unequal = (n for n in sizes[::-1] if n not in taken and n >= 2)
        point[axis] = next(unequal, sizes[-1])
    largest = {axis: sizes[-1] for axis, sizes in ranges.items()}
    errors: list[Error] = []
    for trial, _ in product([point] + [largest] * (point != largest), range(_MOST_REPAIRS)):
        if trial:
            general, error = attempt(trial)
            if error is None:
                return trial, general
            errors.append(error)
            if not _repair(trial, ranges, general):
                trial.clear()
    raise errors[0]


def _repair(point: Point, ranges: dict[Axis, range], general: Generalised) -> bool:
    """Make the sizes equal that were not, as a mask's length and that of a cache and a prompt."""
    symbols, axes = general.symbols, _axes(general)
    if (unequal := symbols.mismatch()) is None:
        return False
    involved = [axes[number] for number in symbols.symbols_of(unequal)]
    for number in sorted(symbols.symbols_of(unequal), key=lambda k: -point[axes[k]]):
        axis, (factor, _) = axes[number], polynomials.split_variable(unequal, number)
        old, step = point[axis], symbols.example(factor)
        if step and (new := old - symbols.example(unequal) // step) in ranges[axis] and new != old:
            alike = (
                x for x in point if (x[1], ranges[x], point[x]) == (axis[1], ranges[axis], old)
            )
            point |= {x: new for x in alike if x == axis or x not in involved}
            return True
    return False


def _axes(general: Generalised) -> dict[int, Axis]:
    """For each symbol's variable."""
    extents: list[tuple[Axis, Any]] = [
        ((k, axis), n) for k, x in enumerate(general.template) for axis, n in enumerate(x[0])
    ]
    return {general.symbols.given[n.index]: axis for axis, n in extents if type(n) is Computed}


def _grid(ranges: dict[Axis, range], general: Generalised) -> tuple[Point, Any]:
    """Arrays that broadcast to the points to cover, and which of those lie in all ranges.

    An axis that the function ties to others follows them. Very many points are thinned out.
    """
    symbols = general.symbols
    solutions = {
        axis: symbols.rewritten(polynomials.variable(k)) for k, axis in _axes(general).items()
    }
    own = {axis: frozenset([k]) for k, axis in _axes(general).items()}
    tied = {x: a for x, a in solutions.items() if symbols.symbols_of(a) - own[x]}
    free = {axis: sizes for axis, sizes in ranges.items() if axis not in tied}
    leaders = {axis: axis for axis in free}
    if len(free) > _MOST_INDEPENDENT:  # as the layers of a cache, which have one length in practice
        first: dict[tuple[int, range], Axis] = {}
        leaders = {axis: first.setdefault((axis[1], sizes), axis) for axis, sizes in free.items()}
        free = {axis: free[axis] for axis in leaders.values()}
    if len(free) > _MOST_INDEPENDENT:
        raise LimitExceeded(f"At most {_MOST_INDEPENDENT} ranges can vary apart, not {len(free)}.")
    most = max(map(len, free.values()))
    while prod(min(len(sizes), most) for sizes in free.values()) > _MOST_POINTS and most > 4:
        most = most * 3 // 4
    grid = dict(zip(free, np.ix_(*(_thinned(sizes, most) for sizes in free.values())), strict=True))
    grid |= {axis: grid[leader] for axis, leader in leaders.items()}
    grid |= {axis: _values(symbols, _axes(general), grid)(a) for axis, a in tied.items()}
    inside = np.ones(np.broadcast_shapes(*(x.shape for x in grid.values())), bool)
    for axis in tied:
        inside &= np.isin(grid[axis], ranges[axis])
    return grid, inside


def _thinned(sizes: range, most: int) -> Any:
    """Conditions change most often among small sizes."""
    if len(sizes) <= most:
        return np.array(sizes)
    places = np.geomspace(most // 2 + 1, len(sizes), most - most // 2).round().astype(int) - 1
    return sizes.start + sizes.step * np.union1d(np.arange(most // 2), places)


def _served(general: Generalised, grid: Point) -> Any:
    value = _values(general.symbols, _axes(general), grid)
    plain = ((grid[k, a], general.template[k][0][a]) for k, a in grid)
    tests = [extents == n for extents, n in plain if type(n) is int]
    tests += [OPERATIONS[relation](value(a), 0) for a, relation in general.symbols.conditions]
    return reduce(np.logical_and, sorted(tests, key=np.size), np.True_)


def _values(symbols: Symbols, axes: dict[int, Axis], grid: Point) -> Callable[[Polynomial], Any]:
    @cache
    def variable(number: int) -> Any:
        x = symbols.variables[number]
        with np.errstate(divide="ignore"):
            return _FOR_ARRAYS[x.op](*map(value, x.args)) if x.args else grid[axes[number]]

    def value(a: Polynomial) -> Any:
        return sum(k * prod(map(variable, monomial)) for monomial, k in a)

    return value


def _pins(general: Generalised) -> str:
    symbols = general.symbols
    pins = (x for x in symbols.conditions if x.relation == "==" and not x.polynomial[-1][0])
    return next(map(symbols.described, pins), "")
