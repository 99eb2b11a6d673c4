"""Which source elements each output of a resize blends along one axis, and with what weights.

A formula takes the outputs' indices. It returns their first source indices, and a function from a
tap's number to their weights. NumPy evaluates it, or else `tabulate`, where its integers vary.

`Places` and what builds on it are ONNX's definitions. The others are OpenCV's, rounding included.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import devmem_shaders as kl
from devmem_shaders.kernels.doubles import (
    Numbers,
    Total,
    clip,
    floor,
    maximum,
    minimum,
    real,
    single,
    summed,
    where,
)

Taps: TypeAlias = tuple[Numbers, Callable[[Numbers], Numbers] | None]
ROUNDINGS: dict[str, Callable[[Numbers, Numbers, float], Numbers]] = {
    "round_prefer_floor": lambda n, d, tie: -((d - 2 * n + tie) // (2 * d)),
    "round_prefer_ceil": lambda n, d, tie: (2 * n + d + tie) // (2 * d),
    "floor": lambda n, d, tie: n // d,
    "ceil": lambda n, d, tie: -(-n // d),
}
"""How to round a position n / d. One within tie / 2 of a half counts as that half."""
_TIE = 2e-6
"""For positions in floats, as in ONNX Runtime."""
FRACTION_BITS = 15


class Formula(Protocol):
    def __call__(self, index: Numbers) -> Taps: ...


class Places(NamedTuple):
    """Where each output lies in the input."""

    coordinates: str
    extent: int
    size: int
    outputs: int
    inputs: int
    """With `outputs`, the exact scale."""
    scale: float | None
    """The scale, if positions are computed in floats."""
    crop: tuple[float, float]
    in_f32: bool

    def fraction(self, index: Numbers) -> tuple[Numbers, Numbers]:
        """Numerators, and their denominator."""
        coordinates, extent, size, outputs, inputs, scale, *_ = self
        if coordinates == "align_corners":
            return index * (extent - 1), maximum(size - 1, 1)
        if scale is not None:
            top, bottom = clip(self._in_floats(real(index), scale), -1, extent), 1
        elif coordinates == "asymmetric":
            top, bottom = index * inputs, outputs
        elif coordinates == "tf_half_pixel_for_nn":
            top, bottom = (2 * index + 1) * inputs, 2 * outputs
        else:
            shift = extent * outputs - size * inputs if coordinates == "half_pixel_symmetric" else 0
            top, bottom = shift + (2 * index + 1) * inputs - outputs, 2 * outputs
        return (where(size == 1, 0, top) if coordinates == "pytorch_half_pixel" else top), bottom

    def at(self, index: Numbers) -> Numbers:
        top, bottom = self.fraction(index)
        return top if self.scale is not None else clip(real(top) / real(bottom), -1, self.extent)

    def _in_floats(self, index: Numbers, scale: float) -> Numbers:
        """Each step rounds as in ONNX Runtime, since that decides which element is the nearest."""
        r = single if self.in_f32 else real
        extent, size, scale = real(self.extent), real(self.size), float(r(scale))
        if self.coordinates == "asymmetric":
            return r(index / scale)
        if self.coordinates == "tf_crop_and_resize":
            (start, end), last = (float(r(x)) for x in self.crop), extent - 1
            along = r(r(r(index * float(r(end - start))) * last) / maximum(size - 1, 1))
            return r(
                where(self.size == 1, float(r(start + end)) / 2 * last, r(start * last) + along)
            )
        if self.coordinates == "half_pixel_symmetric":
            shift = r(extent * 0.5 * r(1 - r(size / r(scale * extent))))
            return r(shift + (index + 0.5) / scale - 0.5)
        centre = r((index + 0.5) / scale)
        return centre if self.coordinates == "tf_half_pixel_for_nn" else r(centre - 0.5)


class Rounded(NamedTuple):
    places: Places
    rounding: str

    def __call__(self, index: Numbers) -> Taps:
        tie = 0 if self.places.scale is None else _TIE
        nearest = ROUNDINGS[self.rounding](*self.places.fraction(index), tie)
        return clip(nearest, 0, self.places.extent - 1), None


class Inside(NamedTuple):
    """In place of an index, 1 where an output lies within the input, and else 0."""

    places: Places

    def __call__(self, index: Numbers) -> Taps:
        at = self.places.at(index)
        return where((at >= 0) & (at <= self.places.extent - 1), 1, 0), None


class Filtered(NamedTuple):
    """Weights of a triangle, or of Keys's cubic with coefficient `a`.

    Taps may lie outside the source, where the kernel repeats its edge.
    """

    places: Places
    reach: int
    stretch: float | None
    """The filter is widened by its reciprocal. None stands for the exact scale, or 1 if smaller."""
    a: float | None
    exclude_outside: bool

    def __call__(self, index: Numbers) -> Taps:
        places, reach, stretch, a, exclude_outside = self
        if stretch is None:
            stretch = minimum(real(places.outputs) / real(places.inputs), 1)
        at = places.at(index)
        first = floor(at) - reach + 1

        def weight(k: Numbers) -> Numbers:
            tap = first + k
            d = abs(real(tap) - at) * stretch
            if a is None:
                value = maximum(1 - d, 0)
            else:
                near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
                value = where(d <= 1, near, where(d < 2, far, 0))
            return where((tap >= 0) & (tap < places.extent), value, 0) if exclude_outside else value

        return first, weight


def evaluated(formula: Formula, index: Numbers, taps: kl.Index) -> Taps:
    """A filter's weights are divided by their sum."""
    first, weight = formula(index)
    if weight is None or not isinstance(formula, Filtered):
        return first, weight
    total = summed(weight, taps, first)
    total = where(abs(total) > 0, total, 1)
    return first, lambda k: weight(k) / total


class Same(NamedTuple):
    def __call__(self, index: Numbers) -> Taps:
        return index, None


class Nearest(NamedTuple):
    source: int
    size: int
    centred: bool

    def __call__(self, index: Numbers) -> Taps:
        return minimum(floor(_scaled(index, *self)), self.source - 1), None


class Linear(NamedTuple):
    source: int
    size: int
    centred: bool
    border: str = "replicate"

    def at(self, index: Numbers) -> Numbers:
        at = _scaled(index, self.source, self.size, self.centred)
        return at - 0.5 if self.centred else at

    def __call__(self, index: Numbers) -> Taps:
        left = floor(at := self.at(index))
        return _pair(self.source, left, at - left, self.border)


class Area(NamedTuple):
    source: int
    size: int
    taps: int

    def edge(self, index: Numbers) -> Numbers:
        return minimum(_scaled(index, self.source, self.size), self.source)

    def __call__(self, index: Numbers) -> Taps:
        low, high = self.edge(index), self.edge(index + 1)
        first, width = minimum(floor(low), self.source - self.taps), high - low

        def weight(k: Numbers) -> Numbers:
            pixel = real(first + k)
            return maximum(minimum(pixel + 1, high) - maximum(pixel, low), 0) / width

        return first, weight


class GrowingArea(NamedTuple):
    """What "area" means on both axes once either of them grows."""

    source: int
    size: int

    def __call__(self, index: Numbers) -> Taps:
        left = floor(_scaled(index, *self))
        # OpenCV rounds to f32 first, so what is just short of 1 has the fractional part 0.
        overlap = single(real(index + 1) - real(left + 1) * (real(self.size) / self.source))
        overlap = maximum(overlap, 0)
        return _pair(self.source, left, overlap - floor(overlap), "replicate")


def _scaled(index: Numbers, source: Numbers, size: Numbers, centred: bool = False) -> Numbers:
    ratio = 1 / (real(size) / source)  # OpenCV's rounding, which decides which pixel is the nearest
    return (real(index) + 0.5 if centred else real(index)) * ratio


def _pair(source: Numbers, left: Numbers, fraction: Numbers, border: str) -> Taps:
    """Blend two neighbours. One outside gives its weight to the pixel that stands in for it."""
    first, rest = clip(left, 0, maximum(source - 2, 0)), 1 - fraction

    def tap_of(pixel: Numbers) -> Numbers:
        if border == "reflect101":
            pixel = minimum(abs(pixel), 2 * source - 2 - pixel)
        found = clip(pixel, 0, source - 1)
        return where(found == pixel, found - first, -1) if border == "constant" else found - first

    lower, upper = tap_of(left), tap_of(left + 1)
    return first, lambda k: where(lower == k, rest, 0) + where(upper == k, fraction, 0)


class Bounds(NamedTuple):
    """The first source index of an output lies from `low` to `high` past its `estimate`."""

    whole: Any
    fraction: Any
    """Source elements for each output, with a fraction of `FRACTION_BITS`."""
    ignored: int
    """Bits of an index that the fraction leaves out, so that its product fits i32."""
    low: Any = 0
    high: Any = 0

    def estimate(self, index: Numbers) -> Numbers:
        part = (index >> self.ignored) * self.fraction >> FRACTION_BITS << self.ignored
        return index * self.whole + part

    def clamped(self, first: kl.Value, index: kl.Index) -> kl.Value:
        """This changes no index. It tells the launch which part of the source is read."""
        near = self.estimate(index)
        return kl.clamp(first, near + self.low, near + self.high)


@kl.Kernel
def tabulate(
    table: kl.Buffer,
    formula: Formula,
    size: kl.Int,
    channels: int,
    bits: int | None,
    lanes: int,
    span: int,
) -> None:
    """Fill a table as `Table.on_device` does. A position takes `span` outputs."""
    formula, taps, begin = _widened(formula), table.shape[0] - 1, kl.index() * span
    end = kl.minimum(begin + span, kl.ceil_divide(table.shape[1], channels))
    outputs = [k // channels for k in range(lanes * channels)]

    def store(row: kl.Index, start: kl.Value, words: kl.Value) -> None:
        table.store((row, start * channels), words, count=table.shape[1] - start * channels)

    for start in kl.loop(begin, end, lanes):
        index = kl.minimum(start + kl.lane_numbers(lanes), size - 1)
        first, weight = evaluated(formula, index.cast(kl.i64), taps)
        channel = kl.lane_numbers(lanes * channels) % channels
        store(0, start, first.cast(kl.i32)[outputs] * channels + channel)
        if weight is not None:
            for k, words in _words(weight, taps, bits, lanes):
                store(k + 1, start, words[outputs])


def _words(
    weight: Callable[[Numbers], Numbers], taps: kl.Index, bits: int | None, lanes: int
) -> Iterator[tuple[kl.Value, kl.Value]]:
    """Each tap's number, and its weights as a table holds them."""
    running, given = Total(lanes), kl.variable(0, kl.i32.with_lanes(lanes))
    for k in kl.loop(taps):
        value = weight(k.cast(kl.i64))
        if bits is None:
            yield k, value.as_f32().bitcast(kl.i32)
        else:
            running.add(value)
            # This sum's last bit is worth 2**-bits.
            words = (running.get() + 2.0 ** (52 - bits)).mantissa.cast(kl.i32) - given
            given += words
            yield k, words


def _widened(formula: Any) -> Any:
    if hasattr(formula, "_fields"):
        return type(formula)(*map(_widened, formula))
    return formula.cast(kl.i64) if isinstance(formula, kl.Value) else formula
