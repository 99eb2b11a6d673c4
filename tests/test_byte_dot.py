"""Each of the CPU's dot-product instructions, and plain arithmetic, give the same integers."""

from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

import devmem
import devmem_shaders as kl
from devmem import ops
from devmem.vendor import Module, render_llvm

FEATURES = llvm.get_host_cpu_features()
ON_THIS_HOST = [
    (instruction, vector_bytes)
    for instruction, vector_bytes, available in [
        (None, 16, True),
        ("pmaddwd", 16, FEATURES.get("sse2")),
        ("pmaddwd", 32, FEATURES.get("avx2")),
        ("pmaddwd", 64, FEATURES.get("avx512bw")),
        ("vnni", 32, FEATURES.get("avxvnni") or FEATURES.get("avx512vnni")),
        ("vnni", 64, FEATURES.get("avx512vnni")),
        ("sdot", 16, FEATURES.get("dotprod")),
        ("smull", 16, FEATURES.get("neon")),
    ]
    if available
]


@pytest.mark.parametrize(("instruction", "vector_bytes"), ON_THIS_HOST)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_products_of_extreme_bytes_are_exact(cpu, instruction, vector_bytes, dtype):
    random = np.random.default_rng(0)
    a = random.choice(np.array([0, 127, 128, 255], np.uint8), (7, 40)).view(dtype)
    b = random.choice(np.array([-128, -1, 127], np.int8), (40, 33))
    with cpu.reopen(byte_dot=instruction, vector_bytes=vector_bytes) as device:
        product = ops.quantized_matmul(device.tensor(a), b, 5).numpy()
    np.testing.assert_array_equal(product, (a.astype(int) - 5) @ b)


@pytest.mark.parametrize(("instruction", "vector_bytes"), ON_THIS_HOST)
@pytest.mark.parametrize("bits", [4, 8])
def test_products_with_unsigned_blocks_are_exact(cpu, instruction, vector_bytes, bits):
    random = np.random.default_rng(0)
    x = random.choice(np.float32([-127, 127]), (7, 64))
    w = random.choice(np.uint8([0, 255]), (33, 8 * bits))
    values = np.where(w, 2**bits - 1, 0).repeat(8 // bits, 1) - 2 ** (bits - 1)
    with cpu.reopen(byte_dot=instruction, vector_bytes=vector_bytes) as device:
        scales = np.ones((33, 2), np.float32)
        product = ops.block_matmul(device.tensor(x), w, scales, bits=bits, quantize_x=True).numpy()
    np.testing.assert_array_equal(product, x @ values.T)


@kl.Kernel
def one_dot(out, values, words):
    lanes = kl.target().lanes()
    out.store(0, kl.dot(values.load(0, 4), words.load(0, lanes), out.load(0, lanes)))


@pytest.mark.parametrize(
    ("triple", "processor", "instruction", "vector_bytes", "dtype", "mnemonic"),
    [
        ("x86_64-linux-gnu", "cascadelake", "vnni", 64, "uint8", "vpdpbusd"),
        ("x86_64-linux-gnu", "alderlake", "vnni", 32, "uint8", "vpdpbusd"),
        ("x86_64-linux-gnu", "haswell", "pmaddwd", 32, "uint8", "vpmaddwd"),
        ("aarch64-linux-gnu", "neoverse-n1", "sdot", 16, "int8", "sdot"),
    ],
)
def test_dot_becomes_the_instruction(
    cpu, triple, processor, instruction, vector_bytes, dtype, mnemonic
):
    target = replace(cpu.target, byte_dot=instruction, vector_bytes=vector_bytes)
    call = one_dot.bind([cpu.empty(16, "int32"), cpu.empty(4, dtype), cpu.empty(16, "int32")])
    source = render_llvm(Module(one_dot.trace(call, 1, None, target), target).function)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(processor)
    assert mnemonic in machine.emit_assembly(llvm.parse_assembly(source))


@devmem.kernel
def dot_in_pairs(out, values, words):
    out.store(0, kl.dot(values.load(0, 4), words.load(0, 4), out.load(0, 8)))


def test_a_total_of_twice_the_lanes_gets_pairs_of_products(device):
    values = np.array([-128, 127, -128, 3], np.int8)
    weights = np.random.default_rng(0).choice(np.array([-128, -1, 5, 127], np.int8), (4, 4))
    total = device.tensor(np.arange(8, dtype=np.int32))
    words = device.tensor(weights.view(np.int32).ravel())
    dot_in_pairs(total, device.tensor(values), words, grid=1)
    expected = np.arange(8) + (weights.astype(int) * values).reshape(8, 2).sum(1)
    np.testing.assert_array_equal(total.numpy(), expected)


@devmem.kernel
def unsigned_dot(out, values, words):
    out.store(0, kl.dot(values.load(0, 4), words.load(0, 4), out.load(0, 4)))


def test_words_of_u32_hold_unsigned_bytes(device):
    values = np.array([-128, 127, -128, 3], np.int8)
    weights = np.random.default_rng(0).choice(np.array([0, 1, 128, 255], np.uint8), (4, 4))
    total, words = (
        device.tensor(np.ones(4, np.int32)),
        device.tensor(weights.view(np.uint32).ravel()),
    )
    unsigned_dot(total, device.tensor(values), words, grid=1)
    np.testing.assert_array_equal(total.numpy(), 1 + weights.astype(int) @ values)


def test_dot_refuses_other_types(cpu):
    with pytest.raises(devmem.Error, match="four u8 or four i8"):
        call = one_dot.bind([cpu.empty(16, "int32")] * 3)
        one_dot.trace(call, 1, None, cpu.target)
