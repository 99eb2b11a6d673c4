"""ONNX Runtime on the CPU."""

from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

from benchmarks.harness import Run
from benchmarks.runtimes.common import Array, Inputs, listed


def onnx_runtime(model: Path, inputs: Inputs, threads: int) -> Run:
    import onnxruntime

    arrays = listed(inputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors
    providers = ["CPUExecutionProvider"]
    declared = onnxruntime.InferenceSession(model, options, providers).get_inputs()
    # It optimises better with known extents, and we plan for them too.
    for each, array in zip(declared, arrays, strict=True):
        for name, extent in zip(each.shape, array.shape, strict=True):
            if isinstance(name, str):
                options.add_free_dimension_override_by_name(name, extent)
    session = onnxruntime.InferenceSession(model, options, providers)
    feed = {each.name: array for each, array in zip(declared, arrays, strict=True)}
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
