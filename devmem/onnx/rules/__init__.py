"""ONNX's operators, by family. Those without a rule run as the functions that onnx defines."""

from devmem.onnx.rules import (
    algebra,
    elementwise,
    legacy,
    neural,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    shapes,
    signals,
    windows,
)

__all__ = [
    "algebra",
    "elementwise",
    "legacy",
    "neural",
    "quantization",
    "random",
    "recurrent",
    "reductions",
    "resizing",
    "shapes",
    "signals",
    "windows",
]
