"""`devmem build`, and `run` and `inspect` on what it writes."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from probes import run_script
from saved_support import check, expected, ids_of, model

import devmem
from devmem.cli import main

PROGRAM = """
#include <stdio.h>
#include "tiny-net.h"
static char weights[TINY_NET_WEIGHTS_BYTES] __attribute__((aligned(64)));
static char arena[TINY_NET_ARENA_BYTES + 1] __attribute__((aligned(64)));
static int64_t ids[TINY_NET_IN_IDS_ELEMENTS] = {3, 1, 4, 1, 49};
static float y[TINY_NET_OUT_Y_ELEMENTS];
static void run(char *start, size_t size) {
    puts(tiny_net_error(tiny_net_run(weights, sizeof weights, start, size, ids, y)));
}
int main(void) {
    run(arena, sizeof arena);
    if (!fread(weights, sizeof weights, 1, fopen("tiny-net.weights", "rb"))) return 1;
    run(arena + 1, sizeof arena - 1);
    run(arena, sizeof arena - 2);
    ids[0] = 50;
    run(arena, sizeof arena);
    ids[0] = 3;
    run(arena, sizeof arena);
    return !fwrite(y, sizeof y, 1, fopen("y", "wb"));
}
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(), "m.onnx")
    return lambda line: (main(line.split()), "".join(capsys.readouterr()))


def test_a_built_model_is_run_and_inspected(command, tmp_path):
    assert command("build m.onnx -o m.devmem --device cpu --shape ids=2..20:2")[0] == 0
    program = devmem.load("m.devmem")
    check(program, 20)
    assert program.outputs == ["y"] and program.declared["ids"].shape == ("N",)
    np.save("ids.npy", ids_of(6))
    assert command("run m.devmem ids.npy -o out.npz")[0] == 0
    np.testing.assert_allclose(np.load("out.npz")["y"], expected(ids_of(6)), atol=1e-3)
    status, printed = command("inspect m.devmem --html map.html")
    assert status == 0 and "input ids: int64[2..20:2]" in printed and "Runs on cpu:0" in printed
    assert (tmp_path / "map.html").exists()


def test_they_take_a_total_limit(command):
    np.save("ids.npy", ids_of(6))
    line = "build m.onnx -o m.devmem --device cpu --shape ids=2..20 --total-limit"
    assert "smallest limit" in command(f"{line} 100")[1] and command(f"{line} 50000")[0] == 0
    for name in ("m.devmem", "m.onnx"):
        line = f"run {name} ids.npy --device cpu -o out.npz --total-limit"
        assert "smallest limit" in command(f"{line} 100")[1] and command(f"{line} 50000")[0] == 0
        np.testing.assert_allclose(np.load("out.npz")["y"], expected(ids_of(6)), atol=1e-3)


def test_they_need_only_numpy(command):
    command("build m.onnx -o m.devmem --device cpu --shape ids=6")
    np.save("ids.npy", ids_of(6))
    absent = "charset_normalizer cloudpickle llvmlite onnx platformdirs rich sortedcontainers tqdm"
    script = f"""
        sys.modules.update(dict.fromkeys({absent.split()}))
        from devmem.cli import main
        assert main("run m.devmem ids.npy".split()) == 0
        assert main("inspect m.devmem --html map.html".split()) == 0
        assert "devmem.ops" not in sys.modules
    """
    assert "y: float32[6, 24]" in run_script(script)


def test_a_file_for_another_processor_is_described_but_not_run(command, cpu):
    name = "haswell" if cpu.adapter.handle.architecture == "aarch64" else "cortex-a76"
    status, printed = command(f"build m.onnx -o m --cpu {name}")
    assert status == 0 and "since no --shape was given" in printed
    status, printed = command("inspect m")
    assert status == 1 and f"Built for cpu  {name}" in printed and "Does not run here" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build m.onnx -o m.devmem --cpu pentium", "Choose from x86-64"),
        ("build m.onnx -o m.onnx", "the model itself"),
        ("build m.onnx -o nowhere/m.devmem --device cpu", "nowhere/m.devmem"),
        ("build m.onnx -o m --c --shape ids=1..4", "fixed shapes"),
        ("build m.onnx -o 3d --c", "start with a letter"),
        ("run m.devmem", "Cannot read m.devmem"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(command, tmp_path, line, message):
    status, printed = command(line)
    assert status == 1 and message in printed
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs cc, and ELF")
@pytest.mark.parametrize("language", ["-std=c99", "-xc++"])
def test_a_c_program_runs_it_in_its_own_arena(command, tmp_path, language):
    if language == "-xc++" and not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    assert command("build m.onnx -o tiny-net --c --shape ids=5")[0] == 0
    assert not subprocess.check_output(["nm", "--undefined-only", "tiny-net.o"])
    (tmp_path / "main.c").write_text(PROGRAM)
    strict = "-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,--fatal-warnings"
    subprocess.run(["cc", *strict, language, "main.c", "-xnone", "tiny-net.o"], check=True)
    lines = subprocess.check_output("./a.out", text=True).splitlines()
    for line, part in zip(
        lines, ["not the weights", "of 64", "smaller", "index", "No "], strict=True
    ):
        assert part in line
    found = np.fromfile("y", np.float32).reshape(5, -1)
    np.testing.assert_allclose(found, expected([3, 1, 4, 1, 49]), atol=1e-3)
