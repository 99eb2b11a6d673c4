"""The caching allocator keeps to its limit, wastes little, and says why when it must refuse."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.random import Generator

from devmem import Device, errors
from devmem_conformance import case, check

_MIB = 1 << 20


@case(quick=True)
def freed_neighbours_coalesce(device: Device) -> None:
    with device.reopen() as own:
        own.allocate(4 * _MIB).free()
        parts = [own.allocate(_MIB) for _ in range(4)]
        check.equal(own.stats().largest_free, 0, "the largest free range of a full block")
        for number, largest in ((1, _MIB), (3, _MIB), (2, 3 * _MIB), (0, 4 * _MIB)):
            parts[number].free()
            check.equal(own.stats().largest_free, largest, "the largest free range")
        own.allocate(4 * _MIB)
        check.equal(own.stats().driver_allocations, 1, "the driver's allocations")


@case(quick=True, one_block=[False, True])
def scattered_free_space_makes_room_or_is_shown(device: Device, one_block: bool) -> None:
    with device.reopen() as own:
        own.memory_limit = 16 * _MIB
        if one_block:
            own.allocate(16 * _MIB).free()
        kept = [own.allocate(_MIB, name="a survivor") for _ in range(16)][::2]
        for number, region in enumerate(kept):
            region.write(np.full(_MIB, number, np.uint8))
        if one_block:
            facts = (
                "(?s)4,194,304 .*16,777,216 .*8,388,608 are free.*range is 1,048,576.*8 x a surv"
            )
            with check.raises(errors.OutOfDeviceMemory, facts):
                own.allocate(4 * _MIB)
        else:
            own.allocate(4 * _MIB).write(bytes(4 * _MIB))
        for number, region in enumerate(kept):
            check.exact(region.read(), np.full(_MIB, number, np.uint8), f"survivor {number}")


@case(quick=True)
def idle_blocks_give_way_to_the_limit(device: Device) -> None:
    with device.reopen() as own:
        own.memory_limit = 10 * _MIB
        own.allocate(5 * _MIB).free()
        with own.allocate(7 * _MIB), check.raises(errors.InvalidArgument, "cannot keep"):
            own.memory_limit = 6 * _MIB
        check.equal(own.stats().peak_reserved, 7 * _MIB, "the most that was reserved")
        own.memory_limit = 6 * _MIB
        check.equal(own.stats().reserved, 0, "what is reserved after lowering the limit")


@case(quick=True)
def a_small_tenant_moves_out_of_a_large_block(device: Device, rng: Generator) -> None:
    data = rng.integers(0, 256, (3, 1000), np.uint8)
    with device.reopen() as own:
        own.allocate(4 * _MIB).free()
        tenants = [own.tensor(row) for row in (data[0], data[1], data[1], data[2])]
        del tenants[1]
        own.allocate(5 * _MIB).write(bytes(5 * _MIB))
        stats = own.stats()
        check.that(stats.peak_reserved < 1.01 * stats.peak, f"the sparse block stayed: {stats}")
        check.exact(np.stack([tenant.numpy() for tenant in tenants]), data)


@case(quick=True)
def an_address_that_was_given_out_holds(device: Device) -> None:
    with device.reopen() as own:
        own.allocate(4 * _MIB).free()
        tenant = own.allocate(1000)
        address = tenant.address()
        own.allocate(5 * _MIB)
        check.equal(tenant.address(), address, "the address")


@case(quick=True)
def padding_is_small_and_shown(device: Device) -> None:
    size, granule = 8 * _MIB + 1, max(64, device.limits.binding_alignment)
    with device.reopen() as own, own.allocate(size):
        stats = own.stats()
    check.equal((stats.requested, stats.reserved), (size, size - 1 + granule), "the statistics")


@case(quick=True)
def frees_land_without_any_work(device: Device) -> None:
    with device.reopen() as own:
        for _ in range(20_000):
            own.allocate(200 << 10).free()
        check.equal(own.stats().peak_reserved, 200 << 10, "the most that was reserved")


@case(quick=True)
def tensors_in_reference_cycles_give_way(device: Device) -> None:
    with device.reopen() as own:
        own.memory_limit = _MIB
        gc.disable()
        try:
            cycle: list[object] = [own.allocate(_MIB)]
            cycle.append(cycle)
            del cycle
            check.equal(len(own.allocate(_MIB)), _MIB, "the size of the second region")
        finally:
            gc.enable()


@case(quick=True)
def threads_never_get_the_same_bytes(device: Device) -> None:
    def work(number: int) -> None:
        sizes = np.random.default_rng(number).integers(1, 400_000, (12, 3))
        for row in sizes:
            tensors = [own.tensor(np.full(size, number, np.uint8)) for size in row]
            for tensor in tensors:
                check.that((tensor.numpy() == number).all(), f"thread {number} lost its bytes")

    with device.reopen() as own, ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
        check.equal(own.stats().in_use, 0, "the bytes in use")
