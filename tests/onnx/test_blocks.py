"""Integers below 8 bits, which only initialisers hold, beside ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_support import normal, parse, reference

import devmem
from devmem.errors import Unsupported

DEPTH, COLUMNS = 160, 96


def narrow(code, *shape):
    low = -8 if code == TensorProto.INT4 else 0
    values = np.random.default_rng(len(shape)).integers(low, low + 16, shape, np.int8)
    return values.astype(helper.tensor_dtype_to_np_dtype(code))


@pytest.mark.parametrize("code", [TensorProto.INT4, TensorProto.UINT4])
@pytest.mark.parametrize(
    ("options", "shape", "zeros"),
    [
        ("axis = 0, block_size = 32", (5, COLUMNS), True),
        ("axis = 0, block_size = 64", (3, COLUMNS), False),
        ("axis = 1", (COLUMNS,), True),
    ],
)
def test_products_keep_their_weights_packed(cpu, tmp_path, code, options, shape, zeros):
    weights = {"w": narrow(code, DEPTH, COLUMNS), "s": normal(*shape)}
    weights |= {"z": narrow(code, *shape)} if zeros else {}
    node = f"real = DequantizeLinear <{options}> ({', '.join(weights)})"
    # ONNX Runtime's own product would round its input to 8 bits.
    (real,) = reference(parse(f"() => (float[K, N] real) {{ {node} }}", 21, **weights))
    text = f"(float[3, {DEPTH}] x) => (float[3, N] y) {{ {node} y = MatMul(x, real) }}"
    path, x = tmp_path / "model.onnx", normal(3, DEPTH)
    onnx.save(parse(text, 21, **weights), path, save_as_external_data=zeros, size_threshold=0)
    program = devmem.onnx.load(path, cpu)
    assert (abs(program(x).numpy() - x @ real) <= 1e-5 * abs(x) @ abs(real)).all()
    assert program.memory.constant_bytes < 0.75 * DEPTH * COLUMNS


@pytest.mark.parametrize(
    ("options", "shape"),
    [("axis = 1", ()), ("axis = 1", (7,)), ("axis = -2, block_size = 3", (3, 3, 5))],
)
def test_any_tensor_can_be_dequantized(cpu, options, shape):
    weights = {"w": narrow(TensorProto.INT4, 3, 7, 5), "s": normal(*shape)}
    weights["z"] = narrow(TensorProto.INT4, *shape)
    node = f"real = DequantizeLinear <{options}> (w, s, z)"
    model = parse(f"(float x) => (float[3, 7, 5] y) {{ {node} y = Add(real, x) }}", 21, **weights)
    x = np.ones((), np.float32)
    np.testing.assert_allclose(
        devmem.onnx.load(model, cpu)(x).numpy(), *reference(model, x), 1e-6, 1e-6
    )


@pytest.mark.parametrize(("gathered", "quantized"), [(0, 1), (1, 1), (1, 0)])
def test_lookups_along_any_axis(cpu, gathered, quantized):
    shape = [64, 64]
    shape[quantized] = 4
    weights = {"w": narrow(TensorProto.INT4, 64, 64), "s": normal(*shape)}
    options = f"gather_axis = {gathered}, quantize_axis = {quantized}, block_size = 16"
    node = f"y = com.microsoft.GatherBlockQuantized <{options}> (w, i, s)"
    model = parse(f"(int64[3] i) => (float[A, B] y) {{ {node} }}", 21, **weights)
    program, indices = devmem.onnx.load(model, cpu), np.array([63, -64, 17])
    np.testing.assert_allclose(program(indices).numpy(), *reference(model, indices), 1e-6)
    assert gathered or program.memory.constant_bytes < 64 * 64


def test_other_uses_are_refused(cpu):
    text = "() => (float[99, 99] y) { turned = Transpose(w) y = DequantizeLinear(turned, s) }"
    model = parse(text, 21, s=np.float32(1), w=narrow(TensorProto.INT4, 99, 99))
    with pytest.raises(Unsupported, match="only dequantises constants of the element type int4"):
        devmem.onnx.load(model, cpu)
