"""The table of one axis of a resize: from the host, or from a kernel if its sizes vary."""

from __future__ import annotations

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import devmem_shaders as kl
from devmem.launch.primitives import constant, empty, launch, target
from devmem.memory.tensor import Tensor
from devmem_shaders.kernels.blends import FRACTION_BITS, Bounds, Formula, evaluated, tabulate
from devmem_shaders.sizes import ceil_divide, example, pinned, round_up, same, varies

_SERIAL_SPAN = 256


class Ratio(NamedTuple):
    """A fraction whose terms may vary. The denominator is positive."""

    numerator: int
    denominator: int

    def reduced(self) -> Ratio:
        """Sizes that vary stay as they are, unless their ratio is always the same."""
        top, bottom = map(example, self)
        common = gcd(top, bottom) or 1
        plain = Ratio(top // common, bottom // common)
        holds = same(self.numerator * plain.denominator, self.denominator * plain.numerator)
        return Ratio(1, 1) if same(*self) else plain if holds else self


class Table(NamedTuple):
    """Output d is the sum over k of `weights[k, d] * source[first[d] + k]`.

    Without weights, it is `source[first[d]]`.
    """

    first: NDArray[np.int64]
    weights: NDArray[np.float64]
    pitch: Ratio | None
    """Source elements for each output, if `first` follows that closely."""

    @property
    def size(self) -> int:
        return len(self.first)

    @property
    def taps(self) -> int:
        return len(self.weights)

    def columns(self, channels: int, bits: int | None, multiple: int) -> NDArray[np.int32]:
        if bits is None:
            weights = self.weights.astype(np.float32).view(np.int32)
        else:  # Rounding the running sum keeps the total exact, so a flat image stays flat.
            weights = np.diff(np.rint(self.weights.cumsum(0) * 2**bits), axis=0, prepend=0)
        pixel, channel = np.divmod(np.arange(round_up(self.size * channels, multiple)), channels)
        pixel = pixel.clip(max=self.size - 1)
        starts = self.first[pixel] * channels + channel
        return np.vstack([starts, weights[:, pixel]]).astype(np.int32)

    def on_device(self, channels: int = 1, bits: int | None = None, multiple: int = 1) -> Tensor:
        """For a kernel: one column for each element. The last pixel repeats up to a multiple.

        Weights are fixed-point with `bits` fractional bits, or the bits of f32 if that is None.
        """
        return constant(self.columns(channels, bits, multiple))

    def margins(self, bounds: Bounds) -> tuple[int, int]:
        distances = self.first - bounds.estimate(np.arange(self.size))
        return int(distances.min()), int(distances.max())

    def on_host(self) -> Table:
        return self


class VaryingTable(NamedTuple):
    """A `Table` that a kernel fills on each run."""

    formula: Formula
    size: int
    taps: int
    pitch: Ratio | None

    def on_device(self, channels: int = 1, bits: int | None = None, multiple: int = 1) -> Tensor:
        table = empty((1 + self.taps, round_up(self.size * channels, multiple)), "int32")
        lanes, span = (target().lanes(4), _SERIAL_SPAN) if target().serial else (1, 1)
        formula = _with_integers(self.formula, kl.runtime)
        grid = [ceil_divide(table.shape[1], span * channels)]
        launch(tabulate, grid, kl.general(table), formula, self.size, channels, bits, lanes, span)
        return table

    def margins(self, bounds: Bounds) -> tuple[int, int]:
        """A place is less than a pitch past d * pitch, and floats move it by less than 3."""
        lost = (2 << bounds.ignored) + self.size // (1 << FRACTION_BITS)
        return -3 - self.taps // 2, bounds.whole + lost + 5

    def on_host(self) -> Table:
        """This pins the sizes."""
        index, taps = np.arange(self.size, dtype=np.int64), pinned(self.taps)
        first, weight = evaluated(_with_integers(self.formula, pinned), index, taps)
        weights = weight(np.arange(taps)[:, None]) if weight else np.empty((0, len(first)))
        return Table(first.astype(np.int64), weights, self.pitch)


Blend: TypeAlias = Table | VaryingTable


def blend_of(formula: Formula, size: int, taps: int, pitch: Ratio | None) -> Blend:
    integers = [size, taps]
    _with_integers(formula, integers.append)
    table = VaryingTable(formula, size, taps, pitch)
    return table if any(map(varies, integers)) else table.on_host()


def bounds_of(blend: Blend) -> Bounds:
    """A kernel's argument, for a blend that has a pitch."""
    assert blend.pitch
    (top, bottom), ignored = blend.pitch, 0
    while blend.size > 2 << FRACTION_BITS + ignored:
        ignored += 1
    bounds = Bounds(top // bottom, top % bottom * (1 << FRACTION_BITS) // bottom, ignored)
    numbers = bounds.whole, bounds.fraction, *blend.margins(bounds)
    whole, fraction, low, high = map(kl.runtime, numbers)
    return Bounds(whole, fraction, ignored, low, high)


def _with_integers(formula: Any, convert: Callable[[int], Any]) -> Any:
    if hasattr(formula, "_fields"):
        return type(formula)(*(_with_integers(field, convert) for field in formula))
    is_size = isinstance(formula, int) and not isinstance(formula, bool)
    return convert(formula) if is_size else formula
