"""Decides which tiles Winograd's algorithm would leave outside the error bound.

An output may be off by 1e-5 * (1 + mass), where its mass is the sum of its terms' magnitudes.
Winograd's rounding errors grow with all the inputs of the tile instead, also those outside the
output's window. Finding each mass would cost a direct convolution, so both sides are estimated,
each as a figure of the tile times a figure of the filter. Every filter must pass three tests:

- The typical test takes inputs and weights to be independent. It finds outliers and steps.
- The one-signed test takes all channels to agree in sign, so that partial sums grow steadily.
- The worst-case test puts the tile's largest channels on the filter's largest weights, and its mass
  on the smallest. It finds filters with outliers, or with taps or channels of zeros.

NaN and infinity fail. So do values from about 1e9 on, whose fourth powers overflow, and therefore
nothing overflows in the transforms.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from math import inf, sqrt
from operator import add
from typing import NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.extents import extents, remaining

LIMITS = 6
"""The rows of `limits`: for each test, the filter's factors for the error and for the mass."""

_GAINS = {2: (1.0, 1.6, 1.6, 1.0), 4: (1.0, 1.7, 4.1, 4.1, 1.7, 1.0)}
"""By tile size: how much the transforms along one axis can amplify the rounding of each input."""
ROUNDING = 0.42 * 2**-24 / 1e-5
"""The deviation of one rounding, in units of the tolerance."""
_TRANSFORM_ROUNDINGS = 32
_TYPICAL_DEVIATIONS = 7.0
_ONE_SIGNED_DEVIATIONS = 3.5
_WORST_CASE_DEVIATIONS = 1.6
"""Trained filters are far from uniform, and more than this would fail on their ordinary inputs."""
_FEWEST_TERMS = 10
"""A mass of fewer terms may fall on small weights by chance, so the typical test rejects it."""
_PRUNED_LEVEL, _PRUNING_DISCOUNT = 1e-3, 0.75
"""Weights below this part of the mean make that chance greater, so the test counts less mass."""
_WEAK_SHARE, _WEAK_LEVEL = 1 / 8, 0.15
"""The worst case counts less mass if a filter's channels are below this part of their mean, and
none if this share of them is zero."""
_TINY = 1e-36
"""Stands for the fourth powers that underflow."""


class _Square(NamedTuple):
    """Along one axis: inputs that lie in the windows of the outputs from one to `inputs.start`."""

    inputs: range
    output: int


_SQUARES = {
    2: {1.0: [_Square(range(1, 3), 0)]},
    4: {
        2.0: [_Square(range(1, 3), 0), _Square(range(3, 5), 2)],
        1.0: [_Square(range(3), 0), _Square(range(3, 6), 3)],
    },
}
"""By tile size and weight. A large tile's corners get their whole windows. Its other outputs have
half the error, so the two by two inputs that neighbours share count double."""


class Team(NamedTuple):
    """The invocations that share a tile. Several form a workgroup."""

    members: int
    lanes: int

    @property
    def is_first(self) -> kl.Value | bool:
        return self.members == 1 or kl.member() == 0

    def vectors(self, extent: int) -> Iterator[kl.Value]:
        """Loop over this member's share of an axis."""
        first = 0 if self.members == 1 else kl.member()
        for part in kl.loop(first, kl.ceil_divide(extent, self.lanes), self.members):
            yield part * self.lanes

    def sums(self, vectors: Sequence[kl.Value]) -> list[kl.Value]:
        """Add up each vector over its lanes and over the members."""
        own = [kl.fold_lanes(add, vector) for vector in vectors]
        if self.members == 1:
            return own
        shared = kl.group_array(kl.f32, self.members, len(own))
        shared.store((kl.member(), 0), kl.join(own))
        kl.barrier()
        total = kl.variable(0.0, kl.f32.with_lanes(len(own)))
        for member in kl.loop(self.members):
            total += shared.load((member, 0), len(own))
        return list(total.get())


class ErrorEstimate:
    """Gathers a tile's figures while its inputs are read, one vector of channels at a time."""

    def __init__(self, size: int, depth: int, team: Team) -> None:
        self._gains, self._team = _GAINS[size], team
        per_gain = _TYPICAL_DEVIATIONS * ROUNDING * sqrt(depth + _TRANSFORM_ROUNDINGS)
        self._least_inner_gain = sqrt(_FEWEST_TERMS) / per_gain / (size // 2)
        self._squares = [
            (weight, down, across)
            for weight, spans in _SQUARES[size].items()
            for down, across in product(spans, repeat=2)
        ]
        zero = kl.constant(0.0, kl.f32.with_lanes(team.lanes))
        self._totals = [kl.variable(zero) for _ in range(3 + len(self._squares))]
        self._energies: dict[tuple[float, float], kl.Value] = {}
        """Sums of squares, by their gains in the typical test and in the others."""
        self._masses: dict[tuple[int, ...], kl.Value] = {}
        """By the numbers of the squares that hold the inputs."""

    def observe(self, read: Callable[[int, int], kl.Value]) -> Callable[[int, int], kl.Value]:
        """Wrap the function that reads the input in a row and a column."""

        def observed(y: int, x: int) -> kl.Value:
            value, gain = read(y, x), self._gains[y] * self._gains[x]
            is_inner = min(y, x) > 0 and max(y, x) < len(self._gains) - 1
            key = max(gain, self._least_inner_gain * is_inner), gain
            energy = self._energies.get(key)
            self._energies[key] = value * value if energy is None else kl.fma(value, value, energy)
            squares = enumerate(self._squares)
            holders = tuple(k for k, (_, a, b) in squares if y in a.inputs and x in b.inputs)
            if holders:
                mass = self._masses.get(holders)
                self._masses[holders] = abs(value) if mass is None else mass + abs(value)
            return value

        return observed

    def add(self, shares: kl.Value) -> None:
        """Finish one vector of channels."""
        energies, amplitudes, squared_energies, *masses = self._totals
        energy = kl.constant(0.0, shares.type)
        for (typical_gain, gain), part in self._energies.items():
            energies.set(kl.fma(part, typical_gain**2, energies))
            energy = kl.fma(part, gain**2, energy)
        amplitudes += kl.sqrt(energy)
        squared_energies.set(kl.fma(energy, energy, squared_energies))
        for k, total in enumerate(masses):
            mass = reduce(add, [part for holders, part in self._masses.items() if k in holders])
            total.set(kl.fma(mass, shares, total))
        self._energies, self._masses = {}, {}

    def exceeds(
        self, limits: kl.Buffer, rows: tuple[kl.Index, kl.Value], columns: kl.Value
    ) -> kl.Value:
        """Whether any filter fails a test. The image has these rows of the tile, start to stop."""
        team, filters = self._team, extents(limits)[1]
        totals = team.sums([total.get() for total in self._totals])
        energy, amplitude, squared_energy, *masses = totals
        errors = kl.sqrt(energy), amplitude, kl.sqrt(kl.sqrt(squared_energy + _TINY))
        least = kl.constant(inf, kl.f32)
        for (weight, down, across), mass in zip(self._squares, masses, strict=True):
            in_rows = (down.output < rows[1]) & (down.inputs.start >= rows[0])
            matters = in_rows & (across.output < columns) & (mass * weight < least)
            least = kl.select(matters, mass * weight, least)
        failures = kl.variable(0.0, kl.f32.with_lanes(team.lanes))
        for filter in team.vectors(filters):
            count = remaining(filters, filter, team.lanes)
            factors = [limits.load((k, filter), team.lanes, count=count) for k in range(LIMITS)]
            for error, per_error, per_mass in zip(errors, factors[::2], factors[1::2], strict=True):
                excess = error * per_error - least * per_mass
                failures += kl.select(kl.isnan(excess) | (excess > 1.0), 1.0, 0.0)
        return team.sums([failures.get()])[0] > 0.0


def _taps(weights: kl.Buffer, filter: kl.Value, channel: kl.Value) -> list[kl.Value]:
    return [weights[filter, channel, y, x] for y, x in product(range(3), repeat=2)]


def _mean(values: Sequence[kl.Value]) -> kl.Value:
    return reduce(add, values) * (1 / len(values))


@kl.Kernel
def channel_shares(shares: kl.Buffer, weights: kl.Buffer) -> None:
    """How much all filters weigh each channel. One that none of them reads then adds no mass."""
    channel, total = kl.index(), kl.variable(0.0)
    for filter in kl.loop(weights.shape[0]):
        total += _mean([abs(weight) for weight in _taps(weights, filter, channel)])
    shares[channel] = total


@kl.Kernel
def error_limits(
    limits: kl.Buffer, weights: kl.Buffer, bias: kl.Buffer | None, shares: kl.Buffer
) -> None:
    """Each filter's factors. A test fails if error * the first - mass * the second exceeds 1."""
    filter, depth = kl.index(), weights.shape[1]
    squares, fourths, all_shares = kl.variable(0.0), kl.variable(_TINY), kl.variable(_TINY)
    signed, unsigned = ([kl.variable(0.0) for _ in range(9)] for _ in range(2))
    for channel in kl.loop(depth):
        taps = _taps(weights, filter, channel)
        square = _mean([weight * weight for weight in taps])
        squares += square
        fourths += square * square
        all_shares += shares[channel]
        for weight, with_sign, without in zip(taps, signed, unsigned, strict=True):
            with_sign += weight
            without += abs(weight)
    mean = _mean(unsigned) / all_shares

    shortfall, pruned = kl.variable(0.0), kl.variable(0.0)
    for channel in kl.loop(depth):
        magnitudes = [abs(weight) for weight in _taps(weights, filter, channel)]
        share = shares[channel]
        shortfall += kl.maximum(_WEAK_LEVEL * mean * share - _mean(magnitudes), 0.0)
        pruned += _mean(
            [kl.select(x < _PRUNED_LEVEL * mean * share, share, 0.0) for x in magnitudes]
        )
    weakness = shortfall / (_WEAK_SHARE * _WEAK_LEVEL * _mean(unsigned) + _TINY)
    weakest_tap = reduce(kl.minimum, [total.get() for total in unsigned]) / all_shares

    channels = kl.convert(depth, kl.i32).cast(kl.f32)
    rounding = ROUNDING * kl.sqrt(channels + _TRANSFORM_ROUNDINGS)
    mean_square_of_partial_sums = _mean([total * total for total in signed]) / 3.0
    factors = [
        _TYPICAL_DEVIATIONS * rounding * kl.sqrt(squares / channels),
        mean * (1.0 - _PRUNING_DISCOUNT * kl.sqrt(pruned / all_shares)),
        _ONE_SIGNED_DEVIATIONS * rounding * kl.sqrt(mean_square_of_partial_sums) / channels,
        mean,
        _WORST_CASE_DEVIATIONS * rounding * kl.sqrt(kl.sqrt(fourths)),
        kl.maximum(1.0 - weakness, 0.0) * weakest_tap,
    ]
    allowance = 1.0 if bias is None else 1.0 + abs(bias[filter])
    for k, factor in enumerate(factors):
        limits[k, filter] = factor / allowance
