"""Which random nodes give the same numbers."""

import numpy as np
import onnx

import devmem

MODEL = """
<ir_version: 10, opset_import: ["": 20, "local": 1]>
g (float[64] x) => (float[64] a, float[64] b, float[64] c, float[64] d) {
    a, b = local.Twice(x)
    c, d = local.Twice(x)
}
<domain: "local", opset_import: ["local": 1]>
Twice (x) => (first, second) { first = local.Noise(x) second = local.Noise(x) }
<domain: "local", opset_import: ["": 20]>
Noise (x) => (y) { y = RandomNormalLike(x) }
"""


def test_each_call_of_a_function_has_its_own_noise_which_every_run_repeats(cpu):
    program = devmem.onnx.load(onnx.parser.parse_model(MODEL), cpu)
    first, again = (np.array([y.numpy() for y in program(np.zeros(64, "f4"))]) for _ in range(2))
    assert len(np.unique(first)) == first.size
    np.testing.assert_array_equal(first, again)
