"""Translates pyopencl's errors."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import pyopencl as cl

from devmem.vendor import DeviceLost, DriverError, OutOfDeviceMemory

P = ParamSpec("P")
R = TypeVar("R")

_status = cl.status_code
_NO_MEMORY = (_status.MEM_OBJECT_ALLOCATION_FAILURE, _status.OUT_OF_HOST_MEMORY)
# OpenCL has no status for a lost device. Drivers give these once a command has faulted.
_LOST = (
    _status.DEVICE_NOT_AVAILABLE,
    _status.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
    _status.INVALID_COMMAND_QUEUE,
    _status.INVALID_CONTEXT,
)


def translated(hook: Callable[P, R]) -> Callable[P, R]:
    @wraps(hook)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return hook(*args, **kwargs)
        except cl.Error as error:
            allocating = hook.__name__ in ("allocate", "allocate_image")
            exhausted = error.code == _status.OUT_OF_RESOURCES and allocating
            if exhausted or error.code in _NO_MEMORY:
                raise OutOfDeviceMemory(str(error)) from error
            raise (DeviceLost if error.code in _LOST else DriverError)(str(error)) from error

    return call
