"""One region interface, memory planner and set of operators for every compute device."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from devmem.errors import Error
from devmem.memory.device import Device
from devmem.memory.extensions import Extensions
from devmem.memory.manager import MemoryManager
from devmem.memory.region import Region
from devmem.memory.tensor import Tensor
from devmem.runtime.registry import backends, device, devices, unavailable
from devmem.spec import Spec

if TYPE_CHECKING:
    from devmem import ops
    from devmem.compiler.program import Program, compile
    from devmem.compiler.user_kernel import kernel
    from devmem.memory.planning import Buffer, Plan, plan
    from devmem.runtime.saved.loading import load

__all__ = [
    "Buffer",
    "Device",
    "Error",
    "MemoryManager",
    "Plan",
    "Program",
    "Region",
    "Spec",
    "Tensor",
    "backends",
    "compile",
    "device",
    "devices",
    "kernel",
    "load",
    "ops",
    "plan",
    "unavailable",
]


# What needs the kernel language, or an extra, is imported on first use.
_LAZY_PACKAGES = ("ops", "dask", "onnx")
_LAZY_NAMES = {
    "Buffer": "memory.planning",
    "Plan": "memory.planning",
    "plan": "memory.planning",
    "load": "runtime.saved.loading",
    "Program": "compiler.program",
    "compile": "compiler.program",
    "kernel": "compiler.user_kernel",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_PACKAGES:
        return importlib.import_module(f"devmem.{name}")
    if name in _LAZY_NAMES:
        globals()[name] = _imported(_LAZY_NAMES[name], name)
        return globals()[name]
    raise AttributeError(f"module 'devmem' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"devmem.{module}"), name)


def _lazy(module: str, name: str) -> Callable[..., Any]:
    return lambda *arguments: _imported(module, name)(*arguments)


Device.extensions = Extensions(
    device_named=device,
    from_dlpack=_lazy("interop.borrowing", "from_dlpack"),
    from_native=_lazy("interop.borrowing", "from_native"),
    pack=_lazy("storage.converters", "pack"),
    unpack=_lazy("storage.converters", "unpack"),
    rate_of=_lazy("launch.speed", "rate_of"),
)
