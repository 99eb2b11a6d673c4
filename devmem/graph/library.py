"""A device's kernels: each specialisation is traced once and built once."""

import os
import sys
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any

from devmem.connection import Connection
from devmem.interrupts import interruptible
from devmem_shaders import Kernel, Target
from devmem_shaders.kernel import Call
from devmem_shaders.lowering.probe import Probe
from devmem_shaders.module import Module

PATIENCE_SECONDS = 1.0
"""Builds that end sooner show no progress."""
_LARGEST_BATCH = 16


@dataclass(eq=False)
class Build:
    module: Module
    handle: Any = None
    """The driver's kernel, once it is built."""


class KernelLibrary:
    def __init__(self, connection: Connection, target: Target) -> None:
        self.builds: dict[Hashable, Build] = {}
        self._probes: dict[Hashable, tuple[Build, int | None]] = {}
        self._connection = connection
        self._target = target

    def specialise(self, kernel: Kernel, call: Call, rank: int, group: int | None) -> Build:
        key = kernel, call.key, rank, group
        found = self.builds.get(key)
        if found is None:
            module = Module(kernel.trace(call, rank, group, self._target), self._target)
            found = self.builds.setdefault(key, Build(module))
        return found

    def probe(self, build: Build, incomplete: tuple[bool, ...]) -> tuple[Build, int | None]:
        """The kernel that checks this one's accesses, when some operands are partly unwritten.

        It comes with the number of the operand that lodges in its ledger, if one does.
        """
        key, module = (build, incomplete), build.module
        if key not in self._probes:
            partial = {*compress(module.buffers, incomplete)}
            probe = Probe(module.traced, module.buffers, partial, self._target.bindings)
            self._probes[key] = Build(Module(probe.run(), self._target)), probe.lodger
        self.build([self._probes[key][0]])
        return self._probes[key]

    @interruptible
    def build(self, builds: Iterable[Build]) -> None:
        with self._connection as driver:
            if missing := [build for build in dict.fromkeys(builds) if build.handle is None]:
                for batch in _with_progress(missing):
                    handles = driver.build([build.module for build in batch])
                    for build, handle in zip(batch, handles, strict=True):
                        build.handle = handle


def _with_progress(builds: list[Build]) -> Iterator[list[Build]]:
    """One batch or, for a bar on a terminal, batches that a driver can still build in parallel."""
    size = min(os.cpu_count() or 1, _LARGEST_BATCH)
    if len(builds) <= size or not (sys.stderr and sys.stderr.isatty()):
        yield builds
        return
    from tqdm import tqdm

    bar = tqdm(desc="Building kernels", total=len(builds), delay=PATIENCE_SECONDS, leave=False)
    with bar:
        for start in range(0, len(builds), size):
            yield (batch := builds[start : start + size])
            bar.update(len(batch))
