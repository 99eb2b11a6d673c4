"""What exporters write and the node tests leave out, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx_support import cosine, normal, parse, reference

import devmem
from benchmarks.runtimes.with_onnxruntime import quantized_model
from devmem.cli import main
from devmem.onnx import backend

X = normal(2, 4, 5, 6)
LAYER_NORM = """m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) two = Constant<value=float {2}>()
    s = Pow(d, two) v = ReduceMean<axes=[-1]>(s) e = Constant<value=float {0.01}>() w = Add(v, e)
    r = Sqrt(w) n = Div(d, r)"""
LOG_SOFTMAX = """m = ReduceMax<axes=[1]>(x) d = Sub(x, m) e = Exp(d) s = ReduceSum<axes=[{}]>(e)
    l = Log(s) n = Sub(d, l)"""
GRAPHS = {
    "opset 7": (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)", {}),
    "opset 9 attributes": (
        9,
        """a = Slice<starts=[1, -4], ends=[3, 99], axes=[1, 3]>(x) b = Clip<min=-0.5, max=0.25>(a)
        c = Pad<pads=[0, 0, 1, 0, 0, 1, 0, 2], value=3.0>(b) d, e = Split<axis=1, split=[1, 2]>(c)
        f = Squeeze<axes=[1]>(d) g = Unsqueeze<axes=[3, 0]>(f) y = ReduceSum<axes=[2]>(g)""",
        {},
    ),
    "softmax over flattened axes": (11, "a = Softmax(x) y = LogSoftmax<axis=2>(a)", {}),
    "resize of opset 10": (
        10,
        'y = Resize<mode="linear">(x, s)',
        {"s": np.float32([1, 1, 2, 1.5])},
    ),
    "resize with an empty roi": (
        11,
        "y = Resize(x, none, none, sizes)",
        {"none": np.float32([]), "sizes": [2, 4, 9, 4]},
    ),
    "shape arithmetic": (
        11,
        """s = Shape(x) n = Gather(s, zero) h = Gather(s, two) m = Mul(n, h) q = Div(minus, h)
        a = Unsqueeze<axes=[0]>(m) b = Unsqueeze<axes=[0]>(q) t = Concat<axis=0>(a, b)
        y = Reshape(x, t)""",
        {"zero": 0, "two": 2, "minus": -7},
    ),
    "expand as PyTorch writes it": (
        13,
        """n = Shape(t) ones = ConstantOfShape<value=int64[1] {1}>(n) m = Neg(ones) e = Equal(t, m)
        s = Where(e, ones, t) y = Expand(x, s)""",
        {"t": [3, -1, -1, -1, -1]},
    ),
    "scalars that raise the rank": (
        13,
        "a = Sub(k, x) y = Pow(a, two)",
        {"k": normal(1, 1, 1, 1, 1), "two": 2},
    ),
    "slice backwards from before the axis": (
        13,
        "y = Slice(x, a, b, axes, steps)",
        {"a": [-99, 4], "b": [-99, -99], "axes": [2, 3], "steps": [-1, -2]},
    ),
    "a branch on a shape": (
        13,
        """n = Size(x) c = Greater(n, k) y = If(c) <
        then_branch = a () => (float r) { r = Neg(x) },
        else_branch = b () => (float s) { s = Exp(x) }>""",
        {"k": 100},
    ),
    "unsorted nodes": (13, "y = Neg(a) a = Exp(x)", {}),
    "layer norm spelled out": (
        11,
        f"{LAYER_NORM} a = Mul(g, n) y = Add(a, b)",
        {"g": normal(6), "b": normal(6, seed=1)},
    ),
    "layer norm whose parts are used": (11, f"{LAYER_NORM} y = Add(n, v)", {}),
    "log-softmax spelled out": (11, f"{LOG_SOFTMAX.format(1)} y = Neg(n)", {}),
    "log-softmax whose parts are used": (11, f"{LOG_SOFTMAX.format(1)} y = Add(n, e)", {}),
    "like log-softmax, over two axes": (11, f"{LOG_SOFTMAX.format(2)} y = Neg(n)", {}),
    "a transposed weight": (13, "t = Transpose(w) y = MatMul(x, t)", {"w": normal(999, 6)}),
    "convolution over one axis": (
        13,
        'a = Reshape(x, s) y = Conv<auto_pad="SAME_LOWER", strides=[4]>(a, w)',
        {"s": [0, 0, -1], "w": normal(3, 4, 5)},
    ),
    "average pool as PyTorch writes it": (
        17,
        """y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1,
        count_include_pad=1>(x)""",
        {},
    ),
    "an empty tensor": (
        13,
        "a = Slice(x, k, k, k) b = Exp(a) y = Concat<axis=1>(b, x)",
        {"k": [1]},
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(cpu, name):
    opset, body, weights = GRAPHS[name]
    model = parse(f"(float[N, 4, 5, 6] x) => (float[] y) {{ {body} }}", opset, **weights)
    del model.opset_import[1:]
    (expected,) = reference(model, X)
    np.testing.assert_allclose(
        devmem.onnx.load(model, cpu)(X).numpy(), expected, 1e-5, 1e-5, strict=True
    )


def test_inspect_reports_the_pool_that_load_gives(cpu, tmp_path, capsys):
    model = parse(f"(float[2, 4, 5, 6] x) => (float[] y) {{ {LAYER_NORM} y = Neg(n) }}", 11)
    onnx.save(model, tmp_path / "m.onnx")
    assert main(["inspect", str(tmp_path / "m.onnx"), "--device", "cpu"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["pool", f"{devmem.onnx.load(model, cpu).memory.pool_bytes:,}", "bytes"] in lines


def test_a_softmax_of_halves_may_have_a_sum_beyond_f16(cpu):
    model = parse("(float16[N] x) => (float16[N] y) { y = Softmax(x) }")
    result = devmem.onnx.load(model, cpu)(np.zeros(1 << 17, np.float16)).numpy()
    np.testing.assert_array_equal(result, np.float16(2**-17))


def test_layer_norm_does_not_overflow_f16(cpu):
    model = parse(f"(float[2, 4, 5, 6] x) => (float[] y) {{ {LAYER_NORM} y = Neg(n) }}", 11)
    result = devmem.onnx.load(model, cpu, precision="float16")(1000 * X).numpy()
    assert cosine(result, reference(model, 1000 * X)) > 0.9999
    (prepared,) = backend.run_model(model, [1000 * X], cpu, precision="float16")
    np.testing.assert_array_equal(prepared, result)


def test_functions_of_the_model_take_attributes(cpu):
    model = parse("""(float[2, 4, 5, 6] x) => (float[] y) { a = local.F<s=0.5>(x) y = local.F(a) }
        <domain: "local", opset_import: ["" : 17]>
        F <s> (p) => (q) { n = Neg(p) q = LeakyRelu<alpha: float = @s>(n) }""")
    np.testing.assert_allclose(
        devmem.onnx.load(model, cpu)(X).numpy(), reference(model, X)[0], 1e-6
    )


def test_named_inputs_and_several_outputs(cpu):
    model = parse("""(float[N] a, float[N] b) => (float[N] d, int64[1] s, float[N] a)
        { d = Sub(a, b) s = Shape(a) }""")
    program, a, b = devmem.onnx.load(model, cpu), normal(3), normal(3, seed=1)
    assert (list(program.inputs), program.outputs) == (["a", "b"], ["d", "s", "a"])
    for result, expected in zip(program(b=b, a=a), (a - b, [3], a), strict=True):
        np.testing.assert_array_equal(result.numpy(), expected)


def test_a_model_that_does_not_fit_the_first_sizes_still_loads(cpu):
    model = parse("(float[N, K] x) => (float[] y) { y = MatMul(x, w) }", w=normal(5, 2))
    program = devmem.onnx.load(model, cpu)
    with pytest.raises(devmem.Error, match="shapes="):
        _ = program.memory
    np.testing.assert_allclose(program(normal(3, 5)).numpy(), normal(3, 5) @ normal(5, 2), 1e-5)
    assert devmem.onnx.load(model, cpu, shapes={"x": (3, 5)}).memory == program.memory


def test_external_data(cpu, tmp_path):
    model = parse("(float[N, 6] x) => (float[] y) { y = MatMul(x, w) }", w=normal(6, 99))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    result = devmem.onnx.load(tmp_path / "m.onnx", cpu)(X[0, 0]).numpy()
    np.testing.assert_allclose(result, X[0, 0] @ normal(6, 99), 1e-5, 1e-5)


@pytest.mark.parametrize(("form", "activations"), [("QOperator", "QUInt8"), ("QDQ", "QInt8")])
def test_what_the_quantiser_makes_of_other_layers(cpu, tmp_path, form, activations):
    weights = {"w": normal(4, 1, 3, 3), "v": normal(8, 4, 1, 1), "u": normal(48, 10) / 9}
    model = parse(
        """(float[2, 4, 5, 6] x) => (float[2, 10] y) {
        a = Conv<group=4, pads=[1, 1, 1, 1]>(x, w) b = Sigmoid(a) c = Mul(a, b) d = LeakyRelu(x)
        e = Concat<axis=1>(c, d) f = Conv(x, v) g = Add(e, f)
        h = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(g) i = Flatten(h) j = MatMul(i, u)
        y = Softmax(j) }""",
        **weights,
    )
    onnx.save(model, tmp_path / "m.onnx")
    path = quantized_model(tmp_path / "m.onnx", tmp_path / "q.onnx", form, activations, [{"x": X}])
    result = devmem.onnx.load(path, cpu)(X).numpy()
    np.testing.assert_allclose(result, reference(path, X)[0], rtol=0, atol=1.01 / 255)


def test_an_input_may_decide_a_shape(cpu):
    model = parse("(float[6] x, int64[2] s) => (float[] y) { a = Exp(x) y = Reshape(a, s) }")
    prepared = backend.prepare(model, cpu)
    for shape in ([2, 3], [6, 1], [2, 3]):
        result = prepared.run({"x": normal(6), "s": np.array(shape)})["y"]
        np.testing.assert_allclose(result, np.exp(normal(6)).reshape(shape), 1e-6)


def test_a_shape_may_be_computed_from_data(cpu):
    model = parse(
        """(int64[9, 2] x) => (float[] y)
        { s = ReduceMax<axes=[0], keepdims=0>(x) y = ConstantOfShape(s) }"""
    )
    program = devmem.onnx.load(model, cpu)
    for rows in (3, 0, 1, 50):
        assert program(np.arange(18).reshape(9, 2).clip(None, [rows, 2])).shape == (
            min(rows, 16),
            2,
        )


def test_the_backend_runs_a_node():
    (result,) = backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [X])
    np.testing.assert_array_equal(result, X.clip(0))
    assert backend.supports_device("CPU")
    assert not backend.supports_device("no such device")
    assert not backend.is_compatible(parse("(float[1] x) => (float[] y) { y = local.Mine(x) }"))
