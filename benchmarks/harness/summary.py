"""The closing summary: each family's times against the fastest peer of each case."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

import rich.box
import rich.table
from rich.console import Group
from rich.text import Text

from benchmarks.harness.table import OURS, Table


@dataclass
class Standing:
    family: str
    device: str
    ratios: list[float] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)

    @property
    def mean(self) -> float | None:
        return statistics.geometric_mean(self.ratios) if self.ratios else None


def standings(tables: Iterable[Table]) -> list[Standing]:
    found: dict[tuple[str, str], Standing] = {}
    for table in tables:
        key = table.family, table.device
        standing = found.setdefault(key, Standing(*key))
        for row in table.rows if table.unit == "s" else ():
            case = f"{table.subject}: {row.case}"
            if OURS in row.problems:
                standing.losses.append(f"FAILED  {case}")
            elif ratios := row.ratios():
                peer = min(ratios, key=ratios.__getitem__)
                standing.ratios.append(ratios[peer])
                if ratios[peer] < 1:
                    standing.losses.append(f"{ratios[peer]:.2f}x   {case} ({peer})")
    return [standing for standing in found.values() if standing.ratios or standing.losses]


def summary(results: list[Standing]) -> Group:
    grid = rich.table.Table("family", "device", box=rich.box.SIMPLE)
    for heading in ("cases", "geometric mean", "lost"):
        grid.add_column(heading, justify="right")
    losses = []
    for each in results:
        mean = f"{each.mean:.2f}x" if each.mean else ""
        grid.add_row(each.family, each.device, str(len(each.ratios)), mean, str(len(each.losses)))
        if each.losses:
            losses.append(f"Lost in {each.family} {each.device}")
            losses += [f"  {loss}" for loss in sorted(each.losses)]
    title = Text("\nTimes against the fastest peer of each case", style="bold")
    return Group(title, grid, *map(Text, losses))
