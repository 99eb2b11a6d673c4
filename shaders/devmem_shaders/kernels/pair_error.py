"""Scales pixels for `product_paired.py`, and finds where pairs would break the error bound.

The pairs' own products pass through a sum, and add to its rounding errors. Each pixel is scaled by
the power of two that makes those least. They must then stay within 1e-5 * (1 + mass), where the
mass is the sum of the terms' magnitudes. For any level t, the mass is at least

    t * sum(|x|) - norm(x) * norm(max(t - |w|, 0))

and that still holds with x's outliers clipped. NaN and infinity fail the test.
"""

from collections.abc import Iterator
from math import inf, sqrt
from operator import add
from typing import NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.product import Tile, weights_at
from devmem_shaders.kernels.winograd_error import ROUNDING
from devmem_shaders.sizes import covering_power_of_two, round_up

_DEVIATIONS = 6.0
_WEIGHT_LEVEL, _INPUT_CLIP = 0.25, 3.0
"""In mean magnitudes."""
_LARGEST = 2.0**30
"""With scales and sums of magnitudes below this, nothing overflows."""
_EXPONENT_BITS = 0x7F800000


class FilterFigures(NamedTuple):
    """Of one chunk of a filter's weights."""

    own: kl.Value
    """The sum of its pairs' products."""
    noise: kl.Value
    """The norm of that sum's partial sums, once for each time that they are rounded."""
    level: kl.Value
    shortfall: kl.Value
    """The norm of what its magnitudes lack of the level."""
    allowance: kl.Value
    """Its share of 1 + |bias|."""


@kl.Kernel
def filter_figures(figures: kl.Buffer, packed: kl.Buffer, filters: int, tile: Tile) -> None:
    """`figures` is (panels, chunks, fields of `FilterFigures`, panel width)."""
    (panel, chunk), chunks = kl.position(), kl.convert(figures.shape[1], kl.i32)
    terms = (packed.shape[2] - 1) // chunks
    first, third = 1 + chunk * terms, terms // 3

    def row(number: kl.Index) -> kl.Value:
        return kl.join(weights_at(packed, packed.offset((0, panel, number, 0)), tile))

    type = kl.f32.with_lanes(tile.filters)
    own, noise, total, shortfall = (kl.variable(0.0, type) for _ in range(4))
    for k in kl.loop(first, first + third):
        own.set(kl.fma(row(k), row(k + third), own))
        noise += 4.0 * own * own
    for k in kl.loop(first, first + terms):
        total += abs(row(k))
    level = total * _WEIGHT_LEVEL / terms.cast(kl.f32)
    for k in kl.loop(first, first + terms):
        lack = kl.maximum(level - abs(row(k)), 0.0)
        shortfall += lack * lack
    exists = panel * tile.filters + kl.lane_numbers(tile.filters) < filters
    found = FilterFigures(
        own.get(),
        kl.select(total < _LARGEST, kl.sqrt(noise), inf),
        level,
        kl.sqrt(shortfall),
        kl.select(exists, (1.0 + abs(row(0))) / kl.sqrt(chunks.cast(kl.f32)), inf),
    )
    for field, figure in enumerate(found):
        figures.store((panel, chunk, field, 0), figure)


def row_floats(terms: int, lanes: int) -> int:
    """The private memory of one pixel. An odd number of vectors spreads rows over a cache."""
    return round_up(terms, 2 * lanes) + lanes


def vectors(length: int, lanes: int) -> Iterator[tuple[kl.Index, int | None]]:
    """Loop over the start and the count of each."""
    rest = length % lanes
    for at in kl.loop(0, length - rest, lanes):
        yield at, None
    if rest:
        yield length - rest, rest


class ScaledRows:
    """One chunk of the terms of some tiles' pixels, in private memory."""

    def __init__(self, terms: int, tiles: int, tile: Tile) -> None:
        self._terms, self._lanes = terms, tile.lanes
        self._width = covering_power_of_two(tile.pixels)
        self.values = kl.private_array(kl.f32, tiles, tile.pixels, row_floats(terms, tile.lanes))
        self.own = kl.private_array(kl.f32, tiles, self._width)
        """The sum of the products of each row's pairs."""
        self.inverse_scales = kl.private_array(kl.f32, tiles, self._width)
        self._worst = kl.private_array(kl.f32, tiles, 4)
        """Of a tile's rows: the noise, inverse scale and norm, each over the mass; and the mass."""
        self._sums = kl.private_array(kl.f32, 5, self._width)

    def measure(self, tile: kl.Value, row: kl.Value, magnitudes: kl.Value) -> None:
        """Once a row is written, with the sums of its magnitudes in each lane."""
        third, own, unsigned = self._terms // 3, self.zero(), self.zero()
        for at, count in vectors(third, self._lanes):
            a, b = (self._load((tile, row, k + at), count) for k in (0, third))
            own += a * b
            unsigned += abs(a * b)
        for k, vector in enumerate((magnitudes, own.get(), unsigned.get())):
            self._sums[k, row] = kl.fold_lanes(add, vector)

    def scale(self, tile: kl.Value, rows: kl.Index, filter_noise: kl.Value) -> None:
        """Once so many rows of a tile are measured."""
        sums = self._sums
        total, own, unsigned = (sums.load((k, 0), self._width) for k in range(3))
        noise = unsigned * sqrt(self._terms // 3 * 2)
        best = kl.minimum(kl.sqrt(2.0 * filter_noise / noise), _LARGEST)
        is_safe = (total < _LARGEST) & (filter_noise < inf) & (best > 1 / _LARGEST)
        scale = kl.select(is_safe, (best.bitcast(kl.i32) & _EXPONENT_BITS).bitcast(kl.f32), 1.0)
        self.own.store((tile, 0), own * scale * scale)
        inverse = (_EXPONENT_BITS - (1 << 23) - scale.bitcast(kl.i32)).bitcast(kl.f32)
        self.inverse_scales.store((tile, 0), inverse)
        sums.store((1, 0), scale)
        for row in kl.loop(rows):
            factor, clip = sums[1, row], sums[0, row] * (_INPUT_CLIP / self._terms)
            clipped, squares = self.zero(), self.zero()
            for at, count in vectors(self._terms, self._lanes):
                value = self._load((tile, row, at), count)
                self.values.store((tile, row, at), value * factor)
                size = kl.select(abs(value) < clip, abs(value), clip)
                clipped += size
                squares.set(kl.fma(size, size, squares))
            sums[3, row], sums[4, row] = (kl.fold_lanes(add, x.get()) for x in (clipped, squares))
        mass, energy = (sums.load((k, 0), self._width) for k in (3, 4))
        matters = (kl.lane_numbers(self._width) < rows) & (total != 0.0)  # zeros come out exact
        noise, per_mass = kl.select(is_safe, noise * scale, inf), 1.0 / mass
        figures = noise * per_mass, inverse * per_mass, kl.sqrt(energy) * per_mass, mass
        for k, figure in enumerate(figures):
            # The bits of floats without a sign have the same order, with NaN on top.
            bits = kl.select(matters, figure, 0.0).bitcast(kl.u32)
            self._worst[tile, k] = kl.fold_lanes(kl.maximum, bits).bitcast(kl.f32)

    def suit(self, tile: kl.Value, filters: FilterFigures) -> kl.Value:
        """For each filter, whether pairs keep all rows of a scaled tile within the bound."""
        noise, inverse_scale, norm, most = (self._worst[tile, k] for k in range(4))
        error = _DEVIATIONS * ROUNDING * kl.fma(filters.noise, inverse_scale, noise)
        mass = kl.maximum(filters.level - filters.shortfall * norm, 0.0)
        return (error - mass) * most < filters.allowance

    def zero(self) -> kl.Variable:
        return kl.variable(0.0, kl.f32.with_lanes(self._lanes))

    def _load(self, place: tuple[kl.Index, ...], count: int | None) -> kl.Value:
        return self.values.load(place, self._lanes, count=count)
