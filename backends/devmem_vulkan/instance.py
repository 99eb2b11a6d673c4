"""The process's Vulkan instance, under the Khronos validation layer if that is asked for."""

import os
from functools import cache
from typing import Any

import vulkan as vk
from vulkan import ffi

from devmem.vendor import BackendUnavailable, DriverError
from devmem_vulkan.api import NULL, Api, extensions, fetch, text

VALIDATION_LOG = "DEVMEM_VULKAN_VALIDATION"
"""The environment variable that turns validation on, and names the file for its messages."""
_VALIDATION_EXTENSIONS = ("VK_EXT_debug_utils", "VK_EXT_validation_features")
_ENUMERATE_PORTABLE, _ENUMERATE_PORTABLE_BIT = "VK_KHR_portability_enumeration", 1
"""Without it the loader hides drivers that sit on another API, such as MoltenVK."""


@cache
def instance() -> Api:
    """It is never destroyed, because that unloads drivers, which few survive often."""
    validated = bool(os.environ.get(VALIDATION_LOG))
    application = vk.VkApplicationInfo(pEngineName="devmem", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0))
    try:
        portable = _ENUMERATE_PORTABLE in extensions(Api().EnumerateInstanceExtensionProperties)
        wanted = [*[_ENUMERATE_PORTABLE] * portable, *_VALIDATION_EXTENSIONS * validated]
        info = vk.VkInstanceCreateInfo(
            flags=_ENUMERATE_PORTABLE_BIT if portable else 0,
            pApplicationInfo=application,
            ppEnabledExtensionNames=wanted or None,
            **_validation() if validated else {},
        )
        api = Api(fetch(Api().CreateInstance, "VkInstance", ffi.addressof(info), NULL))
    except DriverError as error:
        remedy = (
            f"{VALIDATION_LOG} needs the validation layer (Debian: vulkan-validationlayers)."
            if "LAYER_NOT_PRESENT" in str(error)
            else "Install your GPU's Vulkan driver, or Mesa's (Debian: mesa-vulkan-drivers)."
        )
        raise BackendUnavailable(f"{error} {remedy}") from error
    if validated:
        messenger = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        )
        messenger.pfnUserCallback = _callback()
        api.create("DebugUtilsMessengerEXT", messenger)
    return api


def _validation() -> dict[str, Any]:
    synchronization = vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
    return {
        "pNext": vk.VkValidationFeaturesEXT(
            enabledValidationFeatureCount=1, pEnabledValidationFeatures=[synchronization]
        ),
        "ppEnabledLayerNames": ["VK_LAYER_KHRONOS_validation"],
    }


@cache
def _callback() -> Any:
    path = os.path.abspath(os.environ[VALIDATION_LOG])

    def append(severity: int, kind: int, data: Any, user: Any) -> bool:
        with open(path, "a", encoding="utf-8") as log:
            print(text(data.pMessage), file=log)
        return False

    return ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", append)
