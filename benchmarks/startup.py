"""The time to a first result on the CPU, each in a new process, beside ONNX Runtime."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import devmem
from benchmarks import runtimes
from benchmarks.harness import Bench, close_to
from devmem.demo import networks

_REPEATS = 4
_SCRIPT = """
import sys, time, numpy
model, image = sys.argv[1], numpy.load(sys.argv[2])
{setup}
start = time.perf_counter()
{timed}
print(time.perf_counter() - start)
numpy.savez(sys.argv[3], logits=locals().get("logits", ()))
"""
_OURS = "logits = devmem.onnx.load(model, 'cpu')(image).numpy()"
_THEIRS = "logits = onnxruntime.InferenceSession(model).run(None, {'image': image})[0]"


def run(bench: Bench) -> None:
    for device in bench.devices:
        if device.backend == "cpu":
            with tempfile.TemporaryDirectory() as folder:
                _measure(bench, device, Path(folder))


def _measure(bench: Bench, device: devmem.Device, folder: Path) -> None:
    model = networks.model_path("resnet18", seeded=bench.seeded_weights)
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    check = close_to(runtimes.onnx_runtime(model, [image], bench.threads)(), 1e-3)
    saved, results = folder / "image.npy", folder / "results.npz"
    np.save(saved, image)

    def script(timed: str, setup: str = "") -> list[str | Path]:
        return ["-c", _SCRIPT.format(setup=setup, timed=timed), model, saved, results]

    first = script(_OURS, "import devmem.onnx"), script(_THEIRS, "import onnxruntime")
    command = ["-m", "devmem", "run", model, saved, "--device", "cpu", "-o", results]
    cases = {
        "import, beyond NumPy": (script("import devmem"), script("import onnxruntime")),
        "ResNet-18, load to first result, cold cache": first,
        "ResNet-18, load to first result, warm cache": first,
        "`devmem run` of ResNet-18, whole process": (command, first[1]),
    }
    # Both sides get the compiled bytecode that an ordinary installation has.
    bytecode = {"PYTHONPYCACHEPREFIX": str(folder / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    table = bench.table("Start-up", device)
    for case in filter(bench.wants, cases):
        samples: tuple[list[float], list[float]] = [], []
        for _ in range(_REPEATS):  # The first also fills the caches that are meant to be warm.
            cache = {"DEVMEM_CACHE": tempfile.mkdtemp(dir=folder)} if "cold" in case else {}
            for arguments, times in zip(cases[case], samples, strict=True):
                output, elapsed = _python(arguments, bytecode | cache)
                times.append(elapsed if "whole process" in case else float(output))
                if "ResNet" in case:
                    with np.load(results) as arrays:
                        check(arrays["logits"])
        table.add(case, ours=min(samples[0]), peers={"ONNX Runtime": min(samples[1])})


def _python(arguments: list[str | Path], settings: dict[str, str]) -> tuple[str, float]:
    """Give a new interpreter's output, and how long it ran."""
    environment = os.environ | settings
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], env=environment, text=True)
    return output, time.perf_counter() - start
