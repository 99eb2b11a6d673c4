"""Vulkan's entry points as plain C calls that raise devmem's errors.

The `vulkan` package gives the declarations and builds the structures. Its function wrappers
cost several times as much as the calls themselves, so they are not used.
"""

from collections.abc import Callable
from typing import Any

import vulkan as vk
from vulkan import ffi

from devmem.vendor import DeviceLost, DriverError, OutOfDeviceMemory

Handle = Any
NULL = ffi.NULL

_ERRORS = {
    vk.VK_ERROR_OUT_OF_HOST_MEMORY: OutOfDeviceMemory,
    vk.VK_ERROR_OUT_OF_DEVICE_MEMORY: OutOfDeviceMemory,
    vk.VK_ERROR_TOO_MANY_OBJECTS: OutOfDeviceMemory,
    vk.VK_ERROR_DEVICE_LOST: DeviceLost,
}


class Api:
    """The functions of an instance or a device, as attributes without their `vk` prefix."""

    def __init__(self, handle: Handle = NULL) -> None:
        self.handle = handle

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = self.load(f"vk{name}")
        returns_status = ffi.typeof(f"PFN_vk{name}").result is ffi.typeof("VkResult")
        self.__dict__[name] = found = _checked(name, function) if returns_status else function
        return found

    def load(self, name: str) -> Callable[..., Any]:
        is_device = ffi.typeof(self.handle) is ffi.typeof("VkDevice")
        find = vk.lib.vkGetDeviceProcAddr if is_device else vk.lib.vkGetInstanceProcAddr
        address = find(self.handle, name.encode())
        if address == NULL:
            raise DriverError(f"The Vulkan driver lacks {name}.")
        function: Callable[..., Any] = ffi.cast(f"PFN_{name}", address)
        return function

    def create(self, kind: str, info: Any) -> Handle:
        """Call `vkCreate<kind>`."""
        result = ffi.new(f"Vk{kind}*")
        getattr(self, f"Create{kind}")(self.handle, ffi.addressof(info), NULL, result)
        return result[0]

    def destroy(self, kind: str, handle: Handle) -> None:
        getattr(self, f"Destroy{kind}")(self.handle, handle, NULL)


def fetch(function: Callable[..., Any], kind: str, *args: Any) -> Any:
    """Call a function whose last argument receives one value."""
    result = ffi.new(f"{kind}*")
    function(*args, result)
    return result[0]


def fetch_all(function: Callable[..., Any], kind: str, *args: Any) -> Any:
    """Call a function whose last two arguments receive a count and an array."""
    count = ffi.new("uint32_t*")
    function(*args, count, NULL)
    items = ffi.new(f"{kind}[]", count[0])
    function(*args, count, items)
    return items


def extensions(function: Callable[..., Any], *args: Any) -> set[str]:
    """The names that a vkEnumerate...ExtensionProperties lists."""
    listed = fetch_all(function, "VkExtensionProperties", *args, NULL)
    return {text(extension.extensionName) for extension in listed}


def text(characters: Any) -> str:
    return str(ffi.string(characters), errors="replace")


def _checked(name: str, function: Callable[..., int]) -> Callable[..., int]:
    def call(*args: Any) -> int:
        status = function(*args)
        if status < 0:
            cause = ffi.string(ffi.cast("VkResult", status))
            raise _ERRORS.get(status, DriverError)(f"vk{name} failed with {cause}.")
        return status

    return call
