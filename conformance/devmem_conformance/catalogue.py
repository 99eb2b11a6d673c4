"""What a case is, and where cases are found."""

import importlib
import inspect
import itertools
import pkgutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from devmem import Device

LEVELS = ("memory", "kernels", "operators", "programs")
"""In the order in which a new backend can pass them."""
_PACKAGE = "devmem_conformance.cases"


class MissingCapability(Exception):
    """The device declares that it lacks something optional. The case neither passes nor fails."""


def require(available: object, capability: str) -> None:
    """End the case as unsupported unless `available`. Name the capability, never a vendor."""
    if not available:
        raise MissingCapability(capability)


@dataclass(frozen=True)
class Case:
    """A function of a device, with one value for each of its parameters."""

    id: str
    """level/area/name, or level/area/name[values]."""
    function: Callable[..., None]
    arguments: Mapping[str, Any]
    quick: bool

    @property
    def area(self) -> str:
        return "/".join(self.id.split("/")[:2])

    def matches(self, pattern: str) -> bool:
        """Whether `pattern` is this case's id, or its level, area or function."""
        pattern = pattern.rstrip("/")
        return self.id == pattern or self.id.startswith((f"{pattern}/", f"{pattern}["))

    def run(self, device: Device, seed: int = 0) -> None:
        arguments = dict(self.arguments)
        if "rng" in inspect.signature(self.function).parameters:
            arguments["rng"] = np.random.default_rng([seed, zlib.crc32(self.id.encode())])
        self.function(device, **arguments)


_registered: dict[str, dict[str, Case]] = {}


def case(
    *, quick: bool | Literal["first"] = False, **parameters: Iterable[Any]
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a case for each combination of the parameters' values.

    A parameter's values are a sequence, or a dict from labels to values. A function that takes
    `rng` gets a generator seeded by the case's id. `quick` puts all combinations into `--quick`,
    or only the "first".
    """
    choices = [_labelled(values) for values in parameters.values()]

    def register(function: Callable[..., None]) -> Callable[..., None]:
        area = function.__module__.removeprefix(f"{_PACKAGE}.").replace(".", "/")
        cases = _registered.setdefault(function.__module__, {})
        for number, combination in enumerate(itertools.product(*choices)):
            labels = ",".join(label for label, _ in combination)
            name = f"{area}/{function.__name__}" + (f"[{labels}]" if labels else "")
            if name in cases:
                raise ValueError(f"Two cases are called {name}.")
            arguments = dict(zip(parameters, (value for _, value in combination), strict=True))
            is_quick = number == 0 if quick == "first" else bool(quick)
            cases[name] = Case(name, function, arguments, is_quick)
        return function

    return register


def all_cases() -> list[Case]:
    found: list[Case] = []
    for level in LEVELS:
        package = importlib.import_module(f"{_PACKAGE}.{level}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
            found += _registered.get(module.name, {}).values()
    return found


def _labelled(values: Iterable[Any]) -> list[tuple[str, Any]]:
    if isinstance(values, Mapping):
        return list(values.items())
    return [(_label(value), value) for value in values]


def _label(value: Any) -> str:
    if isinstance(value, tuple):
        return "x".join(map(_label, value))
    return str(getattr(value, "__name__", value))
