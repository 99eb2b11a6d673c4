"""Memory passes safely between queues, with or without events."""

import numpy as np
from numpy.random import Generator

from devmem import Device, Region
from devmem_conformance import case, check

_SIZE = 2 << 20


def _copy_slowly(target: Region, source: Region) -> None:
    for _ in range(12):
        target.copy_from(source)


@case(quick=True)
def freed_bytes_wait_for_their_last_queue(device: Device, rng: Generator) -> None:
    data = rng.integers(0, 256, _SIZE, np.uint8)
    with device.reopen() as own:
        target, other = own.allocate(_SIZE), own.tensor(~data).region
        with own.queue(1), own.tensor(data).region as source:
            place = source.address()
            _copy_slowly(target, source)
        reused = own.allocate(_SIZE)
        reused.copy_from(other)
        check.equal(reused.address(), place, "the place of the second region")
        check.exact(target.read(), data, "what the first queue copied")


@case(quick=True, events=[False, True])
def a_queue_sees_what_another_wrote(device: Device, rng: Generator, events: bool) -> None:
    data = rng.integers(0, 256, _SIZE, np.uint8)
    with device.reopen() as own:
        first, second, third = own.tensor(data).region, own.allocate(_SIZE), own.allocate(_SIZE)
        with own.queue(1) as producer:
            _copy_slowly(second, first)
            copied = producer.record()
        if events:
            own.queue(0).wait(copied)
        third.copy_from(second)
        check.exact(third.read(), data)
        check.that(copied.done(), "an event is pending after work that depends on it")


@case(quick=True)
def a_download_holds_the_bytes_of_its_moment(device: Device, rng: Generator) -> None:
    data = rng.integers(0, 256, _SIZE, np.uint8)
    with device.reopen() as own:
        region = own.tensor(data).region
        with own.queue(1):
            download = region.read_async()
        region.write(~data)
        check.exact(download.result(), data)
        check.that(download.done(), "a download is pending after its result")
