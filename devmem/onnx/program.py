"""What `load` gives, whether it comes from the compiler or from the cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from devmem.onnx.interface import Input, Interface
from devmem.runtime.program import BuiltProgram

if TYPE_CHECKING:
    from devmem.compiler.program import Program as _Base
else:
    _Base = BuiltProgram


class ModelProgram(_Base):
    """A program that takes a model's inputs, by position or by name, and returns its outputs."""

    declared: dict[str, Input]
    """The dtype and shape of each input, with the names of its symbolic sizes."""
    outputs: list[str]
    """The names of the results. A model with one returns it bare, others return a tuple."""
    interface: Interface

    def attributes(self) -> dict[str, Any]:
        return {"declared": self.declared, "outputs": self.outputs}
