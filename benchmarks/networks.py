"""Image classifiers at batch 1 in float32, from a host array to a host array."""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import devmem
from benchmarks import runtimes
from benchmarks.harness import Bench, Prepare, Run, close_to
from devmem.demo import networks, photos

_CASES = {
    "ResNet-18": "resnet18",
    "ResNet-50": "resnet50",
    "MobileNetV3-small": "mobilenetv3_small",
}
_TOLERANCE = 1e-3
_MIB = 1 << 20


def run(bench: Bench) -> None:
    seeded = bench.seeded_weights
    if seeded:
        title = "Networks (seeded random weights and input)"
        image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    else:
        title = "Networks"
        image = photos.preprocess(photos.sample("chelsea"))
    tables = [(device, bench.table(title, device)) for device in bench.devices]
    for case in filter(bench.wants, _CASES):
        model = networks.model_path(_CASES[case], seeded=seeded)
        check = close_to(runtimes.onnx_runtime(model, image, bench.threads)(), _TOLERANCE)
        for device, table in tables:
            memory: dict[str, str] = {}
            table.compare(
                case,
                ours=partial(_devmem, model, image, device, memory),
                peers=_peers(model, image, device, bench.threads),
                check=check,
                notes=memory,
            )


def _devmem(
    model: Path, image: NDArray[np.float32], device: devmem.Device, memory: dict[str, str]
) -> Run:
    program = devmem.onnx.load(model, device=device)
    program(image).numpy()  # The file leaves height and width open; this call settles the plan.
    memory["pool"] = f"{program.memory.pool_bytes / _MIB:.2f} MiB"
    memory["total"] = f"{program.memory.total_bytes / _MIB:.1f} MiB"
    return lambda: program(image).numpy()


def _peers(
    model: Path, image: NDArray[np.float32], device: devmem.Device, threads: int
) -> dict[str, Prepare]:
    peers: dict[str, dict[str, Prepare]] = {
        "cpu": {"ONNX Runtime": partial(runtimes.onnx_runtime, model, image, threads)},
        "opencl": {"tinygrad": partial(runtimes.tinygrad_opencl, model, image, device.name)},
        "vulkan": {"ncnn": partial(runtimes.ncnn_vulkan, model, image, device.name, threads)},
        "gles": {"devmem on Vulkan": lambda: _devmem(model, image, _vulkan_twin(device), {})},
        "cuda": {
            "PyTorch eager": lambda: runtimes.torch_eager(model, image, device.id),
            "PyTorch graph": lambda: runtimes.torch_cuda_graph(model, image, device.id),
        },
    }
    return peers.get(device.backend, {})


def _vulkan_twin(device: devmem.Device) -> devmem.Device:
    twins = [other for other in devmem.devices() if other.backend == "vulkan"]
    return twins[runtimes.same_device(device.name, [twin.name for twin in twins])]
