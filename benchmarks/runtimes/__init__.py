"""Other runtimes, each set up as its makers advise, running an ONNX file in float32.

Each function returns a call that takes the inputs from the host and brings the result back.
"""

from benchmarks.runtimes.common import same_device
from benchmarks.runtimes.with_ncnn import ncnn_vulkan
from benchmarks.runtimes.with_onnxruntime import onnx_runtime, onnx_runtime_outputs
from benchmarks.runtimes.with_openvino import openvino_cpu, openvino_outputs
from benchmarks.runtimes.with_tinygrad import tinygrad_opencl
from benchmarks.runtimes.with_torch import torch_cuda_graph, torch_eager

__all__ = [
    "ncnn_vulkan",
    "onnx_runtime",
    "onnx_runtime_outputs",
    "openvino_cpu",
    "openvino_outputs",
    "same_device",
    "tinygrad_opencl",
    "torch_cuda_graph",
    "torch_eager",
]
