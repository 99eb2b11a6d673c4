"""Finds backends through their entry points, and loads each only when it is needed."""

import os
import threading
from functools import cache
from typing import TYPE_CHECKING

from devmem.device import Device
from devmem.driver import API_VERSION
from devmem.errors import BackendUnavailable

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "devmem.backends"
_HOST = "cpu"

_loaded: dict[str, list[Device] | BackendUnavailable] = {}
_lock = threading.RLock()


def backends() -> list[str]:
    """The names of the installed backends, whether or not they can start."""
    return sorted(_entry_points())


def devices() -> list[Device]:
    """Every usable device."""
    results = map(_load, backends())
    return [device for found in results if isinstance(found, list) for device in found]


def unavailable() -> dict[str, str]:
    """For each backend that cannot start, the cause and the remedy."""
    results = {name: _load(name) for name in backends()}
    return {name: str(found) for name, found in results.items() if not isinstance(found, list)}


def device(name: "str | Device | None" = None) -> Device:
    """The device called "vulkan" or "cuda:1".

    Without a name: `DEVMEM_DEVICE` if it is set, else a real GPU if there is one, else "cpu".
    """
    if isinstance(name, Device):
        return name
    if name is None:
        name = os.environ.get("DEVMEM_DEVICE") or None
    if name is None:
        gpus = (device for device in devices() if device.kind == "gpu")
        return next(gpus, None) or device(_HOST)
    backend, _, number = str(name).strip().lower().partition(":")
    if backend not in _entry_points():
        raise BackendUnavailable(f"Unknown backend {name!r}. Installed: {', '.join(backends())}.")
    found = _load(backend)
    if not isinstance(found, list):
        raise BackendUnavailable(f"Cannot use {backend}: {found}") from found
    for candidate in found:
        if candidate.id == f"{backend}:{number or 0}":
            return candidate
    choices = ", ".join(f"{candidate.id} ({candidate.name})" for candidate in found)
    raise BackendUnavailable(f"There is no device {name!r}. Choose from {choices}.")


@cache
def _entry_points() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points

    return {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def _load(name: str) -> list[Device] | BackendUnavailable:
    with _lock:
        if name not in _loaded:
            try:
                _loaded[name] = _discover(name)
            except BackendUnavailable as error:
                _loaded[name] = error
            except (Exception, SystemExit) as error:  # a broken plugin must harm no other
                failure = _loaded[name] = BackendUnavailable(
                    f"Its plugin, {_entry_points()[name].value}, failed with "
                    f"{type(error).__name__}: {error}. Reinstall or remove its package."
                )
                failure.__cause__ = error
        return _loaded[name]


def _discover(name: str) -> list[Device]:
    backend = _entry_points()[name].load()
    version = getattr(backend, "api_version", None)
    if version != API_VERSION:
        raise BackendUnavailable(
            f"Its plugin was written for version {version} of the backend API, but this devmem "
            f"has version {API_VERSION}. Install a release of the plugin that matches."
        )
    adapters = sorted(backend.adapters(), key=lambda adapter: adapter.kind != "gpu")
    if not adapters:
        raise BackendUnavailable("Its driver found no device. Install your hardware's driver.")
    return [Device(name, number, backend, adapter) for number, adapter in enumerate(adapters)]
