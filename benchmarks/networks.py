"""Whole networks in float32, from host arrays to a host array."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import devmem
from benchmarks import runtimes
from benchmarks.harness import Bench, Prepare, Run, close_to
from benchmarks.runtimes.with_ncnn import Rough
from benchmarks.zoo import files, samples
from devmem.demo import networks, photos

Inputs = list[NDArray[Any]]

_MINILM = "minilm"
_DETECTOR = "ppocr_detection"
_VOCABULARY = 30522
_TOLERANCE, _ROUGH_TOLERANCE = 1e-3, 2e-2
_MIB = 1 << 20


class Case(NamedTuple):
    name: str
    network: str
    shape: tuple[int, ...] = (1, 3, 224, 224)


TUNED = [
    Case("ResNet-18", "resnet18"),
    Case("ResNet-50", "resnet50"),
    Case("MobileNetV3-small", "mobilenetv3_small"),
    Case("VGG-19", "vgg19"),
    Case("MiniLM, 128 tokens", _MINILM, (1, 128)),
]
_DETECTION = Case("PP-OCR detection", _DETECTOR, (1, 3, 320, 320))
_HELD_OUT = [
    Case("ResNet-18 at 200x312", "resnet18", (1, 3, 200, 312)),
    Case("ResNet-18, batch 4", "resnet18", (4, 3, 224, 224)),
    Case("ResNet-50 at 160x160", "resnet50", (1, 3, 160, 160)),
    Case("MobileNetV3-small at 300x300", "mobilenetv3_small", (1, 3, 300, 300)),
    Case("MobileNetV3-small, batch 4", "mobilenetv3_small", (4, 3, 224, 224)),
    Case("MiniLM, 4 x 45 tokens", _MINILM, (4, 45)),
]
"""Never tune on these: they show how well the schedules carry over."""


def run(bench: Bench) -> None:
    weights = " (seeded random weights)" if bench.seeded_weights else ""
    groups = {"Networks": [*TUNED, _DETECTION], "Networks, held-out shapes": _HELD_OUT}
    for title, cases in groups.items():
        tables = [(device, bench.table(title + weights, device)) for device in bench.devices]
        for case, model, inputs in materials(bench, cases):
            check = partial(_check, runtimes.onnx_runtime(model, inputs, bench.threads)())
            for device, table in tables:
                memory: dict[str, str] = {}
                table.compare(
                    case.name,
                    ours=partial(with_devmem, model, inputs, device, memory),
                    peers=peers(model, inputs, device, bench.threads),
                    check=check,
                    notes=memory,
                )


def _check(expected: NDArray[Any], result: NDArray[Any]) -> None:
    close_to(expected, _ROUGH_TOLERANCE if isinstance(result, Rough) else _TOLERANCE)(result)


def materials(bench: Bench, cases: Sequence[Case]) -> Iterator[tuple[Case, Path, Inputs]]:
    random = np.random.default_rng(0)
    for case in cases:
        if not bench.wants(case.name):
            continue
        if case.network not in (_MINILM, _DETECTOR):
            seeded = bench.seeded_weights or case.network not in networks.REPOSITORIES
            image = random.standard_normal(case.shape, np.float32)
            if not seeded and case in TUNED:
                image = photos.preprocess(photos.sample("chelsea"))
            yield case, networks.model_path(case.network, seeded=seeded), [image]
        elif bench.seeded_weights:  # The others exist only as downloads.
            continue
        elif case.network == _DETECTOR:
            yield case, files.path(_DETECTOR), [samples.page(*case.shape[2:], 0)]
        else:
            tokens = random.integers(0, _VOCABULARY, case.shape)
            inputs = [tokens, np.ones_like(tokens), np.zeros_like(tokens)]
            yield case, files.path(_MINILM), inputs


def with_devmem(model: Path, inputs: Inputs, device: devmem.Device, memory: dict[str, str]) -> Run:
    # Without shapes, the cache may give an executable for every size, from another case.
    names = devmem.onnx.load(model, device=device).inputs
    shapes = {name: x.shape for name, x in zip(names, inputs, strict=True)}
    program = devmem.onnx.load(model, device=device, shapes=shapes)
    memory["pool"] = f"{program.memory.pool_bytes / _MIB:.2f} MiB"
    memory["total"] = f"{program.memory.total_bytes / _MIB:.1f} MiB"
    return lambda: program(*inputs).numpy()


def peers(model: Path, inputs: Inputs, device: devmem.Device, threads: int) -> dict[str, Prepare]:
    by_backend: dict[str, dict[str, Prepare]] = {
        "cpu": {
            "ONNX Runtime": partial(runtimes.onnx_runtime, model, inputs, threads),
            "OpenVINO": partial(runtimes.openvino_cpu, model, inputs, threads),
        },
        "opencl": {"tinygrad": partial(runtimes.tinygrad_opencl, model, inputs, device.name)},
        "vulkan": {"ncnn": partial(runtimes.ncnn_vulkan, model, inputs, device.name, threads)},
        "gles": {"devmem on Vulkan": lambda: with_devmem(model, inputs, _vulkan_twin(device), {})},
    }
    if len(inputs) == 1:  # PyTorch is set up for classifiers.
        by_backend["cuda"] = {
            "PyTorch eager": partial(runtimes.torch_eager, model, inputs[0], device.id),
            "PyTorch graph": partial(runtimes.torch_cuda_graph, model, inputs[0], device.id),
        }
    return by_backend.get(device.backend, {})


def _vulkan_twin(device: devmem.Device) -> devmem.Device:
    twins = [other for other in devmem.devices() if other.backend == "vulkan"]
    return twins[runtimes.same_device(device.name, [twin.name for twin in twins])]
