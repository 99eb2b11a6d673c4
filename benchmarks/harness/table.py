"""One table: our figure for each case, each peer's, and the ratios."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import rich.box
import rich.table
from rich.console import Group
from rich.text import Text

import devmem
from benchmarks.harness.timing import Check, Run, race

OURS = "devmem"

Prepare = Callable[[], Run]
"""Does a contender's untimed setup, and returns the call to time."""


class NotMeasured(Exception):
    """A peer cannot take part; the message says why."""


@dataclass
class Row:
    """Figures by contender, where less is better. `notes` become extra columns."""

    case: str
    figures: dict[str, float] = field(default_factory=dict)
    medians: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)

    def ratios(self) -> dict[str, float]:
        """Give each peer's figure over ours: above 1, we win."""
        ours = self.figures.get(OURS)
        if not ours:
            return {}
        return {name: figure / ours for name, figure in self.figures.items() if name != OURS}


@dataclass
class Table:
    title: str
    unit: str
    seconds: float
    wants: Callable[[str], bool]
    family: str
    subject: str
    """The title without the device."""
    device: str
    rows: list[Row] = field(default_factory=list)
    omitted: dict[str, str] = field(default_factory=dict)
    """The cases that were not run, and why."""

    def add(
        self,
        case: str,
        *,
        ours: float,
        peers: Mapping[str, float],
        notes: Mapping[str, str] | None = None,
    ) -> None:
        """Add figures that the family measured itself."""
        self.rows.append(Row(case, {OURS: ours, **peers}, notes=dict(notes or {})))

    def compare(
        self,
        case: str,
        *,
        ours: Prepare,
        peers: Mapping[str, Prepare],
        check: Check | None,
        notes: Mapping[str, str] | None = None,
    ) -> None:
        """Time one case. `notes` is read afterwards, so `ours` may fill it in."""
        if not self.wants(case):
            return
        row = Row(case)
        runs = {}
        for name, prepare in {OURS: ours, **peers}.items():
            try:
                runs[name] = prepare()
            except ModuleNotFoundError as error:
                row.problems[name] = f"{error.name} is not installed"
            except (NotMeasured, devmem.Error) as error:
                row.problems[name] = str(error)
        for name, timing in race(runs, check, self.seconds).items():
            if timing.problem:
                row.problems[name] = timing.problem
            else:
                row.figures[name] = min(timing.samples)
                row.medians[name] = statistics.median(timing.samples)
        row.notes.update(notes or {})
        self.rows.append(row)

    @property
    def failed(self) -> bool:
        return any(OURS in row.problems for row in self.rows)

    def geometric_means(self) -> dict[str, float]:
        """Give the mean ratio to each peer, over the cases that both sides completed."""
        ratios: dict[str, list[float]] = {}
        for row in self.rows:
            for peer, ratio in row.ratios().items():
                ratios.setdefault(peer, []).append(ratio)
        return {peer: statistics.geometric_mean(values) for peer, values in ratios.items()}

    def as_json(self) -> dict[str, Any]:
        return {
            "title": self.title,
            "unit": self.unit,
            "rows": [{**asdict(row), "ratios": row.ratios()} for row in self.rows],
            "omitted": self.omitted,
            "geometric_means": self.geometric_means(),
        }

    def __rich__(self) -> Group:
        named = (name for row in self.rows for name in (*row.figures, *row.problems))
        peers = [name for name in dict.fromkeys(named) if name != OURS]
        notes = list(dict.fromkeys(name for row in self.rows for name in row.notes))
        means = self.geometric_means()
        grid = rich.table.Table(box=rich.box.SIMPLE, show_footer=bool(means))
        grid.add_column("case", footer="geometric mean")
        grid.add_column(OURS, justify="right")
        for peer in peers:
            grid.add_column(peer, justify="right")
            grid.add_column("ratio", footer=_times(means.get(peer)), justify="right")
        for note in notes:
            grid.add_column(note, justify="right")
        for row in self.rows:
            cells = [row.case, self._figure(row, OURS)]
            for peer in peers:
                cells += [self._figure(row, peer), _times(row.ratios().get(peer))]
            cells += [row.notes.get(note, "") for note in notes]
            grid.add_row(*map(Text, cells))
        problems = dict.fromkeys(item for row in self.rows for item in row.problems.items())
        reasons = [Text(f"  {name}: {reason}") for name, reason in problems]
        reasons += [Text(f"  Not run: {case}: {why}") for case, why in self.omitted.items()]
        return Group(Text(f"\n{self.title}", style="bold"), grid, *reasons)

    def _figure(self, row: Row, name: str) -> str:
        if name in row.problems:
            return "FAILED" if name == OURS else "not measured"
        if name not in row.figures:
            return ""
        figure = row.figures[name]
        if self.unit != "s":
            return f"{figure:,.10g} {self.unit}".rstrip()
        return f"{figure * 1e6:,.2f} us" if figure < 1e-4 else f"{figure * 1e3:,.3f} ms"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"
