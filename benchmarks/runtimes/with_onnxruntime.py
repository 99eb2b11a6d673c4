"""ONNX Runtime on the CPU."""

from pathlib import Path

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
