"""Interval arithmetic on a kernel's integer operations."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from devmem_shaders.ir import Node
from devmem_shaders.sizes import larger, smaller, varies
from devmem_shaders.types import Type

Interval = tuple[Any, Any]
"""The lowest and the highest value: floats, or arrays of them for many boxes at once."""
_SYMBOLIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": smaller,
    "max": larger,
}


def is_exact(node: Node) -> bool:
    """Whether f64 bounds are exact for it: it has no floats, and no 64-bit arithmetic."""
    if any(value.type.kind == "f" for value in (node, *node.args)):
        return False
    narrow = all(value.type.bits < 64 for value in (node, *node.args))
    return narrow or node.op in ("constant", "cast", "min", "max", "select")


@cache
def _anything(type: Type) -> Interval:
    return float(type.lowest), 1.0 if type.kind == "b" else float(type.highest)


def within(type: Type, interval: Interval | None) -> Interval:
    """The interval, or the type's whole range if it is unknown or may have wrapped around."""
    lowest, highest = _anything(type)
    if interval is None:
        return lowest, highest
    wraps = (interval[0] < lowest) | (interval[1] > highest)
    if not (wraps.any() if isinstance(wraps, np.ndarray) else wraps):
        return interval
    return np.where(wraps, lowest, interval[0]), np.where(wraps, highest, interval[1])


def interval_of(node: Node, *args: Interval) -> Interval | None:
    """The interval of an operation's result, or None if nothing is known of it."""
    match node.op, args:
        case "constant", _:
            return float(node.attr), float(node.attr)
        case "cast", [same]:
            return same
        case "neg", [(low, high)]:
            return -high, -low
        case "not", [(low, high)] if node.type.kind == "b":
            return 1 - high, 1 - low
        case "select", [(surely, possibly), chosen, other]:
            ends = zip(chosen, _hull(*chosen, *other), other, strict=True)
            low, high = (np.where(surely, a, np.where(possibly, b, c)) for a, b, c in ends)
            return low, high
        case "shuffle", _:
            return _hull(*(bound for arg in args for bound in arg))
        case _, [left, right]:
            return _binary(node, *left, *right)
    return None


def point_of(node: Node, args: Sequence[int | None]) -> int | None:
    """An operation's one value, or None if that is not known. Sums and products stay symbolic."""
    known = [arg for arg in args if arg is not None]
    if len(known) < len(node.args) or not (node.type.is_integer or node.type.kind == "b"):
        return None
    if node.op in _SYMBOLIC and any(map(varies, known)):
        return _SYMBOLIC[node.op](*known)
    low, high = within(node.type, interval_of(node, *[(float(x), float(x)) for x in known]))
    return int(low) if low == high else None


def _binary(node: Node, a: Any, b: Any, c: Any, d: Any) -> Interval | None:
    """The interval of [a, b] combined with [c, d]."""
    constant = node.args[1].attr if node.args[1].op == "constant" else None
    match node.op:
        case "loop":
            return a, np.maximum(a, d - 1 - (d - 1 - a) % node.attr * (a == b))
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul" if constant is not None:
            return (a * c, b * c) if constant > 0 else (b * c, a * c)
        case "mul":
            return _hull(a * c, a * d, b * c, b * d)
        case "min":
            return np.minimum(a, c), np.minimum(b, d)
        case "max":
            return np.maximum(a, c), np.maximum(b, d)
        case "floordiv" if np.all(c > 0):
            return _hull(a // c, a // d, b // c, b // d)
        case "mod" if np.all(c > 0):
            one_period = (c == d) & (a // c == b // c)
            return np.where(one_period, a % c, 0), np.where(one_period, b % c, d - 1)
        case "shr" if np.all((c >= 0) & (d < 64)):
            return _hull(*(x // 2.0**shift for x in (a, b) for shift in (c, d)))
        case "shl" if np.all((c >= 0) & (d < 64)):
            return _hull(*(x * 2.0**shift for x in (a, b) for shift in (c, d)))
        case "lt":
            return (b < c) * 1.0, (a < d) * 1.0
        case "le":
            return (b <= c) * 1.0, (a <= d) * 1.0
        case "or" if node.type.kind == "b":
            return np.maximum(a, c), np.maximum(b, d)
        case "and" if node.type.kind == "b":
            return a * c, b * d
        case "and" if constant is not None and constant < 0 and -constant & ~constant == 0:
            return a // -c * -c, b // -c * -c  # rounding down to a power of two
        case "and" if np.all(c >= 0):
            return 0, d
    return None


def _hull(*bounds: Any) -> Interval:
    return reduce(np.minimum, bounds), reduce(np.maximum, bounds)
