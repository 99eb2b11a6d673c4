"""Each operator of the benchmark gives ONNX Runtime's result."""

import numpy as np
import pytest

from benchmarks.operators import cases, onnx_runtime


@pytest.mark.parametrize("case", list(cases(large=False)), ids=lambda case: case.name)
def test_matches_onnx_runtime(cpu, case):
    expected = onnx_runtime(case, 1)()
    result = case.function(*map(cpu.tensor, case.inputs)).numpy()
    scale = 1 + np.abs(expected, dtype=np.float64).max()
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * scale, strict=True)
