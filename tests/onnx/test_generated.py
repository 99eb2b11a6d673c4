"""Random graphs against ONNX Runtime. DEVMEM_ONNX_ROUNDS=50 runs fifty times as many."""

import os

import numpy as np
import onnx_cases as cases
import onnx_flow_recipes as flow
import onnx_node_suite as suite
import pytest
from onnx_compare import check
from onnx_generator import DTYPES
from onnx_oracle import schema_of

from devmem.onnx.compiling import runnable
from devmem.onnx.host import FOLDED, MOST_FOLDED
from devmem.onnx.interpreter import Interpreter
from devmem.onnx.rule import RULES

ROUNDS = int(os.environ.get("DEVMEM_ONNX_ROUNDS", "1"))
_NEVER_GIVEN = {
    "TfIdfVectorizer": {"pool_strings"},
    "ai.onnx.preview.FlexAttention": {"prob_mod", "score_mod"},  # the node tests have such graphs
}


@pytest.mark.long
@pytest.mark.parametrize("operator", cases.OPERATORS)
def test_single_nodes(device, operator):
    for number in range(2 * ROUNDS):
        check(cases.single(operator, number), device)


@pytest.mark.long
@pytest.mark.parametrize("number", range(60 * ROUNDS))
def test_chains(device, number):
    check(cases.chain(number), device)


@pytest.mark.long
@pytest.mark.parametrize("number", range(20 * ROUNDS))
def test_patterns(device, number):
    check(cases.pattern(number), device)


@pytest.mark.parametrize("operator", sorted(FOLDED))
def test_small_constants_are_folded_in_every_version(operator):
    """Or the runs on constants would not test the host. There is no device to turn to here."""
    for number in range(2 * len(cases.opsets_of(operator))):
        graph = cases.single(operator, number)
        small = max(x.size for x in graph.values.values()) <= MOST_FOLDED
        if small and (operator != "Tile" or graph.opset >= 6):
            results = Interpreter(runnable(graph.model([])), {}).run({})
            assert all(isinstance(result, np.ndarray) for result in results)


def test_every_supported_operator_is_generated():
    supported = {name for name in RULES if not name.startswith("devmem.")}
    supported |= suite.claims(suite.cases())[0].keys()
    generated = {*cases.OPERATORS, *flow.OPERATORS}  # the table leaves out ONNX's own domains
    generated |= {name.rpartition(".")[2] for name in generated if name.startswith("ai.onnx.")}
    assert supported - generated == {"Constant"}  # which `Graph.model` makes of sources


@pytest.mark.parametrize("operator", [x for x in cases.OPERATORS if "microsoft" not in x])
def test_every_version_attribute_and_dtype_is_generated(operator):
    schemas = [schema_of(operator, opsets[0]) for opsets in cases.opsets_of(operator)]
    missing = {schema.since_version for schema in schemas}
    for schema in schemas:
        missing |= schema.attributes.keys() - _NEVER_GIVEN.get(operator, set())
        missing |= {DTYPES[name] for x in schema.inputs[:1] for name in x.types & DTYPES.keys()}
    for number in range(300):
        graph = cases.single(operator, number)
        (step,) = graph.steps
        missing -= {schema_of(operator, step.opset).since_version, *step.attributes}
        missing -= {graph.values[name].dtype for name in step.inputs[:1]}
        if not missing:
            break
    assert not missing
