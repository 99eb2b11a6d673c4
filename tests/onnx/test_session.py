"""`InferenceSession` takes and gives what ONNX Runtime's class does."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_support import normal, parse

import devmem
from devmem.errors import DtypeError, InvalidArgument, InvalidState, ShapeError, Unsupported
from devmem.onnx import InferenceSession

CPU = ["CPUExecutionProvider"]
FEED = {"x": normal(2, 3), "k": np.array([4], np.int32)}


@pytest.fixture(scope="module")
def model():
    model = parse(
        """(float[N, 3] x, int32[?] k, float[3] w) => (float[N, 3] y, int32[?] m) {
            y = Mul(x, w) m = Neg(k) }""",
        w=normal(3, seed=1),
    )
    model.producer_name, model.doc_string, model.graph.doc_string = "maker", "about", "graph"
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    return model.SerializeToString()


@pytest.fixture(scope="module")
def sessions(model):
    return [kind(model, providers=CPU) for kind in (InferenceSession, onnxruntime.InferenceSession)]


def assert_same(ours, theirs):
    assert type(ours) is list
    for a, b in zip(ours, theirs, strict=True):
        assert type(a) is np.ndarray and a.flags.writeable
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize("names", [None, [], ["m"], ["m", "y"], ("y", "y")])
@pytest.mark.parametrize(
    "feed",
    [FEED, {"k": [1, 2], "x": [[1, 2.5, 3]]}, FEED | {"x": normal(3, 4)[::-1].T}],
    ids=["arrays", "lists", "strided"],
)
def test_results(sessions, names, feed):
    assert_same(*(session.run(names, feed) for session in sessions))


def test_descriptions(sessions):
    def described(session):
        lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        meta = session.get_modelmeta()
        fields = {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")}
        return [[(x.name, x.type, x.shape) for x in each] for each in lists], fields

    sessions[0].get_inputs()[0].shape.clear()
    assert described(sessions[0]) == described(sessions[1])
    assert sessions[0].get_providers() == sessions[1].get_providers()


def test_results_outlive_later_runs_in_other_threads(sessions):
    feeds = [FEED | {"x": normal(2, 3, seed=seed)} for seed in range(40)]
    with ThreadPoolExecutor(4) as threads:
        results = [*threads.map(lambda feed: sessions[0].run(None, feed), feeds)]
    for result, feed in zip(results, feeds, strict=True):
        assert_same(result, sessions[1].run(None, feed))


@pytest.mark.parametrize(
    ("names", "feed", "kind", "cause"),
    [
        (None, {"x": FEED["x"], "z": 1}, ValueError, "k is missing, z is unknown"),
        (["q"], FEED, InvalidArgument, "no output q. It has y, m"),
        (None, FEED | {"x": np.ones((2, 3))}, DtypeError, "x must be float32, not float64"),
        (None, FEED | {"x": normal(2, 4)}, ShapeError, "Input x"),
        (None, FEED | {"k": [1.5]}, DtypeError, "not int32"),
        (None, FEED | {"k": [2**40]}, DtypeError, "Input k"),
        (None, FEED | {"x": [[1, 2, 3], [4]]}, DtypeError, "regular shape"),
        (None, FEED | {"w": normal(3)}, Unsupported, r"weight \(w\).*constants="),
    ],
)
def test_wrong_runs(sessions, names, feed, kind, cause):
    with pytest.raises(kind, match=cause):
        sessions[0].run(names, feed)
    assert_same(*(session.run(None, FEED) for session in sessions))


def test_every_backend_is_a_provider(device, model, sessions):
    provider = f"{device.backend.upper()}ExecutionProvider"
    assert provider in devmem.onnx.get_available_providers()
    with pytest.warns(UserWarning, match="MadeUpExecutionProvider is not available"):
        providers = ["MadeUpExecutionProvider", (provider, {"device_id": 0}), *CPU]
        session = InferenceSession(model, providers=providers)
    assert (session.device, session.get_providers()) == (device, [provider])
    assert_same(session.run(None, FEED), sessions[1].run(None, FEED))
    session.set_providers(CPU)
    assert session.program.device.backend == "cpu"


@pytest.mark.parametrize("module", [onnxruntime, devmem.onnx], ids=["theirs", "ours"])
def test_options(model, module, tmp_path):
    options = module.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = module.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session, run_options = InferenceSession(model, options, CPU), module.RunOptions()
    session.run(None, FEED, run_options)
    assert len(json.loads(Path(session.end_profiling()).read_text())["traceEvents"]) == 2
    run_options.terminate = True
    with pytest.raises(InvalidState, match="terminate"):
        session.run(None, FEED, run_options)
    options.optimized_model_filepath = "optimized.onnx"
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(Unsupported, match=r"optimized_model_filepath, session\.set_denormal"):
        InferenceSession(model, options, CPU)


def test_an_initializer_replaces_a_weight(model):
    options = devmem.onnx.SessionOptions()
    options.add_initializer("w", onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([1, 2, 4])))
    (y,) = InferenceSession(model, options, CPU).run(["y"], FEED)
    np.testing.assert_array_equal(y, FEED["x"] * [1, 2, 4])


def test_an_input_of_any_rank():
    model = parse("(float[] x) => (float[] y) { y = Neg(x) }").SerializeToString()
    session = InferenceSession(model, device="cpu")
    assert [x.name for x in session.get_inputs()] == ["x"]
    for x in normal(3), normal(2, 2), normal(4):
        assert_same(session.run(None, {"x": x}), [-x])
