"""A run as people read it: the faults, then a table of areas by devices."""

from collections import defaultdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from devmem_conformance.results import Result, Run, Status, tally

_MOST_MESSAGE_LINES = 12


def show_devices(console: Console, run: Run) -> None:
    for device in run.devices:
        console.print(f"{device.id}: {device.name} ({device.kind}; {device.driver})")
    for backend, remedy in run.unavailable.items():
        console.print(f"{backend}: not tested. {remedy}", style="yellow")


def show_fault(console: Console, run: Run, result: Result, *, details: bool) -> None:
    console.print(f"{result.status.upper()} {result.device} {result.case}", style="red")
    lines = result.message.splitlines()[:_MOST_MESSAGE_LINES]
    if details:
        lines += result.details.splitlines()
    for line in [*lines, f"rerun: {run.rerun_command(result)}"]:
        console.print(f"  {line}")


def show_summary(console: Console, run: Run) -> None:
    cells: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in run.results:
        cells[result.area][result.device].append(result)
    devices = sorted({result.device for result in run.results})
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("passed / cases", no_wrap=True)
    for device in devices:
        table.add_column(Text(device), justify="right", overflow="fold")
    for area, row in cells.items():
        table.add_row(area, *(_cell(row[device]) for device in devices))
    if run.results:
        console.print(table, soft_wrap=False)
    counts = tally(run.results)
    totals = [f"{counts[status]} {status}" for status in Status if counts[status]]
    if run.not_run:
        totals.append(f"{run.not_run} not run")
    summary = ", ".join(totals) or "No device was found, so nothing ran"
    console.print(f"{summary} in {run.seconds:.1f} s", style="green" if run.succeeded else "red")


def _cell(results: list[Result]) -> Text:
    counts = tally(results)
    passed = counts.pop(Status.PASSED, 0)
    lines = [f"{passed}/{len(results)}", *(f"{n} {status}" for status, n in counts.items())]
    colour = "red" if any(status.is_fault for status in counts) else "yellow" if counts else "green"
    return Text("\n".join(lines) if results else "", style=colour)
