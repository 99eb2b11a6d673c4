"""Real networks on every backend, against ONNX Runtime."""

import functools

import numpy as np
import onnxruntime
import pytest

import devmem
from benchmarks import pools
from devmem.demo import networks, photos

TOLERANCE = 1e-3
MIB = 1 << 20
# The most bytes that the unfused graph holds at once: two, or three, of its largest activations.
MAX_LIVE_BYTES = {"resnet18": 6.125 * MIB, "resnet50": 9.1875 * MIB}


@functools.cache
def reference_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def assert_matches_onnx_runtime(program, model, images):
    [expected] = reference_session(model).run(None, {"image": images})
    actual = program(images).numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, strict=True)


def noise(batch, height, width):
    return np.random.default_rng(height).standard_normal((batch, 3, height, width), np.float32)


def test_resnet18_names_the_cat_and_the_coffee(device, pretrained):
    program = devmem.onnx.load(pretrained("resnet18"), device=device)

    cat, coffee = (
        program(photos.preprocess(photos.sample(name))).numpy() for name in ("chelsea", "coffee")
    )

    assert (cat.argmax(), coffee.argmax()) == (285, 967)


@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenetv3_small", pytest.param("resnet50", marks=pytest.mark.long)]
)
def test_logits_match_and_a_warm_run_allocates_nothing(device, network, name):
    model = network(name)
    program = devmem.onnx.load(model, device=device)
    assert_matches_onnx_runtime(program, model, noise(1, 224, 224))
    allocations = device.stats().driver_allocations

    assert_matches_onnx_runtime(program, model, photos.preprocess(photos.sample("chelsea")))

    assert device.stats().driver_allocations == allocations


@pytest.mark.parametrize("name", MAX_LIVE_BYTES)
def test_pool_is_within_the_max_live_bound_of_the_unfused_graph(device, network, name):
    program = devmem.onnx.load(network(name), device=device)

    program(noise(1, 224, 224)).numpy()

    assert 0 < program.memory.pool_bytes <= MAX_LIVE_BYTES[name]
    assert program.memory.pool_bytes < program.memory.unshared_bytes


@pytest.mark.long
def test_one_program_serves_odd_sizes_and_batches_in_turn(device, network):
    model = network("resnet18")
    program = devmem.onnx.load(model, device=device)

    for shape in [(3, 75, 53), (1, 224, 224), (3, 75, 53)]:
        assert_matches_onnx_runtime(program, model, noise(*shape))


@pytest.mark.longest
@pytest.mark.parametrize("name", pools.NETWORKS.values())
def test_runs_in_a_quarter_of_the_bound(device, name):
    model, images = networks.model_path(name, seeded=True), noise(1, 224, 224)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: images}
    [expected] = session.run(None, feed)
    limit = pools.bound_of(pools.activations(model)) // 4

    shapes = dict.fromkeys(feed, images.shape)
    program = devmem.onnx.load(model, device, shapes=shapes, memory_limit=limit)

    assert program.memory.pool_bytes <= limit
    tolerance = TOLERANCE * max(1, np.abs(expected).max())
    for _ in range(2):  # the second run is a replay, in a pool that the first has dirtied
        np.testing.assert_allclose(program(images).numpy(), expected, rtol=0, atol=tolerance)
