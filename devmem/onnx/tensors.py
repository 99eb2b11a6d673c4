"""ONNX's tensors and types as NumPy's."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from devmem.errors import InvalidModel, LimitExceeded, ShapeError, Unsupported
from devmem.spec import Dtype, checked_shape
from devmem_shaders.types import ELEMENT_TYPES

Array = NDArray[Any]
_DTYPES: dict[int, Dtype] = {
    helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in ELEMENT_TYPES
}


def dtype_of(code: int, what: str) -> Dtype:
    """The dtype of a `TensorProto.DataType` that a device can hold."""
    if code in _DTYPES:
        return _DTYPES[code]
    if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
        raise InvalidModel(f"{what} has the unknown element type {code}.")
    name = TensorProto.DataType.Name(code).lower()
    raise Unsupported(f"{what} has the element type {name}, which devmem's tensors cannot hold.")


def array_of(tensor: TensorProto, folder: Path | None, raw: memoryview | None = None) -> Array:
    """The contents, read-only. External data must lie in `folder`. `raw` stands for raw_data."""
    what = f"The tensor {tensor.name!r}"
    if tensor.data_type != TensorProto.DOUBLE:  # shape arithmetic on the host may use these
        dtype_of(tensor.data_type, what)
    try:
        checked_shape(list(tensor.dims))
    except (ShapeError, LimitExceeded) as error:
        raise InvalidModel(f"{what} has absurd dimensions. {error}") from None
    if tensor.data_location == TensorProto.EXTERNAL:
        if folder is None:
            raise InvalidModel(f"{what} has its data in another file. Load the model by its path.")
        # onnx reads the data into the message, and the original would keep it until the end.
        tensor = detached(tensor)
        raw = None
    try:
        if raw is None or tensor.HasField("segment"):
            array = numpy_helper.to_array(tensor, str(folder or ""))
        else:
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            array = np.frombuffer(raw, dtype).reshape(tensor.dims)
    except (onnx.checker.ValidationError, OSError, TypeError, ValueError) as error:
        raise InvalidModel(f"{what} cannot be read: {error}") from error
    array = np.asarray(array, order="C")
    array.flags.writeable = False
    if isinstance(array.base, np.ndarray):  # or programs would each copy it
        array.base.flags.writeable = False
    return array


def detached(message: Any) -> Any:
    """A copy with memory of its own: any part of a parsed message keeps the whole alive."""
    return type(message).FromString(message.SerializeToString())
