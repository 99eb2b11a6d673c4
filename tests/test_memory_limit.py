"""Bands under `memory_limit`: what they reach, and what a limit that is too small gets."""

import dataclasses
import random

import cv2
import numpy as np
import pytest

import devmem
from benchmarks import pools
from devmem import ops
from devmem.compiler.tracing import Node
from devmem.demo import networks
from devmem.errors import InvalidArgument, LimitTooSmall
from devmem.launch.launch import Launch, Slot
from devmem_shaders import Target


def magnitude(photo):
    gx, gy = (ops.cast(g, "float32") for g in ops.sobel(ops.gaussian5x5(photo)))
    return ops.scale(ops.sqrt(gx * gx + gy * gy), (photo.shape[0] // 2, photo.shape[1] // 2))


def test_a_chain_in_a_tenth_of_its_bound_gives_opencvs_answer(device):
    photo = np.random.default_rng(0).integers(0, 256, (1080, 701), np.uint8)
    limit = photo.size * 8 // 10
    program = devmem.compile(magnitude, photo, device=device, memory_limit=limit)
    blurred = cv2.GaussianBlur(photo, (5, 5), 0)
    gx, gy = (cv2.Sobel(blurred, cv2.CV_32F, 1 - k, k) for k in range(2))
    expected = cv2.resize(cv2.magnitude(gx, gy), (350, 540))
    assert program.memory.pool_bytes <= limit
    np.testing.assert_allclose(program(photo).numpy(), expected, atol=1e-4 * expected.max())


def test_the_error_gives_a_limit_that_works(cpu):
    photo = devmem.Spec((480, 640), "uint8")
    with pytest.raises(LimitTooSmall, match="smallest limit that works is") as refusal:
        devmem.compile(magnitude, photo, device=cpu, memory_limit=100)
    smallest = refusal.value.smallest
    program = devmem.compile(magnitude, photo, device=cpu, memory_limit=smallest)
    assert program.memory.pool_bytes <= smallest < program.memory.unshared_bytes // 20


def test_a_batch_is_split_between_and_within_its_images(cpu):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, (6, 4, 64, 20)).astype(np.float32)
    w = rng.integers(-1, 2, (16, 4, 3, 3)).astype(np.float32)

    def network(x):
        return ops.max_pool(ops.relu(ops.conv2d(x, w, pads=1)), 2, strides=2)

    one_image = 16 * 64 * 20 * 4
    program = devmem.compile(network, x, device=cpu, memory_limit=one_image // 2)
    np.testing.assert_array_equal(program(x).numpy(), network(cpu.tensor(x)).numpy())


def test_the_limit_holds_for_other_shapes(cpu):
    program = devmem.compile(
        magnitude, devmem.Spec((64, 64), "uint8"), device=cpu, memory_limit=10**5
    )
    program(np.zeros((600, 800), np.uint8))
    assert program.memory.pool_bytes <= 10**5 < program.memory.unshared_bytes


@pytest.mark.parametrize("limit", [-1, 1.5, "1 MiB"])
def test_a_limit_is_a_number_of_bytes(cpu, limit):
    with pytest.raises(InvalidArgument, match="memory_limit must be a whole number"):
        devmem.compile(ops.relu, np.zeros(4, np.float32), device=cpu, memory_limit=limit)


@pytest.fixture
def gpu(cpu):
    """An H100's target, to plan for."""
    target = Target(units=132, group_size=1024, group_memory=48 << 10, bindings=16)
    with cpu.reopen(**dataclasses.asdict(target)) as device:
        yield device


def test_f16_halves_mobilenets_pool_on_a_gpu(gpu):
    model = networks.model_path("mobilenetv3_small", seeded=True)
    full, half = (devmem.onnx.load(model, gpu, precision=p) for p in ("float32", "float16"))
    assert half.memory.pool_bytes <= 0.6 * full.memory.pool_bytes


def test_resnet50_fits_a_quarter_of_its_bound_on_a_gpu(gpu):
    model = networks.model_path("resnet50", seeded=True)
    limit = pools.bound_of(pools.activations(model)) // 4
    program = devmem.onnx.load(model, gpu, shapes={"image": (1, 3, 224, 224)}, memory_limit=limit)
    assert program.memory.pool_bytes <= limit


def test_scratch_keeps_the_default_pool_within_the_bound_on_a_gpu(gpu):
    x, w = devmem.Spec((1, 64, 224, 224), "float32"), np.ones((64, 64, 3, 3), np.float32)

    def network(x):
        return ops.conv2d(ops.relu(ops.conv2d(x, w, pads=1)), w, pads=1)

    assert devmem.compile(network, x, device=gpu).memory.pool_bytes <= 2 * x.nbytes


def test_a_dense_block_is_exact_under_every_limit(cpu):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, (1, 4, 96, 24)).astype(np.float32)
    stem = rng.integers(-1, 2, (32, 4, 1, 1)).astype(np.float32)
    layers = [rng.integers(-1, 2, (8, 8 * k, 3, 3)).astype(np.float32) for k in (4, 5, 6)]

    def network(x):
        x = ops.max_pool(ops.conv2d(x, stem), 2, strides=2)
        for w in layers:
            more = ops.conv2d(ops.relu(x), w, pads=1, method="direct")  # exact on integers
            x = ops.concat([x, ops.clip(more, -9, 9)], 1)
        return ops.global_max_pool(x) + ops.sum(x, (2, 3), keepdims=True)

    expected = network(cpu.tensor(x)).numpy()
    joined = 56 * 48 * 12 * 4
    for limit in (3 * joined, 3 * joined // 2, 9 * joined // 8):
        program = devmem.compile(network, x, device=cpu, memory_limit=limit)
        assert program.memory.pool_bytes <= limit
        np.testing.assert_array_equal(program(x).numpy(), expected)


def edges(photo):
    gx, _ = ops.sobel(photo, border="constant")
    return ops.canny(ops.gaussian5x5(ops.cast(gx, "uint8")), 50, 150)


@pytest.mark.parametrize(
    ("function", "spec"),
    [(edges, devmem.Spec((5, 372, 3), "uint8")), (magnitude, devmem.Spec((90, 200), "uint8"))],
)
def test_the_search_does_not_depend_on_addresses(cpu, monkeypatch, function, spec):
    """Sets of these objects are ordered by their addresses, for which seeded numbers stand in."""

    def outcome(seed):
        draw = random.Random(seed).getrandbits
        for kind in (Slot, Launch, Node):
            monkeypatch.setattr(kind, "__hash__", lambda x: vars(x).setdefault("hash", draw(30)))
        with pytest.raises(LimitTooSmall) as refusal:
            devmem.compile(function, spec, device=cpu, memory_limit=1)
        smallest = refusal.value.smallest
        program = devmem.compile(function, spec, device=cpu, memory_limit=smallest)
        return smallest, program.memory.pool_bytes, program.memory_map().buffers

    first, *others = map(outcome, range(8))
    assert others == [first] * 7
