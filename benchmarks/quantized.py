"""8-bit operators and networks, beside ONNX Runtime and OpenVINO on the CPU."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import devmem
from benchmarks import networks, runtimes
from benchmarks.harness import Bench, Check, close_to
from benchmarks.operators import Array, Case, onnx_runtime, with_devmem
from benchmarks.runtimes.with_onnxruntime import quantized_model
from devmem import Tensor, ops

_MATRICES = [(1, 1024, 1000), (64, 64, 64), (128, 384, 1536), (1024, 1024, 1024)]
_CONVOLUTIONS = {
    "7x7 stem": ((1, 3, 224, 224), (64, 3, 7, 7), 2),
    "3x3": ((1, 64, 56, 56), (64, 64, 3, 3), 1),
    "3x3 deep": ((1, 512, 7, 7), (512, 512, 3, 3), 1),
    "1x1": ((1, 256, 28, 28), (512, 256, 1, 1), 1),
    "depthwise": ((1, 144, 56, 56), (144, 1, 3, 3), 1),
}
_SCALE, _ZERO = np.float32(1 / 64), np.uint8(120)
_OUT_SCALE = np.float32(1 / 2)
_OPSET = 17
"""Scales for each channel need 13 or later."""


def run(bench: Bench) -> None:
    _operators(bench)
    tables = [(device, bench.table("8-bit networks", device)) for device in bench.devices]
    for case, source, inputs in networks.materials(bench, networks.TUNED):
        with tempfile.TemporaryDirectory() as folder:
            model = _quantized(source, Path(folder, "model.onnx"), inputs)
            check = _as_exact_as_onnx_runtime(source, model, inputs, bench.threads)
            for device, table in tables:
                # The other peers would compute in floats.
                peers = networks.peers(model, inputs, devmem.device("cpu"), bench.threads)
                ours = partial(networks.with_devmem, model, inputs, device, {})
                table.compare(case.name, ours=ours, peers=peers, check=check)


def _quantized(source: Path, target: Path, inputs: list[Array]) -> Path:
    """As ONNX Runtime advises: u8 activations, whose ranges a transformer finds as it runs."""
    from onnxruntime import quantization

    if len(inputs) > 1:
        quantization.quantize_dynamic(source, target)
        return target
    model = onnx.version_converter.convert_version(onnx.load(source), _OPSET)
    onnx.save(model, target)
    samples = [{model.graph.input[0].name: inputs[0]}]
    return quantized_model(target, target, "QDQ", "QUInt8", samples)


def _as_exact_as_onnx_runtime(
    source: Path, model: Path, inputs: list[Array], threads: int
) -> Check:
    """One rounding that falls the other way spreads, so results are held against the f32 ones."""
    exact, theirs = (runtimes.onnx_runtime(path, inputs, threads)() for path in (source, model))
    return close_to(exact, 1.5 * np.abs(theirs - exact).max())


def _operators(bench: Bench) -> None:
    for device in bench.devices:
        table = bench.table("8-bit operators", device)
        for case in _cases():
            if bench.wants(case.name):
                peer = onnx_runtime(case, bench.threads)
                expected = peer()
                table.compare(
                    case.name,
                    ours=partial(with_devmem, case, device),
                    peers={"ONNX Runtime": partial(lambda ready: ready, peer)},
                    check=close_to(expected, 1 if expected.dtype == np.uint8 else 0),
                )


def _cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def activations(*shape: int) -> Array:
        return rng.integers(0, 256, shape, np.uint8)

    def weights(*shape: int) -> Array:
        # In seven bits, because without VNNI ONNX Runtime's products saturate.
        return rng.integers(-64, 64, shape, np.int8)

    for rows, depth, columns in _MATRICES:
        size = f"{rows}x{depth}x{columns}"
        a, signed, b = (
            activations(rows, depth),
            weights(depth, columns),
            activations(depth, columns),
        )
        product = partial(ops.quantized_matmul, b=signed, a_zero=int(_ZERO))
        yield Case(f"u8 x i8 to i32 {size}", product, "MatMulInteger", [a], [signed, _ZERO])
        scale, zero = float(_SCALE**2 / _OUT_SCALE), int(_ZERO)
        lowp = partial(ops.gemm_lowp, b=b, a_zero=zero, b_zero=zero, scale=scale, out_zero=zero)
        constants = [_SCALE, _ZERO, b, _SCALE, _ZERO, _OUT_SCALE, _ZERO]
        yield Case(f"gemm_lowp to u8 {size}", lowp, "QLinearMatMul", [a], constants)

    for name, (x_shape, w_shape, stride) in _CONVOLUTIONS.items():
        w, groups, pad = weights(*w_shape), x_shape[1] // w_shape[1], w_shape[2] // 2
        yield Case(
            f"conv {name} {'x'.join(map(str, x_shape))}",
            partial(_convolve, w=w, strides=stride, pads=pad, groups=groups),
            "QLinearConv",
            [activations(*x_shape)],
            [_SCALE, _ZERO, w, _SCALE, np.int8(0), _OUT_SCALE, _ZERO],
            {"strides": [stride] * 2, "pads": [pad] * 4, "group": groups},
        )

    for shape in [(64, 256), (2048, 768)]:
        size, x = "x".join(map(str, shape)), rng.standard_normal(shape, np.float32)
        for name, onnx_type, data in [
            ("quantize", "QuantizeLinear", x),
            ("dequantize", "DequantizeLinear", activations(*shape)),
        ]:
            function = partial(getattr(ops, name), scale=float(_SCALE), zero=int(_ZERO))
            yield Case(f"{name} {size}", function, onnx_type, [data], [_SCALE, _ZERO])


def _convolve(x: Tensor, w: Array, strides: int, pads: int, groups: int) -> Tensor:
    total = ops.quantized_conv2d(x, w, int(_ZERO), strides=strides, pads=pads, groups=groups)
    return ops.quantize(ops.dequantize(total, float(_SCALE**2)), float(_OUT_SCALE), int(_ZERO))
