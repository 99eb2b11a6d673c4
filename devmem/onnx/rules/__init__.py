"""ONNX's operators, by family. Those without a rule run as the functions that onnx defines."""

from devmem.onnx.rules import (
    algebra,
    attention,
    blocks,
    elementwise,
    legacy,
    microsoft,
    neural,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    selection,
    shapes,
    signals,
    windows,
)

__all__ = [
    "algebra",
    "attention",
    "blocks",
    "elementwise",
    "legacy",
    "microsoft",
    "neural",
    "quantization",
    "random",
    "recurrent",
    "reductions",
    "resizing",
    "selection",
    "shapes",
    "signals",
    "windows",
]
