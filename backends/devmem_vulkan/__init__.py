"""The Vulkan backend: storage buffers, and GLSL kernels that glslang turns into SPIR-V."""

from collections.abc import Sequence
from typing import Any

from devmem.vendor import Adapter, Backend, BackendUnavailable, Driver


class VulkanBackend(Backend):
    api_version = 1
    preference = 20

    def adapters(self) -> Sequence[Adapter]:
        try:
            from devmem_vulkan.adapters import list_adapters
        except ImportError as error:
            raise BackendUnavailable(f"{error}. Install devmem with its 'vulkan' extra.") from error
        except OSError as error:
            raise BackendUnavailable(
                "The Vulkan loader (libvulkan) is missing. Install it, glslang, and your GPU's "
                "driver or Mesa's (Debian: libvulkan1 glslang-tools mesa-vulkan-drivers)."
            ) from error
        return list_adapters()

    def open(self, adapter: Adapter) -> Driver[Any, Any, Any]:
        from devmem_vulkan.driver import VulkanDriver

        return VulkanDriver(adapter)


backend = VulkanBackend()
