"""Plain numbers that launches can be planned for, where an extent varies."""

from devmem.launch.primitives import target
from devmem_shaders.sizes import at_most, ceil_divide, example, larger, varies

_LARGEST_KNOWN = 1 << 17
"""A looser bound than this costs so many launches that a condition is better."""
_WORKERS_PER_CORE = 4


def upper_bound(n: int, first: int = 4096, growth: int = 8) -> int:
    """n, or a bound that is known for it, or else a coarse threshold, which is a condition.

    The thresholds are `first` times the powers of `growth`.
    """
    if not varies(n):
        return example(n)
    for bits in range(_LARGEST_KNOWN.bit_length()):
        if at_most(n, 1 << bits):
            return 1 << bits
    bound = first
    while n > bound:
        bound *= growth
    return bound


def workers_for(lines: int) -> tuple[int, int]:
    """How many positions to give scratch of their own, and how many lines each takes."""
    if not target().serial:
        return lines, 1
    share = larger(ceil_divide(lines, _WORKERS_PER_CORE * target().units), 1)
    return ceil_divide(lines, share), share
