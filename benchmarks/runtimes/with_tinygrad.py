"""tinygrad on OpenCL, replayed by TinyJit."""

import tempfile
from pathlib import Path

import onnx

from benchmarks.harness import Run
from benchmarks.runtimes.common import Array, folded, same_device


def tinygrad_opencl(model: Path, image: Array, device_name: str) -> Run:
    from tinygrad import Context, Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    same_device(device_name, [Device["CL"].device_name])
    with tempfile.TemporaryDirectory() as folder, Context(DEV="CL"):
        path = Path(folder, "folded.onnx")
        onnx.save(folded(model), path)
        runner = OnnxRunner(path)
        Tensor.realize(*(value for value in runner.graph_values.values() if value is not None))

    (source,), (result,) = runner.graph_inputs, runner.graph_outputs

    @TinyJit
    def infer(x: Tensor) -> Tensor:
        with Context(DEV="CL"):
            return runner({source: x})[result].realize()

    return lambda: infer(Tensor(image, device="CL").realize()).numpy()
