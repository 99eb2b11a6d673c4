"""ONNX Runtime on the CPU."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.harness import Run
from benchmarks.runtimes.common import Array, Inputs, listed


def session(model: Path, threads: int, extents: Mapping[str, int] | None = None) -> Any:
    """Open a model. It optimises better if `extents` gives the symbolic sizes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors
    for name, extent in (extents or {}).items():
        options.add_free_dimension_override_by_name(name, extent)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_runtime(model: Path, inputs: Inputs, threads: int) -> Run:
    """Give it the extents, since we plan for them too."""
    pairs = list(zip(session(model, threads).get_inputs(), listed(inputs), strict=True))
    extents = {
        name: extent
        for each, array in pairs
        for name, extent in zip(each.shape, array.shape, strict=True)
        if isinstance(name, str)
    }
    runner, feed = session(model, threads, extents), {each.name: array for each, array in pairs}
    return lambda: runner.run(None, feed)[0]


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
