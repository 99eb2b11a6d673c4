"""`precision="float16"` halves what a program stores, and nothing that the caller sees."""

import numpy as np
from numpy.random import Generator

import devmem
import devmem_shaders as kl
from devmem import Device, Tensor, ops
from devmem.errors import InvalidArgument
from devmem_conformance import case, check


@case()
def halves_the_pool_and_the_weights(device: Device, rng: Generator) -> None:
    x = rng.standard_normal((256, 32), np.float32)  # sums too short to be split into f32 parts
    w = rng.standard_normal((32, 32), np.float32) / 6

    def layers(x: Tensor) -> Tensor:
        for _ in range(3):
            x = ops.relu(ops.gemm(x, w))
        return x

    full = devmem.compile(layers, x, device=device)
    half = devmem.compile(layers, x, device=device, precision="float16")
    check.equal(2 * half.memory.pool_bytes, full.memory.pool_bytes, "twice the pool")
    padding = half.memory.constant_bytes - full.memory.constant_bytes // 2
    alignment = device.limits.binding_alignment  # of each layer's packed weights
    check.that(0 <= padding < 3 * alignment, f"the weights take {padding} bytes more than half")
    expected, rounded = x, w.astype(np.float16).astype(np.float64)
    for _ in range(3):
        expected = np.maximum(expected.astype(np.float16) @ rounded, 0)
    result = half(x)
    check.equal(result.dtype, x.dtype, "the result's dtype")
    check.within(result, expected, 2e-3 * (1 + expected))


@case()
def an_input_is_read_without_a_copy(device: Device, rng: Generator) -> None:
    x = rng.standard_normal((256, 32), np.float32)
    w = rng.standard_normal((32, 4), np.float32)
    program = devmem.compile(lambda x: ops.gemm(x, w), x, device=device, precision="float16")
    check.equal(program.memory.pool_bytes, 0, "the pool")
    rounded = w.astype(np.float16).astype(np.float64)
    check.dot(program(x), x @ rounded, abs(x) @ abs(rounded))


@devmem.kernel
def _increment(x: kl.Buffer) -> None:
    x[kl.index()] = (x[kl.index()].bitcast(kl.i32) + 1).bitcast(kl.f32)


@case()
def a_users_kernel_keeps_its_dtype(device: Device) -> None:
    x = np.linspace(1, 2, 8, dtype=np.float32)

    def next_after_double(x: Tensor) -> Tensor:
        doubled = x * 2
        _increment(doubled, grid=8)
        return doubled * 1

    program = devmem.compile(next_after_double, x, device=device, precision="float16")
    check.exact(program(x), np.nextafter(x * 2, np.float32(np.inf)))


@case()
def other_precisions_are_refused(device: Device) -> None:
    with check.raises(InvalidArgument, "'float32' .*'float16'"):
        devmem.compile(ops.relu, devmem.Spec(4), device=device, precision="int8")
