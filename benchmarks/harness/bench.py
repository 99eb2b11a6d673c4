"""The settings of one run of the benchmarks, and the tables that it has filled."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import devmem
from benchmarks.harness.table import Table


@dataclass
class Bench:
    devices: Sequence[devmem.Device]
    seconds: float = 1.0
    only: str = ""
    seeded_weights: bool = False
    tables: list[Table] = field(default_factory=list)
    family: str = ""
    """The one being measured."""

    @property
    def threads(self) -> int:
        """As many as the CPU backend uses. Give a peer the same."""
        return devmem.device("cpu").target.units

    def wants(self, case: str) -> bool:
        """Tell whether `--only` keeps this case, so that a family can skip costly setup."""
        return self.only.lower() in case.lower()

    def table(self, title: str, device: devmem.Device | None = None, *, unit: str = "s") -> Table:
        whole = f"{title} on {device.id} ({device.name})" if device else title
        where = device.id if device else ""
        table = Table(whole, unit, self.seconds, self.wants, self.family, title, where)
        self.tables.append(table)
        return table
