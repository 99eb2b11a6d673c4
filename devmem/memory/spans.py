"""A driver's block is cut into spans, which split when taken and coalesce when given back."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import TYPE_CHECKING, Any
from weakref import ref

from devmem.hal.driver import Bytes, Image
from devmem.spec import DenseForm

if TYPE_CHECKING:
    from devmem.memory.shadow import Shadow

Name = str | DenseForm
"""A tensor's form stands for its name, which takes longer to write than to allocate."""
_MOST_CANDIDATES = 32


@dataclass(eq=False, slots=True)
class Block:
    """One allocation of the driver."""

    handle: Any
    nbytes: int
    alignment: int
    host: Bytes | None
    cached: bool
    """Whether it is kept for reuse when it falls idle."""
    imported: bool = False
    image: Image | None = None
    """An image is never cut into spans. When it falls idle it is kept for an equal one."""
    dependents: set[ref[Any]] = field(default_factory=set, repr=False)
    """Recordings that name it. Each is told to `forget` it before it is freed."""
    first: Span = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.first = Span(self, 0, self.nbytes)

    def spans(self) -> Iterator[Span]:
        span: Span | None = self.first
        while span:
            yield span
            span = span.next

    def cut_around(self, tenants: list[Span], epochs: tuple[int, ...]) -> list[Span]:
        """Make these the only spans in use, and give the free ones between them."""
        spans, end = [], 0
        for tenant in sorted(tenants, key=lambda span: span.offset):
            spans += [Span(self, end, tenant.offset - end, epochs=epochs), tenant]
            end = tenant.offset + tenant.size
        spans.append(Span(self, end, self.nbytes - end, epochs=epochs))
        spans = [span for span in spans if span.size]
        for before, span, after in zip([None, *spans], spans, [*spans[1:], None], strict=False):
            span.previous, span.next = before, after
        self.first = spans[0] if spans else self.first
        return [span for span in spans if span.holder is None]

    def tenants(self) -> list[Span]:
        return [span for span in self.spans() if span.holder is not None]

    @property
    def idle(self) -> bool:
        return self.first.holder is None and self.first.next is None


@dataclass(eq=False, slots=True)
class Span:
    block: Block
    offset: int
    size: int
    previous: Span | None = field(default=None, repr=False)
    next: Span | None = field(default=None, repr=False)
    epochs: tuple[int, ...] = ()
    """When each queue last used these bytes. Empty while the device has used only one queue."""
    holder: Name | None = None
    """What it was allocated for. None: it is free."""
    claim: Any = field(default=None, repr=False)
    """Refers to the lease that it is allocated to."""
    requested: int = 0
    pinned: bool = False
    """Whether its address was given out, so that it must not move and any queue may use it."""
    tickets: tuple[Any, ...] = ()
    """One for each borrower that works outside the device's queues: see `Exchange.reclaim`."""
    shadow: Shadow | None = None

    def split(self, size: int) -> Span:
        """Keep the first `size` bytes, and give the rest."""
        rest = Span(self.block, self.offset + size, self.size - size, self, self.next, self.epochs)
        if self.next:
            self.next.previous = rest
        self.size, self.next = size, rest
        return rest

    def absorb(self, following: Span) -> None:
        self.size, self.next = self.size + following.size, following.next
        if self.next:
            self.next.previous = self
        if following.epochs:
            self.epochs = tuple(map(max, zip_longest(self.epochs, following.epochs, fillvalue=0)))


class FreeSpans:
    """By size. Distinct sizes are few, however many spans there are, so a sorted list will do."""

    def __init__(self, granule: int) -> None:
        self._granule = granule
        self._sizes: list[int] = []
        self._spans: dict[int, dict[Span, None]] = {}

    @property
    def largest(self) -> int:
        return max(self._sizes[-1:], default=0)  # one read, since callers may hold no lock

    def take(self, size: int, alignment: int) -> Span | None:
        """The best fit, cut to `size`."""
        position = bisect_left(self._sizes, size)
        if position == len(self._sizes):
            return None
        if alignment > self._granule:
            span = self._take_aligned(position, size, alignment)
        else:
            equals = self._spans[self._sizes[position]]
            span, _ = equals.popitem()
            if not equals:
                del self._spans[self._sizes.pop(position)]
        if span and span.size > size:
            self.add(span.split(size))
        return span

    def give_back(self, span: Span) -> None:
        span.holder = None
        if span.next and span.next.holder is None:
            self.remove(span.next)
            span.absorb(span.next)
        if (before := span.previous) and before.holder is None:
            self.remove(before)
            before.absorb(span)
            span = before
        self.add(span)

    def add(self, span: Span) -> None:
        if span.size in self._spans:
            self._spans[span.size][span] = None
        else:
            self._spans[span.size] = {span: None}
            insort(self._sizes, span.size)

    def remove(self, span: Span) -> None:
        equals = self._spans[span.size]
        del equals[span]
        if not equals:
            del self._spans[span.size], self._sizes[bisect_left(self._sizes, span.size)]

    def _take_aligned(self, position: int, size: int, alignment: int) -> Span | None:
        """Try the closest fits, and then those that have room for any padding."""
        for first in (position, bisect_left(self._sizes, size + alignment - self._granule)):
            sizes = self._sizes[first : first + _MOST_CANDIDATES]
            spans = (span for found in sizes for span in reversed(self._spans[found]))
            for span in islice(spans, _MOST_CANDIDATES):
                padding = -span.offset % alignment
                if span.block.alignment >= alignment and padding + size <= span.size:
                    self.remove(span)
                    if padding:
                        head, span = span, span.split(padding)
                        self.add(head)
                    return span
        return None
