"""Programs pickle without their devices."""

import copy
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


def _pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [_pickled, copy.deepcopy, copy.copy])
@pytest.mark.parametrize("options", [{}, {"storage": "texture_2d"}, {"precision": "f16"}], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 5)], ids=str)
def test_a_tensor_is_duplicated_with_bytes_of_its_own(device, duplicate, options, shape):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    original = device.tensor(values, **options)
    twin = duplicate(original)
    with original.map() as host:
        host[...] = -1
    assert (repr(twin), twin.device) == (repr(original), device)
    assert np.array_equal(twin.numpy(), values)


def test_a_deep_copy_stays_on_its_instance_of_the_device(cpu):
    with cpu.reopen() as own:
        x = own.tensor([1, 2])
        twin = copy.deepcopy({"device": own, "first": x, "again": x})
        assert twin["device"] is twin["first"].device is own and twin["first"] is twin["again"]


def test_a_tensor_of_an_absent_device_arrives_on_the_default_one(cpu):
    with devmem.Device("absent", 0, cpu.plugin, cpu.adapter) as absent:
        twin = _pickled(absent.tensor([1, 2]))
    assert twin.device is devmem.device() and twin.numpy().tolist() == [1, 2]


def test_a_freed_tensor_cannot_be_pickled(cpu):
    x = cpu.tensor([1])
    x.free()
    with pytest.raises(errors.UseAfterFree):
        pickle.dumps(x)


@pytest.mark.parametrize("name", errors.__all__)
def test_an_error_can_be_remade_as_dasks_tblib_does(name):
    kind = getattr(errors, name)
    assert type(kind.__new__(kind)) is kind
