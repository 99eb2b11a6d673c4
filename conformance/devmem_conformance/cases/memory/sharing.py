"""Memory that the host and the device share: views of the device's, and imports of the host's."""

import gc
import weakref

import numpy as np
from numpy.random import Generator

from devmem import Device, errors
from devmem_conformance import case, check, require
from devmem_conformance.cases._common import aligned_part


@case(quick=True)
def direct_host_access_works_or_says_to_map(device: Device) -> None:
    x = device.tensor(np.zeros((2, 3), np.int32))
    with x.map() as host:
        host[0] = 1
    if x.region.mapped:
        x.numpy(copy=False)[1] = 2
    else:
        with check.raises(errors.Unsupported, "Map it first.*or copy"):
            x.numpy(copy=False)
    with check.raises(ValueError, "read-only"):
        np.asarray(x)[0] = 3
    check.exact(x, np.array([[1] * 3, [2 * x.region.mapped] * 3], np.int32))


@case(quick=True)
def a_host_view_outlives_its_tensor_and_its_device(device: Device, rng: Generator) -> None:
    data = rng.integers(0, 256, 1000, np.uint8)
    with device.reopen() as own:
        own.allocate(1 << 20).free()
        x = own.tensor(data)
        require(x.region.mapped, "mapped memory")
        view = x.numpy(copy=False)[10:]
        del x
        gc.collect()
        own.trim()
        own.tensor(~data)
        own.allocate(2 << 20).write(bytes(2 << 20))
        check.exact(view, data[10:], "the view after its tensor")
    check.exact(view, data[10:], "the view after its device")


@case(quick=True)
def an_import_is_shared_and_never_pooled_or_freed(device: Device, rng: Generator) -> None:
    require(device.limits.import_alignment, "import of host memory")
    size = max(device.limits.import_alignment or 0, 4096)
    owner = np.zeros(2 * size, np.uint8)
    memory = aligned_part(owner, size)
    data = rng.integers(0, 256, size, np.uint8)
    with device.reopen() as own:
        region = own.import_memory(memory)
        check.equal(own.stats().reserved, 0, "the bytes reserved")
        region.copy_from(own.tensor(data).region)
        with check.raises(errors.OutOfRange):
            region.subregion(1, size)
        tensor = region.view(size, "uint8")
        del region
        check.exact(tensor, data, "a tensor in imported memory")
        del tensor
        own.tensor(~data)
        check.exact(memory, data, "the memory after its tensor")
        alive = weakref.ref(owner)
        del owner, memory
        check.that(alive() is None, "the device still refers to the memory")


@case(quick=True)
def unfit_memory_is_not_imported(device: Device) -> None:
    multiple = device.limits.import_alignment
    memory = aligned_part(np.zeros(1 << 17, np.uint8), 1 << 16)
    for unfit in (memory[::2], bytes(4096)):
        with check.raises(errors.InvalidArgument, "contiguous, writable"):
            device.import_memory(unfit)
    if multiple is None:
        with check.raises(errors.Unsupported, "Copy it"):
            device.import_memory(memory)
        return
    for part in (memory[:0], memory[1:], memory[:-1])[: 3 if multiple > 1 else 1]:
        with check.raises(errors.InvalidArgument, f"multiples of {multiple:,}"):
            device.import_memory(part)
