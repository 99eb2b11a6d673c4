"""Host memory for drivers whose device works in it."""

import os
import sys

import numpy as np

from devmem.errors import OutOfDeviceMemory
from devmem.hal.driver import Bytes


def aligned_host_memory(nbytes: int, alignment: int) -> Bytes:
    """Bytes with unspecified contents. NumPy frees them with their last reference."""
    try:
        padded = np.empty(nbytes + alignment, np.uint8)
    except MemoryError as error:
        raise OutOfDeviceMemory(str(error)) from error
    start = -padded.ctypes.data % alignment
    return padded[start : start + nbytes]


def host_memory_bytes() -> int:
    """The machine's physical memory."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().total)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
