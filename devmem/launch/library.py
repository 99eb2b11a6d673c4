"""A device's kernels: each specialisation is traced once and built once, while it is in use."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING

from devmem.errors import BuildFailed, KernelError
from devmem.runtime.kernels import Code, LoadedKernel, load
from devmem_shaders import Kernel
from devmem_shaders.kernel import Call
from devmem_shaders.lowering.probe import Probe
from devmem_shaders.module import Module
from devmem_shaders.smaller import ElasticKernel, Retrace, SmallerModule, smaller_modules

if TYPE_CHECKING:
    from devmem.memory.device import Device

SECONDS_BEFORE_PROGRESS = 1.0
_BUILDS_PER_CORE = 8
"""Enough to be worth a process of the compiler's."""
_LARGEST_BATCH = 64


@dataclass(eq=False)
class Build:
    module: Module
    retrace: Retrace | None = None
    code: Code | None = None
    loaded: LoadedKernel | None = None
    smaller: SmallerModule | None = None
    """What was built instead, if the driver refused the module."""
    probes: dict[tuple[bool, ...], tuple[Build, int | None]] = field(default_factory=dict)


def specialise(device: Device, kernel: Kernel, call: Call, rank: int, group: int | None) -> Build:
    key, target = (kernel, call.key, rank, group), device.target
    recent = device.recent_builds.entry(key)
    if not recent:
        found = device.builds.get(key)  # a large program's launches outlast the recent ones
        if found is None:
            module, retrace = Module(kernel.trace(call, rank, group, target), target), None
            if isinstance(kernel, ElasticKernel):
                bare = Call(call.key, words=call.words)  # operands would keep their weights alive
                retrace = partial(kernel.trace, bare, rank, target=target)
            found = device.builds[key] = Build(module, retrace)
        recent.append(found)
    first: Build = recent[0]
    return first


def probe_of(build: Build, incomplete: tuple[bool, ...]) -> tuple[Build, int | None]:
    """The kernel that checks this one's accesses, when some operands are partly unwritten.

    It comes with the operand that shares its fault buffer, if bindings have run out.
    """
    if incomplete not in build.probes:
        module = build.module
        unwritten = {*compress(module.buffers, incomplete)}
        probe = Probe(module.traced, module.buffers, unwritten, module.target.bindings)
        build.probes[incomplete] = Build(Module(probe.run(), module.target)), probe.embedded
    return build.probes[incomplete]


def build(device: Device, builds: Iterable[Build]) -> None:
    if missing := [each for each in dict.fromkeys(builds) if each.code is None]:
        for batch in _with_progress(missing):
            _build_or_shrink(device, batch)


def _build_or_shrink(device: Device, builds: list[Build]) -> None:
    """Drivers have no common way to say that a kernel is too large, so any refusal may mean it."""
    try:
        _build_as(device, builds, [each.module for each in builds])
    except BuildFailed:
        if len(builds) > 1:
            for each in builds:
                _build_or_shrink(device, [each])
        elif not _build_smaller(device, builds[0]):
            raise


def _build_smaller(device: Device, build: Build) -> bool:
    with suppress(KernelError):  # so many turns would need too much private memory
        for module in smaller_modules(build.module, build.retrace):
            with suppress(BuildFailed):
                build.smaller = module
                _build_as(device, [build], [module])
                return True
    build.smaller = None
    return False


def _build_as(device: Device, builds: list[Build], modules: list[Module]) -> None:
    connection = device.connection
    binaries = connection.build(lambda driver: driver.binaries(modules))
    if binaries is None:
        handles = connection.call(lambda: connection.driver.build(modules))
        codes: list[Code] = [LoadedKernel(connection, handle) for handle in handles]
    else:
        codes = [*binaries]
    loaded = load(device, codes)
    for each, module, code in zip(builds, modules, codes, strict=True):
        each.loaded, each.code = loaded[code], code
        module.forget_function()


def _with_progress(builds: list[Build]) -> Iterator[list[Build]]:
    """One batch or, for a bar on a terminal, batches that a driver can still build in parallel."""
    size = min(_BUILDS_PER_CORE * (os.cpu_count() or 1), _LARGEST_BATCH)
    if len(builds) <= size or not (sys.stderr and sys.stderr.isatty()):
        yield builds
        return
    from tqdm import tqdm

    delay = SECONDS_BEFORE_PROGRESS
    with tqdm(desc="Building kernels", total=len(builds), delay=delay, leave=False) as bar:
        for start in range(0, len(builds), size):
            yield (batch := builds[start : start + size])
            bar.update(len(batch))
