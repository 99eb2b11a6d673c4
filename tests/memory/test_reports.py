"""Memory maps of programs and of eager work, and `devmem inspect`."""

import numpy as np
import onnx.parser
import pytest
from probes import NUMBERS, plus_two, run_script

import devmem
from devmem import errors
from devmem.cli import main
from devmem.memory.planning import find_fault

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
twice (float[1, 8, h, w] x) => (float[1, 8, h, w] y) {
    a = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)
    y = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (a)
}
"""


@pytest.fixture
def inspect(tmp_path, capsys):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "twice.onnx")

    def run(*options):
        status = main(["inspect", str(tmp_path / "twice.onnx"), *options])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("lifetimes", ["offset", "blob"])
def test_a_programs_map_shows_its_pool(cpu, lifetimes):
    manager = devmem.MemoryManager(cpu, lifetimes)
    program = devmem.compile(lambda x: plus_two(plus_two(x)), NUMBERS, manager=manager)
    picture = program.memory_map()
    assert [(x.lower, x.upper, x.size) for x in picture.buffers] == [
        (step, step + 2, 1024) for step in range(3)
    ]
    assert {x.offset for x in picture.buffers} == {0, 1024}
    assert len(picture.steps) == 4


def test_a_trace_follows_allocations_through_a_move(cpu):
    with cpu.reopen() as own:
        with own.trace_memory() as trace:
            own.allocate(1 << 20, name="first").free()
            small = own.allocate(640, name="small")
            own.allocate(2 << 20, name="large")
        own.allocate(64, name="unrecorded")
        small.free()
    buffers = trace.memory_map().buffers
    stays = [("first", 0, 1), ("small", 1, 2), ("small", 2, 3), ("large", 2, 3)]
    assert [(x.name, x.lower, x.upper) for x in buffers] == stays
    assert find_fault(buffers, [x.offset for x in buffers]) is None
    assert max(x.offset + x.size for x in buffers) == (2 << 20) + 640


def test_packing_is_foreseen_and_smaller_inputs_keep_the_packed_weights(cpu):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((128, 128, 3, 3), np.float32)
    large, small = (rng.standard_normal((1, 128, n, n), np.float32) for n in (24, 4))

    def layer(x):
        return devmem.ops.conv2d(x, weights, pads=1)

    with cpu.reopen() as own:
        program = devmem.compile(layer, large, device=own)
        memory = program.memory
        alone = devmem.compile(layer, small, device=own)
        assert alone.memory.constant_bytes < memory.constant_bytes  # it packs them differently
        program(own.tensor(large))
        before = own.stats()
        assert before.peak == memory.first_run_bytes > memory.total_bytes
        result = program(small).numpy()
        assert own.stats().driver_allocations == before.driver_allocations
        assert np.allclose(result, alone(small).numpy(), atol=1e-2)


def test_an_empty_trace_has_a_map(cpu):
    with cpu.trace_memory() as trace:
        pass
    assert '"buffers":[]' in trace.memory_map().html()


def test_inspect_judges_each_device_and_allocates_nothing(inspect, tmp_path):
    before = [device.stats().driver_allocations for device in devmem.devices()]
    status, text = inspect("--shape", "x=1x8x16x16", "--html", str(tmp_path / "map.html"))
    assert status == 0
    assert text.count("Fits") == text.count("8,192 bytes\n    if unshared") == len(before)
    assert [device.stats().driver_allocations for device in devmem.devices()] == before
    assert "twice.onnx on" in (tmp_path / "map.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--memory-limit", "64"], "Does not fit. The program does not fit a memory_limit of 64"),
        (["--shape", "z=1"], "has no input z"),
        (["--shape", "x=1x3x8x8"], "must have the shape"),
    ],
)
def test_inspect_fails_with_the_cause(inspect, options, message):
    status, text = inspect("--device", "cpu", *options)
    assert status == 1
    assert message in text


@pytest.mark.parametrize("shape", [(2.0,), 2.0, [2.0], ([2],), "2", None])
def test_a_bad_shape_is_refused_even_after_an_equal_good_one(cpu, shape):
    cpu.empty((2,)), cpu.empty(2)
    with pytest.raises(errors.ShapeError):
        cpu.empty(shape)


def test_a_tensor_converts_to_an_array_and_to_another_device(cpu, device):
    assert np.array_equal(device.tensor(cpu.tensor(NUMBERS)), NUMBERS)


def test_a_map_is_not_saved_under_a_pictures_name(cpu, tmp_path):
    with pytest.raises(errors.InvalidArgument, match="web page"):
        devmem.compile(plus_two, NUMBERS, device=cpu).memory_map().save(tmp_path / "map.png")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("holder", ["kept", "[]"])
def test_one_tensor_that_is_left_at_exit_is_a_leak(holder):
    script = f"""
        import sys, devmem
        sys.stderr, kept = sys.stdout, []
        {holder}.append(devmem.device("cpu").empty(5))
    """
    assert ("LeakWarning" in run_script(script, DEVMEM_DEBUG="1")) == (holder == "kept")
