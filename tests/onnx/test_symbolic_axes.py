"""The generator's graphs with symbolic axes, at other sizes, against ONNX Runtime."""

import copy
import itertools
import logging
import os

import numpy as np
import onnx
import onnx_cases as cases
import pytest
from onnx_compare import compare
from onnx_oracle import evaluate
from onnx_support import normal, parse, reference

import devmem
from devmem.errors import Unsupported

ROUNDS = int(os.environ.get("DEVMEM_ONNX_ROUNDS", "1"))


def with_extent(x, old, new):
    for axis in np.flatnonzero(np.equal(x.shape, old)):
        x = x.take(np.arange(new)[::-1], axis, mode="wrap")
    return x


def with_inputs(graph, inputs):
    """None if the reference refuses them."""
    other = copy.copy(graph)
    other.values = graph.values | inputs
    try:
        for step in graph.steps:
            other.values |= evaluate(step, other.values)
    except Exception:
        return None
    return other


def agrees(program, graph, inputs):
    """Return whether the shapes fit. The reference may crash on those that do not."""
    try:
        program.trace(*(devmem.Spec(x.shape, x.dtype) for x in inputs.values()))
    except devmem.Error as error:
        with pytest.raises(type(error)):
            program(**inputs)
        return False
    if other := with_inputs(graph, inputs):
        results = program(**inputs)
        compare(other, [x.numpy() for x in (results if isinstance(results, tuple) else [results])])
    return other is not None


def check(graph, device):
    """Equal extents change together, until three such changes have fitted."""
    names = [name for name in graph.used_sources() if graph.sources[name].is_data]
    model, shapes = graph.model(names), {name: graph.values[name].shape for name in names}
    for value in model.graph.input:
        for axis, dimension in enumerate(value.type.tensor_type.shape.dim):
            dimension.dim_param = f"{value.name}_{axis}"
    try:
        program = devmem.onnx.load(model, device, shapes=shapes)
    except Unsupported:  # `test_generated` checks that the manual lists it
        return
    extents, fitted = sorted({n for shape in shapes.values() for n in shape} - {0}), 0
    for step, old in itertools.product((1, 4, -1), extents):
        inputs = {name: with_extent(graph.values[name], old, old + step) for name in names}
        try:
            fitted += fitted < 3 and agrees(program, graph, inputs)
        except Exception as error:
            error.add_note(f"{onnx.printer.to_text(model)[:3000]}\n{old} became {old + step}")
            raise


@pytest.mark.long
@pytest.mark.longest
@pytest.mark.parametrize("operator", cases.OPERATORS)
def test_single_nodes(device, operator):
    for number in range(ROUNDS):
        check(cases.single(operator, number), device)


@pytest.mark.long
@pytest.mark.parametrize("number", range(20 * ROUNDS))
def test_chains(device, number):
    check(cases.chain(number), device)


@pytest.mark.long
@pytest.mark.parametrize("number", range(10 * ROUNDS))
def test_patterns(device, number):
    check(cases.pattern(number), device)


def test_centre_crops_of_other_pictures_compile_nothing(cpu, caplog):
    text = "(float[h, w] x) => (float[] y) { y = CenterCropPad(x, shape) }"
    model = parse(text, 18, shape=[6, 7])
    program = devmem.onnx.load(model, cpu, shapes={"x": (range(2, 12), range(2, 12))})
    assert len(program.variants) <= 4
    caplog.set_level(logging.INFO, "devmem")
    for x in itertools.starmap(normal, itertools.product((2, 5, 6, 9, 10), (3, 7, 8, 11))):
        np.testing.assert_array_equal(program(x).numpy(), *reference(model, x))
    assert not caplog.messages
