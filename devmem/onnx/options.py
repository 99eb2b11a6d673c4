"""ONNX Runtime's options and execution providers, and what they mean for devmem."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from devmem.errors import BackendUnavailable, InvalidArgument, InvalidState, Unsupported
from devmem.memory.device import Device
from devmem.runtime import registry

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_SUFFIX = "ExecutionProvider"
_CHANGE_RESULTS = ("session.set_denormal_as_zero", "optimization.enable_gelu_approximation")


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """Those that tune only ONNX Runtime's speed, memory or logs are kept, and have no effect."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    entries: dict[str, str] = field(default_factory=dict)
    initializers: dict[str, Any] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self.entries:
            raise InvalidState(f"The options have no entry {key!r}.")
        return self.entries[key]

    def add_initializer(self, name: str, value: Any) -> None:
        """Replace one of the model's weights by an array or an `OrtValue`."""
        self.initializers[name] = value.numpy() if hasattr(value, "numpy") else value

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        """A hint that devmem has no need of: the first call fixes the sizes."""

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name

    def register_custom_ops_library(self, path: str) -> None:
        raise Unsupported(f"devmem cannot run the operators in {path}, built for ONNX Runtime.")


@dataclass(slots=True)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """These concern ONNX Runtime's arenas and streams."""


def check_options(options: Any) -> None:
    """Refuse all that devmem cannot honour, in its own `SessionOptions` or ONNX Runtime's."""
    refused = ["optimized_model_filepath"] if options.optimized_model_filepath else []
    for key in _CHANGE_RESULTS:
        with suppress(RuntimeError):  # the entry is not set
            refused += [key] if options.get_session_config_entry(key) == "1" else []
    if refused:
        raise Unsupported(f"devmem cannot honour these options: {', '.join(refused)}.")


def provider_of(device: Device) -> str:
    return device.backend.upper() + _SUFFIX


def chosen_device(
    providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> Device:
    """Return the device of the first provider that has one. As in ONNX Runtime, the CPU is last."""
    if not providers:
        return registry.device()
    if isinstance(providers, str) or len(provider_options or providers) != len(providers):
        raise InvalidArgument("Give a list of providers, and provider_options for each or none.")
    for k, provider in enumerate(providers):
        name, options = (provider, {}) if isinstance(provider, str) else provider
        number = (provider_options[k] if provider_options else options).get("device_id", 0)
        try:
            return registry.device(f"{name.removesuffix(_SUFFIX)}:{number}")
        except BackendUnavailable as error:
            warnings.warn(f"{name} is not available. {error}", UserWarning, stacklevel=4)
    return registry.device("cpu")


def get_available_providers() -> list[str]:
    """One for each backend that has a device. That of the default device is first."""
    return [*dict.fromkeys(map(provider_of, [registry.device(), *registry.devices()]))]


def get_device() -> str:
    return "GPU" if registry.device().kind == "gpu" else "CPU"


def set_default_logger_severity(severity: int) -> None:
    """devmem logs through Python's logger "devmem"."""


def disable_telemetry_events() -> None:
    """devmem sends none."""
