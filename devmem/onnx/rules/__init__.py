"""ONNX's operators, by family. Those without a rule run as the functions that onnx defines."""

from devmem.onnx.rules import (
    elementwise,
    neural,
    quantization,
    reductions,
    resizing,
    shapes,
    windows,
)

__all__ = ["elementwise", "neural", "quantization", "reductions", "resizing", "shapes", "windows"]
