"""Describes the processor that this process may use."""

import math
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import llvmlite.binding as llvm
import psutil

from devmem.vendor import Adapter, BackendUnavailable, Limits, Target


def describe_host() -> Adapter:
    features = llvm.get_host_cpu_features()
    if features.get("avx512bw"):
        vector_bytes, registers = 64, 32
    elif features.get("avx2"):
        vector_bytes, registers = 32, 16
    else:
        vector_bytes, registers = 16, 32 if platform.machine() in ("aarch64", "arm64") else 16
    memory = psutil.virtual_memory().total
    limits = Limits(
        memory=memory,
        max_allocation=memory,
        max_binding=memory,
        binding_alignment=64,
        max_groups=2**31 - 1,
        import_alignment=1,
    )
    target = Target(
        lockstep=1,
        vector_bytes=vector_bytes,
        registers=registers,
        units=_threads(),
        group_size=1,
        group_memory=64 << 10,
        bindings=16,
        byte_dot=_byte_dot(features),
        launch_microseconds=0.7,
    )
    version = ".".join(map(str, llvm.llvm_version_info))
    return Adapter(llvm.get_host_cpu_name(), "cpu", f"LLVM {version}", limits, target)


def _byte_dot(features: Mapping[str, bool]) -> Literal["vnni", "pmaddwd", "sdot"] | None:
    if features.get("avx512vnni" if features.get("avx512bw") else "avxvnni"):
        return "vnni"
    if features.get("sse2"):
        return "pmaddwd"
    return "sdot" if features.get("dotprod") else None


def _threads() -> int:
    """`DEVMEM_THREADS`, or the cores that affinity and a container's quota leave."""
    if chosen := os.environ.get("DEVMEM_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise BackendUnavailable(f"DEVMEM_THREADS must be from 1 to 1024, not {chosen!r}.")
        return int(chosen)
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
