"""Compiles a function until its executables cover all the shapes of its inputs' ranges."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from devmem.errors import LimitExceeded
from devmem.launch.generalising import Axis, Generalised, extents_of, with_extents
from devmem.runtime.arithmetic import OPERATIONS, Computed
from devmem.runtime.inputs import Signatures
from devmem.runtime.program import signatures_of
from devmem.spec import Spec
from devmem_shaders import polynomials
from devmem_shaders.polynomials import Polynomial
from devmem_shaders.symbols import Condition, Symbols

Ranges = dict[Axis, range]
Point = dict[Axis, Any]
"""The extent of each axis that has a range, or arrays of many."""
_MOST_EXECUTABLES = 512
_MOST_POINTS = 1 << 18
_MOST_REPAIRS = 8
_MOST_INDEPENDENT = 9
_MOST_DOUBTED = 4
"""More ties than these are those of a cache's layers, and each would cost a trace to confirm."""
_PINS_BY_CHANCE = 5
"""So many values of an axis may each be a special case."""
_FOR_ARRAYS = OPERATIONS | {"min": np.minimum, "max": np.maximum}


class Outcome(NamedTuple):
    """Of compiling for one point."""

    general: Generalised
    conditions: Mapping[Condition, str]
    """Under which other points fare alike, each with its origin."""
    refused: bool = False

    @property
    def axes(self) -> dict[int, Axis]:
        """For each symbol's variable."""
        given, extents = self.general.symbols.given, extents_of(self.general.template)
        return {given[n.index]: axis for axis, n in extents.items() if type(n) is Computed}

    def ties(self) -> dict[Axis, Polynomial]:
        """The axes that equalities have solved for, in terms of others."""
        symbols = self.general.symbols
        found = {k: symbols.rewritten(polynomials.variable(k)) for k in self.axes}
        return {x: found[k] for k, x in self.axes.items() if symbols.symbols_of(found[k]) - {k}}

    def pins(self) -> dict[Axis, Condition]:
        symbols = self.general.symbols
        own = dict(zip(symbols.given, pins_of(symbols), strict=True))
        return {axis: own[k] for k, axis in self.axes.items() if own[k] in self.conditions}

    def evaluator(self, grid: Point) -> Callable[[Polynomial], Any]:
        variables, axes = self.general.symbols.variables, self.axes

        @cache
        def variable(number: int) -> Any:
            x = variables[number]
            with np.errstate(divide="ignore"):
                return _FOR_ARRAYS[x.op](*map(value, x.args)) if x.args else grid[axes[number]]

        def value(a: Polynomial) -> Any:
            return sum(k * prod(map(variable, monomial)) for monomial, k in a)

        return value

    def holds(self, grid: Point) -> Any:
        value, extents = self.evaluator(grid), extents_of(self.general.template)
        tests = [grid[axis] == extents[axis] for axis in grid if type(extents[axis]) is int]
        for a, relation in self.conditions:
            if not self.general.symbols.stage(a):  # the others depend on data
                tests.append(OPERATIONS[relation](value(a), 0))
        return reduce(np.logical_and, sorted(tests, key=np.size), np.True_)


def ranges_of(examples: Sequence[Spec]) -> Ranges:
    return {(k, axis): sizes for k, x in enumerate(examples) for axis, sizes in x.ranges}


def pins_of(symbols: Symbols, origin: str = "") -> dict[Condition, str]:
    """The conditions that each symbol equals its example."""
    pairs = zip(map(polynomials.variable, symbols.given), symbols.examples, strict=True)
    return {Condition(polynomials.add(x, polynomials.constant(-n)), "=="): origin for x, n in pairs}


def cover(examples: Sequence[Spec], compile_for: Callable[[Signatures], Outcome]) -> Signatures:
    """Shapes that the function refuses are left out. Return large ones, that it takes if any."""
    ranges, largest = ranges_of(examples), signatures_of(examples)
    outcomes: list[Outcome] = []

    def attempt(point: Point) -> Outcome:
        outcomes.append(compile_for(with_extents(largest, point)))
        return outcomes[-1]

    if (start := _first_success(ranges, attempt)) is None:
        return largest
    first = outcomes[-1]
    ties = _required_ties(ranges, start, first, attempt)
    leaders = _leaders({axis: sizes for axis, sizes in ranges.items() if axis not in ties})
    grid, left = _grid(ranges, leaders, ties, first)
    for outcome in outcomes:
        left &= ~outcome.holds(grid)
    while left.any():
        _require_few(outcomes, {axis: ranges[axis] for axis in leaders.values()})
        place = np.unravel_index(np.flatnonzero(left)[-1], left.shape)
        point = {axis: int(np.broadcast_to(x, left.shape)[place]) for axis, x in grid.items()}
        left[place] = False
        left &= ~attempt(point).holds(grid)
    return with_extents(largest, start)


def _first_success(ranges: Ranges, attempt: Callable[[Point], Outcome]) -> Point | None:
    """An input's axes start unequal, so that no equality between them is found by chance."""
    unequal: Point = {}
    for axis, sizes in ranges.items():
        taken = [n for other, n in unequal.items() if other[0] == axis[0]]
        unequal[axis] = _largest_besides(sizes, taken)
    largest = {axis: sizes[-1] for axis, sizes in ranges.items()}
    for point in [unequal] if unequal == largest else [unequal, largest]:
        for _ in range(_MOST_REPAIRS):
            if not (outcome := attempt(point)).refused:
                return point
            if not (changes := _repairs(point, ranges, outcome)):
                break
            point |= changes
    return None


def _largest_besides(sizes: range, taken: Collection[int]) -> int:
    """Or the largest of all, if only 0 and 1 are left."""
    return next((n for n in sizes[::-1] if n not in taken and n >= 2), sizes[-1])


def _repairs(point: Point, ranges: Ranges, refusal: Outcome) -> Point:
    """Make the sizes equal that were not, as a mask's length and that of a cache and a prompt."""
    symbols, axes = refusal.general.symbols, refusal.axes
    if (difference := symbols.mismatch()) is None:
        return {}
    involved = {axes[number]: number for number in symbols.symbols_of(difference)}
    for axis in sorted(involved, key=lambda x: -point[x]):
        slope = symbols.example(polynomials.split_variable(difference, involved[axis])[0])
        old = point[axis]
        new = old - symbols.example(difference) // slope if slope else old
        if new != old and new in ranges[axis]:
            alike = (x for x in point if (x[1], ranges[x]) == (axis[1], ranges[axis]))
            return {x: new for x in alike if point[x] == old and (x == axis or x not in involved)}
    return {}


def _required_ties(
    ranges: Ranges, start: Point, first: Outcome, attempt: Callable[[Point], Outcome]
) -> dict[Axis, Polynomial]:
    """The axes that must follow others. The function may only have asked whether they do."""
    ties = first.ties()
    for axis in [*ties] if len(ties) <= _MOST_DOUBTED else ():
        other = _largest_besides(ranges[axis], [start[axis]])
        if other != start[axis] and not attempt(start | {axis: other}).refused:
            del ties[axis]
    return ties


def _leaders(free: Ranges) -> dict[Axis, Axis]:
    """For each axis the one that it equals: itself, unless there are too many to vary apart.

    Those are taken for the layers of a cache, which have one length in practice.
    """
    if len(free) <= _MOST_INDEPENDENT:
        return {axis: axis for axis in free}
    first: dict[tuple[int, range], Axis] = {}
    leaders = {axis: first.setdefault((axis[1], sizes), axis) for axis, sizes in free.items()}
    if len(first) > _MOST_INDEPENDENT:
        raise LimitExceeded(f"At most {_MOST_INDEPENDENT} ranges can vary apart, not {len(first)}.")
    return leaders


def _grid(
    ranges: Ranges, leaders: dict[Axis, Axis], ties: dict[Axis, Polynomial], first: Outcome
) -> tuple[Point, Any]:
    """Arrays that broadcast to the points to cover, and which of those lie in all ranges."""
    free = {axis: ranges[axis] for axis in leaders.values()}
    most = max(map(len, free.values()))
    while prod(min(len(sizes), most) for sizes in free.values()) > _MOST_POINTS and most > 4:
        most = most * 3 // 4
    axes = dict(zip(free, np.ix_(*(_thinned(sizes, most) for sizes in free.values())), strict=True))
    grid = {axis: axes[leader] for axis, leader in leaders.items()}
    grid |= zip(ties, map(first.evaluator(grid), ties.values()), strict=True)
    inside = np.ones(np.broadcast_shapes(*(x.shape for x in axes.values())), bool)
    for axis in ties:
        n, sizes = grid[axis], ranges[axis]
        inside &= (sizes[0] <= n) & (n <= sizes[-1]) & ((n - sizes[0]) % sizes.step == 0)
    return grid, inside


def _thinned(sizes: range, most: int) -> Any:
    """Conditions change most often among small sizes."""
    if len(sizes) <= most:
        return np.array(sizes)
    places = np.geomspace(most // 2 + 1, len(sizes), most - most // 2).round().astype(int) - 1
    return sizes.start + sizes.step * np.union1d(np.arange(most // 2), places)


def _require_few(outcomes: Sequence[Outcome], free: Ranges) -> None:
    """Axes that are pinned to one value after another show early that there would be too many."""
    latest = outcomes[-1]
    pins = {axis: pin for axis, pin in latest.pins().items() if axis in free}
    hopeless = False
    if prod(len(free[axis]) for axis in pins) > _MOST_EXECUTABLES:
        seen = {tuple(map(x.pins().get, pins)) for x in outcomes}
        hopeless = len(seen) > _PINS_BY_CHANCE
    if hopeless or len(outcomes) >= _MOST_EXECUTABLES:
        causes = [*pins.values()] or [*latest.conditions][-1:]
        texts = [latest.general.symbols.described(x, latest.conditions[x]) for x in causes]
        raise LimitExceeded(
            f"These ranges would take over {_MOST_EXECUTABLES} executables, since the function "
            f"requires that {', and '.join(texts) or 'no size varies'}. Give narrower ranges."
        )
