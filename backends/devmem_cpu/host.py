"""Describes the CPU device: this processor, or the one that `DEVMEM_CPU` names."""

import math
import os
import sys
from contextlib import suppress

from devmem.vendor import Adapter, BackendUnavailable, InvalidArgument, Limits, host_memory_bytes
from devmem_cpu.detection import host_processor
from devmem_cpu.processors import PROCESSORS, Processor

_NOTABLE = "f16c", "fma", "avx2", "avx512bw", "avxvnni", "avx512vnni", "fullfp16", "dotprod", "i8mm"


def describe_host() -> Adapter:
    return _describe(_chosen_processor())


def describe_model(name: str) -> Adapter:
    if (processor := PROCESSORS.get(name.strip().lower())) is None:
        raise InvalidArgument(
            f"There is no processor {name!r}. Choose from {', '.join(PROCESSORS)}."
        )
    return _describe(processor)


def _describe(processor: Processor) -> Adapter:
    memory = host_memory_bytes()
    limits = Limits(
        memory=memory,
        max_allocation=memory,
        max_binding=memory,
        binding_alignment=64,
        max_groups=2**31 - 1,
        import_alignment=1,
        writes_stand_ins=True,
    )
    packer = _describe(host_processor()) if host_processor().lacks(processor) else None
    features = [feature for feature in _NOTABLE if feature in processor.features]
    return Adapter(
        processor.name + (" (builds only)" if packer else ""),
        "cpu",
        f"LLVM for {', '.join([processor.architecture, *features])}",
        limits,
        processor.target(_threads()),
        handle=processor,
        features=processor.features | {processor.architecture},
        packer=packer,
    )


def _chosen_processor() -> Processor:
    if not (chosen := os.environ.get("DEVMEM_CPU", "").strip().lower()):
        return host_processor()
    if chosen not in PROCESSORS:
        raise BackendUnavailable(
            f"DEVMEM_CPU is {chosen!r}. Unset it, or choose from {', '.join(PROCESSORS)}."
        )
    return PROCESSORS[chosen]


def _threads() -> int:
    """`DEVMEM_THREADS`, or the cores that affinity and a container's quota leave."""
    if chosen := os.environ.get("DEVMEM_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise BackendUnavailable(f"DEVMEM_THREADS must be from 1 to 1024, not {chosen!r}.")
        return int(chosen)
    cores = _cores()
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max", "rb") as file:
        quota, period = map(int, file.read().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def _cores() -> int:
    if sys.platform == "win32":
        import psutil

        return len(psutil.Process().cpu_affinity())
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
