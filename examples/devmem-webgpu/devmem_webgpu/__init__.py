"""A WebGPU backend for devmem, through wgpu."""

from collections.abc import Sequence
from typing import Any

from devmem.vendor import (
    MAX_WORDS,
    Adapter,
    Backend,
    BackendUnavailable,
    Driver,
    Limits,
    Target,
    mesa_software_target,
)


class WebGpuBackend(Backend):
    api_version = 1

    def adapters(self) -> Sequence[Adapter]:
        import wgpu

        found = [_describe(gpu) for gpu in wgpu.gpu.enumerate_adapters_sync() if _usable(gpu)]
        if not found:
            raise BackendUnavailable(
                "wgpu found no Vulkan, Metal or Direct3D 12 device with immediate data. "
                "Install your GPU's driver, or lavapipe (Debian: mesa-vulkan-drivers)."
            )
        return found

    def open(self, adapter: Adapter) -> Driver[Any, Any, Any]:
        from devmem_webgpu.driver import WebGpuDriver

        return WebGpuDriver(adapter)


def _usable(gpu: Any) -> bool:
    has_room_for_words = gpu.limits["max-immediate-size"] >= 4 * MAX_WORDS
    return bool(has_room_for_words and gpu.info["backend_type"] != "OpenGL")


def _describe(gpu: Any) -> Adapter:
    info, reported = gpu.info, gpu.limits
    limits = Limits(
        memory=reported["max-buffer-size"],  # WebGPU does not tell; there is at least this much
        max_allocation=reported["max-buffer-size"] & -64,
        max_binding=reported["max-storage-buffer-binding-size"],
        binding_alignment=reported["min-storage-buffer-offset-alignment"],
        max_groups=reported["max-compute-workgroups-per-dimension"],
    )
    target = Target(
        group_size=reported["max-compute-workgroup-size-x"],
        group_memory=reported["max-compute-workgroup-storage-size"],
        bindings=min(reported["max-storage-buffers-per-shader-stage"], 16),
    )
    if "llvmpipe" in info["device"]:
        target = mesa_software_target(target)
    return Adapter(
        name=info["device"],
        kind="cpu" if info["adapter_type"] == "CPU" else "gpu",
        driver=f"wgpu on {info['backend_type']}, {info['description']}",
        limits=limits,
        target=target,
        handle=gpu,
    )


backend = WebGpuBackend()
