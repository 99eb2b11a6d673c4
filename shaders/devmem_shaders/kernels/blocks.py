"""Weights of a few bits, in blocks that each have a scale and a zero point.

    w        (columns, bytes): a column's values in order, the first in a byte's lowest bits
    packed   (panels, rows, panel width) of words: the scales, the zero points, then the values

A word holds values of one column. Those at the same bits of its four bytes are neighbours, so a
shift and a mask make an operand of `dot`. Products unpack words in registers, and nowhere else.
"""

from collections.abc import Callable
from typing import NamedTuple

import devmem_shaders as kl
from devmem_shaders.dot_products import unsigned_dot
from devmem_shaders.kernels.extents import extents, remaining
from devmem_shaders.kernels.formula import Output
from devmem_shaders.kernels.product import Tile
from devmem_shaders.values import emit

_LINE_WORDS = 16
_WORDS_AHEAD = 2560
_MOST_UNROLLED = 32
"""Values of a block."""


class Format(NamedTuple):
    bits: int
    block: int
    blocks: int
    scale: kl.Type
    """u16 is bf16: the upper half of a float."""
    zero: kl.Type | None
    """Without zero points, the middle of the range is 0."""

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def first_zero(self) -> int:
        return kl.ceil_divide(self.blocks * self.scale.bits, 32)

    @property
    def first_value(self) -> int:
        return self.first_zero + kl.ceil_divide(
            self.blocks * (self.zero.bits if self.zero else 0), 32
        )

    @property
    def rows(self) -> int:
        return self.first_value + self.blocks * self.block // self.per_word


def _shift(number: int, bits: int) -> int:
    """Of a value in its word."""
    return number % 4 * 8 + number // 4 * bits


@kl.Kernel
def pack_values(packed: kl.Buffer, w: kl.Buffer, bits: int, lanes: int) -> None:
    """`w` is transposed. Values beyond its end are copies, which only ever meet zeros."""
    panel, row, part = kl.position()
    first, per_byte = panel * packed.shape[2] + part * lanes, 8 // bits
    word = kl.constant(0, kl.i32.with_lanes(lanes))
    for k in range(4):
        place = kl.minimum(4 * row + k, w.shape[0] - 1), first
        byte = w.load(place, lanes, count=w.shape[1] - first).cast(kl.i32)
        for j in range(per_byte):
            word |= (byte >> j * bits & (1 << bits) - 1) << _shift(k * per_byte + j, bits)
    packed.store((panel, row, part * lanes), word)


@kl.Kernel
def pack_fields(packed: kl.Buffer, fields: kl.Buffer, lanes: int) -> None:
    """The bits of scales or zero points (blocks, columns), as many in a word as fit."""
    panel, row, part = kl.position()
    first, bits = panel * packed.shape[2] + part * lanes, fields.dtype.bits
    word = kl.constant(0, kl.i32.with_lanes(lanes))
    for k in range(32 // bits):
        place = kl.minimum(32 // bits * row + k, fields.shape[0] - 1), first
        field = fields.load(place, lanes, count=fields.shape[1] - first)
        field = field.to_half() if fields.dtype == kl.f16 else field
        word |= (field.bitcast(kl.i32) if bits == 32 else field.cast(kl.i32)) << k * bits
    packed.store((panel, row, part * lanes), word)


def _field(word: kl.Value, block: kl.Value, type: kl.Type) -> kl.Value:
    """The scale or the zero point of a block, from the word that holds it."""
    if type == kl.f32:
        return word.bitcast(kl.f32)
    bits = word >> (block * type.bits & 31)
    if type == kl.u16:
        return (bits << 16).bitcast(kl.f32)
    if type == kl.f16:
        return emit("from_half", kl.f32.with_lanes(bits.lanes), bits.cast(kl.u16))
    return (bits & 0xFF).cast(kl.f32)


@kl.Kernel
def quantize_rows(
    values: kl.Buffer, factors: kl.Buffer, x: kl.Buffer, block: int, zero: int | None
) -> None:
    """Round each block of a row to i8. `factors` gets its scale, and minus the sum of its values.

    That sum is a float, or else the bits of its product with the weights' one `zero`.
    """
    row, lanes, depth = kl.index(), min(block, 2 * kl.target().lanes()), extents(x)[1]
    for number in kl.loop(extents(factors)[1]):

        def part(at: kl.Value, number: kl.Value = number) -> kl.Value:
            start = number * block + at
            return x.load((row, start), lanes, count=remaining(depth, start, block))

        # On the bits, where a NaN is the largest.
        largest = kl.variable(0x02000000, kl.i32.with_lanes(lanes))
        for at in kl.loop(0, block, lanes):
            largest.set(kl.maximum(largest, abs(part(at)).bitcast(kl.i32)))
        peak = kl.fold_lanes(kl.maximum, largest.get()).bitcast(kl.f32)
        total = kl.variable(0, largest.type)
        for at in kl.loop(0, block, lanes):
            # Adding this leaves the nearest whole number in the low bits.
            whole = kl.fma(part(at), 127.0 / peak, 1.5 * 2**23).bitcast(kl.i32).cast(kl.i8)
            values.store((row, number * block + at), whole)
            total -= whole.cast(kl.i32)
        negated = kl.fold_lanes(kl.Value.__add__, total.get())
        factors[row, number, 0] = kl.select(peak < float("inf"), peak * (1 / 127), float("nan"))
        factors[row, number, 1] = (
            negated.cast(kl.f32) if zero is None else (negated * zero).bitcast(kl.f32)
        )


class _Panel:
    """One panel's product with a few rows of x. Each block is summed alone, and then scaled."""

    def __init__(
        self, x: kl.Buffer, factors: kl.Buffer | None, packed: kl.Buffer, format: Format, tile: Tile
    ) -> None:
        self._x, self._factors, self._packed = x, factors, packed
        self._format, self._tile = format, tile
        self.number = kl.position()[0]

    def times(self, rows: list[kl.Value]) -> list[kl.Variable]:
        format, width = self._format, self._tile.filters
        totals = [kl.variable(0.0, kl.f32.with_lanes(width)) for _ in rows]
        # Shifts count in lanes: moving a scalar there each time slows one row's stream by a fifth.
        count = kl.variable(0, kl.i32.with_lanes(self._tile.lanes))
        for block in kl.loop(format.blocks):
            counts = kl.join([count.get()] * self._tile.vectors) if kl.target().serial else block
            self._prefetch(block, level=1 if len(rows) == 1 else 2)
            zero = (
                self._field(format.first_zero, block, counts, format.zero) if format.zero else None
            )
            if self._factors is None:
                sums = self._in_floats(rows, block, zero)
            else:
                sums = self._in_bytes(rows, block, zero, self._factors)
            scale = self._field(0, block, counts, format.scale)
            for total, each in zip(totals, sums, strict=True):
                total.set(kl.fma(each, scale, total))
            count += 1
        return totals

    def _load(self, row: kl.Index) -> kl.Value:
        lanes, width = self._tile.lanes, self._tile.filters
        return kl.join(
            [self._packed.load((self.number, row, k), lanes) for k in range(0, width, lanes)]
        )

    def _field(self, first: int, block: kl.Value, counts: kl.Value, type: kl.Type) -> kl.Value:
        return _field(self._load(first + block // (32 // type.bits)), counts, type)

    def _prefetch(self, block: kl.Value, level: int) -> None:
        """The stream runs ahead by more than the scales, which a panel needs first."""
        format, width = self._format, self._tile.filters
        share = kl.ceil_divide(format.rows * width, format.blocks)
        start = (self.number * format.rows + format.first_value) * width + _WORDS_AHEAD
        for line in range(0, min(share, 32 * _LINE_WORDS), _LINE_WORDS):
            self._packed.prefetch(start + block * share + line, level=level)

    def _words(self, block: kl.Value, use: Callable[[kl.Value, kl.Value], None]) -> None:
        """Pass each word of the block, with the number of its first value."""
        format = self._format
        step = _MOST_UNROLLED if format.block % _MOST_UNROLLED == 0 else 16
        step = step if self._factors is not None else format.per_word
        first = block * (format.block // format.per_word)
        for at in kl.loop(0, format.block // format.per_word, step // format.per_word):
            for k in range(step // format.per_word):
                use(
                    self._load(format.first_value + first + at + k),
                    (first + at + k) * format.per_word,
                )

    def _in_floats(
        self, rows: list[kl.Value], block: kl.Value, zero: kl.Value | None
    ) -> list[kl.Value]:
        format = self._format
        sums = [kl.variable(0.0, kl.f32.with_lanes(self._tile.filters)) for _ in rows]
        step = 1 if kl.target().serial else 4

        def use(word: kl.Value, start: kl.Value) -> None:
            for first in range(0, format.per_word, step):
                inputs = [self._x.load((row, start + first), step) for row in rows]
                for k in range(step):
                    value = word >> _shift(first + k, format.bits) & 2 * format.middle - 1
                    weight = value.cast(kl.f32) - (float(format.middle) if zero is None else zero)
                    for total, each in zip(sums, inputs, strict=True):
                        total.set(kl.fma(each[k], weight, total))

        self._words(block, use)
        return [total.get() for total in sums]

    def _in_bytes(
        self, rows: list[kl.Value], block: kl.Value, zero: kl.Value | None, factors: kl.Buffer
    ) -> list[kl.Value]:
        format, (_, vectors, lanes) = self._format, self._tile
        starts = [factors[row, block, 1].bitcast(kl.i32) if zero is None else 0 for row in rows]
        # One row would wait for each sum. Upper halves of bytes get their own, and need no shift.
        apart = len(rows) == 1 and format.bits < 8 and unsigned_dot(kl.target(), 8) is not None
        sums = [
            [kl.variable(at, kl.i32.with_lanes(lanes)) for _ in range(vectors)]
            for at in starts + [0] * apart
        ]

        def use(word: kl.Value, start: kl.Value) -> None:
            for first in range(0, format.per_word, 4):
                shift = _shift(first, format.bits)
                kept = shift & 4 if apart else 0
                mask = (2 * format.middle - 1 << kept) * 0x01010101
                four = word.cast(kl.u32) >> shift - kept & mask
                for row, totals in zip(rows, sums[kept > 0 :], strict=False):
                    values = self._x.load((row, start + first), 4)
                    for k, total in enumerate(totals):
                        weights = four[k * lanes : (k + 1) * lanes]
                        total.set(kl.dot(values, weights, total, bits=format.bits + kept))

        self._words(block, use)
        for lower, upper in zip(sums[0], sums.pop(), strict=True) if apart else ():
            lower.set(lower + (upper >> 4))
        results = []
        for row, totals in zip(rows, sums, strict=True):
            exact = kl.join([total.cast(kl.f32) for total in totals])
            exact = exact if zero is None else kl.fma(zero, factors[row, block, 1], exact)
            results.append(exact * factors[row, block, 0])
        return results


@kl.Kernel
def product_of_blocks(
    out: Output,
    x: kl.Buffer,
    factors: kl.Buffer | None,
    packed: kl.Buffer,
    format: Format,
    tile: Tile,
) -> None:
    """x is (rows, whole blocks): floats, or bytes with `factors`. `out` is (rows, columns).

    A last tile of very few rows takes them one by one, so one build suits every number of rows.
    """
    panel, top = _Panel(x, factors, packed, format, tile), kl.position()[1] * tile.pixels
    height, columns = x.shape[0], extents(out.buffer)[1]
    few = tile.pixels // 3 if kl.target().serial else 0

    def store(row: kl.Value, total: kl.Value) -> None:
        for k in range(0, tile.filters, tile.lanes):
            at = panel.number * tile.filters + k
            out.store((row, at), total[k : k + tile.lanes], remaining(columns, at, tile.filters))

    if not isinstance(height, int) or height > few:
        with kl.when(height - top > few):
            rows = [kl.minimum(top + k, height - 1) for k in range(tile.pixels)]
            results = kl.private_array(kl.f32, tile.pixels, tile.filters)
            for k, total in enumerate(panel.times(rows)):
                results.store((k, 0), total.get())
            for row in kl.loop(kl.minimum(height - top, tile.pixels)):  # one copy of the epilogue
                store(top + row, results.load((row, 0), tile.filters))
    if few and (not isinstance(height, int) or 0 < height % tile.pixels <= few):
        with kl.when(height - top <= few):
            for row in kl.loop(top, kl.minimum(top + few, height)):
                store(row, *panel.times([row]))


@kl.Kernel
def unpack_blocks(
    out: kl.Buffer,
    w: kl.Buffer,
    scales: kl.Buffer,
    zeros: kl.Buffer | None,
    format: Format,
    lanes: int,
) -> None:
    """`lanes` of a row's real values at each position. All tensors are matrices."""
    row, part = kl.position()
    at, per_byte = part * lanes, 8 // format.bits
    first = part * (lanes // per_byte)
    packed = w.load((row, first), lanes // per_byte, count=w.shape[1] - first).cast(kl.i32)
    shifts = (kl.lane_numbers(lanes) & per_byte - 1) * format.bits
    values = packed[[k // per_byte for k in range(lanes)]] >> shifts & 2 * format.middle - 1
    numbers = at + kl.lane_numbers(lanes if format.block % lanes else 1)
    place = row, kl.minimum(numbers // format.block, format.blocks - 1)
    zero = float(format.middle) if zeros is None else zeros.gather(place).cast(kl.f32)
    real = (values.cast(kl.f32) - zero) * scales.gather(place)
    out.store((row, at), real, count=out.shape[1] - at)
