"""ONNX Runtime on the CPU."""

from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

from benchmarks.harness import Run
from benchmarks.runtimes.common import Array


def onnx_runtime(model: Path, image: Array, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # It optimises better with known extents, and we plan for them too.
    for name, extent in zip(("batch", "channels", "height", "width"), image.shape, strict=True):
        options.add_free_dimension_override_by_name(name, extent)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: image}
    return lambda: session.run(None, feed)[0]


def quantized_model(
    source: Path, target: Path, form: str, activations: str, samples: Iterable[dict[str, Array]]
) -> Path:
    """Fold batch norm and quantise, in the "QOperator" or "QDQ" form, to "QUInt8" or "QInt8"."""
    from onnxruntime import quantization

    remaining = iter(samples)
    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    quantization.quantize_static(
        target,
        target,
        SimpleNamespace(get_next=lambda: next(remaining, None)),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=True,
    )
    return target
