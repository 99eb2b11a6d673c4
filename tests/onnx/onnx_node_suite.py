"""Runs the node tests of the onnx package. As a script, it rewrites the table in docs/onnx.md."""

import functools
import re
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import devmem
from devmem.errors import DtypeError, Unsupported
from devmem.onnx import backend
from devmem.runtime.trees import map_tensors
from devmem_shaders.types import ELEMENT_TYPES

PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"
REFUSALS = Unsupported, DtypeError
_TABLE = re.compile(r"(?<=<!-- node tests -->\n).*(?=<!-- end -->)", re.DOTALL)
_ONLY_BACKEND = "Only through the backend API"


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow and divide by zero on purpose
        return {case.name: case for case in load_model_tests(kind="node")}


@functools.cache
def operator_of(name):
    """The operator that a test is about, also where the test spells out its function."""
    plain = cases().get(re.sub(r"_expanded.*", "", name), cases()[name])
    return plain.model.graph.node[-1].op_type


@functools.cache
def counts(name):
    """Whether a test has only numeric tensors in devmem's dtypes, and is not about training."""
    case = cases()[name]
    if "training" in name or any("training" in node.domain for node in case.model.graph.node):
        return False
    inputs, outputs = case.data_sets[0]
    return all(getattr(_array(x), "dtype", None) in ELEMENT_TYPES for x in (*inputs, *outputs))


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _pairs(results, expected):
    """The elements of sequences are compared one by one."""
    for result, wanted in zip(results, expected, strict=True):
        assert isinstance(result, list) == isinstance(wanted, list)
        yield from (
            _pairs(result, wanted) if isinstance(wanted, list) else [(result, _array(wanted))]
        )


def _are_draws(result, _):
    assert set(result.flat) <= {0, 1}


def _is_exact_inverse(result, inputs):
    exact = np.fft.ifft(inputs[0].astype(float).view(complex), axis=1).view(float)
    np.testing.assert_allclose(result, exact, 1e-5, 1e-5)


def _other_check(name):
    """For a test that expects the draws or the rounding errors of NumPy. It is never a pass."""
    if operator_of(name) == "Bernoulli":
        return _are_draws
    return _is_exact_inverse if name.startswith("test_dft_inverse") else None


def through_load(model, device):
    program = devmem.onnx.load(model, device)

    def call(inputs):
        results = map_tensors(lambda x: x.numpy(), program(*map(np.asarray, inputs)))
        return results if len(program.outputs) > 1 else [results]

    return call


def through_backend(model, device):
    return backend.prepare(model, device).run


def run(name, device, way=through_backend):
    """Raises one of REFUSALS, or an AssertionError for a wrong answer."""
    case = cases()[name]
    call = way(case.model, device)
    for inputs, outputs in case.data_sets:
        inputs = [[*map(_array, x)] if isinstance(x, list) else _array(x) for x in inputs]
        for result, expected in _pairs([*call(inputs)], outputs):
            expected = np.asarray(expected)
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            if other := _other_check(name):
                other(result, inputs)
            elif expected.dtype.kind == "f":
                np.testing.assert_allclose(result, expected, case.rtol, case.atol)
            else:
                np.testing.assert_array_equal(result, expected)


def _first_way(name, device):
    for way in (through_load, through_backend):
        try:
            run(name, device, way)
        except REFUSALS:
            continue
        except Exception as error:
            error.add_note(f"in {name}, {way.__name__}")
            raise
        return way
    return None


def passes(names, device):
    """By operator, the tests that count and pass, and those among them that `load` refuses.

    The tests that do not count run too, since none may be wrong.
    """
    ways = {name: _first_way(name, device) for name in names}
    passed = [name for name in names if ways[name] and counts(name) and not _other_check(name)]
    refused = [name for name in passed if ways[name] is not through_load]
    return Counter(map(operator_of, passed)), Counter(map(operator_of, refused))


def _totals(names):
    return Counter(map(operator_of, filter(counts, names)))


def headline(passed, only_backend):
    good, total = passed.total(), _totals(cases()).total()
    return (
        f"With onnx {onnx.__version__}, {total:,} of the {len(cases()):,} node tests have only "
        "numeric tensors in these dtypes, and are not about training.\n"
        f"**{good:,} ({good / total:.1%})** pass on the CPU backend, "
        f"**{good - only_backend.total():,}** of them through `load`.\n"
    )


def table(passed, only_backend):
    rows = defaultdict(list)
    for name, count in sorted(_totals(cases()).items()):
        kind = "All" if passed[name] == count else "Some" if passed[name] else "None"
        rows[kind].append(f"{name} {passed[name]}/{count}" if kind == "Some" else name)
    rows[_ONLY_BACKEND] = [f"{name} {count}" for name, count in sorted(only_backend.items())]
    lines = [
        headline(passed, only_backend),
        "| Tests that pass | Operators |",
        "|---|---|",
        *(
            f"| {kind} | {', '.join(rows[kind])} |"
            for kind in ("All", "Some", "None", _ONLY_BACKEND)
        ),
    ]
    return "\n".join(lines) + "\n"


def documented_version():
    return re.search(r"onnx (\S+),", _TABLE.search(PAGE.read_text())[0])[1]


def claims(names):
    """What the table promises of `passes`. `names` holds all the tests of their operators.

    Another version of onnx may lack some that passed.
    """
    text = _TABLE.search(PAGE.read_text())[0]
    rows, total = dict(re.findall(r"^\| (.*?) \| (.*) \|$", text, re.MULTILINE)), _totals(names)
    passed = Counter({operator: total[operator] for operator in rows["All"].split(", ")})
    for operator, good, count in re.findall(r"(\w+) (\d+)/(\d+)", rows["Some"]):
        passed[operator] = int(good) - max(int(count) - total[operator], 0)
    listed = re.findall(r"(\w+) (\d+)", rows[_ONLY_BACKEND])
    return +passed, Counter({operator: int(n) for operator, n in listed if operator in total})


if __name__ == "__main__":
    text = table(*passes(cases(), devmem.device("cpu")))
    PAGE.write_text(_TABLE.sub(lambda _: text, PAGE.read_text()))
