"""What a device's memory holds, in figures and in words."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from devmem.memory.spans import Span


@dataclass(frozen=True)
class Stats:
    """Bytes, except for the count of `driver_allocations` since the device was opened."""

    requested: int
    in_use: int
    """The requests, each rounded up to the device's binding alignment or to 64 bytes."""
    reserved: int
    """Held from the driver: in use, or cached."""
    peak: int
    """The most that was ever in use."""
    peak_reserved: int
    largest_free: int
    """The largest request that the cache can serve."""
    limit: int
    driver_allocations: int


class Holder(NamedTuple):
    """Live allocations with one name."""

    name: str
    allocations: int
    nbytes: int

    def __str__(self) -> str:
        times = f"{self.allocations:,} x " if self.allocations > 1 else ""
        return f"{self.nbytes:,} bytes in {times}{self.name}"


def holders_of(spans: Iterable[Span]) -> list[Holder]:
    """Largest first."""
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for span in spans:
        counts[str(span.holder)] += 1
        sizes[str(span.holder)] += span.size
    return [Holder(name, counts[name], nbytes) for name, nbytes in sizes.most_common()]


def listing(holders: list[Holder], most: int = 5) -> str:
    lines = [f"\n  {holder}" for holder in holders[:most]]
    if others := holders[most:]:
        lines.append(f"\n  {sum(holder.nbytes for holder in others):,} bytes in others")
    return "".join(lines)


def shortage(device: str, request: int, name: str, stats: Stats, holders: list[Holder]) -> str:
    cause = "has" if stats.reserved + request > stats.limit else "was refused by its driver, under"
    return (
        f"Cannot allocate {request:,} bytes for {name}: {device} {cause} a limit of "
        f"{stats.limit:,} bytes. {stats.in_use:,} are in use and "
        f"{stats.reserved - stats.in_use:,} are free in its blocks, where the largest free range "
        f"is {stats.largest_free:,}." + (f" Largest holders:{listing(holders)}" if holders else "")
    )
