"""Graphs that onnx's checker refuses, that no device could hold, or that few tools write."""

import numpy as np
import pytest
from onnx_support import normal, parse, reference

import devmem

X = normal(2, 3, 4)
CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "ones": np.int64([1]),
    "count": np.int64(5000),
    "column": np.int64([-1, 1]),
    "low": np.float32([-0.5]),
    "step": np.float32([0.1]),
    "nothing": np.zeros((0,), np.float32),
    "pads": np.int64([0, 0, 1, 0, 0, 2]),
    "third": np.float64(1 / 3),
    "wide": np.random.default_rng(0).standard_normal((4, 2000)),
    "scales": np.float32([1, 1, 2]),
}
GRAPHS = {
    "Unsqueeze by a scalar": "y = Unsqueeze(x, one)",
    "CumSum along a vector": "y = CumSum(x, ones)",
    "Trilu from a vector": "y = Trilu(x, ones)",
    "Clip by a vector": "y = Clip(x, low)",
    "Pad by a vector": "y = Pad(x, pads, low)",
    "a scale in a vector": "q = QuantizeLinear(x, step) y = DequantizeLinear(q, step)",
    "Resize with an empty region": "y = Resize(x, nothing, scales)",
    "a tool's own attribute": "y = Neg<__note=1>(x)",
    "linear Resize of bytes": """q = QuantizeLinear(x, step) r = Resize<mode="linear">(q, , scales)
        y = DequantizeLinear(r, step)""",
    "nodes out of order": "y = Neg(a) a = Exp(x)",
    "sizes in doubles": """s = Shape(x) d = Cast<to=11>(s) p = Mul(d, third) c = Ceil(p)
        t = Cast<to=7>(c) y = Tile(x, t)""",
    "many doubles": "t = Transpose(wide) u = Transpose(t) w = Cast<to=1>(u) y = MatMul(x, w)",
    "a table in doubles": """r = Range(zero, count, one) d = Cast<to=11>(r) p = Mul(d, d)
        c = Reshape(p, column) s = Sin(c) f = Cast<to=1>(s) m = ReduceMax<keepdims=0>(x)
        y = Mul(f, m)""",
    "products in doubles": """t = Transpose(wide) p = MatMul(wide, t) q = Softmax(p)
        w = Cast<to=1>(q) y = MatMul(x, w)""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_as_in_onnx_runtime(cpu, name):
    model = parse(f"(float[2, 3, 4] x) => (float[] y) {{ {GRAPHS[name]} }}", **CONSTANTS)
    (expected,) = reference(model, X)
    result = devmem.onnx.load(model, cpu)(X).numpy()
    np.testing.assert_allclose(result, expected, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("node", "shapes"),
    [
        ("Concat<axis=1>(a, b)", [(2, 3, 4), (1, 0, 4)]),
        ("Concat<axis=-2>(a, b)", [(1, 0, 7), (2, 3, 4)]),
        ("Gemm(a, b)", [(4,), (4, 5)]),
        ("Pad(a, row)", [(2, 3)]),
        ("Squeeze(a, none)", [(1, 3, 1)]),
        ("Squeeze(a, twice)", [(1, 3, 1)]),
        ("ReduceSum(a, twice)", [(2, 3)]),
        ("BatchNormalization(a, b, b, b, b)", [(5,), (1,)]),
    ],
)
def test_what_onnx_runtime_takes_where_it_knows_no_shapes(node, shapes):
    feed = {name: abs(normal(*shape)) for name, shape in zip("ab", shapes, strict=False)}
    text = f"({', '.join(f'float[] {name}' for name in feed)}) => (float[] y) {{ y = {node} }}"
    model = parse(text, row=[[0, 1, 0, 2]], none=np.int64([]), twice=[0, 0])
    (y,) = devmem.onnx.InferenceSession(model, device="cpu").run(None, feed)
    np.testing.assert_allclose(y, *reference(model, **feed), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("steps", "symbolic"),
    [
        ("p = Div(d, three) q = Ceil(p)", True),
        ("p = Mul(d, half) q = Floor(p)", True),
        ("p = Sqrt(d) q = Ceil(p)", False),
        ("p = Mul(d, third) q = Floor(p)", False),
    ],
)
def test_sizes_that_vary_in_doubles(cpu, steps, symbolic):
    body = f"s = Shape(x) d = Cast<to=11>(s) {steps} n = Cast<to=7>(q) y = Slice(x, start, n)"
    numbers = {"three": 3.0, "half": 0.5, "third": 1 / 3, "start": [0]}
    model = parse(f"(float[N] x) => (float[] y) {{ {body} }}", **numbers)
    program = devmem.onnx.load(model, cpu)
    for x in map(normal, (9, 10, 11, 16, 17, 30)):
        np.testing.assert_array_equal(program(x).numpy(), *reference(model, x), strict=True)
    assert not symbolic or len(program.executables()) == 2  # for the first guess, and for all


def test_a_domain_that_is_not_imported(cpu):
    model = parse("(float[2, 3, 4] x) => (float[] y) { y = com.microsoft.Gelu(x) }")
    del model.opset_import[1:]
    np.testing.assert_allclose(
        devmem.onnx.load(model, cpu)(X).numpy(), *reference(model, X), 0, 1e-6
    )


@pytest.mark.parametrize("by_row", [(3,), (2, 3, 1)])
def test_zero_points_for_rows_and_matrices(cpu, by_row):
    """ONNX Runtime lacks these, so the expected values follow ONNX's definition."""
    random = np.random.default_rng(0)
    shapes = (2, 3, 5), (2, 5, 4), by_row, (2, 1, 4)
    a, b, a_zero, b_zero = (random.integers(0, 256, shape, np.uint8) for shape in shapes)
    text = "(uint8[2, 3, 5] a) => (int32[] y) { y = MatMulInteger(a, b, p, q) }"
    y = devmem.onnx.load(parse(text, b=b, p=a_zero, q=b_zero), cpu)(a).numpy()
    expected = (a.astype(int) - a_zero.reshape(-1, 3, 1)) @ (b.astype(int) - b_zero)
    np.testing.assert_array_equal(y, expected)


def test_quantising_with_a_division_in_f16(cpu):
    x, scale = normal(500) * 300, np.float32(0.1)
    text = "(float[500] x) => (int16[] y) { y = QuantizeLinear<precision=10>(x, s, z) }"
    y = devmem.onnx.load(parse(text, 23, s=scale, z=np.int16(3)), cpu)(x).numpy()
    np.testing.assert_array_equal(y, np.rint(x.astype("f2") / scale.astype("f2")).astype(int) + 3)


@pytest.mark.parametrize(
    ("old", "new"),
    [((0, 5, 32), (0, 5, -1, 8)), ((3, 0, 6), (0, -1)), ((0, 0, 6), (0, -1, 2)), ((0, 6), (-1, 4))],
)
def test_a_free_extent_beside_an_empty_one(cpu, old, new):
    """PyTorch's newer exporter writes this wherever a model splits the heads of no boxes."""
    inputs = f"float[{', '.join('abc'[: len(old)])}] x, int64[{len(new)}] s"
    model = parse(f"({inputs}) => (float[] y) {{ y = Reshape<allowzero=1>(x, s) }}")
    x, shape = normal(*old), np.int64(new)
    (expected,) = reference(model, x, shape)
    assert devmem.onnx.load(model, cpu)(x, shape).shape == expected.shape
    assert devmem.onnx.load(model, cpu, constants={"s": shape})(x).shape == expected.shape
