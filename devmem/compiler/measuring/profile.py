"""Where a program's time goes, and how near each kernel comes to the device's peaks."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from devmem.compiler.measuring.peaks import Peaks, peaks_of
from devmem.compiler.measuring.timing import Times
from devmem.launch.launch import HALO, Launch
from devmem.memory.device import Device
from devmem.spec import Shape

_HEADINGS = "launches", "ms", "share", "GFLOP/s", "of peak", "GB/s", "of peak"
_TEXT_WIDTH = 220


class Entry(NamedTuple):
    """One launch, or all those of one kernel in one operator."""

    operator: str
    kernel: str
    launches: int
    seconds: float
    operations: int
    """Arithmetic on floats and products of bytes, as the kernel does it: unused lanes count."""
    bytes: int
    """The ranges of its operands that it touches, each counted once."""


@dataclass(frozen=True, repr=False)
class Profile:
    """Print it for a table, or `save_trace` it."""

    device: Device
    launches: list[Entry]
    """In the order in which they run."""
    seconds: float
    """A whole run. The launches add up to more, because each was awaited."""
    shapes: dict[str, str] = field(default_factory=dict)
    """Those of each operator's operands and results, as in "1x8 8x4 -> 1x4"."""

    @classmethod
    def of(cls, device: Device, times: Times, shapes: Mapping[str, list[list[Shape]]]) -> Profile:
        texts = {name: " -> ".join(map(_listed, sides)).strip() for name, sides in shapes.items()}
        return cls(device, [_entry(*item) for item in times.launches.items()], times.whole, texts)

    @property
    def peaks(self) -> Peaks:
        return peaks_of(self.device)

    @property
    def operators(self) -> dict[str, float]:
        """The seconds of each operator, with those that were fused into it."""
        seconds: dict[str, float] = defaultdict(float)
        for entry in self.launches:
            seconds[entry.operator] += entry.seconds
        return dict(seconds)

    @property
    def kernels(self) -> list[Entry]:
        """The table's rows, in which the bands of a launch are added up."""
        alike: dict[tuple[str, str], list[Sequence[Any]]] = defaultdict(list)
        for entry in self.launches:
            alike[entry[:2]].append(entry[2:])
        return [Entry(*names, *map(sum, zip(*rows, strict=True))) for names, rows in alike.items()]

    def trace(self) -> dict[str, Any]:
        """The launches end to end, in Chrome's trace event format."""
        starts = accumulate((entry.seconds for entry in self.launches), initial=0.0)
        events = [
            {
                "name": entry.operator,
                "cat": entry.kernel,
                "ph": "X",
                "ts": start * 1e6,
                "dur": entry.seconds * 1e6,
                "pid": 0,
                "tid": 0,
                "args": {
                    "shapes": self.shapes.get(entry.operator, ""),
                    "operations": entry.operations,
                    "bytes": entry.bytes,
                },
            }
            for entry, start in zip(self.launches, starts, strict=False)
        ]
        return {"traceEvents": events, "otherData": {"device": self.device.name}}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file that Perfetto and chrome://tracing open."""
        Path(path).write_text(json.dumps(self.trace()), encoding="utf-8")

    def __rich__(self) -> Table:
        peaks, total = self.peaks, sum(entry.seconds for entry in self.launches)
        caption = (
            f"A whole run on {self.device.id} takes {self.seconds * 1e3:,.3f} ms. Its peaks are "
            f"{peaks.operations / 1e9:,.0f} GFLOP/s in f32 and {peaks.bytes / 1e9:,.0f} GB/s."
        )
        table = Table("operator", "shapes", "kernel", box=box.SIMPLE, caption=Text(caption))
        table.columns[0].overflow = "fold"  # A node's name often differs only at its end.
        for heading in _HEADINGS:
            table.add_column(heading, justify="right", no_wrap=True)
        for name, kernel, launches, seconds, operations, moved in self.kernels:
            cells = [name, self.shapes.get(name, ""), kernel, str(launches)]
            cells += [f"{seconds * 1e3:,.3f}", f"{seconds / total:.1%}"]
            for amount, peak in zip((operations, moved), peaks, strict=True):
                rate = amount / seconds
                cells += [f"{rate / 1e9:,.1f}", f"{rate / peak:.0%}"] if amount else ["", ""]
            table.add_row(*map(Text, cells))
        return table

    def __repr__(self) -> str:
        console = Console(width=_TEXT_WIDTH, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self)
        return "\n".join(map(str.rstrip, captured.get().splitlines())).strip("\n")


def _listed(shapes: Sequence[Shape]) -> str:
    return " ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)


def _entry(launch: Launch, seconds: float) -> Entry:
    module = launch.build.module
    invocations = launch.positions * (module.traced.group_size or 1)
    operations = invocations * module.analysis.operations(launch.box, launch.words)
    reach = launch.reach([launch.box])[:, :, 0].tolist()
    moved = sum(
        min(max(stop - start, 0), tensor.nbytes)
        for (start, stop), tensor in zip(reach, launch.operands, strict=True)
    )
    # A gather may reach anywhere in its table, but reads little of it.
    accesses = launch.positions * launch.work.tensor_accesses
    moved = min(moved, int(accesses) * max(x.dtype.itemsize for x in launch.operands))
    name = "halos" if launch.operator.startswith(HALO) else launch.operator
    return Entry(name, launch.kernel.name, 1, seconds, operations, moved)
