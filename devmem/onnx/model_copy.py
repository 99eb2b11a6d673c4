"""The cache's own copy of a model as it was read. It is a pickle, so it never leaves the cache."""

from __future__ import annotations

import io
import pickle
import struct
import zlib
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from devmem.memory.spill import Spill, pieces
from devmem.memory.weight_file import WeightFile

if TYPE_CHECKING:
    from devmem.onnx.model import Model

_ALIGNMENT = 64
_END = struct.Struct("<QI")
"""After the arrays and the pickle: where the pickle starts, and a checksum of all before it."""


def write(model: Model, file: IO[bytes]) -> None:
    checksum = 0
    written: dict[int, tuple[Any, ...]] = {}

    def append(data: Any) -> None:
        nonlocal checksum
        checksum = zlib.crc32(data, checksum)
        file.write(data)

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if type(item) is not np.ndarray or not item.size or item.dtype.kind not in "biuf":
                return None
            if id(item) not in written:
                written[id(item)] = item, item.shape, item.dtype.str, file.tell()
                for _, piece in pieces(item):
                    append(piece.data)
                append(bytes(-file.tell() % _ALIGNMENT))
            return written[id(item)][1:]

    Pickler(text := io.BytesIO(), protocol=5).dump(model)
    start = file.tell()
    append(text.getvalue() + struct.pack("<Q", start))
    file.write(struct.pack("<I", checksum))


def read(file: WeightFile) -> Model | None:
    """None if it is damaged. The arrays stay in the file."""
    if (size := file.nbytes - _END.size) <= 0:
        return None
    file.read_into(size, end := np.empty(_END.size, np.uint8))
    start, expected = _END.unpack(end.data)
    if file.checksum(0, size + 8) != expected:
        return None
    spill, arrays = Spill.of(file.descriptor), dict[int, Any]()

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: Any) -> Any:
            shape, dtype, offset = place
            return arrays.setdefault(offset, np.ndarray(shape, dtype, spill, offset))

    model: Model = Unpickler(io.BytesIO(spill[start:size])).load()
    return model
