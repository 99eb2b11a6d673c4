"""Shapes of which one part depends on data, as PyTorch's exporter joins them."""

import logging

import numpy as np
import pytest
from onnx_support import normal, parse, reference

import devmem

CONSTANTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "back": [-1],
    "lowest": [-99],
    "pairs": [-1, 2],
    "zeros": [0] * 6,
    "ones": [1] * 4,
    "kept": [-1, -1],
    "free": [-1] * 4,
}
GRAPHS = {
    "Resize": """s = Shape(x) front = Slice(s, zero, two) all = Concat<axis=0>(front, n)
        z = Resize(x, , , all)""",
    "Pad": """all = Concat<axis=0>(n, zeros) rows = Reshape(all, pairs)
        turned = Slice(rows, back, lowest, zero, back) columns = Transpose(turned)
        flat = Reshape(columns, back) pads = Cast<to=7>(flat) z = Pad(x, pads)""",
    "Expand": """all = Concat<axis=0>(kept, n) keeps = Equal(all, free) s = Where(keeps, ones, all)
        mean = GlobalAveragePool(x) z = Expand(mean, s)""",
    "ConstantOfShape": """s = Shape(x) front = Slice(s, zero, two) all = Concat<axis=0>(front, n)
        z = ConstantOfShape<value=float[1] {2}>(all)""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_channels_stay_known_where_the_height_depends_on_data(cpu, name, caplog):
    text = f"(float[2, 3, 4, 5] x, int64[2] n) => (float[] y) {{ {GRAPHS[name]} y = Conv(z, w) }}"
    model, x = parse(text, w=normal(2, 3, 1, 1), **CONSTANTS), normal(2, 3, 4, 5)
    program = devmem.onnx.load(model, cpu)
    caplog.set_level(logging.INFO, "devmem")
    for n in np.int64([[8, 9], [10, 11], [13, 12]]):
        np.testing.assert_allclose(program(x, n).numpy(), *reference(model, x, n), atol=1e-5)
    assert not caplog.messages


def test_such_a_shape_is_also_data(device):
    text = """(float[b, 3] x, int64[2] n) => (int64[] all, int64[] first, int64[] y, bool[] same) {
        s = Shape(x) all = Concat<axis=0>(s, n) first = Slice(all, zero, two)
        same = Equal(all, ones) chosen = Where(same, free, all) y = Mul(chosen, all)
    }"""
    model = parse(text, **CONSTANTS)
    program = devmem.onnx.load(model, device)
    for rows, n in ((1, [1, 2**40]), (4, [-3, 1]), (5, [0, 0])):
        inputs = normal(rows, 3), np.int64(n)
        for ours, theirs in zip(program(*inputs), reference(model, *inputs), strict=True):
            np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


def test_one_trace_enlarges_and_shrinks(cpu, caplog):
    model = parse(
        f"(float[2, 3, 4, 5] x, int64[2] n) => (float[] z) {{ {GRAPHS['Resize']} }}", **CONSTANTS
    )
    program, x = devmem.onnx.load(model, cpu), normal(2, 3, 4, 5)
    caplog.set_level(logging.INFO, "devmem")
    for n in np.int64([[8, 10], [3, 3]]):
        np.testing.assert_array_equal(program(x, n).numpy(), *reference(model, x, n))
    assert not caplog.messages
