"""ONNX Runtime on the CPU."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.harness import Run
from benchmarks.runtimes.common import Array, Inputs, named


def session(model: Path, threads: int, extents: Mapping[str, int] | None = None) -> Any:
    """Open a model. It optimises better if `extents` gives the symbolic sizes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors
    for name, extent in (extents or {}).items():
        options.add_free_dimension_override_by_name(name, extent)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_runtime_outputs(model: Path, inputs: Inputs, threads: int, fixed: bool = True) -> Run:
    """If the shapes are `fixed`, it is told them, since we plan for them too."""
    runner = session(model, threads)
    declared = runner.get_inputs()
    feed = named(inputs, [each.name for each in declared])
    extents = {
        name: extent
        for each in declared
        for name, extent in zip(each.shape, feed[each.name].shape, strict=True)
        if isinstance(name, str)
    }
    if fixed and extents:
        runner = session(model, threads, extents)
    return lambda: runner.run(None, feed)


def onnx_runtime(model: Path, inputs: Inputs, threads: int) -> Run:
    run = onnx_runtime_outputs(model, inputs, threads)
    return lambda: run()[0]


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
