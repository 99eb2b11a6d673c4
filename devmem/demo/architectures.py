"""Image classifiers as ONNX graphs, with parameters named as in timm's checkpoints."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Weights = Callable[[str, tuple[int, ...]], NDArray[np.float32]]
"""Gives the parameter with this name and shape."""

CLASSES = 1000
_OPSET = 17
_IR_VERSION = 8


class _Value(NamedTuple):
    name: str
    channels: int


class _Graph:
    """Collects nodes, and fetches each parameter as a layer asks for it."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.parameters: list[onnx.TensorProto] = []

    def apply(self, operator: str, x: _Value, *others: str, **attributes: Any) -> _Value:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, [x.name, *others], [name], name, **attributes))
        return x._replace(name=name)

    def parameter(self, name: str, *shape: int) -> str:
        self.parameters.append(numpy_helper.from_array(self._weights(name, shape), name))
        return name

    def conv(
        self,
        x: _Value,
        layer: str,
        channels: int,
        size: int = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        bias: bool = False,
    ) -> _Value:
        operands = [self.parameter(f"{layer}.weight", channels, x.channels // groups, size, size)]
        if bias:
            operands.append(self.parameter(f"{layer}.bias", channels))
        result = self.apply("Conv", x, *operands, group=groups, **_window(size, stride))
        return result._replace(channels=channels)

    def normalize(self, x: _Value, layer: str) -> _Value:
        parts = ("weight", "bias", "running_mean", "running_var")
        operands = [self.parameter(f"{layer}.{part}", x.channels) for part in parts]
        return self.apply("BatchNormalization", x, *operands)

    def classify(self, x: _Value, layer: str) -> _Value:
        weight = self.parameter(f"{layer}.weight", CLASSES, x.channels)
        bias = self.parameter(f"{layer}.bias", CLASSES)
        return self.apply("Gemm", self.apply("Flatten", x), weight, bias, transB=1)


def _window(size: int, stride: int) -> dict[str, list[int]]:
    return {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}


def _residual_block(
    graph: _Graph, x: _Value, block: str, width: int, stride: int, bottleneck: bool
) -> _Value:
    if bottleneck:
        layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
    else:
        layers = [(width, 3, stride), (width, 3, 1)]
    y = x
    for number, layer in enumerate(layers, start=1):
        y = graph.normalize(graph.conv(y, f"{block}.conv{number}", *layer), f"{block}.bn{number}")
        if number < len(layers):
            y = graph.apply("Relu", y)
    if x.channels != y.channels:
        x = graph.conv(x, f"{block}.downsample.0", y.channels, stride=stride)
        x = graph.normalize(x, f"{block}.downsample.1")
    return graph.apply("Relu", graph.apply("Add", y, x.name))


def _resnet(graph: _Graph, x: _Value, *, depths: tuple[int, ...], bottleneck: bool) -> _Value:
    x = graph.apply("Relu", graph.normalize(graph.conv(x, "conv1", 64, 7, 2), "bn1"))
    x = graph.apply("MaxPool", x, **_window(3, 2))
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block = f"layer{stage + 1}.{index}"
            stride = 2 if stage > 0 and index == 0 else 1
            x = _residual_block(graph, x, block, 64 << stage, stride, bottleneck)
    return graph.classify(graph.apply("GlobalAveragePool", x), "fc")


class _InvertedBlock(NamedTuple):
    name: str
    size: int
    stride: int
    expanded: int
    squeezed: int  # 0: no squeeze and excitation
    channels: int
    activation: str


_MOBILENET_BLOCKS = (
    _InvertedBlock("blocks.0.0", 3, 2, 16, 8, 16, "Relu"),
    _InvertedBlock("blocks.1.0", 3, 2, 72, 0, 24, "Relu"),
    _InvertedBlock("blocks.1.1", 3, 1, 88, 0, 24, "Relu"),
    _InvertedBlock("blocks.2.0", 5, 2, 96, 24, 40, "HardSwish"),
    _InvertedBlock("blocks.2.1", 5, 1, 240, 64, 40, "HardSwish"),
    _InvertedBlock("blocks.2.2", 5, 1, 240, 64, 40, "HardSwish"),
    _InvertedBlock("blocks.3.0", 5, 1, 120, 32, 48, "HardSwish"),
    _InvertedBlock("blocks.3.1", 5, 1, 144, 40, 48, "HardSwish"),
    _InvertedBlock("blocks.4.0", 5, 2, 288, 72, 96, "HardSwish"),
    _InvertedBlock("blocks.4.1", 5, 1, 576, 144, 96, "HardSwish"),
    _InvertedBlock("blocks.4.2", 5, 1, 576, 144, 96, "HardSwish"),
)


def _excite(graph: _Graph, x: _Value, layer: str, squeezed: int) -> _Value:
    gate = graph.apply("GlobalAveragePool", x)
    gate = graph.apply("Relu", graph.conv(gate, f"{layer}.conv_reduce", squeezed, bias=True))
    gate = graph.conv(gate, f"{layer}.conv_expand", x.channels, bias=True)
    return graph.apply("Mul", x, graph.apply("HardSigmoid", gate, alpha=1 / 6, beta=0.5).name)


def _inverted_block(graph: _Graph, x: _Value, block: _InvertedBlock) -> _Value:
    norms = (f"{block.name}.bn{number}" for number in (1, 2, 3))
    expands = block.expanded != x.channels
    y = x
    if expands:
        y = graph.conv(y, f"{block.name}.conv_pw", block.expanded)
        y = graph.apply(block.activation, graph.normalize(y, next(norms)))
    depthwise = f"{block.name}.conv_dw"
    y = graph.conv(y, depthwise, y.channels, block.size, block.stride, groups=y.channels)
    y = graph.apply(block.activation, graph.normalize(y, next(norms)))
    if block.squeezed:
        y = _excite(graph, y, f"{block.name}.se", block.squeezed)
    projection = f"{block.name}.conv_pwl" if expands else f"{block.name}.conv_pw"
    y = graph.normalize(graph.conv(y, projection, block.channels), next(norms))
    if block.stride == 1 and x.channels == y.channels:
        return graph.apply("Add", y, x.name)
    return y


def _mobilenet_v3_small(graph: _Graph, x: _Value) -> _Value:
    x = graph.apply("HardSwish", graph.normalize(graph.conv(x, "conv_stem", 16, 3, 2), "bn1"))
    for block in _MOBILENET_BLOCKS:
        x = _inverted_block(graph, x, block)
    x = graph.normalize(graph.conv(x, "blocks.5.0.conv", 576), "blocks.5.0.bn1")
    x = graph.apply("GlobalAveragePool", graph.apply("HardSwish", x))
    x = graph.apply("HardSwish", graph.conv(x, "conv_head", 1024, bias=True))
    return graph.classify(x, "classifier")


_ARCHITECTURES: dict[str, Callable[[_Graph, _Value], _Value]] = {
    "resnet18": partial(_resnet, depths=(2, 2, 2, 2), bottleneck=False),
    "resnet50": partial(_resnet, depths=(3, 4, 6, 3), bottleneck=True),
    "mobilenetv3_small": _mobilenet_v3_small,
}


def build(name: str, weights: Weights) -> onnx.ModelProto:
    """Build `image` (batch, 3, height, width) -> `logits`, with batch norm left unfolded."""
    graph = _Graph(weights)
    _ARCHITECTURES[name](graph, _Value("image", 3))
    graph.nodes[-1].output[0] = "logits"
    float32 = onnx.TensorProto.FLOAT
    image = helper.make_tensor_value_info("image", float32, ["batch", 3, "height", "width"])
    logits = helper.make_tensor_value_info("logits", float32, ["batch", CLASSES])
    return helper.make_model(
        helper.make_graph(graph.nodes, name, [image], [logits], graph.parameters),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="devmem",
    )
