"""Finds the displays that offer ES 3.1, and describes them in devmem's terms."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from OpenGL import GLES3 as gl

from devmem.vendor import (
    SUBMISSION_SECONDS,
    Adapter,
    BackendUnavailable,
    DriverError,
    Limits,
    Target,
    host_memory_bytes,
    mesa_software_target,
)
from devmem_gles.commands import STAGING_BYTES
from devmem_gles.egl import Display, device_displays, other_displays
from devmem_gles.worker import Worker, checked

_SOFTWARE_RENDERERS = ("llvmpipe", "softpipe", "SwiftShader")
_MOST_BINDINGS = 16
_LARGEST_BUFFER = (1 << 31) - 4096  # GL states no limit, and drivers keep sizes in 32 bits
_NVX_TOTAL_MEMORY_KIB = 0x9048  # not the dedicated part alone, which is tiny on an integrated GPU
_NVX_DEDICATED_KIB = 0x9047
_CARD_BYTES = 3 << 30
"""More than integrated GPUs set aside of the host's memory."""
_NV_WARP_SIZE, _NV_SM_COUNT = 0x9339, 0x933B
_BINDING_LIMITS = (
    gl.GL_MAX_COMPUTE_SHADER_STORAGE_BLOCKS,
    gl.GL_MAX_COMBINED_SHADER_STORAGE_BLOCKS,
    gl.GL_MAX_COMBINED_SHADER_OUTPUT_RESOURCES,
    gl.GL_MAX_SHADER_STORAGE_BUFFER_BINDINGS,
)
_UNITS_OF_A_LARGE_GPU = 96
"""Guessing high costs a few split sums, whereas guessing low leaves most of the GPU idle."""


class _Hardware(NamedTuple):
    """What only extensions of desktop OpenGL tell, or 0."""

    memory: int = 0
    lockstep: int = 0
    units: int = 0
    dedicated: bool = False
    """Whether the GPU has memory of its own."""


def list_adapters() -> list[Adapter]:
    failures: list[str] = []
    listed = [*_probe(device_displays(), failures)]
    # The other displays are different ways to one device.
    adapters = listed or [*islice(_probe(other_displays(), failures), 1)]
    if not adapters:
        raise BackendUnavailable(
            f"EGL has no device with OpenGL ES 3.1: {failures[0]} Install your GPU's driver, or "
            "Mesa's (Debian: libegl-mesa0 libgl1-mesa-dri)."
        )
    return adapters


def _probe(displays: Iterable[Display], failures: list[str]) -> Iterator[Adapter]:
    for display in displays:
        try:
            with closing(Worker(display)) as worker:
                adapter = worker.call(_describe, display)
        except DriverError as error:
            failures.append(str(error))
        else:
            yield adapter


def _describe(display: Display) -> Adapter:
    name = _text(gl.GL_RENDERER)
    is_software = any(renderer in name for renderer in _SOFTWARE_RENDERERS)
    hardware = _Hardware() if is_software else _ask_desktop(display)
    target = _target(hardware)
    return Adapter(
        name=name,
        kind="cpu" if is_software else "gpu",
        driver=_text(gl.GL_VERSION),
        limits=_limits(hardware, is_software),
        target=mesa_software_target(target) if is_software else target,
        handle=display,
        integrated=not hardware.dedicated,
    )


def _ask_desktop(display: Display) -> _Hardware:
    try:
        with closing(Worker(display, desktop=True)) as worker:
            return worker.call(_hardware)
    except DriverError:  # the driver has OpenGL ES alone
        return _Hardware()


def _hardware() -> _Hardware:
    extensions, found = _text(gl.GL_EXTENSIONS).split(), _Hardware()
    if "GL_NVX_gpu_memory_info" in extensions:
        total, own = (_number(x) << 10 for x in (_NVX_TOTAL_MEMORY_KIB, _NVX_DEDICATED_KIB))
        found = found._replace(memory=total, dedicated=own >= _CARD_BYTES)
    if "GL_NV_shader_thread_group" in extensions:
        found = found._replace(lockstep=_number(_NV_WARP_SIZE), units=_number(_NV_SM_COUNT))
    return found


def _guess_units() -> int:
    """Large cards reach both of these limits, and phones do not."""
    many_groups = _along_x(gl.GL_MAX_COMPUTE_WORK_GROUP_COUNT) > 1 << 30
    much_memory = _number(gl.GL_MAX_COMPUTE_SHARED_MEMORY_SIZE) >= 48 << 10
    return _UNITS_OF_A_LARGE_GPU if many_groups and much_memory else Target.units


def _limits(hardware: _Hardware, is_software: bool) -> Limits:
    memory = hardware.memory or host_memory_bytes()  # most GLES devices share the host's
    return Limits(
        memory=memory,
        max_allocation=min(memory, _LARGEST_BUFFER),
        max_binding=min(_number(gl.GL_MAX_SHADER_STORAGE_BLOCK_SIZE), _LARGEST_BUFFER),
        binding_alignment=_number(gl.GL_SHADER_STORAGE_BUFFER_OFFSET_ALIGNMENT),
        # Kernels count invocations in i32.
        max_groups=min(_along_x(gl.GL_MAX_COMPUTE_WORK_GROUP_COUNT), 1 << 21),
        queues=2,
        staging=STAGING_BYTES,
        submission_seconds=None if is_software else SUBMISSION_SECONDS,
    )


def _target(hardware: _Hardware) -> Target:
    return Target(
        lockstep=hardware.lockstep or Target.lockstep,
        units=hardware.units or _guess_units(),
        group_size=min(
            _number(gl.GL_MAX_COMPUTE_WORK_GROUP_INVOCATIONS),
            _along_x(gl.GL_MAX_COMPUTE_WORK_GROUP_SIZE),
        ),
        group_memory=_number(gl.GL_MAX_COMPUTE_SHARED_MEMORY_SIZE),
        bindings=min(*map(_number, _BINDING_LIMITS), _MOST_BINDINGS),
    )


def _text(name: int) -> str:
    return ctypes.string_at(checked(gl.glGetString, name)).decode(errors="replace")


def _number(name: int) -> int:
    value = (ctypes.c_int64 * 1)()
    gl.glGetInteger64v(name, value)
    return int(value[0])


def _along_x(name: int) -> int:
    value = (ctypes.c_int * 1)()
    gl.glGetIntegeri_v(name, 0, value)
    return int(value[0])
