"""An H100 as the CUDA backend would describe it, for tests that have no GPU."""

from devmem_cuda.devices import describe

PROPERTIES = {
    "name": b"NVIDIA H100",
    "major": 9,
    "minor": 0,
    "totalGlobalMem": 80 << 30,
    "warpSize": 32,
    "multiProcessorCount": 132,
    "maxThreadsPerBlock": 1024,
    "sharedMemPerBlock": 48 << 10,
}


def adapter(number=0):
    return describe(number, PROPERTIES, "no driver")
