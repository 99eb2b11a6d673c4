"""The CPU backend: NumPy memory, and kernels compiled by LLVM for the host, on all its cores."""

from collections.abc import Sequence
from typing import Any

from devmem.vendor import Adapter, Backend, Driver


class CpuBackend(Backend):
    api_version = 1
    fork_safe = True

    def adapters(self) -> Sequence[Adapter]:
        from devmem_cpu.host import describe_host

        return [describe_host()]

    def adapter_for(self, model: str) -> Adapter:
        from devmem_cpu.host import describe_model

        return describe_model(model)

    def open(self, adapter: Adapter) -> Driver[Any, Any, Any]:
        from devmem_cpu.driver import CpuDriver

        return CpuDriver(adapter)


backend = CpuBackend()
