"""ONNX files in, programs out."""

import importlib
import importlib.util
from types import ModuleType

from devmem.errors import Unsupported

if importlib.util.find_spec("onnx") is None:
    raise Unsupported("Reading ONNX models needs the onnx package: `pip install onnx`.")

from devmem.onnx.loading import load
from devmem.onnx.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from devmem.onnx.program import ModelProgram
from devmem.onnx.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelProgram",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "load",
    "set_default_logger_severity",
]


def __getattr__(name: str) -> ModuleType:
    if name == "backend":
        return importlib.import_module("devmem.onnx.backend")
    raise AttributeError(f"module 'devmem.onnx' has no attribute {name!r}")
