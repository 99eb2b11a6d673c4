"""`Program.profile`, tuning and the progress of builds."""

import io
import json
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest

import devmem
import devmem_shaders as kl
from devmem import ops
from devmem.compiler.measuring import tuning
from devmem.launch import library
from devmem.launch.operator import operator
from devmem.launch.primitives import choose, empty, launch


@devmem.kernel
def increment(x):
    x[kl.index()] += 1.0


def test_a_product_counts_its_arithmetic_and_its_bytes(device):
    a, b = np.full((2, 256, 256), 0.1, np.float32)  # which 16 bits cannot hold
    profile = devmem.compile(lambda x: ops.matmul(x, b), a, device=device).profile(repeats=1)
    assert sum(entry.operations for entry in profile.launches) == pytest.approx(2 * 256**3, rel=0.1)
    assert sum(entry.bytes for entry in profile.launches) >= 3 * a.nbytes
    assert profile.seconds > 0
    assert [name.split()[0] for name in profile.operators] == ["matrix_product"]


@pytest.mark.parametrize(("width", "size"), [(2, 3), (3, 5), (30, 3)])
def test_taps_over_padding_are_not_counted(cpu, width, size):
    x, w = np.zeros((1, 40, width, 64), np.float32), np.ones((64, 64, size, size), np.float32)
    convolve = partial(ops.conv2d, w=w, pads=size // 2, method="direct", layout="nhwc")
    profile = devmem.compile(convolve, x, device=cpu).profile(repeats=1)
    down, across = (np.convolve(np.ones(n), np.ones(size))[size // 2 :][:n] for n in (40, width))
    operations = sum(entry.operations for entry in profile.launches)
    assert operations == pytest.approx(2 * 64 * 64 * down.sum() * across.sum(), rel=0.05)


def test_a_gather_does_not_count_its_whole_table(cpu):
    table, rows = np.ones((10_000, 64), np.float32), np.arange(3, dtype=np.int32)
    profile = devmem.compile(lambda x: ops.gather(table, x), rows, device=cpu).profile(rows)
    assert 2 * 3 * 64 * 4 <= sum(entry.bytes for entry in profile.launches) < table.nbytes / 100


def test_bands_add_up_to_the_whole(cpu):
    image = np.zeros((256, 256), np.uint8)
    program = devmem.compile(
        lambda x: ops.gaussian5x5(ops.gaussian5x5(x)), image, device=cpu, memory_limit=30_000
    )
    profile = program.profile(image)
    assert list(profile.operators) == ["gaussian5x5 0", "gaussian5x5 1", "halos"]
    assert profile.kernels[0].launches > 1
    assert 2 * image.nbytes <= profile.kernels[0].bytes < 2.5 * image.nbytes
    assert sum(profile.operators.values()) == pytest.approx(sum(x.seconds for x in profile.kernels))


def test_inputs_are_left_alone_and_no_memory_is_kept(cpu):
    def function(x):
        increment(x, grid=4)
        return x

    x = cpu.tensor([1.0, 2.0, 3.0, 4.0])
    program = devmem.compile(function, x)
    program(x)
    before = cpu.stats().in_use
    program.profile(x)
    assert cpu.stats().in_use == before
    assert program(x).numpy().tolist() == [3, 4, 5, 6]
    with pytest.raises(devmem.Error, match="must be float32"):
        program.profile(np.zeros(4, np.int32))


def test_names_stay_text_in_the_table_and_the_trace(cpu, tmp_path):
    name = '[bold]"a\\b":smile:[/]'

    def negate(x):
        return -x

    negate.__name__ = name
    negate = operator(negate)
    profile = devmem.compile(lambda x: negate(negate(x)), devmem.Spec(8), device=cpu).profile()
    assert f"{name} 1" in str(profile)
    assert min(profile.peaks) > 0
    profile.save_trace(tmp_path / "trace.json")
    first, second = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (first["name"], first["ph"], second["ts"]) == (f"{name} 0", "X", first["dur"])


def test_a_program_without_launches_has_an_empty_profile(cpu):
    profile = devmem.compile(ops.relu, devmem.Spec(0), device=cpu).profile()
    assert profile.trace()["traceEvents"] == []
    assert "0.000 ms" in str(profile)


@kl.Kernel
def count_to(out, x, steps: kl.Int):
    total = kl.variable(x[0])
    for _ in kl.loop(steps):
        total += 1.0
    out[0] = total


def counting(*alternatives):
    """An operator whose result tells which alternative ran. Fewer steps are faster."""

    @operator
    def count(x):
        out = empty([1], "float32")
        launch(count_to, [1], out, x, choose("steps", 1_000_000, alternatives))
        return out

    return count


def test_tuning_keeps_the_fastest_and_stores_it(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("DEVMEM_CACHE", str(tmp_path))
    zero = np.zeros(1, np.float32)

    def steps(function, **options):
        return devmem.compile(function, zero, device=cpu, **options)(zero).numpy().item()

    count = counting(4_000_000, 10, 200_000)
    assert steps(lambda x: count(count(x)), tune=True) == 20
    assert steps(counting(4_000_000, 20), tune=True) == 20
    with monkeypatch.context() as patch:
        patch.delattr(tuning, "_search")
        assert steps(lambda x: count(count(x)), tune=True) == 20
        assert steps(lambda x: count(count(x))) == 2_000_000
    stored = [x for x in tmp_path.rglob("*") if x.is_file() and b'"10"' in x.read_bytes()]
    assert stored
    for entry in stored:
        entry.write_bytes(entry.read_bytes().replace(b'"10"', b'"200000"'))
    assert steps(lambda x: count(count(x)), tune=True) == 20


@pytest.fixture(params=["serial", "gpu"])
def shaped(request, cpu):
    """The CPU as it is, or with a GPU's schedules."""
    changes = {"lockstep": 32, "vector_bytes": 16} if request.param == "gpu" else {}
    with cpu.reopen(**changes) as device:
        yield device


def test_every_alternative_of_a_convolution_is_right(shaped, monkeypatch):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(1, 32, 7, 9), (70, 32, 3, 3)])
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    expected, offers = np.einsum("nchwij,mcij->nmhw", windows, w), []

    def run(picks):
        def pick(graph):
            ((name, offered),) = graph.schedule().offers.items()
            offers[:], graph.picks = offered, {name: picks}

        monkeypatch.setattr("devmem.compiler.lowering.tune", pick)
        return devmem.compile(lambda x: ops.conv2d(x, w), x, device=shaped, tune=True)(x).numpy()

    run({})
    assert min(Counter(subject for subject, _ in offers).values()) >= 2
    for offer in list(offers):
        np.testing.assert_allclose(run(dict([offer])), expected, atol=1e-3)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(cpu, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(library, "SECONDS_BEFORE_PROGRESS", 0)
    monkeypatch.setattr(library, "_LARGEST_BATCH", 1)
    with cpu.reopen() as device:
        program = devmem.compile(lambda x: (-x, abs(x)), devmem.Spec(1), device=device)
        assert [result.numpy().item() for result in program([-2.0])] == [2, 2]
    assert ("Building kernels" in screen.getvalue()) == terminal
