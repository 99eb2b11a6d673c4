"""onnx's node tests: each passes or is refused, and those that docs/onnx.md claims pass."""

import onnx
import onnx_node_suite as suite
import pytest

PARTS = 16
SAMPLE = [
    "test_add_bcast",
    "test_argmax_keepdims_example",
    "test_conv_with_strides_padding",
    "test_dynamicquantizelinear",
    "test_gather_1",
    "test_gemm_all_attributes",
    "test_layer_normalization_2d_axis1",
    "test_reshape_negative_dim",
]


@pytest.mark.long
@pytest.mark.parametrize("part", range(PARTS))
def test_all(device, part):
    operators = sorted(set(map(suite.operator_of, suite.cases())))[part::PARTS]
    names = [name for name in suite.cases() if suite.operator_of(name) in operators]
    found, claimed = suite.passes(names, device), suite.claims(names)
    assert not claimed[0] - found[0], "fewer tests pass than docs/onnx.md says"
    if suite.documented_version() == onnx.__version__:  # another version may add tests that pass
        assert found == claimed, "the table in docs/onnx.md is out of date"


def test_the_documented_totals_are_those_of_the_table_and_nine_in_ten_pass():
    if suite.documented_version() != onnx.__version__:
        pytest.skip("another version of onnx has another number of tests")
    passed, only_backend = suite.claims(suite.cases())
    assert suite.headline(passed, only_backend) in suite.PAGE.read_text()
    assert passed.total() >= 0.9 * sum(map(suite.counts, suite.cases()))


@pytest.mark.parametrize("name", SAMPLE)
def test_sample(device, name):
    suite.run(name, device)
