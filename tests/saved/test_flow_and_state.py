"""Control flow, sizes that depend on data and state, in saved files and in the cache."""

import format_samples
import numpy as np
import onnx
import onnx.parser
import pytest

import devmem
from devmem import errors, ops
from devmem.cli import main
from devmem.onnx import cache
from devmem.onnx.cached import CachedModel

W = np.random.default_rng(0).standard_normal((8, 8), np.float32)
HEADER = '<ir_version: 8, opset_import: ["": 17]> '
BRANCHES = """f (float[N] x, bool c) => (float[M] y) {
    y = If(c) <
        then_branch = a () => (float[M] t) { zero = Constant <value_float = 0.0> ()
            positive = Greater(x, zero)  t = Compress(x, positive) },
        else_branch = b () => (float[M] e) { e = Neg(x) }
    > }"""
DECODER = """f (float[1, N, 8] x, float[1, P, 8] past) => (float[1, 8] y, float[1, Q, 8] present) {
    new = MatMul(x, w)  present = Concat <axis = 1> (past, new)
    axes = Constant <value_ints = [1]> ()  y = ReduceSum <keepdims = 0> (present, axes) }"""
STATE = {"past": "present"}


@pytest.fixture
def path(tmp_path, monkeypatch):
    (folder := tmp_path / "programs").mkdir()
    monkeypatch.setattr(cache, "private_folder", lambda _: folder)
    monkeypatch.chdir(tmp_path)
    for name, text in (("branches", BRANCHES), ("decoder", DECODER)):
        model = onnx.parser.parse_model(HEADER + text)
        model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
        onnx.save(model, f"{name}.onnx")
    return tmp_path / "program.devmem"


def without_compiler(name):
    program = devmem.onnx.load(name, "cpu")
    assert isinstance(program, CachedModel)
    program._compiler._make = None
    return program


def check_branch(program, x, taken):
    x = np.float32(x)
    assert program(x, np.array(taken)).numpy().tolist() == (x[x > 0] if taken else -x).tolist()


def check_steps(step, lengths):
    total = np.zeros((1, 8), np.float32)
    for length in lengths:
        x = np.random.default_rng(length).standard_normal((1, length, 8), np.float32)
        total += (x @ W).sum(1)
        np.testing.assert_allclose(step(x).numpy(), total, atol=1e-4)


def test_all_branches_and_sizes_are_saved_before_any_run(device, path):
    def function(x):
        kept = x[x > 0]
        (doubled,) = ops.while_loop(lambda y: ops.max(y) < 100, lambda y: y * 2, abs(x) + 1)
        return kept, ops.cond(ops.sum(x) > 0, lambda: doubled, lambda: -doubled)

    devmem.compile(function, devmem.Spec((range(1, 9),)), device=device).save(path)
    program = devmem.load(path)
    for x, doubled in (([1, -2, 3], [64, 96, 128]), ([-4], [-160]), ([99] * 8, [100] * 8)):
        kept, found = program(x := np.float32(x))
        assert kept.numpy().tolist() == x[x > 0].tolist() and found.numpy().tolist() == doubled
    with pytest.raises(errors.ShapeError, match=r"input x is 9, .* 1 to 8"):
        program(np.ones(9, np.float32))


def test_control_flow_follows_a_state_that_grows(cpu, path):
    format_samples.check(program := format_samples.compiled(cpu))
    program.save(path)
    format_samples.check(devmem.load(path))


def test_a_built_decoder_appends_to_its_state(path):
    shapes = "--shape x=1x1..4x8 --shape past=1x0..16x8"
    assert (
        main(f"build decoder.onnx -o {path} --device cpu {shapes} --state past=present".split())
        == 0
    )
    program = devmem.load(path)
    first, second = program.stateful(STATE), program.stateful(STATE)
    assert first.program is second.program is not program
    check_steps(first, [3, 1, 1, 4])
    check_steps(second, [1, 2])
    assert first.state["past"].shape == (1, 9, 8)
    first.reset()
    with pytest.raises(errors.ShapeError, match="input past is 20"):
        check_steps(first, [4] * 6)


def test_a_state_that_was_not_compiled_uses_the_plain_executables(path):
    shapes = {"x": (1, range(1, 5), 8), "past": (1, range(17), 8)}
    devmem.onnx.load("decoder.onnx", "cpu", shapes=shapes).save(path)
    check_steps(devmem.load(path).stateful(STATE), [3, 1, 1])


def test_a_state_that_has_run_is_saved_and_cached(path):
    step = devmem.onnx.load("decoder.onnx", "cpu").stateful(STATE)
    check_steps(step, [3, 1, 1])
    check_steps(without_compiler("decoder.onnx").stateful(STATE), [3, 1, 1, 1, 1])
    step.save(path)
    check_steps(devmem.load(path).stateful(STATE), [3, 1, 1, 1, 1])


def test_branches_join_the_cache_as_they_are_taken(path):
    check_branch(devmem.onnx.load("branches.onnx", "cpu"), [1, -2, 3], True)
    check_branch(without_compiler("branches.onnx"), [-1, 2, 5], True)
    check_branch(devmem.onnx.load("branches.onnx", "cpu"), [1, -2, 3], False)
    program = without_compiler("branches.onnx")
    for taken in (True, False, True):
        check_branch(program, [4, -2, 3], taken)
    assert program.memory.total_bytes


def test_a_model_from_the_cache_saves_the_branches_that_have_not_run(path):
    shapes = {"x": (3,)}
    check_branch(devmem.onnx.load("branches.onnx", "cpu", shapes=shapes), [1, -2, 3], True)
    devmem.onnx.load("branches.onnx", "cpu", shapes=shapes).save(path)
    check_branch(devmem.load(path), [1, -2, 3], False)


def test_control_flow_is_refused_for_c(path, capsys):
    assert main(["build", "branches.onnx", "-o", "f", "--c"]) == 1
    assert "no control flow" in capsys.readouterr().err
