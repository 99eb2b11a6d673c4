"""`total_limit`: the device never holds more, and the results are those of NumPy."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import pairwise

import numpy as np
import pytest
from onnx import helper, numpy_helper

import devmem
from devmem import ops
from devmem.errors import InvalidArgument, LimitTooSmall, OutOfRange

KIB, MIB = 1 << 10, 1 << 20


def whole_numbers(*shape, seed=0):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(np.float32)


class Layers:
    def __init__(self, *widths):
        pairs = enumerate(pairwise(widths))
        self.weights = [whole_numbers(*shape, seed=k) for k, shape in pairs]

    def __call__(self, x):
        for w in self.weights:
            x = ops.clip(ops.matmul(x, w), -2, 2)
        return x

    def expected(self, x):
        for w in self.weights:
            x = np.clip(x @ w, -2, 2)
        return x


@pytest.fixture
def own(device):
    with device.reopen() as reopened:
        yield reopened


def check_within(program, limit, x, expected, runs=3):
    """By the report, and by what the allocator has seen."""
    for _ in range(runs):  # it launches, records and replays
        np.testing.assert_array_equal(program(x).numpy(), expected)
    memory, device = program.memory, program.device
    assert memory.total_bytes <= memory.first_run_bytes <= limit
    assert device.stats().peak + device.limits.staging <= limit


def test_weights_that_do_not_fit_stream(own):
    network, x = Layers(*[128] * 13), whole_numbers(3, 128)
    limit = own.limits.staging + 300 * KIB
    program = devmem.compile(network, x, device=own, total_limit=limit)
    planned = program.memory
    check_within(program, limit, x, network.expected(x))
    assert program.memory == planned
    assert own.stats().in_use == planned.constant_bytes + planned.pool_bytes


@pytest.mark.long
def test_a_weight_beyond_the_limit_is_packed_and_used_in_panels(own):
    network, x = Layers(1000, 3000, 10), whole_numbers(2, 1000)
    limit = own.limits.staging + 5 * MIB
    program = devmem.compile(network, x, device=own, total_limit=limit)
    check_within(program, limit, x, network.expected(x))


@pytest.mark.long
def test_every_size_keeps_to_it(own):
    network, limit = Layers(800, 1600, 10), own.limits.staging + 4 * MIB
    example = devmem.Spec((range(2, 41), 800))
    program = devmem.compile(network, example, device=own, total_limit=limit)
    for rows in (40, 2, 17, 40):
        x = whole_numbers(rows, 800)
        check_within(program, limit, x, network.expected(x), runs=1)


def test_larger_inputs_keep_to_it_until_they_cannot(cpu):
    network, limit = Layers(8, 256, 256, 256, 8), 720 * KIB
    with cpu.reopen() as own:
        program = devmem.compile(network, devmem.Spec((4, 8)), device=own, total_limit=limit)
        for rows in (4, 150, 3000, 4):
            x = whole_numbers(rows, 8)
            check_within(program, limit, x, network.expected(x), runs=1)
        with pytest.raises(LimitTooSmall, match="total_limit"):
            program(whole_numbers(20_000, 8))
        np.testing.assert_array_equal(program(x).numpy(), network.expected(x))


@pytest.mark.parametrize("widths", [(8, 300, 300, 8), (1000, 3000)])
def test_the_error_gives_a_limit_that_works(cpu, widths):
    network, x = Layers(*widths), whole_numbers(200, widths[0])
    with pytest.raises(LimitTooSmall, match="total_limit of 1,000 bytes") as refusal:
        devmem.compile(network, x, device=cpu, total_limit=1000)
    smallest = pickle.loads(pickle.dumps(refusal.value)).smallest
    with cpu.reopen() as own:
        program = devmem.compile(network, x, device=own, total_limit=smallest)
        check_within(program, smallest, x, network.expected(x), runs=1)
    with pytest.raises(LimitTooSmall):
        devmem.compile(network, x, device=cpu, total_limit=smallest * 9 // 10)


@pytest.mark.long
def test_a_table_beyond_the_limit_is_looked_up_in_panels(own):
    table, limit = whole_numbers(20_000, 128), own.limits.staging + 3 * MIB
    indices = np.array([0, 19_999, -1, 7000, 13_001], np.int32)
    program = devmem.compile(lambda k: ops.gather(table, k), indices, device=own, total_limit=limit)
    check_within(program, limit, indices, table[indices])
    with pytest.raises(OutOfRange, match="20000"):
        program(indices + 1).numpy()


def test_a_saved_lookup_keeps_to_it_at_every_length(cpu, tmp_path):
    table, path = whole_numbers(20_000, 128), tmp_path / "lookup.devmem"
    example = devmem.Spec((range(1, 33),), "int32")
    program = devmem.compile(
        lambda k: ops.gather(table, k), example, device=cpu, total_limit=3 * MIB
    )
    program.save(path)
    with cpu.reopen() as own:
        program = devmem.load(path, own, total_limit=3 * MIB)
        for length in (1, 7, 32):
            indices = np.linspace(0, 19_999, length, dtype=np.int32)
            check_within(program, 3 * MIB, indices, table[indices], runs=1)


def test_a_size_that_needed_bands_runs_from_the_cache_and_from_a_file(cpu, tmp_path):
    w, path, limit = whole_numbers(64, 1, 1, 1), tmp_path / "wide.onnx", MIB
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["wide"]),
        helper.make_node("Conv", ["wide", "back"], ["y"]),
    ]
    ends = [[helper.make_tensor_value_info(x, 1, [1, 1, "rows", 100])] for x in "xy"]
    weights = {"w": w, "back": w.reshape(1, 64, 1, 1)}
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    model = helper.make_model(helper.make_graph(nodes, "wide", *ends, tensors))
    path.write_bytes(model.SerializeToString())
    options = {"shapes": {"x": (1, 1, 4, 100)}, "total_limit": limit}
    for heights in ((4, 5, 6, 200), (6, 200, 300)):
        with cpu.reopen() as own:
            program = devmem.onnx.load(path, own, **options)
            for height in heights:
                x = whole_numbers(1, 1, height, 100)
                check_within(program, limit, x, x * (w * w).sum(), runs=1)
            program.save(tmp_path / "wide.devmem")
        with cpu.reopen() as own:
            program = devmem.load(tmp_path / "wide.devmem", own, total_limit=limit)
            check_within(program, limit, x, x * (w * w).sum(), runs=1)


@pytest.mark.long
def test_a_saved_program_takes_any_limit(own, tmp_path):
    network, x = Layers(800, 1600, 10), whole_numbers(5, 800)
    with own.reopen() as other:
        example = devmem.Spec((range(2, 9), 800))
        devmem.compile(network, example, device=other).save(path := tmp_path / "layers.devmem")
    with pytest.raises(LimitTooSmall, match="total_limit") as refusal:
        devmem.load(path, own, total_limit=0)
    smallest = refusal.value.smallest
    assert smallest < own.limits.staging + 2 * MIB
    program = devmem.load(path, own, total_limit=smallest)
    check_within(program, smallest, x, network.expected(x))


def test_a_model_streams_when_it_is_compiled_and_when_it_is_cached(cpu, tmp_path):
    weights, limit = [whole_numbers(600, 600, seed=k) for k in range(4)], 4 * MIB
    nodes = [helper.make_node("MatMul", [f"x{k}", f"w{k}"], [f"x{k + 1}"]) for k in range(4)]
    ends = [[helper.make_tensor_value_info(x, 1, ["rows", 600])] for x in ("x0", "x4")]
    tensors = [numpy_helper.from_array(w, f"w{k}") for k, w in enumerate(weights)]
    model = helper.make_model(helper.make_graph(nodes, "layers", *ends, tensors))
    (path := tmp_path / "layers.onnx").write_bytes(model.SerializeToString())
    for sizes in ([1], [1, 3, 1]):
        with cpu.reopen() as own:
            program = devmem.onnx.load(path, own, total_limit=limit)
            for rows in sizes:
                x = whole_numbers(rows, 600)
                check_within(program, limit, x, reduce(np.matmul, weights, x), runs=1)


def test_sizes_from_data_and_state_keep_to_it(cpu):
    network, limit = Layers(*[128] * 9), 200 * KIB

    def step(x, state):
        rows = network(x)[x[:, 0] > 0]
        return ops.sum(network(rows), 0), state + ops.sum(rows, 0)

    x = whole_numbers(12, 128)
    rows = network.expected(x)[x[:, 0] > 0]
    with cpu.reopen() as own:
        program = devmem.compile(step, x, x[0], device=own, total_limit=limit)
        stateful = program.stateful({"state": 1})
        for _ in range(2):
            np.testing.assert_array_equal(stateful(x).numpy(), network.expected(rows).sum(0))
        np.testing.assert_array_equal(stateful.state["state"], 2 * rows.sum(0))
        assert max(stateful.program.memory.first_run_bytes, own.stats().peak) <= limit


def test_threads_take_turns_with_the_window(cpu):
    network, inputs = Layers(*[128] * 9), [whole_numbers(3, 128, seed=k) for k in range(24)]
    program = devmem.compile(network, inputs[0], device=cpu, total_limit=200 * KIB)
    with ThreadPoolExecutor(3) as threads:
        for x, result in zip(inputs, threads.map(program, inputs), strict=True):
            np.testing.assert_array_equal(result.numpy(), network.expected(x))


def test_guards_profiles_and_copies_work_under_it(cpu):
    network, x = Layers(*[128] * 5), whole_numbers(3, 128)
    with cpu.reopen(guarded=True) as guarded:
        result = devmem.compile(network, x, device=guarded, total_limit=200 * KIB)(x).numpy()
    np.testing.assert_array_equal(result, network.expected(x))
    program = devmem.compile(network, x, device=cpu, total_limit=200 * KIB)
    assert len(program.profile(x, repeats=1).launches) == 4
    assert pickle.loads(pickle.dumps(program)).memory == program.memory


@pytest.mark.parametrize("limit", [-1, 1.5, "1 MiB"])
def test_it_is_a_number_of_bytes(cpu, limit):
    with pytest.raises(InvalidArgument, match="total_limit must be a whole number"):
        devmem.compile(ops.relu, np.zeros(4, np.float32), device=cpu, total_limit=limit)
