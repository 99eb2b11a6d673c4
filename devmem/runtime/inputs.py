"""From the arguments of a call to signatures and memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from devmem.memory.context import require_device
from devmem.memory.region import Region
from devmem.memory.tensor import Tensor
from devmem.spec import Signature
from devmem_shaders.types import ELEMENT_TYPES

if TYPE_CHECKING:
    from devmem.memory.device import Device

InputData = Region | ndarray[Any, Any]
"""An input's elements. An array serves for one run."""
Signatures = tuple[Signature, ...]


def on_device(device: Device, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return device.tensor(value)
    require_device(device, value.device)
    return value


def described(names: Iterable[str], signatures: Signatures) -> str:
    shapes = [f"{name} {x[0]}" for name, x in zip(names, signatures, strict=False)]
    return ", ".join(shapes[:4] + ["..."] * (len(shapes) > 4))


def gather(device: Device, values: Sequence[Any]) -> tuple[Signatures, list[InputData]]:
    """The signatures of inputs, and where their elements are. Stored tensors are converted."""
    signatures: list[Signature] = []
    sources: list[Any] = []
    converted: dict[int, Tensor] = {}
    for x in values:
        if type(x) is not Tensor or x.device is not device:
            if type(x) is ndarray and (dtype := x.dtype) in ELEMENT_TYPES:
                signatures.append((x.shape, dtype, True))
                sources.append(x)
                continue
            if id(x) not in converted:
                converted[id(x)] = on_device(device, x).operand()
            x = converted[id(x)]
        signatures.append(x.signature or x.note_signature())
        sources.append(x.storage)  # a region, since it has a signature
    return tuple(signatures), sources
