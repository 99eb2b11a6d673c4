"""Reads the tensors that a model keeps in other files."""

from pathlib import Path, PurePath

import numpy as np
from onnx import TensorProto

from devmem.hal.files import Stamp, stamp_of


class ExternalData:
    def __init__(self, model: Path) -> None:
        self._folder = model.parent
        # In Hugging Face's cache, the model and its data are both links into one other folder.
        self._allowed = self._folder.resolve(), model.resolve().parent
        self.files: dict[str, Stamp] = {}
        """Those that were read, by their locations, and their state before that."""

    def read(self, tensor: TensorProto, most: int) -> memoryview:
        """Return up to `most` bytes, unless the tensor gives a length. Errors name the cause."""
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = PurePath(fields.get("location", ""))
        path = (self._folder / location).resolve()
        if location.anchor or not any(map(path.is_relative_to, self._allowed)):
            raise ValueError(f"{location} is, or leads, outside the model's folder.")
        if not path.is_file():
            raise ValueError(f"There is no file {self._folder / location}.")
        start, length = int(fields.get("offset", 0)), int(fields.get("length", 0))
        remaining = path.stat().st_size - start
        if start < 0 or not 0 <= length <= remaining:
            raise ValueError(f"{location} does not hold {length:,} bytes at {start:,}.")
        self.files.setdefault(str(location), stamp_of(path.stat()))
        return np.fromfile(path, np.uint8, length or min(most, remaining), offset=start).data
