"""One region interface, memory planner and set of operators for every compute device."""

import importlib
from types import ModuleType

from devmem import ops
from devmem.device import Device
from devmem.errors import Error
from devmem.graph.program import Program, compile
from devmem.graph.user_kernel import kernel
from devmem.memory.manager import MemoryManager
from devmem.memory.planning import Buffer, Plan, plan
from devmem.region import Region
from devmem.registry import backends, device, devices, unavailable
from devmem.spec import Spec
from devmem.tensor import Tensor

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
    "ops",
    "plan",
    "unavailable",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("dask", "onnx"):  # each needs an extra, and is slow to import
        return importlib.import_module(f"devmem.{name}")
    raise AttributeError(f"module 'devmem' has no attribute {name!r}")
