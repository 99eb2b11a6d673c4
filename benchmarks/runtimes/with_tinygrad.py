"""tinygrad on OpenCL, replayed by TinyJit."""

import tempfile
from pathlib import Path

import onnx

from benchmarks.harness import NotMeasured, Run
from benchmarks.runtimes.common import Array, Inputs, folded, named, same_device


def tinygrad_opencl(model: Path, inputs: Inputs, device_name: str) -> Run:
    from tinygrad import Context, Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    same_device(device_name, [Device["CL"].device_name])
    with tempfile.TemporaryDirectory() as folder, Context(DEV="CL"):
        path = Path(folder, "folded.onnx")
        onnx.save(folded(model), path)
        runner = OnnxRunner(path)
        Tensor.realize(*(value for value in runner.graph_values.values() if value is not None))

    feed = named(inputs, list(runner.graph_inputs))

    @TinyJit
    def infer(**tensors: Tensor) -> Tensor:
        with Context(DEV="CL"):
            return runner(tensors)[runner.graph_outputs[0]].realize()

    def run() -> Array:
        return infer(**{k: Tensor(x, device="CL").realize() for k, x in feed.items()}).numpy()

    try:
        run()
    except FileNotFoundError as error:  # It computes a model's shapes on the host, in C.
        raise NotMeasured(f"it needs {error.filename}, or CC set to a clang") from error
    return run
