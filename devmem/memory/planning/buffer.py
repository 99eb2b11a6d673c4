"""What a planner is given: buffers with half-open lifetimes, as plain data."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from devmem.errors import DtypeError, InvalidArgument, LimitExceeded

_INT64 = range(-(2**63), 2**63)


def checked_int64(value: Any, what: str) -> int:
    """`value` as a Python integer that fits 64 bits."""
    try:
        number = operator.index(value)
    except TypeError:
        raise DtypeError(f"{what} must be an integer, not {value!r}.") from None
    if number not in _INT64:
        raise LimitExceeded(f"{what} must fit a signed 64-bit integer.")
    return number


def _store_int64(record: object, *fields: str) -> None:
    for field in fields:
        object.__setattr__(record, field, checked_int64(getattr(record, field), field))


@dataclass(frozen=True, slots=True)
class Gap:
    """A span `[lower, upper)` in which a buffer takes only its bytes `[start, stop)`, if any."""

    lower: int
    upper: int
    start: int = 0
    stop: int = 0

    def __post_init__(self) -> None:
        _store_int64(self, "lower", "upper", "start", "stop")
        if self.upper < self.lower:
            raise InvalidArgument(f"A gap ends at {self.upper}, before its start at {self.lower}.")
        if not 0 <= self.start <= self.stop:
            raise InvalidArgument(f"A gap's bytes [{self.start}, {self.stop}) are not a range.")


@dataclass(frozen=True, slots=True)
class Buffer:
    """`size` bytes that are alive during `[lower, upper)`.

    Attributes:
        alignment: The offset is a multiple of it.
        name: Shown in messages and memory maps; the `id` column of a CSV file.
        offset: A position that the plan must keep.
        hint: A position worth trying first.
        gaps: Spans of the lifetime in which the buffer takes less memory.
    """

    lower: int
    upper: int
    size: int
    alignment: int = 1
    _: KW_ONLY
    name: str | None = None
    offset: int | None = None
    hint: int | None = None
    gaps: Sequence[Gap] = ()

    def __post_init__(self) -> None:
        _store_int64(self, "lower", "upper", "size", "alignment")
        if self.upper < self.lower:
            raise InvalidArgument(f"upper ({self.upper}) is less than lower ({self.lower}).")
        if self.size < 0:
            raise InvalidArgument(f"size must not be negative, but is {self.size}.")
        if self.alignment < 1:
            raise InvalidArgument(f"alignment must be at least 1, but is {self.alignment}.")
        for field in ("offset", "hint"):
            if getattr(self, field) is not None:
                _store_int64(self, field)
                if getattr(self, field) < 0:
                    raise InvalidArgument(f"{field} must not be negative; None means no {field}.")
        if self.offset is not None and self.offset % self.alignment:
            raise InvalidArgument(
                f"offset {self.offset} is not a multiple of the alignment {self.alignment}."
            )
        if self.gaps != ():
            object.__setattr__(self, "gaps", self._checked_gaps())

    def _checked_gaps(self) -> tuple[Gap, ...]:
        given = list(self.gaps) if isinstance(self.gaps, Iterable) else [None]
        if not all(isinstance(gap, Gap) for gap in given):
            raise DtypeError(f"gaps must be a sequence of Gap objects, not {self.gaps!r}.")
        gaps = tuple(sorted(given, key=lambda gap: (gap.lower, gap.upper)))
        time = self.lower
        for gap in gaps:
            span = f"The gap [{gap.lower}, {gap.upper})"
            if gap.lower < self.lower or gap.upper > self.upper:
                raise InvalidArgument(f"{span} leaves the lifetime [{self.lower}, {self.upper}).")
            if gap.lower < time:
                raise InvalidArgument(f"{span} overlaps the gap before it.")
            if gap.stop > self.size:
                raise InvalidArgument(f"{span} keeps bytes past the size of {self.size}.")
            time = gap.upper
        return gaps

    def pieces(self) -> Iterator[tuple[int, int, int, int]]:
        """The non-empty rectangles `(lower, upper, start, stop)` of time and bytes it takes."""
        time = self.lower
        for gap in self.gaps:
            if time < gap.lower and self.size:
                yield time, gap.lower, 0, self.size
            if gap.lower < gap.upper and gap.start < gap.stop:
                yield gap.lower, gap.upper, gap.start, gap.stop
            time = gap.upper
        if time < self.upper and self.size:
            yield time, self.upper, 0, self.size
