"""ONNX files in, programs out."""

import importlib
import importlib.util
from types import ModuleType

from devmem.errors import Unsupported

if importlib.util.find_spec("onnx") is None:
    raise Unsupported("Reading ONNX models needs the onnx package: `pip install onnx`.")

from devmem.onnx.loading import ModelProgram, load

__all__ = ["ModelProgram", "load"]


def __getattr__(name: str) -> ModuleType:
    if name == "backend":
        return importlib.import_module("devmem.onnx.backend")
    raise AttributeError(f"module 'devmem.onnx' has no attribute {name!r}")
