"""Programs travel without devices. The receiver compiles each once, on its own default device."""

from __future__ import annotations

import hashlib
import importlib
import io
import pickle
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import cloudpickle

from devmem.compiler.fixed_function import FixedFunction
from devmem.errors import Error, InvalidArgument
from devmem.hal.locks import Lock
from devmem.launch.operator import Operator
from devmem.memory.device import Device
from devmem.memory.manager import MemoryManager
from devmem.memory.tensor import Tensor
from devmem.runtime import registry
from devmem.runtime.program import BuiltProgram
from devmem_shaders import Kernel

_MOST_PROGRAMS = 8
_building = Lock()
_digests: weakref.WeakKeyDictionary[Portable, str] = weakref.WeakKeyDictionary()
"""A program never changes, but its pickles can: each copy of a class gets a random name."""


class Portable:
    """A program, as far as pickling is concerned."""

    remake: Callable[[MemoryManager], Any]
    """Compiles it again for another manager, which may be on another device."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe.program, (Recipe.of(self),)


@dataclass(frozen=True)
class Recipe:
    """A program as bytes. Unpickling a recipe starts no driver, so a scheduler can pass it on."""

    digest: str
    content: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, program: Portable) -> Recipe:
        program = _compiled(program)
        try:
            content = _Pickler.dumps(program, by_value=True)
        except InvalidArgument:  # a module may hold a lock, say, and the receiver can import it
            content = _Pickler.dumps(program, by_value=False)
        return cls(_digests.setdefault(program, hashlib.sha256(content).hexdigest()), content)

    def program(self) -> Any:
        return _building.call(_build, self)


@lru_cache(maxsize=_MOST_PROGRAMS)
def _build(recipe: Recipe) -> Portable:
    program: Portable = pickle.loads(recipe.content)
    return program


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    by_value: bool
    """Whether importable code takes its globals along."""

    @classmethod
    def dumps(cls, program: Portable, *, by_value: bool) -> bytes:
        file = io.BytesIO()
        pickler = cls(file, protocol=5)
        pickler.by_value = by_value
        try:
            pickler.dump(program)
        except Error:
            raise
        except (TypeError, ValueError, pickle.PicklingError) as error:
            raise InvalidArgument(f"The program's function cannot be pickled: {error}") from error
        return file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FixedFunction):
            return FixedFunction, (obj.restored(by_value=self.by_value), obj.first)
        if isinstance(obj, BuiltProgram) and isinstance(program := _compiled(obj), Portable):
            return _compile, (program.remake,)
        if isinstance(obj, Device):
            return registry.device, ()
        if isinstance(obj, Tensor):
            return Device.tensor, (obj.device, obj.numpy())
        # Passes tell operators apart by identity, and a device keeps one build of each kernel.
        if isinstance(obj, Operator) and (name := _importable_name(obj, obj.lower)):
            return _find, name
        if isinstance(obj, Kernel) and (name := _importable_name(obj, obj.function)):
            return _find, name
        return super().reducer_override(obj)


def _compiled(program: Any) -> Any:
    """A model from the cache makes its compiler on demand."""
    return program.compiler() if hasattr(program, "compiler") else program


def _importable_name(wrapper: object, function: Any) -> tuple[str, str] | None:
    module, name = function.__module__, function.__qualname__
    by_value = ["__main__", *cloudpickle.list_registry_pickle_by_value()]
    if any(f"{module}.".startswith(f"{package}.") for package in by_value):
        return None
    return (module, name) if getattr(sys.modules.get(module), name, None) is wrapper else None


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _compile(remake: Any) -> Any:
    return remake(MemoryManager(registry.device()))
