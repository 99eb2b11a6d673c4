"""PyTorch with cuDNN: autotuned convolutions, TF32 off, eager or as a CUDA graph."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from benchmarks.harness import NotMeasured, Run
from benchmarks.runtimes.common import Array, attributes, folded, parameters

_CAPTURE_WARM_UPS = 3


def torch_eager(model: Path, image: Array, device: str) -> Run:
    import torch

    forward = _network(model, device)
    host = torch.from_numpy(image)
    return lambda: forward(host.to(device)).cpu().numpy()


def torch_cuda_graph(model: Path, image: Array, device: str) -> Run:
    import torch

    forward = _network(model, device)
    torch.cuda.set_device(device)
    host = torch.from_numpy(image)
    x = host.to(device)
    # cuDNN must have chosen its algorithms, on a side stream, before the capture.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(_CAPTURE_WARM_UPS):
            forward(x)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = forward(x)

    def replay(_weights: object = forward) -> Any:  # The graph alone keeps no tensor alive.
        x.copy_(host)
        graph.replay()
        return logits.cpu().numpy()

    return replay


def _network(path: Path, device: str) -> Callable[[Any], Any]:
    import torch

    if device.startswith("cuda") and not torch.cuda.is_available():
        raise NotMeasured("this build of PyTorch cannot use CUDA")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    model = folded(path)
    weights = {
        name: torch.tensor(array, device=device) for name, array in parameters(model).items()
    }
    layers = [(_layer(node), list(node.input), node.output[0]) for node in model.graph.node]

    source, result = model.graph.input[0].name, model.graph.output[0].name

    @torch.inference_mode()
    def forward(image: Any) -> Any:
        values = {**weights, source: image}
        for layer, inputs, output in layers:
            values[output] = layer(*[values[name] for name in inputs])
        return values[result]

    return forward


def _layer(node: onnx.NodeProto) -> Callable[..., Any]:
    import torch
    from torch.nn import functional

    settings = attributes(node)
    if "pads" in settings:
        window = {"stride": settings["strides"], "padding": settings["pads"][:2]}
        if node.op_type == "Conv":
            return partial(functional.conv2d, groups=settings.get("group", 1), **window)
        return partial(functional.max_pool2d, kernel_size=settings["kernel_shape"], **window)
    return {
        "Add": torch.add,
        "Dropout": lambda x: x,
        "Flatten": partial(torch.flatten, start_dim=1),
        "Gemm": functional.linear,
        "GlobalAveragePool": partial(functional.adaptive_avg_pool2d, output_size=1),
        "HardSigmoid": functional.hardsigmoid,
        "HardSwish": partial(functional.hardswish, inplace=True),
        "Mul": torch.mul,
        "Relu": torch.relu_,
        "Reshape": lambda x, _: x.flatten(1),  # before VGG's first dense layer
    }[node.op_type]
