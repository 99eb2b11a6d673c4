"""ncnn on Vulkan. Its model files are written here, with activations fused as its tools do."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks.harness import NotMeasured, Run
from benchmarks.runtimes.common import Array, attributes, folded, parameters, same_device

_PARAM_MAGIC = 7767517
_FLOAT32_TAG = bytes(4)
_REDUCED_PRECISION = (
    "use_bf16_packed",
    "use_bf16_storage",
    "use_fp16_arithmetic",
    "use_fp16_packed",
    "use_fp16_storage",
)

# ncnn's parameters go by number; its operators.md lists them.
_PLAIN_LAYERS = {
    "Add": ("BinaryOp", "0=0"),
    "Dropout": ("Dropout", ""),
    "Flatten": ("Flatten", ""),
    "GlobalAveragePool": ("Pooling", "0=1 4=1"),
    "HardSigmoid": ("HardSigmoid", "0=0.16666667 1=0.5"),
    "Mul": ("BinaryOp", "0=2"),
    "Relu": ("ReLU", ""),
    "Reshape": ("Flatten", ""),  # before VGG's first dense layer
}
_FUSED_ACTIVATIONS = {"Relu": "9=1", "HardSwish": "9=6 -23310=2,0.16666667,0.5"}


@dataclass
class _Layer:
    kind: str
    inputs: list[str]
    outputs: list[str]
    settings: str = ""
    weights: bytes = b""

    def __str__(self) -> str:
        counts = f"{len(self.inputs)} {len(self.outputs)}"
        blobs = " ".join(self.inputs + self.outputs)
        return f"{self.kind} {self.outputs[0]} {counts} {blobs} {self.settings}"


def ncnn_vulkan(model: Path, image: Array, device_name: str, threads: int) -> Run:
    import ncnn

    if len(image) > 1:
        raise NotMeasured("it has no batches")
    names = [ncnn.get_gpu_info(index).device_name() for index in range(ncnn.get_gpu_count())]
    net = ncnn.Net()
    net.set_vulkan_device(same_device(device_name, names))
    net.opt.use_vulkan_compute = True
    net.opt.num_threads = threads
    for option in _REDUCED_PRECISION:
        setattr(net.opt, option, False)
    network = folded(model)
    layers = _with_splits(_translate(network))
    source, result = network.graph.input[0].name, network.graph.output[0].name
    blobs = sum(len(layer.outputs) for layer in layers)
    with tempfile.TemporaryDirectory() as folder:
        text, binary = Path(folder, "net.param"), Path(folder, "net.bin")
        text.write_text("\n".join(map(str, [_PARAM_MAGIC, f"{len(layers)} {blobs}", *layers, ""])))
        binary.write_bytes(b"".join(layer.weights for layer in layers))
        if net.load_param(str(text)) or net.load_model(str(binary)):
            raise NotMeasured("it refused the converted model")
    if not net.opt.use_vulkan_compute:
        raise NotMeasured("it fell back to the CPU")

    def infer() -> Array:
        with net.create_extractor() as extractor:
            extractor.input(source, ncnn.Mat(image[0]))
            _, logits = extractor.extract(result)
            return np.array(logits)[np.newaxis]

    return infer


def _translate(model: onnx.ModelProto) -> list[_Layer]:
    arrays = parameters(model)
    layers = [_Layer("Input", [], [model.graph.input[0].name])]
    vectors: set[str] = set()  # On these, a 1x1 convolution is ncnn's InnerProduct.
    for node in model.graph.node:
        if node.op_type in ("GlobalAveragePool", "Reshape") or node.input[0] in vectors:
            vectors.update(node.output)
        last = layers[-1]
        if node.op_type in _FUSED_ACTIVATIONS and last.weights:
            last.settings += f" {_FUSED_ACTIVATIONS[node.op_type]}"
            last.outputs = list(node.output)
            continue
        inputs = [name for name in node.input if name not in arrays]
        constants = [arrays[name] for name in node.input if name in arrays]
        constants = [] if node.op_type == "Reshape" else constants
        if constants and inputs[0] in vectors:
            kind, settings = "InnerProduct", f"0={len(constants[0])} 1=1 2={constants[0].size}"
        else:
            kind, settings = _PLAIN_LAYERS.get(node.op_type) or _windowed(node, constants)
        weights = b"".join([_FLOAT32_TAG, *map(np.ndarray.tobytes, constants)] if constants else [])
        layers.append(_Layer(kind, inputs, node.output[:1], settings, weights))
    return layers


def _windowed(node: onnx.NodeProto, constants: list[Array]) -> tuple[str, str]:
    settings = attributes(node)
    size, stride, pad = (settings[name][0] for name in ("kernel_shape", "strides", "pads"))
    if node.op_type == "MaxPool":
        return "Pooling", f"0=0 1={size} 2={stride} 3={pad} 5=1"
    conv = f"0={len(constants[0])} 1={size} 3={stride} 4={pad} 5=1 6={constants[0].size}"
    if settings.get("group", 1) > 1:
        return "ConvolutionDepthWise", f"{conv} 7={settings['group']}"
    return "Convolution", conv


def _with_splits(layers: list[_Layer]) -> list[_Layer]:
    """ncnn lets each blob have one reader, so give every reader its own."""
    readers = Counter(name for layer in layers for name in layer.inputs)
    copies: dict[str, list[str]] = {}
    result = []
    for layer in layers:
        layer.inputs = [copies[name].pop() if name in copies else name for name in layer.inputs]
        result.append(layer)
        [name] = layer.outputs
        if readers[name] > 1:
            copies[name] = [f"{name}_{number}" for number in range(readers[name])]
            result.append(_Layer("Split", [name], list(copies[name])))
    return result
