"""The driver's memory hooks and queues, called directly."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.random import Generator

from devmem import Device
from devmem_conformance import MissingCapability, case, check, require
from devmem_conformance.cases._common import aligned_part, bare_driver, noise

_SIZE = 1 << 20
_POLL_SECONDS = 10


@case(quick=True)
def limits_are_consistent(device: Device) -> None:
    limits, target = device.limits, device.target
    check.that(0 < limits.max_allocation <= limits.memory, "max_allocation exceeds memory")
    check.that(limits.binding_alignment.bit_count() == 1, "binding_alignment is no power of two")
    check.that(min(limits.max_binding, limits.max_groups, limits.queues) > 0, "a limit is 0")
    check.that(target.bindings >= 4, "kernels need four bindings")
    check.that(device.name and device.adapter.driver, "the device or its driver has no name")


@case(quick=True)
def write_is_done_with_its_data(device: Device, rng: Generator) -> None:
    expected = noise(rng, _SIZE)
    with bare_driver(device) as bare:
        block, scratch = bare.allocate(_SIZE), np.empty(_SIZE // 16, np.uint8)
        for offset in range(0, _SIZE, scratch.size):
            scratch[:] = expected[offset : offset + scratch.size]
            bare.driver.write(0, block, offset, scratch)
        scratch[:] = 0
        check.exact(bare.download(block, _SIZE), expected)


@case(quick=True)
def transfers_stay_inside_host_arrays(device: Device, rng: Generator) -> None:
    data = noise(rng, 64)
    data.flags.writeable = False
    with bare_driver(device) as bare:
        block = bare.upload(data)
        for offset, size in ((0, 1), (1, 2), (5, 7), (61, 3)):
            expected = noise(rng, 32)
            host = expected.copy()
            bare.driver.read(0, block, offset, host[9 : 9 + size])
            expected[9 : 9 + size] = data[offset : offset + size]
            check.exact(host, expected, f"the host's memory around {size} bytes that were read")


@case(quick=True)
def a_queue_keeps_its_order(device: Device, rng: Generator) -> None:
    first, second = noise(rng, _SIZE), noise(rng, _SIZE)
    with bare_driver(device) as bare:
        for queue in range(device.limits.queues):
            a, b, c = (bare.allocate(_SIZE) for _ in range(3))
            bare.driver.write(queue, a, 0, first)
            bare.driver.copy(queue, b, 0, a, 0, _SIZE)
            bare.driver.write(queue, a, 0, second)  # after a read
            bare.driver.copy(queue, c, 0, b, 0, _SIZE)  # after a write
            bare.driver.copy(queue, b, 0, a, 0, _SIZE)  # after both
            check.exact(bare.download(c, _SIZE, queue=queue), first, "the earlier copy")
            check.exact(bare.download(b, _SIZE, queue=queue), second, "the later copy")


@case(quick=True)
def tokens_finish_without_being_awaited(device: Device, rng: Generator) -> None:
    with bare_driver(device) as bare:
        source, target = bare.upload(noise(rng, _SIZE)), bare.allocate(_SIZE)
        tokens = [bare.driver.signal(0), bare.driver.signal(0)]
        bare.driver.copy(0, target, 0, source, 0, _SIZE)
        last, deadline = bare.driver.signal(0), time.monotonic() + _POLL_SECONDS
        while not bare.driver.poll(last):
            check.that(time.monotonic() < deadline, f"no end was seen in {_POLL_SECONDS} s")
            time.sleep(0.001)
        for token in (last, *tokens, last):  # in any order, and more than once
            bare.driver.wait(token)
            check.that(bare.driver.poll(token), "an awaited token is unfinished")


@case(quick=True)
def a_host_view_is_coherent_after_waiting(device: Device, rng: Generator) -> None:
    data = noise(rng, _SIZE)
    with bare_driver(device) as bare:
        source, target = bare.allocate(_SIZE), bare.allocate(_SIZE)
        written, seen = bare.driver.host_view(source), bare.driver.host_view(target)
        if written is None or seen is None:
            raise MissingCapability("memory that stays mapped")
        written[:] = data
        bare.driver.copy(0, target, 0, source, 0, _SIZE)
        bare.driver.wait(bare.driver.signal(0))
        check.exact(seen.copy(), data)


@case(quick=True)
def a_token_orders_another_queue(device: Device, rng: Generator) -> None:
    require(device.limits.queues > 1, "a second queue")
    size = 8 * _SIZE
    data = noise(rng, size)
    with bare_driver(device) as bare:
        blocks = [bare.upload(data), *(bare.allocate(size) for _ in range(6))]
        for step in range(6):
            queue = (step + 1) % 2
            bare.driver.order(queue, bare.driver.signal(1 - queue))
            bare.driver.copy(queue, blocks[step + 1], 0, blocks[step], 0, size)
        check.exact(bare.download(blocks[-1], size), data)


@case(quick=True)
def imported_memory_is_shared_and_survives(device: Device, rng: Generator) -> None:
    require(device.limits.import_alignment, "importing memory")
    size = max(device.limits.import_alignment or 0, 4096)
    padded, data = noise(rng, 2 * size), noise(rng, size)
    memory = aligned_part(padded, size)
    expected = memory.copy()
    with bare_driver(device) as bare:
        other, imported = bare.allocate(size), bare.driver.import_memory(memory)
        bare.driver.copy(0, other, 0, imported, 0, size)
        bare.driver.copy(0, imported, 0, bare.upload(data), 0, size)
        bare.finish()
        check.exact(memory, data, "the caller's memory after a copy into it")
        bare.driver.free(imported)
        check.exact(bare.download(other, size), expected, "a copy of the caller's memory")
    check.exact(memory, data, "the caller's memory after its block was freed")


@case(quick=True)
def any_thread_may_call(device: Device, rng: Generator) -> None:
    first, second = noise(rng, 256), noise(rng, 256)
    with bare_driver(device) as bare:
        mine = bare.upload(first)
        with ThreadPoolExecutor(1) as thread:
            theirs = thread.submit(bare.upload, second).result()
            check.exact(bare.download(theirs, 256), second, "what another thread wrote")
            check.exact(thread.submit(bare.download, mine, 256).result(), first, "what it read")
        check.exact(bare.download(theirs, 256), second, "a block of a thread that has ended")


@case(quick=True)
def drivers_of_one_device_are_independent(device: Device, rng: Generator) -> None:
    first, second = noise(rng, 256), noise(rng, 256)
    with bare_driver(device) as outer:
        kept = outer.upload(first)
        with bare_driver(device) as inner:
            block = inner.upload(second)
            check.exact(outer.download(kept, 256), first, "the first driver's block")
            check.exact(inner.download(block, 256), second, "the second driver's block")
        check.exact(outer.download(kept, 256), first, "a block after another driver has closed")
