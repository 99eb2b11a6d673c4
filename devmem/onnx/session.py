"""`InferenceSession`: ONNX Runtime's class, on top of `load`."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from devmem.errors import DtypeError, InvalidArgument, InvalidState, Unsupported
from devmem.memory.tensor import Tensor
from devmem.onnx.interface import ModelMetadata, NodeArg, UnknownRank, as_array
from devmem.onnx.options import (
    Providers,
    SessionOptions,
    check_options,
    chosen_device,
    provider_of,
)
from devmem.runtime import registry
from devmem.spec import Dtype

if TYPE_CHECKING:
    from devmem.onnx.model import ModelSource
    from devmem.onnx.open_model import OpenModel
    from devmem.onnx.program import ModelProgram

_WITHOUT_EFFECT = ("disabled_optimizers", "enable_fallback", "read_config_from_model")


class InferenceSession:
    """Runs a model on NumPy arrays. Other keywords, such as `device`, are those of `load`."""

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._session_options = sess_options or SessionOptions()
        check_options(self._session_options)
        self._source = path_or_bytes
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = str(path_or_bytes) if is_path else None  # optimum reads it
        self._options = {name: x for name, x in options.items() if name not in _WITHOUT_EFFECT}
        if initializers := getattr(self._session_options, "initializers", None):
            self._options["constants"] = {**initializers, **options.get("constants", {})}
        self.set_providers(providers, provider_options)

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Load the model again, for the device of these providers."""
        from devmem.onnx.loading import load

        options = dict(self._options)
        named = options.pop("device", None)
        device = registry.device(named) if named else chosen_device(providers, provider_options)
        self._open: OpenModel | None = None
        self._optional: set[str] = set()
        try:
            self.program: ModelProgram | None = load(self._source, device, **options)
            """If the file leaves a rank or a length open, it is that of the latest run."""
        except UnknownRank:
            from devmem.onnx.compiling import runnable
            from devmem.onnx.open_model import OpenModel

            self.program, model = None, runnable(self._source, options.pop("constants", None))
            self._open = OpenModel(model, partial(load, device=device, **options))
            self._optional = {name for name, x in model.containers.items() if "optional" in x}
            self._interface, declared = model.interface, model.inputs
        else:
            self._interface, declared = self.program.interface, self.program.declared
        self.device = device
        self._dtypes = {name: each.dtype for name, each in declared.items()}
        self._positions = {each.name: k for k, each in enumerate(self._interface.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Return the named outputs, or all of them, as new arrays."""
        if run_options is not None and run_options.terminate:
            raise InvalidState("The run was not started, since `terminate` is set.")
        if input_feed.keys() != self._dtypes.keys():
            self._check_names(input_feed)
        if output_names and (unknown := [x for x in output_names if x not in self._positions]):
            raise InvalidArgument(
                f"The model has no output {', '.join(unknown)}. "
                f"It has {', '.join(self._positions)}."
            )
        if self._open:
            self.program, inputs = self._open.prepared(input_feed)
        else:
            inputs = []
            for name, dtype in self._dtypes.items():
                is_plain = type(x := input_feed[name]) is np.ndarray and x.dtype == dtype
                inputs.append(x if is_plain else _checked(name, dtype, x))
        assert self.program
        results = self.program(*inputs)
        results = results if len(self._interface.outputs) > 1 else [results]
        if output_names:
            results = [results[self._positions[name]] for name in output_names]
        return [*map(_on_the_host, results)]

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        if weights := [each.name for each in self._interface.overridable if each.name in feed]:
            raise Unsupported(
                f"A run cannot replace a weight ({', '.join(weights)}). "
                "Give it to the session, in `constants=`."
            )
        given = {*feed, *self._optional}
        problems = [f"{name} is missing" for name in self._dtypes if name not in given]
        problems += [f"{name} is unknown" for name in feed if name not in self._dtypes]
        if problems:
            names = ", ".join(self._dtypes)
            raise InvalidArgument(f"The model takes {names}: {', '.join(problems)}.")

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._interface.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return copy.deepcopy(self._interface.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._interface.metadata)

    def get_providers(self) -> list[str]:
        return [provider_of(self.device)]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider_of(self.device): {"device_id": self.device.id.partition(":")[2]}}

    def get_session_options(self) -> Any:
        return self._session_options

    def disable_fallback(self) -> None:
        """A session never moves to another device by itself."""

    def end_profiling(self) -> str:
        """With `enable_profiling`, write a trace for the latest sizes, and return its path."""
        if not (self._session_options.enable_profiling and self.program):
            return ""
        prefix = self._session_options.profile_file_prefix
        path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        self.program.profile().save_trace(path)
        return path


def _checked(name: str, dtype: Dtype, value: Any) -> Any:
    value = value if isinstance(value, np.ndarray | Tensor) else as_array(name, dtype, value)
    if value.dtype != dtype:
        raise DtypeError(f"Input {name} must be {dtype}, not {value.dtype}.")
    return value


def _on_the_host(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.numpy()
    return result and [*map(_on_the_host, result)]  # a sequence, or an optional that is empty
