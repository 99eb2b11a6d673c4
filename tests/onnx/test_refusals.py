"""Damaged, malformed and unsupported models, and wrong inputs, are refused with their cause."""

import numpy as np
import onnx
import pytest
from onnx_support import normal, parse

import devmem
from devmem.errors import DtypeError, InvalidArgument, InvalidModel, ShapeError, Unsupported

IMAGE = "(float[1, 2, 4, 4] x) => (float[] y)"
BODIES = {
    "a cycle": ("y = Add(x, a) a = Neg(y)", InvalidModel, "cycle: .*Add.*Neg"),
    "an undefined name": ("y = Add(x, ghost)", InvalidModel, "'ghost', defined nowhere"),
    "a name defined twice": ("y = Neg(x) y = Exp(x)", InvalidModel, "'y' twice"),
    "no output": ("z = Neg(x)", InvalidModel, "'y', defined nowhere"),
    "a missing input": ("y = Add(x)", InvalidModel, "Add node 'y'.*input size 1"),
    "a required input left out": ('y = Sum(x, "")', InvalidModel, "Sum node 'y'.*input 1"),
    "a mistyped attribute": ('y = Softmax<axis="last">(x)', InvalidModel, "axis"),
    "a missing attribute": ("y = MaxPool(x)", InvalidModel, "kernel_shape"),
    "a stride of 0": ("y = Conv<strides=[0, 0]>(x, w)", InvalidArgument, "strides"),
    "a wrong kernel_shape": ("y = Conv<kernel_shape=[2, 2]>(x, w)", ShapeError, "kernel_shape"),
    "shapes that do not fit": ("y = Add(x, w)", ShapeError, r"Add node 'y'.*\[1, 2, 4, 4\]"),
    "an absurd size": ("y = ConstantOfShape(huge)", InvalidArgument, "elements"),
    "an absurd padding": ("y = Pad(x, pads)", InvalidArgument, "elements"),
    "unknown operators": (
        "a = RegexFullMatch(x) b = local.Yours(a) c = local.Mine(b) y = Relu<gain=2>(c)",
        Unsupported,
        "implement: RegexFullMatch, local.Mine, local.Yours, the attribute gain of Relu",
    ),
    "an operator newer than the opset": ("y = Gelu(x)", Unsupported, "Gelu"),
    "an output that is not implemented": (
        "a, y = com.microsoft.SkipLayerNormalization(x, x, x)",
        Unsupported,
        "output 1",
    ),
    "doubles": ("y = Cast<to=11>(x)", Unsupported, "double"),
    "endless recursion": (
        """y = local.F(x) } <domain: "local", opset_import: ["local" : 1]>
        F (p) => (q) { q = local.F(p)""",
        InvalidModel,
        "levels deep",
    ),
}


@pytest.fixture
def model():
    return parse("(float[N, 6] x) => (float[] y) { y = MatMul(x, w) }", w=normal(6, 99))


@pytest.mark.parametrize("name", BODIES)
def test_malformed_graphs(cpu, name):
    body, kind, cause = BODIES[name]
    weights = {"w": normal(3, 2, 3, 3), "huge": [2**40, 2**40], "pads": [2**29] * 8}
    with pytest.raises(kind, match=cause):
        devmem.onnx.load(parse(f"{IMAGE} {{ {body} }}", **weights), cpu)


def test_every_truncation(cpu, model, tmp_path):
    del model.opset_import[1:]
    content, path = model.SerializeToString(), tmp_path / "m.onnx"
    for length in [*range(200), *range(len(content) - 200, len(content))]:
        path.write_bytes(content[:length])
        with pytest.raises(InvalidModel, match=r"truncated|cut short"):
            devmem.onnx.load(path, cpu)


def test_changed_bytes_never_crash(cpu, tmp_path):
    body = """a = Conv<pads=[1, 1, 1, 1], strides=[1, 1]>(x, w) b = MaxPool<kernel_shape=[2, 2]>(a)
        s = Shape(b) n = Slice(s, k, j) t = Concat<axis=0>(n, m) c = Reshape(b, t) y = Softmax(c)"""
    model = parse(f"{IMAGE} {{ {body} }}", w=normal(1, 2, 1, 1), k=[0], j=[1], m=[-1])
    content, path = model.SerializeToString(), tmp_path / "m.onnx"
    random, refused = np.random.default_rng(0), 0
    for _ in range(600):
        changed = bytearray(content)
        changed[random.integers(len(changed))] = random.choice([0, 1, 2, 7, 120, 127, 128, 255])
        path.write_bytes(changed)
        try:
            devmem.onnx.load(path, cpu)
        except devmem.Error:
            refused += 1
    assert 300 < refused < 600


@pytest.mark.parametrize(
    ("dims", "cause"), [([2**40, 2**40], "absurd"), ([-6, -99], "absurd"), ([6, 10**6], "read")]
)
def test_weights_whose_dimensions_lie(cpu, model, dims, cause):
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(InvalidModel, match=f"'w'.*{cause}"):
        devmem.onnx.load(model, cpu)


def test_an_absurd_input(cpu):
    with pytest.raises(InvalidModel, match="x has absurd"):
        devmem.onnx.load(parse("(float[99999999, 99999999] x) => (float[] y) { y = Neg(x) }"), cpu)


@pytest.mark.parametrize("location", ["../weights", "{outside}", "link", "missing", "short"])
def test_external_data_outside_the_folder_or_incomplete(cpu, model, tmp_path, location):
    folder, outside, weight = tmp_path / "model", tmp_path / "weights", model.graph.initializer[0]
    folder.mkdir()
    outside.write_bytes(weight.raw_data)
    (folder / "short").write_bytes(weight.raw_data[:-4])
    (folder / "link").symlink_to(outside)
    onnx.external_data_helper.set_external_data(weight, location.format(outside=outside))
    weight.ClearField("raw_data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InvalidModel, match=r"('w'|external data) cannot be read"):
        devmem.onnx.load(folder / "m.onnx", cpu)
    with pytest.raises(InvalidModel, match="by its path"):
        devmem.onnx.load(model, cpu)


def test_other_sources(cpu, model, tmp_path):
    with pytest.raises(InvalidModel, match="No such file"):
        devmem.onnx.load(tmp_path / "missing.onnx", cpu)
    with pytest.raises(DtypeError, match="not int"):
        devmem.onnx.load(3, cpu)
    model.opset_import[0].version = 99
    with pytest.raises(Unsupported, match="opset 99"):
        devmem.onnx.load(model, cpu)


def test_wrong_inputs_leave_the_program_usable(cpu, model):
    program = devmem.onnx.load(model, cpu)
    with pytest.raises(ShapeError, match=r"x must have the shape \(N, 6\), not \(2, 5\)"):
        program(normal(2, 5))
    with pytest.raises(DtypeError, match="x must be float32, not int32"):
        program(np.zeros((2, 6), np.int32))
    with pytest.raises(InvalidArgument, match=r"\(x\)"):
        program(image=normal(2, 6))
    with pytest.raises(InvalidArgument, match="no input image"):
        devmem.onnx.load(model, cpu, shapes={"image": (2, 6)})
    np.testing.assert_allclose(program(normal(2, 6)).numpy(), normal(2, 6) @ normal(6, 99), 0, 1e-5)
