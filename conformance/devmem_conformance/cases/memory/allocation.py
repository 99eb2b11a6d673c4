"""Allocations are aligned and apart, are counted, and are given back."""

import gc

import numpy as np
import psutil
from numpy.random import Generator

from devmem import Device, errors
from devmem_conformance import case, check, require
from devmem_conformance.cases._common import bare_driver, noise

_MIB = 1 << 20


@case(quick=True)
def regions_start_at_aligned_offsets(device: Device) -> None:
    regions = [(n, device.allocate(100, n)) for _ in range(3) for n in (1, 16, 256, 4096, 65536)]
    for alignment, region in regions:
        needed = max(alignment, device.limits.binding_alignment)
        check.equal(region.address()[1] % needed, 0, f"an offset modulo {needed}")


@case(quick=True)
def blocks_start_at_aligned_addresses(device: Device) -> None:
    with bare_driver(device) as bare:
        for alignment in (64, 256, 4096, 65536, 2 * _MIB) * 3:
            address = bare.driver.address(bare.allocate(192, alignment))
            require(address is not None, "device addresses")
            check.equal((address or 0) % alignment, 0, f"an address modulo {alignment}")


@case(quick=True)
def blocks_do_not_overlap(device: Device, rng: Generator) -> None:
    contents = [noise(rng, size) for size in (64, 192, 4096, 65600, _MIB) * 4]
    with bare_driver(device) as bare:
        blocks = [bare.upload(data) for data in contents]
        for number, (block, data) in enumerate(zip(blocks, contents, strict=True)):
            check.exact(bare.download(block, data.size), data, f"block {number}")


@case(quick=True)
def freeing_a_block_leaves_the_others(device: Device, rng: Generator) -> None:
    with bare_driver(device) as bare:
        kept = []
        for _ in range(8):
            passing, data = bare.driver.allocate(4096, 64), noise(rng, 4096)
            kept.append((bare.upload(data), data))
            bare.driver.write(0, passing, 0, noise(rng, 4096))
            bare.finish()
            bare.driver.free(passing)
        for number, (block, data) in enumerate(kept):
            check.exact(bare.download(block, data.size), data, f"block {number}")


@case(quick=True)
def freed_memory_comes_back(device: Device) -> None:
    """A GPU allocates more in turn than it has. Elsewhere, the process must not grow."""
    on_gpu, limits = device.kind == "gpu", device.limits
    size = min(1024 * _MIB if on_gpu else 33 * _MIB, limits.max_allocation, limits.memory // 16)
    size -= size % 64
    rounds = limits.memory // size + 2 if on_gpu else 12
    data, resident = np.ones(64 if on_gpu else size, np.uint8), []
    with bare_driver(device) as bare:
        for _ in range(rounds):
            block = bare.driver.allocate(size, 64)
            bare.driver.write(0, block, 0, data)
            bare.finish()
            bare.driver.free(block)
            del block
            resident.append(psutil.Process().memory_info().rss)
    growth = resident[-1] - resident[1]
    check.that(growth < 4 * size, f"{rounds} blocks of {size:,} bytes left {growth:,} bytes behind")


@case(quick=True)
def statistics_return_to_zero(device: Device) -> None:
    with device.reopen() as own:
        freed, dropped = own.allocate(1000), own.allocate(3 * _MIB)
        with own.allocate(77):
            busy = own.stats()
        check.that(3 * _MIB + 1077 <= busy.in_use <= busy.reserved, f"while in use: {busy}")
        freed.free()
        del dropped
        gc.collect()
        own.trim()
        idle = own.stats()
        check.equal((idle.in_use, idle.reserved), (0, 0), "the bytes in use and reserved")
        check.equal(idle.peak, busy.in_use, "the peak")


@case(quick=True)
def a_subregion_keeps_its_bytes_alive(device: Device, rng: Generator) -> None:
    data = noise(rng, 4096)
    with device.reopen() as own:
        part = own.tensor(data).region.subregion(100, 200)
        own.trim()
        own.tensor(~data)
        check.exact(part.read(), data[100:300])


@case(quick=True)
def freed_bytes_outlast_their_queued_work(device: Device, rng: Generator) -> None:
    with device.reopen() as own:
        for trim in (False, True):
            data, target = noise(rng, 2 * _MIB), own.allocate(2 * _MIB)
            with own.tensor(data).region as source:
                check.exact(source.read(), data)
                target.copy_from(source)
            if trim:
                own.trim()
            own.tensor(~data)
            check.exact(target.read(), data, "a copy from a region that was freed and reused")


@case(quick=True)
def impossible_requests_are_refused(device: Device, rng: Generator) -> None:
    before = device.stats().reserved
    with check.raises(errors.OutOfDeviceMemory, "allows"):
        device.allocate(device.limits.max_allocation + 1)
    for size, alignment in ((-1, 1), (8, 3), (8, 0)):
        with check.raises(errors.InvalidArgument):
            device.allocate(size, alignment)
    check.that(device.stats().reserved <= before, "a refused request reserved memory")
    check.exact(device.tensor(data := noise(rng, 9)), data)
