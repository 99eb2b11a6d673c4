"""The OpenCL backend: any device of OpenCL 1.2 or later, through pyopencl."""

import os
from collections.abc import Sequence
from typing import Any

from devmem.vendor import Adapter, Backend, BackendUnavailable, Driver, DriverError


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
        self._process = os.getpid()
        return find_devices()

    def open(self, adapter: Adapter) -> Driver[Any, Any, Any]:
        from devmem_opencl.driver import OpenClDriver

        if os.getpid() != self._process:  # listing devices starts threads, and work would hang
            raise DriverError(
                "OpenCL was started before this process was forked, and does not survive a fork. "
                "Start processes with the 'spawn' method."
            )
        return OpenClDriver(adapter)


backend = OpenClBackend()
