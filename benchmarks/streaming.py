"""A saved model under a `total_limit`, against the same with all its weights at hand.

The growth of the process is measured as in `process`. It needs Linux.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import devmem
from benchmarks.harness import Bench, Run, close_to, first_result
from benchmarks.zoo import CASES, NotExported

_MIB = 1 << 20
_LIMITS = {"vit": 32 * _MIB}


def run(bench: Bench) -> None:
    if bench.seeded_weights or sys.platform != "linux":
        return
    for device in (device for device in bench.devices if device.backend == "cpu"):
        table = bench.table("Time under a total_limit, against no limit", device)
        for name in filter(bench.wants, _LIMITS):
            limit, feed = _LIMITS[name], CASES[name].inputs()
            shapes = {key: array.shape for key, array in feed.items()}
            # The folder for temporary files may be in memory, where nothing is ever cold.
            with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
                path = Path(folder, "model.devmem")
                try:
                    devmem.onnx.load(CASES[name].path, device, shapes=shapes).save(path)
                except NotExported as error:
                    print(error, file=sys.stderr)
                    continue
                prepare = partial(_prepare, path, device, feed)
                notes = {
                    "from a cold disk": f"{1e3 * _cold_seconds(path, prepare(limit)):.0f} ms",
                    "process growth": f"{_growth(path, feed, limit) / _MIB:.1f} MiB",
                }
                table.compare(
                    f"{name} in {limit // _MIB} MiB",
                    ours=partial(prepare, limit),
                    peers={"no limit": partial(prepare, None)},
                    check=close_to(prepare(None)(), 0),
                    notes=notes,
                )


def _prepare(path: Path, device: devmem.Device, feed: Any, limit: int | None) -> Run:
    program = devmem.load(path, device, total_limit=limit)
    return lambda: program(**feed).numpy()


def _cold_seconds(path: Path, infer: Run) -> float:
    infer()
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    infer()
    return time.perf_counter() - start


def _growth(path: Path, feed: Any, limit: int) -> int:
    inputs, outputs = path.with_name("inputs"), path.with_name("outputs")
    inputs.write_bytes(pickle.dumps(feed))

    def peak(runtime: str) -> int:
        script = sys.executable, "-P", first_result.__file__
        subprocess.run([*script, runtime, path, inputs, outputs, "0", str(limit)], check=True)
        return int(pickle.loads(outputs.read_bytes())[1])

    return peak("saved") - peak("nothing")
