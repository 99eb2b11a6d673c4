"""Elementwise operators fuse into a convolution over one axis, as into one over two."""

import numpy as np
import pytest
from onnx_support import normal, parse, reference

import devmem

TAILS = {
    "an activation": ("y = Relu(c)", 1),
    "a value used twice": ("s = Sigmoid(c) y = Mul(c, s)", 1),
    "a residual and vectors": ("r = Add(c, x) s = Mul(r, channels) y = Sub(s, one)", 1),
    "two convolutions": ("d = Conv<pads=[2, 0]>(x, w) s = Add(c, d) y = Tanh(s)", 2),
    "another formula": ("e = Exp(x) y = Add(c, e)", 2),
}


@pytest.mark.parametrize("name", TAILS)
def test_tails(cpu, name):
    tail, kernels = TAILS[name]
    body = f"c = Conv<pads=[1, 1]>(x, w) {tail} z = MaxPool<kernel_shape=[1]>(y)"
    weights = {"w": normal(4, 4, 3), "channels": normal(4, 1), "one": normal(1)}
    model = parse(f"(float[N, 4, L] x) => (float[] z) {{ {body} }}", **weights)
    program = devmem.onnx.load(model, cpu)
    for x in normal(1, 4, 9), normal(2, 4, 1), normal(3, 4, 40):
        np.testing.assert_allclose(program(x).numpy(), *reference(model, x), 1e-5, 1e-5)
    names = {launch.operator for launch in program.schedule().launches}
    assert len([x for x in names if " node " in x and "MaxPool" not in x]) == kernels
