"""The flags through which kernels report faults: words that stay 0 on a clean run."""

import operator
from typing import NamedTuple

import devmem_shaders as kl

_HALF_OVERFLOW, _INFINITY = 0x477FF000, 0x7F800000
"""The bits of two f32: 65,520, which is the least that rounds to an infinite f16, and infinity."""


@kl.Kernel
def clear_flags(flags: kl.Buffer) -> None:
    flags[kl.index()] = 0


def flag_bad_index(flag: kl.Buffer, index: kl.Value, extent: kl.Value) -> None:
    IndexCheck(flag, tells_value=True).position(index, extent)


class IndexCheck(NamedTuple):
    flag: kl.Buffer | None
    """None if the indices are known to be inside."""
    tells_value: bool = False
    """Whether the flag keeps a bad index, the same one in whatever order invocations run."""
    from_end: bool = True
    """Whether negative indices count from the end. Otherwise they are outside."""

    def position(self, given: kl.Value, extent: kl.Index) -> kl.Value:
        """An index as an i32 that counts from the start. It may be outside the axis."""
        index = kl.saturate(given, kl.i32)
        if self.flag is not None:
            outside = (index < (-extent if self.from_end else 0)) | (index >= extent)
            with kl.when(kl.fold_lanes(operator.or_, outside), rare=True):
                told = kl.select(outside, index if self.tells_value else 1, 0).cast(kl.u32)
                self.flag.atomic_max(0, kl.fold_lanes(kl.maximum, told))
        return kl.select(index < 0, index + extent, index) if self.from_end else index


class OverflowCheck:
    """Whether any of several vectors is too large for f16. It costs three operations for each.

    Infinities and NaN are the same in f16, so they are no fault.
    """

    def __init__(self, flag: kl.Buffer, lanes: int) -> None:
        self._flag = flag
        self._least = kl.variable(kl.u32.highest, kl.u32.with_lanes(lanes))

    def add(self, value: kl.Value, count: kl.Index | None) -> None:
        if count is not None:
            value = kl.select(kl.lane_numbers(value.lanes) < count, value, 0.0)
        excess = (value.bitcast(kl.u32) << 1) - 2 * _HALF_OVERFLOW  # smaller values wrap around
        for lane in range(0, value.lanes, self._least.lanes):
            self._least.set(kl.minimum(self._least, excess[lane : lane + self._least.lanes]))

    def report(self) -> None:
        overflows = self._least < 2 * (_INFINITY - _HALF_OVERFLOW)
        with kl.when(kl.fold_lanes(operator.or_, overflows), rare=True):
            self._flag[0] = 1
