"""ONNX's standard backend API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper
from onnx.backend import base

from devmem.errors import Error, InvalidArgument
from devmem.memory.device import Device
from devmem.memory.tensor import Tensor
from devmem.onnx import host
from devmem.onnx.compiling import CompiledModel, runnable
from devmem.onnx.model import NEWEST_OPSET
from devmem.onnx.open_model import OpenModel
from devmem.onnx.tensors import Array
from devmem.runtime import registry
from devmem.runtime.registry import manager_for
from devmem.runtime.trees import map_tensors


class PreparedModel(base.BackendRep):
    def __init__(self, model: ModelProto, device: Device, **options: Any) -> None:
        read = runnable(model, options.pop("constants", None))
        load = partial(CompiledModel, manager=manager_for(device, None), **options)
        self._open = OpenModel(read, load)

    def run(self, inputs: Any, **_: Any) -> tuple[Array, ...]:
        """Takes a list or dict of arrays. The results are found by position or by name."""
        program, arrays = self._open.prepared(self._named(inputs))
        results = program(*arrays)
        tensors = results if len(program.outputs) > 1 else [results]
        outputs: Any = base.namedtupledict("Outputs", program.outputs)
        return outputs(*map_tensors(Tensor.numpy, [*tensors]))  # type: ignore[no-any-return]

    def _named(self, inputs: Any) -> Mapping[str, Any]:
        declared = self._open.model.inputs
        if not isinstance(inputs, Mapping):
            listed = [inputs] if isinstance(inputs, np.ndarray) else inputs
            inputs = (
                dict(zip(declared, listed, strict=True)) if len(listed) == len(declared) else {}
            )
        if inputs.keys() != declared.keys():
            raise InvalidArgument(f"The model takes these inputs: {', '.join(declared)}.")
        named: Mapping[str, Any] = inputs
        return named


class Backend(base.Backend):
    """A device is ONNX's "CPU" or "CUDA:0", or any that `devmem.device` takes."""

    @classmethod
    def prepare(
        cls, model: ModelProto, device: Device | str = "CPU", **options: Any
    ) -> PreparedModel:
        # onnx's test runner passes its tolerances along.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return PreparedModel(model, _device(device), **options)

    @classmethod
    def is_compatible(cls, model: ModelProto, device: Device | str = "CPU", **_: Any) -> bool:
        try:
            runnable(model)
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def supports_device(cls, device: Device | str) -> bool:
        try:
            _device(device)
        except Error:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Sequence[Any],
        device: Device | str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Array, ...]:
        names = [name for name in node.input if name]
        if len(names) != len(inputs):
            raise InvalidArgument(f"The node takes {len(names)} inputs, not {len(inputs)}.")
        arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
        graph = helper.make_graph(
            [node],
            "node",
            [helper.make_value_info(name, host.type_of(x)) for name, x in arrays.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        version = options.pop("opset_version", 1 if node.domain else NEWEST_OPSET)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device, **options).run(arrays)


def _device(device: Device | str) -> Device:
    return registry.device(device.lower() if isinstance(device, str) else device)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
