"""The OpenCL backend: any device of OpenCL 1.2 or later, through pyopencl."""

from collections.abc import Sequence
from typing import Any

from devmem.vendor import Adapter, Backend, BackendUnavailable, Driver


class OpenClBackend(Backend):
    api_version = 1
    preference = 10

    def adapters(self) -> Sequence[Adapter]:
        try:
            from devmem_opencl.devices import find_devices
        except ImportError as error:
            raise BackendUnavailable(
                f"pyopencl cannot be loaded ({error}). Install devmem with its `opencl` extra."
            ) from error
        return find_devices()

    def open(self, adapter: Adapter) -> Driver[Any, Any, Any]:
        from devmem_opencl.driver import OpenClDriver

        return OpenClDriver(adapter)

    def adopt(self, adapter: Adapter, queue: Any) -> Any:
        from devmem_opencl.devices import checked_queue

        return checked_queue(queue, adapter.handle)


backend = OpenClBackend()
