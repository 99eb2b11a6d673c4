"""Any byte range of a region can be written, read, copied and mapped, and nothing else changes."""

import numpy as np
from numpy.random import Generator

from devmem import Device
from devmem_conformance import case, check


@case(quick=True, offset=[0, 1, 4, 67, 256])
def write_changes_only_its_range(device: Device, rng: Generator, offset: int) -> None:
    expected = rng.integers(0, 256, 512, np.uint8)
    with device.allocate(expected.size) as region:
        region.write(expected)
        for size in (1, 2, 3, 4, 7, 64, 253):
            data = rng.integers(0, 256, size, np.uint8)
            region.subregion(offset, size).write(data)
            expected[offset : offset + size] = data
            check.exact(region.read(), expected, f"the region after writing {size} bytes")
