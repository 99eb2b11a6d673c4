"""Finds the physical devices, and describes them in devmem's terms."""

from dataclasses import replace
from typing import Any, NamedTuple

import vulkan as vk
from vulkan import ffi

from devmem.vendor import (
    SUBMISSION_SECONDS,
    Adapter,
    Glsl,
    GlslWithoutPrecise,
    Limits,
    Target,
    mesa_software_target,
)
from devmem_vulkan.api import Handle, extensions, fetch, fetch_all, text
from devmem_vulkan.compiler import missing_glslang
from devmem_vulkan.instance import instance
from devmem_vulkan.memory import MemoryType, storage_type
from devmem_vulkan.staging import HALF

IMPORT_EXTENSION = "VK_EXT_external_memory_host"
FLOAT_CONTROLS_EXTENSION = "VK_KHR_shader_float_controls"
_FLOAT_CONTROLS = "SignedZeroInfNanPreserve", "RoundingModeRTE"
_OLDEST_VERSION = vk.VK_MAKE_VERSION(1, 1, 0)
_MOST_BINDINGS = 16
_NEEDS_A_FEATURE = 0x20 | 0x40
"""Protected memory, and AMD's device-coherent memory. Drivers list them even where invalid."""

# Each structure of properties, and the extension that a device needs in order to fill it.
_PROPERTIES = {
    "Subgroup": ("VkPhysicalDeviceSubgroupProperties", None),
    "Allocation": ("VkPhysicalDeviceMaintenance3Properties", None),
    "Buffer": ("VkPhysicalDeviceMaintenance4Properties", "VK_KHR_maintenance4"),
    "Driver": ("VkPhysicalDeviceDriverProperties", "VK_KHR_driver_properties"),
    "Floats": ("VkPhysicalDeviceFloatControlsProperties", FLOAT_CONTROLS_EXTENSION),
    "Import": ("VkPhysicalDeviceExternalMemoryHostPropertiesEXT", IMPORT_EXTENSION),
    "Nvidia": ("VkPhysicalDeviceShaderSMBuiltinsPropertiesNV", "VK_NV_shader_sm_builtins"),
    "Amd": ("VkPhysicalDeviceShaderCorePropertiesAMD", "VK_AMD_shader_core_properties"),
}


class Hardware(NamedTuple):
    """What opening a device takes."""

    number: int
    queue_family: int
    memory_types: tuple[MemoryType, ...]
    max_allocations: int
    dialect: Glsl


def physical_devices() -> list[Handle]:
    api = instance()
    return list(fetch_all(api.EnumeratePhysicalDevices, "VkPhysicalDevice", api.handle))


def list_adapters() -> list[Adapter]:
    described = [_describe(*numbered) for numbered in enumerate(physical_devices())]
    missing = missing_glslang()
    return [replace(adapter, missing_compiler=missing) for adapter in described if adapter]


def _describe(number: int, device: Handle) -> Adapter | None:
    core = fetch(instance().GetPhysicalDeviceProperties, "VkPhysicalDeviceProperties", device)
    family = _compute_family(device)
    if core.apiVersion < _OLDEST_VERSION or family is None:
        return None
    extra, types = _extended_properties(device), _memory_types(device)
    driver = f"driver {core.driverVersion:#x}"
    if "Driver" in extra:
        driver = f"{text(extra['Driver'].driverName)} {text(extra['Driver'].driverInfo)}"
    version = f"{vk.VK_VERSION_MAJOR(core.apiVersion)}.{vk.VK_VERSION_MINOR(core.apiVersion)}"
    is_software = core.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
    target = _target(core.limits, extra)
    return Adapter(
        name=text(core.deviceName),
        kind="cpu" if is_software else "gpu",
        driver=f"Vulkan {version}, {driver}",
        limits=_limits(core.limits, extra, storage_type(types), is_software),
        target=mesa_software_target(target) if is_software else target,
        integrated=not is_software and core.deviceType != vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
        handle=Hardware(
            number, family, types, core.limits.maxMemoryAllocationCount, _dialect(extra)
        ),
    )


def _dialect(extra: dict[str, Any]) -> Glsl:
    """Unless a shader asks otherwise, a driver may assume that no float is NaN or infinite."""
    driver = extra["Driver"].driverID if "Driver" in extra else None
    # SwiftShader keeps them unasked. Asked, it takes minutes and gigabytes to build some kernels.
    floats = None if driver == vk.VK_DRIVER_ID_GOOGLE_SWIFTSHADER else extra.get("Floats")
    offered = [x for x in _FLOAT_CONTROLS if floats and getattr(floats, f"shader{x}Float32")]
    return (GlslWithoutPrecise if driver == vk.VK_DRIVER_ID_MOLTENVK else Glsl)(offered)


def _limits(limits: Any, extra: dict[str, Any], storage: MemoryType, is_software: bool) -> Limits:
    largest = min(storage.heap_bytes, extra["Allocation"].maxMemoryAllocationSize)
    importing = extra.get("Import")
    return Limits(
        memory=storage.heap_bytes,
        max_allocation=min(
            largest, extra["Buffer"].maxBufferSize if "Buffer" in extra else largest
        ),
        # Kernels count elements and invocations in i32.
        max_binding=min(limits.maxStorageBufferRange, 1 << 31),
        max_groups=min(limits.maxComputeWorkGroupCount[0], 1 << 21),
        binding_alignment=limits.minStorageBufferOffsetAlignment,
        queues=2,
        import_alignment=importing.minImportedHostPointerAlignment if importing else None,
        staging=0 if storage.shared else 2 * HALF,
        submission_seconds=None if is_software else SUBMISSION_SECONDS,
    )


def _target(limits: Any, extra: dict[str, Any]) -> Target:
    return Target(
        lockstep=max(extra["Subgroup"].subgroupSize, 2),
        units=_multiprocessors(extra),
        group_size=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        group_memory=limits.maxComputeSharedMemorySize,
        bindings=min(limits.maxPerStageDescriptorStorageBuffers, _MOST_BINDINGS),
    )


def _multiprocessors(extra: dict[str, Any]) -> int:
    if nvidia := extra.get("Nvidia"):
        return int(nvidia.shaderSMCount)
    if amd := extra.get("Amd"):
        arrays = amd.shaderEngineCount * amd.shaderArraysPerEngineCount
        return int(arrays * amd.computeUnitsPerShaderArray)
    return Target.units


def _compute_family(device: Handle) -> int | None:
    query = instance().GetPhysicalDeviceQueueFamilyProperties
    families = fetch_all(query, "VkQueueFamilyProperties", device)
    able = (k for k, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
    return next(able, None)


def _extended_properties(device: Handle) -> dict[str, Any]:
    api = instance()
    offered = {None, *extensions(api.EnumerateDeviceExtensionProperties, device)}
    found = {
        key: getattr(vk, structure)()
        for key, (structure, extension) in _PROPERTIES.items()
        if extension in offered
    }
    head = vk.VkPhysicalDeviceProperties2()
    for structure in found.values():
        structure.pNext, head.pNext = head.pNext, ffi.addressof(structure)
    api.GetPhysicalDeviceProperties2(device, ffi.addressof(head))
    return found


def _memory_types(device: Handle) -> tuple[MemoryType, ...]:
    query = instance().GetPhysicalDeviceMemoryProperties
    memory = fetch(query, "VkPhysicalDeviceMemoryProperties", device)
    return tuple(
        MemoryType(k, type.propertyFlags, type.heapIndex, memory.memoryHeaps[type.heapIndex].size)
        for k, type in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
        if not type.propertyFlags & _NEEDS_A_FEATURE
    )
