"""Finds the displays that offer ES 3.1, and describes them in devmem's terms."""

import ctypes
from contextlib import closing

import psutil
from OpenGL import GLES3 as gl

from devmem.vendor import (
    Adapter,
    BackendUnavailable,
    DriverError,
    Limits,
    Target,
    mesa_software_target,
)
from devmem_gles.commands import STAGING_BYTES
from devmem_gles.egl import SURFACELESS, Display, device_displays
from devmem_gles.worker import Worker

_SOFTWARE_RENDERERS = ("llvmpipe", "softpipe", "SwiftShader")
_MOST_BINDINGS = 16
_LARGEST_BUFFER = (1 << 31) - 4096  # GL states no limit, and drivers keep sizes in 32 bits
_NVX_VIDEO_MEMORY_KIB = 0x9047
_NV_WARP_SIZE, _NV_SM_COUNT = 0x9339, 0x933B


def list_adapters() -> list[Adapter]:
    failures: list[str] = []
    adapters = _probe(device_displays(), failures) or _probe([SURFACELESS], failures)
    if not adapters:
        raise BackendUnavailable(
            f"EGL has no device with OpenGL ES 3.1: {failures[0]} Install your GPU's driver, or "
            "Mesa's (Debian: libegl-mesa0 libgl1-mesa-dri)."
        )
    return adapters


def _probe(displays: list[Display], failures: list[str]) -> list[Adapter]:
    adapters = []
    for display in displays:
        try:
            with closing(Worker(display)) as worker:
                adapters.append(worker.call(_describe, display))
        except DriverError as error:
            failures.append(str(error))
    return adapters


def _describe(display: Display) -> Adapter:
    name, extensions = _text(gl.GL_RENDERER), _text(gl.GL_EXTENSIONS).split()
    is_software = any(renderer in name for renderer in _SOFTWARE_RENDERERS)
    target = _target(extensions)
    return Adapter(
        name=name,
        kind="cpu" if is_software else "gpu",
        driver=_text(gl.GL_VERSION),
        limits=_limits(extensions),
        target=mesa_software_target(target) if is_software else target,
        handle=display,
    )


def _limits(extensions: list[str]) -> Limits:
    memory = psutil.virtual_memory().total  # most GLES devices share the host's
    if "GL_NVX_gpu_memory_info" in extensions:
        memory = _number(_NVX_VIDEO_MEMORY_KIB) << 10 or memory
    return Limits(
        memory=memory,
        max_allocation=min(memory, _LARGEST_BUFFER),
        max_binding=min(_number(gl.GL_MAX_SHADER_STORAGE_BLOCK_SIZE), _LARGEST_BUFFER),
        binding_alignment=_number(gl.GL_SHADER_STORAGE_BUFFER_OFFSET_ALIGNMENT),
        # Kernels count invocations in i32.
        max_groups=min(_along_x(gl.GL_MAX_COMPUTE_WORK_GROUP_COUNT), 1 << 21),
        queues=2,
        staging=STAGING_BYTES,
    )


def _target(extensions: list[str]) -> Target:
    tells_shape = "GL_NV_shader_thread_group" in extensions
    return Target(
        lockstep=_number(_NV_WARP_SIZE) if tells_shape else Target.lockstep,
        units=_number(_NV_SM_COUNT) if tells_shape else Target.units,
        group_size=min(
            _number(gl.GL_MAX_COMPUTE_WORK_GROUP_INVOCATIONS),
            _along_x(gl.GL_MAX_COMPUTE_WORK_GROUP_SIZE),
        ),
        group_memory=_number(gl.GL_MAX_COMPUTE_SHARED_MEMORY_SIZE),
        bindings=min(
            _number(gl.GL_MAX_COMPUTE_SHADER_STORAGE_BLOCKS),
            _number(gl.GL_MAX_SHADER_STORAGE_BUFFER_BINDINGS),
            _MOST_BINDINGS,
        ),
    )


def _text(name: int) -> str:
    return ctypes.string_at(gl.glGetString(name)).decode(errors="replace")


def _number(name: int) -> int:
    value = (ctypes.c_int64 * 1)()
    gl.glGetInteger64v(name, value)
    return int(value[0])


def _along_x(name: int) -> int:
    value = (ctypes.c_int * 1)()
    gl.glGetIntegeri_v(name, 0, value)
    return int(value[0])
