"""The vendor kit: everything that a backend plugin may import from devmem.

| To                  | Use                                                                    |
|---------------------|------------------------------------------------------------------------|
| describe devices    | `Backend`, `Adapter`, `Limits`, `Target`, `mesa_software_target`       |
| run work            | `Driver`, whose hooks state their contracts; `Dispatch`, `Binding`     |
| heed a watchdog     | `Limits.submission_seconds`, `SUBMISSION_SECONDS`, `MOST_GATHERED`     |
| use host memory     | `aligned_host_memory`, `host_memory_bytes`                             |
| offer images        | `Image`, the image fields of `Limits` and the image hooks of `Driver`  |
| share memory        | `Exchange`, with `Loan`, `Lent`, `Imported`, `Spec`, `is_read_only`    |
| get a kernel's text | a ready dialect such as `Glsl`, or `render_llvm`, given a `Module`     |
| add a language      | `Dialect`, `Source`, `Type`, `Memory`                                  |
| keep binaries       | `cached_builds` or `streamed_builds`; `Binary` and `BinaryDriver`      |
| survive interrupts  | `at_once`, `Tokens`, `Token`, `Lock`, `mark_driver_thread`             |
| fail                | `BackendUnavailable`, `OutOfDeviceMemory`, `BuildFailed`, `DeviceLost` |

`API_VERSION` rises when a change here would break a plugin, and devmem loads only those that were
written for it. `devmem new-backend NAME` writes a package to start from.
"""

import importlib
from typing import TYPE_CHECKING, Any

from devmem.errors import (
    BackendUnavailable,
    BuildFailed,
    DeviceLost,
    DriverError,
    InvalidArgument,
    OutOfDeviceMemory,
    Unsupported,
)
from devmem.hal.capsules import is_read_only
from devmem.hal.driver import (
    API_VERSION,
    MOST_GATHERED,
    SUBMISSION_SECONDS,
    Adapter,
    Backend,
    Binary,
    BinaryDriver,
    Binding,
    Bytes,
    Dispatch,
    Driver,
    Image,
    Limits,
    TableRow,
)
from devmem.hal.exchange import DLPACK_CUDA, DLPACK_UNORDERED, Exchange, Imported, Lent, Loan
from devmem.hal.handles import Token, Tokens, at_once
from devmem.hal.host_memory import aligned_host_memory, host_memory_bytes
from devmem.hal.locks import Lock, mark_driver_thread
from devmem.spec import Spec
from devmem_shaders.targets import Target, mesa_software_target
from devmem_shaders.types import Type

if TYPE_CHECKING:
    from devmem.hal.cache import cached_builds, streamed_builds
    from devmem_shaders.dialects.base import Dialect
    from devmem_shaders.dialects.cuda import Cuda
    from devmem_shaders.dialects.essl import Essl
    from devmem_shaders.dialects.glsl import Glsl, GlslWithoutPrecise
    from devmem_shaders.dialects.opencl import OpenCl
    from devmem_shaders.dialects.opencl_clang import OpenClClang
    from devmem_shaders.dialects.renderer import Source
    from devmem_shaders.ir import Memory
    from devmem_shaders.llvm import render_llvm, scratch_bytes
    from devmem_shaders.module import MAX_WORDS, Module

__all__ = [
    "API_VERSION",
    "DLPACK_CUDA",
    "DLPACK_UNORDERED",
    "MAX_WORDS",
    "MOST_GATHERED",
    "SUBMISSION_SECONDS",
    "Adapter",
    "Backend",
    "BackendUnavailable",
    "Binary",
    "BinaryDriver",
    "Binding",
    "BuildFailed",
    "Bytes",
    "Cuda",
    "DeviceLost",
    "Dialect",
    "Dispatch",
    "Driver",
    "DriverError",
    "Essl",
    "Exchange",
    "Glsl",
    "GlslWithoutPrecise",
    "Image",
    "Imported",
    "InvalidArgument",
    "Lent",
    "Limits",
    "Loan",
    "Lock",
    "Memory",
    "Module",
    "OpenCl",
    "OpenClClang",
    "OutOfDeviceMemory",
    "Source",
    "Spec",
    "TableRow",
    "Target",
    "Token",
    "Tokens",
    "Type",
    "Unsupported",
    "aligned_host_memory",
    "at_once",
    "cached_builds",
    "host_memory_bytes",
    "is_read_only",
    "mark_driver_thread",
    "mesa_software_target",
    "render_llvm",
    "scratch_bytes",
    "streamed_builds",
]

# What only builds need is imported on first use, so that saved programs start without it.
_LAZY = {
    "cached_builds": "devmem.hal.cache",
    "streamed_builds": "devmem.hal.cache",
    "Dialect": "devmem_shaders.dialects.base",
    "Cuda": "devmem_shaders.dialects.cuda",
    "Essl": "devmem_shaders.dialects.essl",
    "Glsl": "devmem_shaders.dialects.glsl",
    "GlslWithoutPrecise": "devmem_shaders.dialects.glsl",
    "OpenCl": "devmem_shaders.dialects.opencl",
    "OpenClClang": "devmem_shaders.dialects.opencl_clang",
    "Source": "devmem_shaders.dialects.renderer",
    "Memory": "devmem_shaders.ir",
    "render_llvm": "devmem_shaders.llvm",
    "scratch_bytes": "devmem_shaders.llvm",
    "MAX_WORDS": "devmem_shaders.module",
    "Module": "devmem_shaders.module",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'devmem.vendor' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
        return globals()[name]
