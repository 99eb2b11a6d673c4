"""What a function can reach: its closure, its globals, and what those hold in turn.

Of objects, classes and modules, only the attributes that the code names count. The search ends at
the code of libraries, and at objects that show no contents.
"""

import functools
import sys
import sysconfig
from abc import ABCMeta
from collections import deque
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from devmem.memory.region import Region
from devmem.memory.tensor import Tensor
from devmem_shaders.python_state import OWN_PACKAGES, PLAIN_TYPES, names_in

Contents = dict[Any, Any]
PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
}
"""Types that are made from these attributes."""
_WRAPPED = ("__wrapped__", "function", "func")
_BY_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}


class Reach:
    def __init__(self, function: Callable[..., Any]) -> None:
        inner = function.func if isinstance(function, functools.partial) else function
        self._home = _package_of(inner)
        self._names = {*_WRAPPED}
        self.found: dict[int, tuple[Any, Contents]] = {}
        """By id, each object that can change or leads to one. Arrays and tensors have {}."""
        known = 0
        while known < len(self._names):  # the code that it finds names more attributes
            known = len(self._names)
            self._search(function)

    def _search(self, function: Callable[..., Any]) -> None:
        self.found, pending = {}, [function]
        while pending:
            item = pending.pop()
            if type(item) in PLAIN_TYPES or id(item) in self.found:
                continue
            if (contents := self.contents(item)) is not None:
                self.found[id(item)] = item, contents
                pending += contents.values()
                if isinstance(item, FunctionType) and self.is_users(item):
                    self._names.update(names_in(item.__code__))
                if any(isinstance(x, type) and k != "__class__" for k, x in contents.items()):
                    self._names |= _CONSTRUCTORS

    def names(self, name: str) -> bool:
        """Whether the user's code has this global or attribute in it."""
        return name in self._names

    def contents(self, item: Any) -> Contents | None:
        """What the object holds now. None if that cannot change, or cannot be seen."""
        kind = type(item)
        if issubclass(kind, np.ndarray):
            return None if item.dtype.hasobject else {}
        if issubclass(kind, Tensor):
            return {} if isinstance(item.storage, Region) else None
        if issubclass(kind, dict):
            return dict(enumerate(chain.from_iterable([*item.items()])))
        if issubclass(kind, tuple | list | set | deque):
            return dict(enumerate([*item]))
        if kind in PARTS:
            return {name: getattr(item, name) for name in PARTS[kind]}
        if kind is BuiltinMethodType:
            return {"__self__": item.__self__}
        if kind is CellType:
            return {} if item == CellType() else {"cell_contents": item.cell_contents}
        if kind is FunctionType:
            return self._of_function(item)
        if issubclass(kind, ModuleType):
            return self._named(vars(item)) if self.is_users(item) else None
        if issubclass(kind, type):
            ordinary = kind in (type, ABCMeta) and not issubclass(item, tuple | BaseException)
            return self._of_class(item) if ordinary and self.is_users(item) else None
        return self._of_instance(item)

    def is_users(self, code: Any) -> bool:
        package = _package_of(code)
        return package not in OWN_PACKAGES and (package == self._home or not _installed(package))

    def _of_function(self, function: FunctionType) -> Contents:
        contents: Contents = {"__closure__": function.__closure__}
        if self.is_users(function):
            scope = function.__globals__
            names = scope.keys() & names_in(function.__code__)
            contents |= {("global", name): scope[name] for name in names}
            contents |= {
                name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__")
            }
            contents |= self._named(vars(function))
        return contents

    def _of_class(self, kind: type) -> Contents:
        special = {
            name: method
            for name, method in vars(kind).items()
            if _is_special(name) and name not in _CONSTRUCTORS and isinstance(method, FunctionType)
        }
        return {"__bases__": kind.__bases__, **special, **self._named(vars(kind))}

    def _of_instance(self, item: Any) -> Contents | None:
        attributes = attributes_of(item)
        if _package_of(type(item)) in OWN_PACKAGES:  # such as a user's kernel
            return {name: attributes[name] for name in _WRAPPED if name in attributes} or None
        if attributes or self.is_users(type(item)):
            return {"__class__": type(item), **self._named(attributes)}
        return None

    def _named(self, attributes: Any) -> Contents:
        everything = not self._names.isdisjoint(_BY_REFLECTION)
        return {
            name: value
            for name, value in [*attributes.items()]
            if name in self._names or (everything and not _is_special(name))
        }


def attributes_of(item: Any) -> dict[str, Any]:
    """Those in its dictionary and in its slots. None of the object's own code runs."""
    state: Any = object.__getstate__(item) if _has_slots(type(item)) else None
    slots = state[1] if isinstance(state, tuple) else {}
    own = object.__getattribute__(item, "__dict__") if type(item).__dictoffset__ else {}
    return {**own, **slots}


def _has_slots(kind: type) -> bool:
    return any(
        "__slots__" in vars(base) and MemberDescriptorType in map(type, vars(base).values())
        for base in kind.__mro__
    )


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _package_of(code: Any) -> str:
    if isinstance(code, FunctionType):  # a decorator's wrapper claims the module of what it wraps
        name = code.__globals__.get("__name__")
    else:
        name = code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", "")
    return str(name).partition(".")[0]


@functools.cache
def _installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    folders = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
    in_library = file.startswith(folders) or "site-packages" in file or "dist-packages" in file
    is_standard = package in sys.stdlib_module_names
    return package != "__main__" and (is_standard or in_library or _in_a_record(Path(file)))


def _in_a_record(file: Path) -> bool:
    """Whether an installer lists it, as `pip install --target` does in a folder of any name."""
    folder = file.parent.parent if file.stem == "__init__" else file.parent
    start = f"{file.relative_to(folder).as_posix()},".encode()
    records = folder.glob("*.dist-info/RECORD")
    return any(line.startswith(start) for x in records for line in x.read_bytes().splitlines())
