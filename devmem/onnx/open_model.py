"""A model whose inputs only a call settles: their ranks, and what their containers hold."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from devmem.errors import DtypeError
from devmem.lru import Lru
from devmem.memory.tensor import Tensor
from devmem.onnx.interface import as_array, check_input
from devmem.onnx.model import Model
from devmem.onnx.program import ModelProgram

_MOST_PROGRAMS = 16


class OpenModel:
    """Each way to settle them gets a program, which takes the elements as inputs of their own."""

    def __init__(self, model: Model, load: Callable[..., ModelProgram]) -> None:
        """`load` takes a model and `shapes=`."""
        self.model, self._load = model, load
        self._programs: Lru[ModelProgram] = Lru(_MOST_PROGRAMS)

    def prepared(self, feed: Mapping[str, Any]) -> tuple[ModelProgram, list[Any]]:
        """The program for these values, and its inputs."""
        model, inputs, tensors = self.model, {}, {}
        parts: dict[str, tuple[str, ...] | None] = {}
        for name, declared in model.inputs.items():
            kinds, value = model.containers.get(name, ()), feed.get(name)
            given = {name: value}
            if value is None and "optional" in kinds:
                given, parts[name] = {}, None
            elif "sequence" in kinds:
                if not isinstance(value, list | tuple):
                    raise DtypeError(f"Input {name} must be a list, not {type(value).__name__}.")
                given = {f"{name}[{k}]": x for k, x in enumerate(value)}
                parts[name] = (*given,)
            for label, x in given.items():
                x = x if isinstance(x, Tensor) else as_array(label, declared.dtype, x)
                check_input(label, declared, x)
                inputs[label], tensors[label] = declared, x
        if not (
            known := self._programs.entry(
                *((k, x.ndim) for k, x in tensors.items()), *parts.items()
            )
        ):
            settled = replace(model, inputs=inputs, containers={}, parts=parts)
            known.append(self._load(settled, shapes={k: x.shape for k, x in tensors.items()}))
        return known[0], [*tensors.values()]
