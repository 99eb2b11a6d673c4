"""Arithmetic on extents and counts, for kernels and for the code that launches them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, overload

from devmem_shaders import polynomials
from devmem_shaders.symbolic import Size, operands, size_of

if TYPE_CHECKING:
    from devmem_shaders.values import Index, Value


@overload
def ceil_divide(a: int, b: int) -> int: ...
@overload
def ceil_divide(a: Value, b: Index) -> Value: ...
@overload
def ceil_divide(a: Index, b: Value) -> Value: ...
def ceil_divide(a: Index, b: Index) -> Index:
    """a / b rounded up, for a positive b. Two constants give a constant."""
    return (a + b - 1) // b


def round_up(number: int, multiple: int) -> int:
    return ceil_divide(number, multiple) * multiple


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return ceil_divide(total, ceil_divide(total, most))


def covering_power_of_two(number: int) -> int:
    """The smallest power of two that is not below `number`."""
    return 1 << max(number - 1, 0).bit_length()


# A symbolic size is annotated as an int. Below, only `pinned` and `within` record conditions.


def settled(n: Any) -> Any:
    """A plain int in place of a size that conditions have pinned."""
    return size_of(n.symbols, n.polynomial) if type(n) is Size else n


def varies(n: object) -> bool:
    return type(n) is Size and type(settled(n)) is Size


def example(n: int) -> int:
    """For estimates, and never for what a result depends on."""
    size: Any = n
    return size.example if type(size) is Size else n


def depends_on_data(n: object) -> bool:
    """Whether it is known only once a run has read it from the device."""
    return type(n) is Size and n.symbols.stage(n.polynomial) > 0


def highest(n: int) -> float:
    """What it is known never to exceed. That may be infinity."""
    size = settled(n)
    return float(size.symbols.bounds(size.polynomial)[1] if type(size) is Size else size)


def lowest(n: int) -> float:
    return -highest(-n)


def standalone(n: int) -> int:
    """The same size as one variable. It is computed once, and what uses it stays short."""
    size = settled(n)
    if type(size) is not Size:
        return example(size)
    result: int = size_of(size.symbols, size.symbols.standalone(size.polynomial))
    return result


def without_constant(n: int) -> Hashable:
    """It is equal for sizes that differ only by a constant."""
    size = settled(n)
    return polynomials.split_constant(size.polynomial)[0] if type(size) is Size else ()


def pinned(n: int) -> int:
    """A plain int. If n varied, each of its values now needs an executable of its own."""
    return int(n)


def capped(n: int, most: int) -> int:
    """A plain int for a tile: `min(n, most)`, or `most` if n varies."""
    return most if varies(n) else min(example(n), most)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or two sequences of them, are known to be equal at every size."""
    if type(a) is int is type(b):  # as in every eager call
        return a == b
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    if not _either_is_size(a, b):
        return bool(a == b)
    _, left, right = operands(a, b)
    return left == right


def at_most(a: int, b: int) -> bool:
    """Whether a <= b is known to hold at every size."""
    gap = settled(b - a)
    return bool(gap.symbols.never_negative(gap.polynomial) if type(gap) is Size else gap >= 0)


def within(n: int, most: int) -> bool:
    """n <= most, for a special case of code that is right at every size. Only True is recorded."""
    return example(n) <= example(most) and n <= most


def power_of_two_above(n: int, bits: int) -> int:
    """The smallest that is larger than n, for n from 0 to below 2**bits."""
    return 1 + sum((1 << k) * smaller(n // (1 << k), 1) for k in range(bits))


def is_multiple(n: int, factor: int) -> bool:
    """Whether it is known to be one at every size."""
    if not varies(n) and not varies(factor):
        return example(n) % example(factor) == 0
    return polynomials.exact_quotient(*operands(n, factor)[1:]) is not None


def smaller(a: int, b: int) -> int:
    return _extreme("min", a, b) if _either_is_size(a, b) else min(a, b)


def larger(a: int, b: int) -> int:
    return _extreme("max", a, b) if _either_is_size(a, b) else max(a, b)


def _either_is_size(a: object, b: object) -> bool:
    return type(a) is Size or type(b) is Size


def _extreme(op: str, a: int, b: int) -> int:
    symbols, left, right = operands(a, b)
    result: int = size_of(symbols, symbols.extreme(op, left, right))
    return result
