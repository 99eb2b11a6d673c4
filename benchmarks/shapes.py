"""Products and convolutions of awkward shapes, beside ONNX Runtime and OpenVINO.

Each is a model of one node, so images come and go as NCHW, and every runtime pays for its own
layout. Weights are constants.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import runtimes
from benchmarks.harness import Bench, Run
from benchmarks.operators import Array, Case, compare, onnx_model
from devmem import ops

Pair = tuple[int, int]


def run(bench: Bench) -> None:
    for device in bench.devices:
        table = bench.table("Shapes of products", device)
        for kind, make in KINDS.items():
            for case in make():
                if bench.wants(name := f"{kind}: {case.name}"):
                    peer = partial(openvino, case, bench.threads)
                    compare(table, name, case, device, bench.threads, OpenVINO=peer)


def openvino(case: Case, threads: int) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(onnx_model(case))
        return runtimes.openvino_cpu(path, list(case.inputs), threads)


def _normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _product(rows: int, depth: int, columns: int) -> Case:
    w, name = _normal(depth, columns), f"{rows}x{depth} by weights of {columns}"
    return Case(name, partial(ops.matmul, b=w), "MatMul", [_normal(rows, depth)], [w])


def _batched(batch: int, rows: int, depth: int, columns: int) -> Case:
    inputs = _normal(batch, rows, depth), _normal(batch, depth, columns)
    return Case(f"{batch} of {rows}x{depth} by {depth}x{columns}", ops.matmul, "MatMul", inputs)


def _convolution(
    x: tuple[int, ...],
    filters: int,
    size: Pair,
    stride: int = 1,
    groups: int = 1,
    dilation: int = 1,
    transposed: bool = False,
) -> Case:
    channels = (x[1], filters // groups) if transposed else (filters, x[1] // groups)
    w, bias = _normal(*channels, *size) / np.float32(8), _normal(filters)
    options: dict[str, Any] = {
        "strides": [stride] * 2,
        "dilations": [dilation] * 2,
        "pads": [(n - stride) // 2 if transposed else n // 2 * dilation for n in size] * 2,
    }
    details = {"stride": stride, "groups": groups, "dilation": dilation}
    name = f"{'x'.join(map(str, x))} to {filters}, {size[0]}x{size[1]}"
    return Case(
        name + "".join(f", {what} {n}" for what, n in details.items() if n > 1),
        partial(
            ops.conv_transpose2d if transposed else ops.conv2d,
            w=w,
            bias=bias,
            groups=groups,
            **options,
        ),
        "ConvTranspose" if transposed else "Conv",
        [_normal(*x)],
        [w, bias],
        {"group": groups, **options},
    )


def _narrow() -> Iterator[Case]:
    yield _convolution((1, 256, 512, 1), 512, (5, 1))
    yield _convolution((1, 64, 300, 2), 64, (3, 3))
    yield _convolution((1, 128, 200, 3), 128, (3, 3), groups=128)
    yield _convolution((1, 128, 1000, 1), 128, (7, 1), groups=128)
    yield _product(5000, 64, 2)
    yield _product(2000, 300, 5)
    yield _product(4000, 3, 64)


def _flat() -> Iterator[Case]:
    yield _convolution((1, 128, 1, 1000), 128, (1, 7), dilation=3)
    yield _convolution((1, 32, 1, 8000), 1, (1, 7))
    yield _convolution((1, 1, 1, 16000), 64, (1, 255), stride=128)
    yield _product(1, 1024, 1000)
    yield _product(3, 768, 768)
    yield _product(8, 20000, 16)


def _tiny() -> Iterator[Case]:
    yield _convolution((1, 256, 2, 2), 256, (3, 3))
    yield _convolution((64, 64, 2, 2), 64, (3, 3))
    yield _convolution((1, 512, 1, 1), 128, (1, 1))
    yield _batched(500, 4, 4, 4)
    yield _batched(48, 49, 32, 49)
    yield _batched(64, 3, 64, 3)


def _prime() -> Iterator[Case]:
    yield _convolution((1, 17, 61, 67), 19, (3, 3))
    yield _convolution((1, 67, 29, 31), 37, (1, 1))
    yield _convolution((1, 7, 53, 59), 5, (5, 5))
    yield _product(101, 257, 67)
    yield _batched(7, 97, 61, 101)


def _few_channels() -> Iterator[Case]:
    yield _convolution((1, 3, 128, 128), 3, (3, 3))
    yield _convolution((1, 1, 128, 128), 8, (5, 5))
    yield _convolution((1, 32, 128, 128), 1, (3, 3))
    yield _convolution((1, 32, 128, 128), 2, (1, 1))
    yield _convolution((1, 8, 128, 128), 8, (3, 3))


def _grouped() -> Iterator[Case]:
    yield _convolution((1, 128, 28, 28), 128, (3, 3), groups=32)
    yield _convolution((1, 96, 28, 28), 96, (3, 3), groups=32)
    yield _convolution((1, 256, 14, 14), 256, (3, 3), groups=32)
    yield _convolution((1, 240, 28, 28), 240, (1, 1), groups=3)
    yield _convolution((1, 192, 28, 28), 192, (3, 3), groups=8)
    yield _convolution((1, 96, 28, 28), 96, (7, 7), groups=96)
    yield _convolution((1, 32, 28, 28), 32, (31, 31), groups=32)
    yield _convolution((1, 3, 200, 200), 3, (1, 41), groups=3)


def _strided() -> Iterator[Case]:
    yield _convolution((1, 3, 224, 224), 96, (4, 4), stride=4)
    yield _convolution((1, 3, 224, 224), 192, (16, 16), stride=16)
    yield _convolution((1, 128, 28, 28), 256, (1, 1), stride=2)
    yield _convolution((1, 64, 33, 33), 64, (3, 3), dilation=12)
    yield _convolution((1, 64, 56, 56), 64, (5, 5), stride=2, groups=64)


def _transposed() -> Iterator[Case]:
    yield _convolution((1, 24, 96, 128), 1, (2, 2), stride=2, transposed=True)
    yield _convolution((1, 32, 64, 64), 16, (2, 2), stride=2, transposed=True)
    yield _convolution((1, 64, 32, 32), 3, (4, 4), stride=2, transposed=True)
    yield _convolution((1, 21, 16, 16), 21, (16, 16), stride=8, transposed=True)


KINDS = {
    "narrow": _narrow,
    "flat": _flat,
    "tiny": _tiny,
    "prime": _prime,
    "few channels": _few_channels,
    "grouped": _grouped,
    "strided": _strided,
    "transposed": _transposed,
}
