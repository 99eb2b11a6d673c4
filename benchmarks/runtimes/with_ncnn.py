"""ncnn on Vulkan, with the files that its makers' converter, pnnx, writes."""

import importlib.util
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.harness import NotMeasured, Run
from benchmarks.runtimes.common import Array, Inputs, input_names, named, same_device

_REDUCED_PRECISION = (
    "use_bf16_packed",
    "use_bf16_storage",
    "use_fp16_arithmetic",
    "use_fp16_packed",
    "use_fp16_storage",
)


class Rough(np.ndarray):
    """A result that went through GELU, which ncnn's shader approximates by tanh."""


def ncnn_vulkan(model: Path, inputs: Inputs, device_name: str, threads: int) -> Run:
    import ncnn

    first = next(iter(named(inputs, input_names(model)).values()))
    if len(first) > 1:
        raise NotMeasured("it has no batches")
    data = first[0].astype(np.float32 if first.dtype.kind == "f" else np.int32)
    names = [ncnn.get_gpu_info(index).device_name() for index in range(ncnn.get_gpu_count())]
    net = ncnn.Net()
    net.set_vulkan_device(same_device(device_name, names))
    net.opt.use_vulkan_compute = True
    net.opt.num_threads = threads
    for option in _REDUCED_PRECISION:
        setattr(net.opt, option, False)
    with tempfile.TemporaryDirectory() as folder:
        stem = converted(model, inputs, Path(folder))
        if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
            raise NotMeasured("it lacks a layer of the converted model")
    if not net.opt.use_vulkan_compute:
        raise NotMeasured("it fell back to the CPU")
    kind = Rough if any(layer.type == "GELU" for layer in net.layers()) else np.ndarray

    def infer() -> Array:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(data))
            return np.array(extractor.extract("out0")[1])[np.newaxis].view(kind)

    return infer


def converted(model: Path, inputs: Inputs, folder: Path) -> Path:
    """Write a `.param` and a `.bin` file for these shapes, and return their common stem.

    All inputs but the first become constants, since pnnx would try them with invalid numbers.
    """
    if not (package := importlib.util.find_spec("pnnx")) or not package.origin:
        raise NotMeasured("its converter is missing: pip install --no-deps pnnx")
    network = onnx.load(model)
    (name, first), *others = named(inputs, input_names(model)).items()
    network.graph.initializer.extend(numpy_helper.from_array(x, other) for other, x in others)
    type = onnx.helper.np_dtype_to_tensor_dtype(first.dtype)
    del network.graph.input[:]
    network.graph.input.append(onnx.helper.make_tensor_value_info(name, type, first.shape))
    onnx.save(network, folder / "model.onnx")
    command = [Path(package.origin).with_name("pnnx"), "model.onnx", "fp16=0"]
    if subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode:
        raise NotMeasured("pnnx cannot convert the model")
    return folder / "model.ncnn"
