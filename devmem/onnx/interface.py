"""What a model takes and gives, as plain data that needs no onnx package."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from devmem.errors import DtypeError, ShapeError, Unsupported
from devmem.spec import Dtype


class Input(NamedTuple):
    dtype: Dtype
    shape: tuple[int | str, ...] | None
    """A string stands for a size that each call chooses. None means any rank."""


@dataclass
class NodeArg:
    """An input or an output, in ONNX Runtime's form."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass
class Interface:
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    """Weights that the file also lists as inputs."""
    metadata: ModelMetadata

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Interface:
        """The reverse of `dataclasses.asdict`."""
        names = "inputs", "outputs", "overridable"
        inputs, outputs, overridable = ([NodeArg(**x) for x in fields[name]] for name in names)
        return cls(inputs, outputs, overridable, ModelMetadata(**fields["metadata"]))


class UnknownRank(ShapeError):
    """A model cannot be compiled before the ranks of its inputs are given."""


class NotATensor(UnknownRank, Unsupported):
    """Nor can it before it is known what its sequences and optionals hold."""


def check_input(name: str, declared: Input, value: Any) -> None:
    if value.dtype != declared.dtype:
        raise DtypeError(f"Input {name} must be {declared.dtype}, not {value.dtype}.")
    shape = value.shape
    wanted = shape if declared.shape is None else declared.shape
    if len(wanted) != len(shape) or any(
        isinstance(size, int) and size != given for size, given in zip(wanted, shape, strict=True)
    ):
        sizes = ", ".join(map(str, wanted))
        raise ShapeError(f"Input {name} must have the shape ({sizes}), not {shape}.")


def as_array(name: str, dtype: Dtype, value: Any) -> NDArray[Any]:
    """Return an array as it is, and Python's numbers and lists in the input's dtype."""
    if not isinstance(value, list | tuple | int | float) or isinstance(value, np.generic):
        return np.asarray(value)
    try:
        given, array = np.array(value), np.array(value, dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise DtypeError(f"Input {name} must hold {dtype} in a regular shape: {error}") from None
    if given.dtype.kind not in "biuf" or (dtype.kind != "f" and (given != array).any()):
        raise DtypeError(f"Input {name} holds values that are not {dtype}.")
    return array
