"""Plain data as a table of rows. Reading one makes only the types that are listed here.

A row is a kind and its values. A value is a JSON scalar, or `[n]` for what row n made.
A record is written with the names of its fields, so a new field needs only a default.
"""

from __future__ import annotations

import dataclasses
import importlib
import math
from collections import namedtuple
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from devmem import errors
from devmem.memory.slot import Slot
from devmem.memory.weight_file import Stored, WeightFile
from devmem.runtime.executable import Executable
from devmem.runtime.kernels import LoadedKernel
from devmem.spec import Spec

Row = list[Any]
Fields = dict[str, list[str]]
"""For each type of record in a table, the names of its rows' values."""

_MODULES = {
    "hal.driver": "Binary",
    "memory.faults": "Check",
    "memory.slot": "Slot",
    "runtime.arithmetic": "Arithmetic Computed Operation Requirement",
    "runtime.executable": "Executable Operand Panel Part Piece Place PoolPlan Result Step",
    "runtime.flow": "Branch Flow ListStep Loop Output Read Register Routine Segment Stage",
    "runtime.report": "MemoryReport",
    "runtime.saved.content": "Content",
    "runtime.state": "Feed Follows StatePlan",
}
RECORDS = {name: f"devmem.{x}" for x, names in _MODULES.items() for name in names.split()}
"""Each type's module, which is imported only for a file that has it. The names never change."""
_SCALARS = frozenset({type(None), bool, int, str})
_COLLECTIONS = tuple, list, frozenset


class Encoder:
    """Its rows are complete once the constants that it has met are placed."""

    def __init__(self, beside: Container[WeightFile]) -> None:
        self.rows: list[Row] = []
        self.fields: Fields = {}
        self.code = bytearray()
        self.constants: list[tuple[Executable, list[Slot]]] = []
        self.files: dict[WeightFile, int] = {}
        """Those `beside` that it refers to, numbered from 1."""
        self._beside = beside
        self._weights: dict[Slot, Row] = {}
        self._seen: dict[int, tuple[Any, list[int]]] = {}
        self._equal: dict[str | bytes, list[int]] = {}

    def add(self, item: Any) -> Any:
        """Return the value that stands for it."""
        if type(item) in _SCALARS or (type(item) is float and math.isfinite(item)):
            return item
        if isinstance(item, str):
            return str.__str__(item)
        if id(item) not in self._seen:  # holding the item keeps its id from being reused
            self._seen[id(item)] = item, self._new(item)
        return self._seen[id(item)][1]

    def place(self, offsets: Mapping[Slot, int]) -> None:
        """These are the offsets of the constants among the file's weights."""
        for slot, row in self._weights.items():
            row.append(offsets[slot])

    def _new(self, item: Any) -> list[int]:
        if type(item) is Executable:
            self.constants.append((item, []))
        if type(item) is _WeightsOf:
            if (stored := item.slot.stored) and stored.file in self._beside:
                number = self.files.setdefault(stored.file, len(self.files) + 1)
                return self._append(["weights", stored.offset, number])
            self.constants[-1][1].append(item.slot)
            return self._append(self._weights.setdefault(item.slot, ["weights"]))
        if type(item) is bytes:
            if item not in self._equal:
                self._equal[item] = self._append(["bytes", len(self.code), len(item)])
                self.code += item
            return self._equal[item]
        kind, *parts = self._parts(item)
        row = [kind, *map(self.add, parts)]
        compare: object = type(item).__eq__
        if compare is object.__eq__ or isinstance(item, list | dict):  # it has an identity
            return self._append(row)
        if (key := repr(row)) not in self._equal:
            self._equal[key] = self._append(row)
        return self._equal[key]

    def _append(self, row: Row) -> list[int]:
        self.rows.append(row)
        return [len(self.rows) - 1]

    def _parts(self, item: Any) -> Row:
        kind = type(item)
        if kind in _COLLECTIONS:
            return [kind.__name__, *(sorted(item, key=repr) if kind is frozenset else item)]
        if RECORDS.get(name := kind.__name__) == kind.__module__:
            names = self.fields.setdefault(name, _fields_of(kind))
            values = {field: getattr(item, field) for field in names} | self._replaced(item)
            return [name, *values.values()]
        match item:
            case range():
                return ["range", item.start, item.stop, item.step]
            case dict():
                return ["dict", *(part for pair in item.items() for part in pair)]
            case Spec():
                return [
                    "spec",
                    (*(dict(enumerate(item.shape)) | dict(item.ranges)).values(),),
                    item.dtype,
                ]
            case tuple() if hasattr(item, "_fields"):
                return ["named", kind.__name__, tuple(item._fields), *item]
            case np.dtype() if item.kind in "biufO":  # the last is that of a list
                return ["dtype", item.name]
            case np.ndarray():
                return ["array", item.dtype, item.shape, item.tobytes()]
            case np.generic():
                return ["scalar", item.dtype, item.item()]
            case float():
                return ["float", repr(float(item))]
            case type() if issubclass(item, errors.Error):
                known = (x for x in item.__mro__ if x is getattr(errors, x.__name__, None))
                return ["error", next(known).__name__]
            case LoadedKernel():
                raise errors.Unsupported(
                    "This backend's kernels cannot be saved: its driver lacks the `binaries` hook."
                )
        raise errors.Unsupported(
            f"A saved program cannot hold a {kind.__name__}. Its results may be tensors, numbers, "
            "strings and None, in tuples, lists and dicts."
        )

    def _replaced(self, item: Any) -> dict[str, Any]:
        """A file holds the packed weights, and nothing of how they were made."""
        if type(item) is Slot:
            stored = _WeightsOf(item) if item.stored or item.role == "constant" else None
            return {"data": None, "stored": stored}
        return {"preparation": ()} if type(item) is Executable else {}


class _WeightsOf:
    def __init__(self, slot: Slot) -> None:
        self.slot = slot


def decode(
    rows: Iterable[Row], fields: Fields, code: bytes, starts: Sequence[tuple[WeightFile, int]]
) -> Any:
    """What the last row makes. `starts` has each file of weights, and where they begin in it.

    Raises:
        KeyError: A kind of row or a field is unknown to this release.
    """
    makers: dict[str, Callable[..., Any]] = {
        "tuple": lambda *items: items,
        "list": lambda *items: [*items],
        "frozenset": lambda *items: frozenset(items),
        "dict": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
        "range": range,
        "spec": Spec,
        "float": float,
        "bytes": lambda offset, size: code[offset : offset + size],
        "weights": lambda offset, n=0: Stored(starts[n][0], starts[n][1] + offset),
        "named": lambda name, names, *items: _named_tuple(name, names)(*items),
        "dtype": np.dtype,
        "array": lambda dtype, shape, content: np.frombuffer(content, dtype).reshape(shape),
        "scalar": lambda dtype, value: dtype.type(value),
        "error": {name: getattr(errors, name) for name in errors.__all__}.__getitem__,
    }
    makers |= {name: _maker(name, names) for name, names in fields.items()}
    made: list[Any] = []
    shared: dict[int | str, int | str] = {}  # JSON makes a new object for each occurrence
    for kind, *values in rows:
        for k, x in enumerate(values):
            if type(x) is list:
                values[k] = made[x[0]]
            elif type(x) is int or type(x) is str:
                values[k] = shared.setdefault(x, x)
        made.append(makers[kind](*values))
    return made[-1]


def _fields_of(kind: Any) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.init]
    return list(kind._fields)


def _maker(name: str, names: list[str]) -> Callable[..., Any]:
    kind = getattr(importlib.import_module(RECORDS[name]), name)
    declared = _fields_of(kind)
    if unknown := [field for field in names if field not in declared]:
        raise KeyError(f"{name}.{unknown[0]}")
    if names == declared and issubclass(kind, tuple):
        return kind  # type: ignore[no-any-return]
    return partial(_by_name, kind, names)


def _by_name(kind: Any, names: list[str], *values: Any) -> Any:
    return kind(**dict(zip(names, values, strict=True)))


@cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)
