"""Finds backends through their entry points, and loads each only when it is needed."""

import importlib
import os
import warnings
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, TypeVar, cast

from devmem.errors import BackendUnavailable, DtypeError, Error
from devmem.hal.driver import API_VERSION, Backend
from devmem.hal.forks import starting
from devmem.hal.locks import Lock
from devmem.memory.context import require_device
from devmem.memory.device import Device
from devmem.memory.manager import MemoryManager

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")

ENTRY_POINT_GROUP = "devmem.backends"
_HOST, _HOST_PLUGIN = "cpu", "devmem_cpu"

_loaded: dict[str, list[Device] | BackendUnavailable] = {}
_lock = Lock()


def backends() -> list[str]:
    """The names of the installed backends, whether or not they can start."""
    return sorted(_entry_points())


def devices() -> list[Device]:
    """Every usable device."""
    return [device for name in backends() for device in _usable(name)]


def unavailable() -> dict[str, str]:
    """For each backend that cannot start, the cause and the remedy."""
    results = {name: _load(name) for name in backends()}
    return {name: str(found) for name, found in results.items() if not isinstance(found, list)}


def device(name: "str | Device | None" = None) -> Device:
    """The device called "vulkan" or "cuda:1".

    Without a name: `DEVMEM_DEVICE` if it is set, else a GPU that beats the CPU, else "cpu".
    """
    if isinstance(name, Device):
        return name
    return _default() if name is None else _named(name, _load)


def devices_for_loading(name: "str | Device") -> list[Device]:
    """That device, or all of that backend's. They may lack a compiler."""
    if isinstance(name, Device):
        return [name]
    first = _named(name, _discovered)
    return [first] if ":" in name else cast(list[Device], _discovered(first.backend))


def _named(name: str, load: Callable[[str], list[Device] | BackendUnavailable]) -> Device:
    backend, _, number = str(name).strip().lower().partition(":")
    if backend != _HOST and backend not in _entry_points():
        raise BackendUnavailable(f"Unknown backend {name!r}. Installed: {', '.join(backends())}.")
    found = load(backend)
    if not isinstance(found, list):
        raise BackendUnavailable(f"Cannot use {backend}: {found}") from found
    for candidate in found:
        if candidate.id == f"{backend}:{number or 0}":
            return candidate
    choices = ", ".join(f"{candidate.id} ({candidate.name})" for candidate in found)
    raise BackendUnavailable(f"There is no device {name!r}. Choose from {choices}.")


def manager_for(name: Device | str | None, manager: MemoryManager | None) -> MemoryManager:
    if manager is None:
        return MemoryManager(device(name))
    if not isinstance(manager, MemoryManager):
        raise DtypeError(f"Expected a MemoryManager, not {manager!r}.")
    if name is not None:
        require_device(manager.device, device(name))
    return manager


def _default() -> Device:
    if chosen := os.environ.get("DEVMEM_DEVICE"):
        try:
            return device(chosen)
        except BackendUnavailable as error:
            raise BackendUnavailable(f"DEVMEM_DEVICE is {chosen!r}. {error}") from error
    for name in _by_preference():
        gpus = (device for device in _usable(name) if device.kind == "gpu")
        for gpu in sorted(gpus, key=lambda gpu: not gpu.adapter.is_large_gpu):
            if gpu.adapter.is_large_gpu or _beats_the_cpu(gpu):
                return gpu
    return device(_HOST)


@cache
def _beats_the_cpu(gpu: Device) -> bool:
    def rate(device: Device) -> float:
        # An instance of its own leaves the device unopened, and so usable after a fork.
        with device.reopen(guarded=False) as twin:
            return twin.extensions.rate_of(twin, "arithmetic")

    if not _usable(_HOST):
        return True
    try:
        speed = rate(gpu)
    except (Error, NotImplementedError) as error:
        message = f"{gpu.id} is not the default device, since it failed to run a kernel: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
        return False
    return speed > rate(device(_HOST))


@cache
def _by_preference() -> list[str]:
    def preference(name: str) -> int:
        found = _attempt(name, lambda: int(_plugin(name).preference))
        return found if isinstance(found, int) else 0

    return sorted(backends(), key=preference, reverse=True)


@cache
def _entry_points() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points

    # devmem's own come last, so that no other package can take over their names.
    entries = sorted(
        entry_points(group=ENTRY_POINT_GROUP),
        key=lambda entry: entry.dist is not None and entry.dist.name == "devmem",
    )
    return {entry.name.lower(): entry for entry in entries}


def _usable(name: str) -> list[Device]:
    found = _load(name)
    return found if isinstance(found, list) else []


def _load(name: str) -> list[Device] | BackendUnavailable:
    found = _discovered(name)
    if isinstance(found, list) and (missing := found[0].adapter.missing_compiler):
        return BackendUnavailable(missing)
    return found


def _discovered(name: str) -> list[Device] | BackendUnavailable:
    def load() -> list[Device] | BackendUnavailable:
        if name not in _loaded:
            _loaded[name] = _attempt(name, lambda: _discover(name))
        return _loaded[name]

    # A plugin may ask for another backend's device while it lists its own.
    return load() if name in _loaded or _lock.reentered else _lock.call(load)


def _attempt(name: str, action: Callable[[], T]) -> T | BackendUnavailable:
    """Run a plugin's code. However it fails, it must harm no other."""
    try:
        return action()
    except BackendUnavailable as error:
        return error
    except (Exception, SystemExit) as error:
        failure = BackendUnavailable(
            f"Its plugin, {_entry_points()[name].value}, failed with "
            f"{type(error).__name__}: {error}. Reinstall or remove its package."
        )
        failure.__cause__ = error
        return failure


def _plugin(name: str) -> Backend:
    if name == _HOST:  # reading the entry points takes longer than the rest of a start
        return cast(Backend, importlib.import_module(_HOST_PLUGIN).backend)
    entry = _entry_points()[name]
    backend = entry.load()
    if not isinstance(backend, Backend):
        raise BackendUnavailable(
            f"Its entry point, {entry.value}, must name an instance of devmem.vendor.Backend."
        )
    version = getattr(backend, "api_version", None)
    if version != API_VERSION:
        raise BackendUnavailable(
            f"Its plugin was written for version {version} of the backend API, but this devmem "
            f"has version {API_VERSION}. Install a release of the plugin that matches."
        )
    return backend


def _discover(name: str) -> list[Device]:
    backend = _plugin(name)
    with starting(backend):
        adapters = sorted(backend.adapters(), key=lambda adapter: adapter.kind != "gpu")
    if not adapters:
        raise BackendUnavailable("Its driver found no device. Install your hardware's driver.")
    return [Device(name, number, backend, adapter) for number, adapter in enumerate(adapters)]
