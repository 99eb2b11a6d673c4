"""onnx's node tests: each passes or is refused, and those that docs/onnx.md claims pass."""

from collections import Counter

import numpy as np
import onnx
import onnx_node_suite as suite
import pytest
from onnx_support import reference

from devmem.onnx import backend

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
    passed = Counter(map(suite.operator_of, suite.passing(names, device)))
    total, (version, claimed) = Counter(map(suite.operator_of, names)), suite.documented()
    if version == onnx.__version__:  # other versions have other tests
        assert passed == {
            name: claimed[name] or total[name] for name in operators if name in claimed
        }
    else:
        assert passed.keys() >= claimed.keys() & total.keys()


@pytest.mark.parametrize("name", SAMPLE)
def test_sample(device, name):
    suite.run(name, device)


def test_set_aside_log_softmax_equals_onnx_runtime(cpu):
    for name in filter(suite.SET_ASIDE.match, suite.cases()):
        if "logsoftmax" in name:
            case = suite.cases()[name]
            ((inputs, _),) = case.data_sets
            (result,) = backend.run_model(case.model, inputs, cpu)
            # ONNX Runtime refuses the newest opset, in which these operators did not change.
            version = min(case.model.opset_import[0].version, 21)
            imports = [onnx.helper.make_opsetid("", version)]
            model = onnx.helper.make_model(case.model.graph, ir_version=10, opset_imports=imports)
            np.testing.assert_allclose(result, reference(model, *inputs)[0], 1e-6)


def test_set_aside_attention_is_no_further_from_the_truth_than_expected(cpu):
    for name in filter(suite.SET_ASIDE.match, suite.cases()):
        if "attention" in name:
            case = suite.cases()[name]
            ((inputs, (expected,)),) = case.data_sets
            query, key, value = (each.astype(float) for each in inputs)
            weights = np.tril(np.exp(query @ key.mT / np.sqrt(key.shape[-1])))
            truth = weights / weights.sum(-1, keepdims=True) @ value
            (result,) = backend.run_model(case.model, inputs, cpu)
            assert np.abs(result - truth).mean() <= np.abs(expected - truth).mean()
            assert np.abs(result - truth).max() <= 1e-3
