"""A saved program runs on another instance of the device, which builds nothing."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.random import Generator

import devmem
from devmem import Device, Tensor, ops
from devmem_conformance import case, check, require


@case(quick=True)
def a_saved_program_serves_its_range(device: Device, rng: Generator) -> None:
    require(device.connection.build(lambda driver: driver.binaries([])) is not None, "binaries")
    table = rng.integers(-4, 5, (40, 24)).astype(np.float32)
    weights = rng.integers(-4, 5, (24, 20)).astype(np.float32)

    def network(ids: Tensor) -> Tensor:
        return ops.relu(ops.gather(table, ids) @ weights)

    # Windows keeps a file that is still open.
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "network.devmem")
        with device.reopen(guarded=False) as first:
            devmem.compile(network, devmem.Spec((range(1, 34),), "int32"), device=first).save(path)
        with device.reopen(guarded=False) as second:
            program = devmem.load(path, second)
            for length in (33, 1, 16):
                ids = rng.integers(0, 40, length, np.int32)
                check.exact(program(ids), np.maximum(table[ids] @ weights, 0))
            check.that(not second.builds, "Loading traced a kernel.")
