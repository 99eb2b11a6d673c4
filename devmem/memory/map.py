"""A picture of one pool: offset against time, as a self-contained HTML page."""

import collections
import html
import itertools
import json
import mimetypes
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from devmem.errors import InvalidArgument
from devmem.memory.planning.buffer import Buffer
from devmem.memory.planning.check import label


@dataclass(frozen=True)
class MemoryMap:
    """Buffers that have their offsets, ready to `save` or to show in a notebook.

    Attributes:
        steps: The name of each time from 0 on, such as the operator that runs then.
        bound: The size to compare the pool with; by default, the most bytes alive at one time.
    """

    buffers: Sequence[Buffer] = field(repr=False)
    _: KW_ONLY
    title: str = "Memory map"
    steps: Sequence[str] = field(default=(), repr=False)
    bound: int | None = None

    def __post_init__(self) -> None:
        for index, buffer in enumerate(self.buffers):
            if buffer.offset is None:
                raise InvalidArgument(
                    f"Buffer {label(self.buffers, index)!r} has no offset to draw it at. "
                    "Use devmem.plan(buffers).memory_map()."
                )

    def html(self) -> str:
        """The whole page. It loads nothing from elsewhere."""
        template = Path(__file__).with_name("map.html").read_text(encoding="utf-8")
        # Without a "<", nothing in a name can end the script element that holds it.
        data = json.dumps(self._data(), separators=(",", ":")).replace("<", "\\u003c")
        return template.replace("{{data}}", data)

    def save(self, path: str | os.PathLike[str]) -> None:
        kind, _ = mimetypes.guess_type(path)
        if kind and kind.startswith(("image/", "application/pdf")):
            raise InvalidArgument(f"A memory map is a web page. End {path} in .html.")
        Path(path).write_text(self.html(), encoding="utf-8")

    def _repr_html_(self) -> str:
        return (
            '<iframe title="Memory map" sandbox="allow-scripts" '
            'style="width:100%;height:520px;border:0" '
            f'srcdoc="{html.escape(self.html())}"></iframe>'
        )

    def _data(self) -> dict[str, object]:
        # JavaScript's numbers have 53 bits, too few for time stamps, so times are relative.
        origin = min((buffer.lower for buffer in self.buffers), default=0)
        rows, pieces, pool = [], [], 0
        changes: collections.Counter[int] = collections.Counter()
        for index, buffer in enumerate(self.buffers):
            offset = buffer.offset or 0
            pool = max(pool, offset + buffer.size)
            lifetime = buffer.lower - origin, buffer.upper - origin
            rows.append((label(self.buffers, index), *lifetime, offset, buffer.size))
            for lower, upper, start, stop in buffer.pieces():
                pieces.append(
                    (index, lower - origin, upper - origin, offset + start, offset + stop)
                )
                changes[lower - origin] += stop - start
                changes[upper - origin] -= stop - start
        times = sorted(changes)
        alive = list(itertools.accumulate(changes[time] for time in times))
        return {
            "title": self.title,
            "origin": str(origin),
            "steps": list(map(str, self.steps)),
            "pool": pool,
            "bound": max(alive, default=0) if self.bound is None else int(self.bound),
            "buffers": rows,
            "pieces": pieces,
            "times": times,
            "alive": alive,
        }
