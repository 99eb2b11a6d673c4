"""The cache's own copy of a model as it was read. It is a pickle, so it never leaves the cache."""

from __future__ import annotations

import hashlib
import io
import pickle
import struct
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from devmem.memory.spill import Spill, pieces
from devmem.memory.weight_file import WeightFile

if TYPE_CHECKING:
    from devmem.onnx.model import Model

_ALIGNMENT = 64
_END = struct.Struct("<Q32s")
"""After the arrays and the pickle: where the pickle starts, and a digest of all before it."""
_SEAL_BYTES = 32


def write(model: Model, file: IO[bytes]) -> None:
    written: dict[int, tuple[Any, ...]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if type(item) is not np.ndarray or not item.size or item.dtype.kind not in "biuf":
                return None
            if id(item) not in written:
                written[id(item)] = item, item.shape, item.dtype.str, file.tell()
                for _, piece in pieces(item):
                    file.write(piece.data)
                file.write(bytes(-file.tell() % _ALIGNMENT))
            return written[id(item)][1:]

    Pickler(text := io.BytesIO(), protocol=5).dump(model)
    start = file.tell()
    file.write(text.getvalue() + struct.pack("<Q", start))
    file.flush()
    seal = _seal(WeightFile(file, "The copy"), file.tell())
    file.seek(0, io.SEEK_END)
    file.write(seal)


def read(file: WeightFile) -> Model | None:
    """None if it is damaged. The arrays stay in the file."""
    if (size := file.nbytes - _END.size) <= 0:
        return None
    file.read_into(size, end := np.empty(_END.size, np.uint8))
    start, expected = _END.unpack(end.data)
    if _seal(file, file.nbytes - _SEAL_BYTES) != expected:
        return None
    spill, arrays = Spill.of(file.descriptor), dict[int, Any]()

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: Any) -> Any:
            shape, dtype, offset = place
            return arrays.setdefault(offset, np.ndarray(shape, dtype, spill, offset))

    model: Model = Unpickler(io.BytesIO(spill[start:size])).load()
    return model


def _seal(file: WeightFile, nbytes: int) -> bytes:
    return hashlib.sha256(repr(file.checksums(0, nbytes)).encode()).digest()
