"""Programs pickle without their devices."""

import pickle
import threading

import numpy as np
import onnx.parser
import pytest
from probes import NUMBERS, plus_two, run_script

import devmem
from devmem import errors, ops


@pytest.fixture(autouse=True)
def default_device(monkeypatch):
    monkeypatch.setenv("DEVMEM_DEVICE", "cpu")


def test_a_program_moves_to_the_default_device_and_is_compiled_once(device, cpu):
    captured, inner = device.tensor(NUMBERS), devmem.compile(plus_two, NUMBERS, device=device)
    program = devmem.compile(
        lambda x: {"sum": inner(x) + captured + device.tensor(NUMBERS)}, NUMBERS, device=device
    )
    content = pickle.dumps(program)
    copy = pickle.loads(content)
    assert copy.device is cpu and copy is not program
    assert np.array_equal(copy(NUMBERS)["sum"].numpy(), 3 * NUMBERS + 2)
    assert pickle.loads(content) is copy


def test_options_and_fusion_survive(cpu):
    from devmem.ops import conv2d, relu

    weights, spec = np.ones((8, 8, 3, 3), np.float32), devmem.Spec((1, 8, 64, 64))
    program = devmem.compile(
        lambda x: conv2d(relu(conv2d(x, weights)), weights),
        spec,
        memory_limit=100_000,
        precision="f16",
    )
    assert pickle.loads(pickle.dumps(program)).memory == program.memory


def test_a_model_keeps_its_names_and_symbolic_sizes():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[N, 2] x) => (float[N, 2] y) <float[2] w = {2, -3}> { p = Mul(x, w)  y = Relu(p) }
    """)
    copy = pickle.loads(pickle.dumps(devmem.onnx.load(model)))
    assert copy.outputs == ["y"]
    assert copy(x=np.ones((3, 2), np.float32)).numpy().tolist() == [[2, 0]] * 3


def test_a_scripts_own_kernel_reaches_another_process(tmp_path):
    run_script(f"""
        import pickle, devmem, devmem_shaders as kl

        @devmem.kernel
        def scale(out: kl.Buffer, x: kl.Buffer, factor: kl.Float):
            out[kl.index()] = x[kl.index()] * factor

        def triple(x):
            out = x.device.empty(x.shape)
            scale(out, x, 3, grid=x.size)
            return out

        with open({str(tmp_path / "program")!r}, "wb") as file:
            pickle.dump(devmem.compile(triple, devmem.Spec(2)), file)
    """)
    program = pickle.loads((tmp_path / "program").read_bytes())
    assert program([1.0, 2.0]).numpy().tolist() == [3, 6]


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    program = devmem.compile(lambda x: lock and ops.abs(x), NUMBERS)
    with pytest.raises(errors.InvalidArgument, match=r"_thread\.lock"):
        pickle.dumps(program)
