"""The types of values in a kernel."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np


class Type(NamedTuple):
    """A scalar, or a vector of `lanes` scalars. `kind` is NumPy's letter."""

    kind: Literal["b", "i", "u", "f"]
    bits: int
    lanes: int = 1

    def __str__(self) -> str:
        name = "bool" if self.kind == "b" else f"{self.kind}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"

    def with_lanes(self, lanes: int) -> Type:
        return self if lanes == self.lanes else Type(self.kind, self.bits, lanes)

    @property
    def scalar(self) -> Type:
        return self.with_lanes(1)

    @property
    def unsigned(self) -> Type:
        return Type("u", self.bits, self.lanes)

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def nbytes(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.kind == "i" else 0

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    def wrap(self, number: int) -> int:
        """The integer of this type that has `number`'s low bits."""
        return (number - self.lowest) % (1 << self.bits) + self.lowest


boolean = Type("b", 8)
i8, i16, i32, i64 = (Type("i", bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (Type("u", bits) for bits in (8, 16, 32, 64))
f16 = Type("f", 16)
"""A storage type only: loads widen it to f32, and stores round to it."""
f32 = Type("f", 32)

ELEMENT_TYPES: dict[np.dtype[Any], Type] = {
    np.dtype(f"{element.kind}{element.nbytes}"): element
    for element in (boolean, i8, i16, i32, i64, u8, u16, u32, u64, f16, f32)
}
