"""The flags through which kernels report faults: words that stay 0 on a clean run."""

import math
import operator
from typing import NamedTuple

import devmem_shaders as kl

_HALF_OVERFLOW = 65520.0
"""The least magnitude that rounds to an infinite f16."""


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


def flag_half_overflow(flag: kl.Buffer, value: kl.Value, count: kl.Index | None) -> None:
    """Infinities and NaN are the same in f16, so they are no fault."""
    overflows = (abs(value) >= _HALF_OVERFLOW) & (abs(value) < math.inf)
    if count is not None:
        overflows &= kl.lane_numbers(value.lanes) < count
    with kl.when(kl.fold_lanes(operator.or_, overflows), rare=True):
        flag[0] = 1
