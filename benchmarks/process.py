"""What a whole process pays for a model: its peak memory, and the time to a first result.

Each figure comes from a new process, with imports included and files in the page cache. Memory is
the peak resident size over that of a process with NumPy and the inputs alone. It needs Linux.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import devmem
from benchmarks.harness import Bench, NotMeasured, WrongResult, first_result
from benchmarks.harness.table import OURS, Row, Table
from benchmarks.runtimes.with_ncnn import converted
from benchmarks.zoo import CASES, NotExported

_REPEATS = 3
_MIB = 1 << 20
_SAMPLE_SECONDS = 0.02
_REFERENCE = "ONNX Runtime"
_SAME_FILES = "vit_dynamo", "whisper_token", "smollm2_token", "smollm2_q4_token"
"""Other cases measure these models."""
_FOR_NCNN = "mobilenetv2", "ppocr_detection", "ppocr_recognition", "unet", "upscaler"
"""Those with one picture in and one tensor out."""
_WAYS = "Saved program", "Second onnx.load", "First onnx.load"


class _Figures(NamedTuple):
    seconds: float
    peak: int
    results: list[Any]
    total_bytes: int | None
    peak_with_workers: int = 0


def run(bench: Bench) -> None:
    if bench.seeded_weights or sys.platform != "linux":
        return
    for device in (device for device in bench.devices if device.backend == "cpu"):
        titles = [f"{way}, growth of the process" for way in _WAYS]
        titles.append("First onnx.load, growth of the process and its build workers together")
        memory = [bench.table(title, device, unit="MiB") for title in titles]
        times = [bench.table(f"{way}, to a first result", device) for way in _WAYS]
        with tempfile.TemporaryDirectory() as bytecode:
            for name in (name for name in CASES if bench.wants(name) and name not in _SAME_FILES):
                with tempfile.TemporaryDirectory() as folder:
                    try:
                        trial = _Trial(name, Path(folder), bytecode, bench.threads)
                    except NotExported as error:
                        print(error, file=sys.stderr)
                    else:
                        _measure(trial, memory, times)


def _measure(trial: "_Trial", memory: list[Table], times: list[Table]) -> None:
    peers = {_REFERENCE: trial.reference}
    absent: dict[str, str] = {}
    for peer, measure in {"OpenVINO": trial.openvino, "ncnn": trial.ncnn}.items():
        try:
            if figures := measure():
                peers[peer] = figures
        except (NotMeasured, WrongResult) as error:
            absent[peer] = f"{trial.name}: {error}"
    try:
        first, second = trial.first_load(), trial.best("onnx_load", trial.model)
        ours = [trial.saved(), second, first]
    except (NotMeasured, WrongResult, devmem.Error) as error:
        times[0].rows.append(Row(trial.name, problems={OURS: f"{trial.name}: {error}"}))
        return
    together = first._replace(peak=max(first.peak, first.peak_with_workers))
    for figures, table in zip([*ours, together], memory, strict=True):
        grown = {name: trial.growth(x.peak) for name, x in {OURS: figures, **peers}.items()}
        notes = {"total_bytes": f"{(figures.total_bytes or 0) / _MIB:.1f} MiB"}
        table.rows.append(Row(trial.name, grown, problems=absent, notes=notes))
    for figures, table in zip(ours, times, strict=True):
        taken = {name: x.seconds for name, x in {OURS: figures, **peers}.items()}
        table.rows.append(Row(trial.name, taken, problems=absent))


class _Trial:
    """One model, in a folder with a cache of its own."""

    def __init__(self, name: str, folder: Path, bytecode: str, threads: int) -> None:
        self.name, self._case, self._folder, self._threads = name, CASES[name], folder, threads
        self.model, self._feed = self._case.path, self._case.inputs()
        # Every contender gets the compiled bytecode that an ordinary installation has.
        self._settings = {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        self._settings["DEVMEM_CACHE"] = str(folder / "cache")
        self._warm = os.listdir(bytecode)
        (folder / "inputs").write_bytes(pickle.dumps(self._feed, protocol=5))
        self._baseline = min(self._once("nothing", self.model).peak for _ in range(2))
        self._expected: list[Any] | None = None
        self.reference = self.best("onnx_runtime", self.model)
        self._expected = self.reference.results

    def growth(self, peak: int) -> float:
        return round((peak - self._baseline) / _MIB, 1)

    def first_load(self) -> _Figures:
        """No kernel is cached."""
        if not self._warm:
            self._once("onnx_load", self.model)
            shutil.rmtree(self._folder / "cache")
        return self._checked(self._once("onnx_load", self.model, workers=True))

    def saved(self) -> _Figures:
        path = self._folder / "model.devmem"
        shapes = [f"--shape={k}={'x'.join(map(str, x.shape))}" for k, x in self._feed.items()]
        command = "-m", "devmem", "build", self.model, "-o", path, "--device=cpu", *shapes
        self._call([sys.executable, *command])
        return self.best("saved", path)

    def openvino(self) -> _Figures:
        return self.best("openvino", self.model, repeats=2 - bool(self._warm))

    def ncnn(self) -> _Figures | None:
        """Its makers' converter, pnnx, writes its files beforehand."""
        if self.name not in _FOR_NCNN:
            return None
        return self.best("ncnn", converted(self.model, self._feed, self._folder))

    def best(self, runtime: str, model: Path, repeats: int = _REPEATS) -> _Figures:
        runs = [self._checked(self._once(runtime, model)) for _ in range(repeats)]
        return min(runs, key=lambda x: x.seconds)._replace(peak=min(x.peak for x in runs))

    def _checked(self, figures: _Figures) -> _Figures:
        if self._expected is not None:
            self._case.agree(figures.results, self._expected)
        return figures

    def _once(self, runtime: str, model: Path, *, workers: bool = False) -> _Figures:
        files = self._folder / "inputs", self._folder / "outputs"
        script = sys.executable, "-P", first_result.__file__
        together = self._call([*script, runtime, model, *files, str(self._threads)], workers)
        return _Figures(*pickle.loads(files[1].read_bytes()), together)

    def _call(self, command: list[Any], workers: bool = False) -> int:
        """With `workers`, return the most that the process and its children were seen to take."""
        most, environment = 0, os.environ | self._settings
        with tempfile.TemporaryFile("w+") as log:
            with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
                while workers and process.poll() is None:
                    most = max(most, _resident(process.pid))
                    time.sleep(_SAMPLE_SECONDS)
            if process.returncode:
                log.seek(0)
                raise NotMeasured(log.read().strip().rpartition("\n")[2][:200] or "it crashed")
        return most


def _resident(pid: int) -> int:
    """With its children's. Pages that they share count for each."""
    with suppress(psutil.Error):  # one has just ended
        process = psutil.Process(pid)
        return sum(each.memory_info().rss for each in [process, *process.children()])
    return 0
