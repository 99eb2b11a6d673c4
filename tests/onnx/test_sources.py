"""Models as they are stored and handed over: bytes, links, sparse and bf16 weights, constants."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_support import normal, parse, reference

import devmem
from devmem.errors import DtypeError, InvalidArgument, InvalidModel, ShapeError, Unsupported

X, W = normal(2, 40), normal(40, 30, seed=1)


def product(w=W, body="y = MatMul(x, w)"):
    return parse(f"(float[2, 40] x) => (float[] y) {{ {body} }}", w=w)


def check(program, w=W):
    np.testing.assert_allclose(program(X).numpy(), X @ w, 0, 1e-5)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes(cpu, kind):
    content = bytearray(product().SerializeToString())
    source = content if kind is bytearray else kind(content)
    program = devmem.onnx.load(source, cpu)
    content[:] = bytes(len(content))
    check(program)
    with pytest.raises(InvalidModel, match="The model is truncated"):
        devmem.onnx.load(kind(product().SerializeToString()[:900]), cpu)


def test_external_data_in_a_cache_of_links(cpu, tmp_path):
    """As huggingface_hub lays it out."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    onnx.save(product(), snapshot / "model.onnx", save_as_external_data=True, location="model.data")
    for name, blob in ("model.onnx", "1a2b"), ("model.data", "3c4d"):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    check(devmem.onnx.load(snapshot / "model.onnx", cpu))


@pytest.mark.parametrize("external", [False, True])
def test_bf16_weights(cpu, tmp_path, external):
    w = W.astype(ml_dtypes.bfloat16)
    model = product(w, "v = Cast<to=1>(w) y = MatMul(x, v)")
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external)
    check(devmem.onnx.load(tmp_path / "m.onnx", cpu), w.astype(np.float32))


@pytest.mark.parametrize("constant", [False, True])
def test_a_cast_to_bf16_rounds(device, constant):
    bits = np.random.default_rng(0).integers(0, 2**32, 2000, np.uint32)
    edges = [0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0xFFFFFFFF, 0x80000000]
    x = np.concatenate([np.uint32(edges), bits]).view(np.float32)
    x = x[~((abs(x) < 2.0**-126) & (x != 0))]  # Some GPUs flush these.
    model = parse("(float[N] x) => (float[N] y) { h = Cast<to=16>(x) y = Cast<to=1>(h) }")
    program = devmem.onnx.load(model, device, constants={"x": x} if constant else None)
    y = program() if constant else program(x)
    np.testing.assert_array_equal(y.numpy(), reference(model, x)[0])


@pytest.mark.parametrize("flat", [False, True])
def test_sparse_weights(cpu, flat):
    w = np.where(W > 1, W, 0)
    indices = np.flatnonzero(w) if flat else np.argwhere(w)
    parts = numpy_helper.from_array(w[w != 0], "w"), numpy_helper.from_array(indices)
    model = product()
    del model.graph.initializer[:]
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, w.shape))
    check(devmem.onnx.load(model, cpu), w)
    model.graph.sparse_initializer[0].dims[0] = 3
    with pytest.raises(InvalidModel, match="'w' has indices that do not fit"):
        devmem.onnx.load(model, cpu)


PINNED = parse(
    """(float[6] x, int64[2] shape, bool[1] flip) => (float[] y) {
        r = Reshape(x, shape)
        y = If(flip) <then_branch = t () => (float[] a) { a = Neg(r) },
                      else_branch = e () => (float[] b) { b = Identity(r) }> }"""
)


def test_constants_pin_inputs(cpu):
    shape = np.array([3, 2])
    program = devmem.onnx.load(PINNED, cpu, constants={"shape": shape, "flip": True})
    shape[:] = 0
    assert list(program.inputs) == ["x"]
    np.testing.assert_array_equal(program(normal(6)).numpy(), -normal(3, 2))


@pytest.mark.parametrize(
    ("constants", "kind", "cause"),
    [
        ({"size": 1}, InvalidArgument, "no input or weight size. It takes x, shape, flip"),
        ({"shape": [1, 2, 3]}, ShapeError, r"shape must have the shape \(2\)"),
        ({"shape": [1.5, 4]}, DtypeError, "not int64"),
        ({"flip": np.ones(1)}, DtypeError, "flip must be bool"),
    ],
)
def test_wrong_constants(cpu, constants, kind, cause):
    with pytest.raises(kind, match=cause):
        devmem.onnx.load(PINNED, cpu, constants=constants)


def test_a_refusal_names_every_cause(cpu):
    model = parse(
        """(string[1] text, double[1] d, float[1] x) => (bfloat16[1] y, float[1] z) {
            a = local.Mine(text, d, c) b = Cast<to=17>(x) e = Relu<gain=1>(b)
            y = local.Other(a, e) z = Neg(x) }""",
        c=np.complex64([1]),
        unused=np.complex128([1]),
    )
    with pytest.raises(Unsupported) as refusal:
        devmem.onnx.load(model, cpu)
    causes = "Mine", "Other", "gain of Relu", "complex64", "float8e4m3fn", "string of input text"
    for cause in (*causes, "double of input d", "bfloat16 of output y"):
        assert cause in str(refusal.value)
    assert "complex128" not in str(refusal.value)
