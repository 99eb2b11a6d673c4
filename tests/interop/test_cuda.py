"""CuPy and PyTorch on a real GPU. Where order matters, a kernel first stalls the stream."""

import sys

import numpy as np
import pytest

import devmem
from devmem import errors, ops

if reason := devmem.unavailable().get("cuda"):
    pytest.skip(f"needs an NVIDIA GPU: {reason}", allow_module_level=True)

import cupy

DATA = np.arange(-2048, 2048, dtype=np.float32).reshape(64, 64)
STALL = cupy.RawKernel(
    """extern "C" __global__ void stall() {
        for (long long start = clock64(); clock64() - start < 500000000ll;) {}
    }""",
    "stall",
)


def stall(stream):
    """For about a quarter of a second."""
    with stream:
        STALL((1,), (1,), ())


def copy_on(stream, target, source):
    """Without a kernel, since loading one may wait for the whole GPU and hide a race."""
    target.data.copy_from_device_async(source.data, source.nbytes, stream)


def on_gpu(array):
    made = cupy.asarray(array)
    cupy.cuda.Device().synchronize()
    return made


@pytest.fixture
def gpu():
    with devmem.device("cuda").reopen() as device:
        ops.relu(device.from_dlpack(cupy.asarray(DATA))).numpy()  # nothing is slow after this
        assert device.stats().in_use == 0  # and the cache holds one whole block
        yield device


@pytest.fixture
def stream():
    stream = cupy.cuda.Stream(non_blocking=True)
    stall(stream)
    stream.synchronize()
    return stream


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return torch


def address(x):
    handle, offset, _ = x.native()
    return handle + offset


def stream_of(device):
    return cupy.cuda.Stream.from_external(device.queue().native())


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32"])
@pytest.mark.parametrize("key", [np.s_[:], np.s_[3, 1:], np.s_[3, 1, ...], np.s_[:0]], ids=str)
def test_cupy_shares_memory_both_ways(gpu, dtype, key):
    data = (DATA % 7).astype(dtype)
    theirs = cupy.asarray(data)[key]
    x = gpu.from_dlpack(theirs, copy=False)
    np.testing.assert_array_equal(x, data[key], strict=True)
    for back in (cupy.from_dlpack(x), cupy.asarray(x)):
        np.testing.assert_array_equal(back.get(), data[key], strict=True)
        assert not back.size or back.data.ptr == theirs.data.ptr == address(x)


@pytest.mark.parametrize("start", range(4))
def test_operators_read_an_import_at_any_element(gpu, start):
    key = np.s_[2000 + start : 2960 + start]
    x = gpu.from_dlpack(cupy.asarray(DATA).ravel()[key], copy=False)
    np.testing.assert_array_equal(ops.relu(x), np.maximum(DATA.ravel()[key], 0))


def test_strided_arrays_and_demands_are_copied(gpu):
    theirs = cupy.asarray(DATA)
    np.testing.assert_array_equal(gpu.from_dlpack(theirs.T[::-2, 1:]), DATA.T[::-2, 1:])
    with pytest.raises(errors.CopyNeeded):
        gpu.from_dlpack(theirs.T, copy=False)
    x = gpu.from_dlpack(theirs, copy=True)
    back = cupy.from_dlpack(x, copy=True)
    assert len({theirs.data.ptr, address(x), back.data.ptr}) == 3
    np.testing.assert_array_equal(back.get(), DATA)


def test_another_device_gets_a_copy_through_the_host(cpu):
    np.testing.assert_array_equal(cpu.from_dlpack(cupy.asarray(DATA)), DATA)
    with pytest.raises(errors.CopyNeeded):
        cpu.from_dlpack(cupy.asarray(DATA), copy=False)


def test_an_import_waits_for_its_producer(gpu, stream):
    source, theirs = on_gpu(DATA), on_gpu(0 * DATA)
    stall(stream)
    copy_on(stream, theirs, source)
    with stream:
        x = gpu.from_dlpack(theirs)
    assert not stream.done  # the host did not wait
    np.testing.assert_array_equal(ops.relu(x), np.maximum(DATA, 0))


@pytest.mark.parametrize("take", [cupy.from_dlpack, cupy.asarray])
def test_a_consumer_waits_for_devmem(gpu, stream, take):
    x, seen = gpu.tensor(-DATA), on_gpu(0 * DATA)
    stall(stream_of(gpu))
    result = ops.relu(x)
    with stream:
        theirs = take(result)
    copy_on(stream, seen, theirs)
    stream.synchronize()
    np.testing.assert_array_equal(seen.get(), np.maximum(-DATA, 0))


def test_an_export_is_reused_only_after_its_consumer(gpu, stream):
    x, seen = gpu.tensor(DATA), on_gpu(0 * DATA)
    place = address(x)
    with stream:
        theirs = cupy.from_dlpack(x)
    stall(stream)
    copy_on(stream, seen, theirs)
    del x, theirs
    assert address(gpu.tensor(-DATA)) == place
    stream.synchronize()
    np.testing.assert_array_equal(seen.get(), DATA)


def test_an_export_outlives_its_tensor_and_its_device(gpu):
    theirs = cupy.from_dlpack(gpu.tensor(DATA))
    gpu.trim()
    gpu.tensor(-DATA)
    gpu.close()
    np.testing.assert_array_equal(theirs.get(), DATA)


def test_ten_thousand_imports_leave_nothing_behind(gpu):
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        for number in range(10_000):
            theirs = cupy.empty(1_000_000, np.float32)
            x = gpu.from_dlpack(theirs, copy=False)
            if number % 20 == 0:
                x[:1]
            del theirs, x
        theirs = cupy.empty(4, np.float32)
    references = sys.getrefcount(theirs)
    gpu.from_dlpack(theirs).free()
    gpu.trim()
    assert sys.getrefcount(theirs) == references
    del theirs
    assert pool.used_bytes() == 0 and pool.total_bytes() < 13_000_000


@pytest.mark.parametrize("default", [False, True])
def test_an_adopted_stream_orders_both_sides(stream, default):
    stream = cupy.cuda.Stream.null if default else stream
    source, theirs, seen = on_gpu(DATA), on_gpu(0 * DATA), on_gpu(0 * DATA)
    with devmem.device("cuda").adopt(stream) as device, stream:
        x = device.from_dlpack(theirs)
        program = devmem.compile(lambda x: ops.relu(x) * 2.0, x)
        for _ in range(3):  # the later runs replay a graph
            program(x)
        stall(stream)
        copy_on(stream, theirs, source)
        copy_on(stream, seen, cupy.from_dlpack(program(x)))
        device.empty(1)
        assert not stream.done  # the end of the export did not make the host wait
        np.testing.assert_array_equal(seen.get(), 2 * np.maximum(DATA, 0))
    stall(stream)  # it still exists
    stream.synchronize()


@pytest.mark.parametrize("unfit", [cupy.cuda.Stream.ptds, "0", -1])
def test_unfit_streams_are_refused(unfit):
    with pytest.raises(errors.InvalidArgument):
        devmem.device("cuda").adopt(unfit)


def test_cupy_computes_in_devmems_pool(gpu):
    gpu.allocate(256 << 20).free()
    allocations = gpu.stats().driver_allocations
    with cupy.cuda.using_allocator(gpu.allocate_native):
        theirs = cupy.asarray(DATA)
        assert theirs.data.ptr % 256 == 0 and gpu.stats().in_use >= DATA.nbytes
        np.testing.assert_array_equal((abs(theirs) + 1).get(), abs(DATA) + 1)
        assert cupy.empty(0).size == 0
    del theirs
    assert (gpu.stats().in_use, gpu.stats().driver_allocations) == (0, allocations)


def test_pooled_memory_passes_safely_from_cupys_stream_to_devmems(gpu, stream):
    source, seen = on_gpu(DATA), on_gpu(0 * DATA)
    with stream, cupy.cuda.using_allocator(gpu.allocate_native):
        theirs = cupy.empty_like(source)
    place = theirs.data.ptr
    copy_on(stream, theirs, source)
    stall(stream)
    copy_on(stream, seen, theirs)
    del theirs
    assert 0 <= place - address(gpu.tensor(-DATA)) < 256
    assert not stream.done
    stream.synchronize()
    np.testing.assert_array_equal(seen.get(), DATA)


def test_pooled_memory_passes_safely_from_devmems_stream_to_cupys(gpu, stream):
    source, result, x = on_gpu(-DATA), gpu.empty(DATA.shape), gpu.tensor(DATA)
    place = address(x)
    stall(stream_of(gpu))
    result.region.copy_from(x.region)
    del x
    with stream, cupy.cuda.using_allocator(gpu.allocate_native):
        theirs = cupy.empty_like(source)
    assert 0 <= theirs.data.ptr - place < 256
    copy_on(stream, theirs, source)
    np.testing.assert_array_equal(result, DATA)


def test_torch_shares_memory_both_ways(gpu, torch):
    theirs = torch.tensor(DATA, device="cuda")
    x = gpu.from_dlpack(theirs, copy=False)
    assert address(x) == theirs.data_ptr()
    result = ops.relu(x)
    for back in (torch.from_dlpack(result), torch.as_tensor(result, device="cuda")):
        assert back.data_ptr() == address(result)
        np.testing.assert_array_equal(back.cpu(), np.maximum(DATA, 0))
    np.testing.assert_array_equal(gpu.from_dlpack(theirs.T), DATA.T)
    np.testing.assert_array_equal(gpu.from_dlpack(torch.tensor(DATA).pin_memory()), DATA)
    with pytest.raises(errors.InvalidArgument, match="detach"):
        gpu.from_dlpack(theirs.requires_grad_())


@pytest.mark.parametrize("adopt", [False, True])
def test_torchs_side_stream_is_followed(torch, adopt):
    side, cuda = torch.cuda.Stream(), devmem.device("cuda")
    source = torch.tensor(DATA, device="cuda")
    theirs = torch.zeros_like(source)
    with cuda.adopt(side.cuda_stream) if adopt else cuda.reopen() as device:
        ops.relu(device.tensor(DATA)).numpy()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            theirs.copy_(source)
            back = torch.from_dlpack(ops.relu(device.from_dlpack(theirs)))
            np.testing.assert_array_equal(back.cpu(), np.maximum(DATA, 0))
