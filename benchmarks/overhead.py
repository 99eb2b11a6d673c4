"""What a call costs when there is next to nothing to compute, and when another process is busy."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import devmem
from benchmarks import networks, runtimes
from benchmarks.harness import Bench, Prepare, Run, close_to, repeated
from benchmarks.operators import Array, Case, onnx_runtime
from devmem import ops
from devmem.demo.networks import model_path

_ELEMENTS = 64
_QUEUED_CALLS = 100
_BUSY_RUNS = 50
"""So many that a sample spans many time slices, and cannot fall between the other process's."""
_EAGER: dict[str, Callable[[Any, Any], Any]] = {
    "x + y": lambda x, y: x + y,
    "x * 2.0": lambda x, y: x * 2.0,
}


def run(bench: Bench) -> None:
    x, y = np.random.default_rng(0).standard_normal((2, _ELEMENTS), np.float32)
    for device in bench.devices:
        if device.backend == "cpu":
            _tiny_program(bench, device, x)
            _beside_a_busy_process(bench, device)
        elif device.backend == "opencl":
            _eager_operators(bench, device, x, y)


def _tiny_program(bench: Bench, device: devmem.Device, x: Array) -> None:
    table = bench.table(f"A warm program: Relu of {_ELEMENTS} elements", device)
    program, tensor = devmem.compile(ops.relu, x, device=device), device.tensor(x)
    peer = partial(onnx_runtime, Case("relu", ops.relu, "Relu", [x]), bench.threads)
    calls = {  # On the CPU, a call returns when its work is done.
        "tensor in, tensor out": lambda: program(tensor),
        "array in, array out": lambda: program(x).numpy(),
    }
    for case, call in calls.items():
        table.compare(
            case,
            ours=partial(lambda ready: ready, call),
            peers={"ONNX Runtime": peer},
            check=close_to(np.maximum(x, 0), 0),
        )


def _eager_operators(bench: Bench, device: devmem.Device, x: Array, y: Array) -> None:
    table = bench.table(f"Eager operators on {_ELEMENTS} elements", device)
    for name, function in _EAGER.items():
        check = close_to(function(x, y), 0)
        for label, calls in (("awaited", 1), (f"{_QUEUED_CALLS} queued", _QUEUED_CALLS)):
            call = partial(function, device.tensor(x), device.tensor(y))
            table.compare(
                f"{name}, {label}",
                ours=partial(repeated, call, calls, device.synchronize),
                peers={"pyopencl": partial(_pyopencl, device.name, function, [x, y], calls)},
                check=check,
            )


def _pyopencl(name: str, function: Callable[..., Any], arrays: list[Array], calls: int) -> Run:
    import pyopencl
    from pyopencl import array, tools

    devices = [each for platform in pyopencl.get_platforms() for each in platform.get_devices()]
    device = devices[runtimes.same_device(name, [each.name for each in devices])]
    queue = pyopencl.CommandQueue(pyopencl.Context([device]))
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
    operands = [array.to_device(queue, each, allocator=pool) for each in arrays]
    return repeated(partial(function, *operands), calls, queue.finish)


def _beside_a_busy_process(bench: Bench, device: devmem.Device) -> None:
    case = f"MobileNetV3-small, {_BUSY_RUNS} runs"
    if not bench.wants(case):
        return
    model = model_path("mobilenetv3_small", seeded=True)
    inputs = [np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)]
    peers = networks.peers(model, inputs, device, bench.threads)
    check = close_to(runtimes.onnx_runtime(model, inputs, bench.threads)(), 1e-3)

    def many(prepare: Prepare) -> Prepare:
        return lambda: repeated(prepare(), _BUSY_RUNS)

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            bench.table("Beside a process that keeps one core busy", device).compare(
                case,
                ours=many(partial(networks.with_devmem, model, inputs, device, {})),
                peers={name: many(prepare) for name, prepare in peers.items()},
                check=check,
            )
        finally:
            busy.kill()
