"""ONNX's tensors and types as NumPy's."""

from math import prod
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from devmem.errors import InvalidModel, LimitExceeded, ShapeError, Unsupported
from devmem.hal.driver import Bytes
from devmem.memory.spill import unload
from devmem.onnx.external import ExternalData
from devmem.spec import Dtype, checked_shape
from devmem_shaders.sizes import ceil_divide
from devmem_shaders.types import ELEMENT_TYPES

Array = NDArray[Any]
_DTYPES: dict[int, Dtype] = {
    helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in ELEMENT_TYPES
}
_ONLY_INSIDE = TensorProto.BFLOAT16, TensorProto.DOUBLE
"""Types of no input or output. The first is held in f32, and the second stays on the host."""
NARROW_INTEGERS: dict[Dtype, tuple[int, bool]] = {
    helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(f"{sign}INT{bits}")): (
        bits,
        not sign,
    )
    for sign in ("", "U")
    for bits in (2, 4)
}
"""Their bits, and whether they are signed. Only constants have them, with a byte for each value."""
_NARROW_CODES = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in NARROW_INTEGERS}


class UnsupportedType(Unsupported):
    name = ""
    """That of the element type."""


def type_name(code: int) -> str:
    return str(TensorProto.DataType.Name(code).lower())


def dtype_of(code: int, what: str) -> Dtype:
    """The dtype of a `TensorProto.DataType` that a device can hold."""
    if code in _DTYPES:
        return _DTYPES[code]
    if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
        raise InvalidModel(f"{what} has the unknown element type {code}.")
    name = type_name(code)
    error = UnsupportedType(f"{what} has the element type {name}, which no tensor can hold.")
    error.name = name
    raise error


def check_inner_type(code: int, what: str) -> None:
    """Refuse a type that no constant and no value between two nodes can have."""
    if code not in _ONLY_INSIDE:
        dtype_of(code, what)


def array_of(tensor: TensorProto, external: ExternalData | None, raw: Bytes | None = None) -> Array:
    """The contents, read-only. `raw` stands for raw_data."""
    what = f"The tensor {tensor.name!r}"
    if not (narrow := tensor.data_type in _NARROW_CODES):
        check_inner_type(tensor.data_type, what)
    shape, dtype = _shape(tensor, what), helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if tensor.data_location == TensorProto.EXTERNAL and external is None:
        raise InvalidModel(f"{what} has its data in another file. Load the model by its path.")
    try:
        if external and tensor.data_location == TensorProto.EXTERNAL:
            bits = NARROW_INTEGERS[dtype][0] if narrow else 8 * dtype.itemsize
            raw = external.read(tensor, ceil_divide(prod(shape) * bits, 8))
        if raw is None or tensor.HasField("segment"):
            array = numpy_helper.to_array(tensor)
        elif narrow:
            packed = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=raw.tobytes())
            unload(raw)
            array = numpy_helper.to_array(packed)
        else:
            array = raw.view(dtype).reshape(shape)
    except (onnx.checker.ValidationError, OSError, TypeError, ValueError) as error:
        raise InvalidModel(f"{what} cannot be read: {error}") from error
    widened = np.float32 if tensor.data_type == TensorProto.BFLOAT16 else None
    return _read_only(np.asarray(array, widened, order="C"))


def dense_array_of(sparse: SparseTensorProto, external: ExternalData | None) -> Array:
    what = f"The sparse tensor {sparse.values.name!r}"
    values, indices = array_of(sparse.values, external), array_of(sparse.indices, external)
    dense = np.zeros(_shape(sparse, what), values.dtype)
    target = dense if indices.ndim == 2 else dense.reshape(-1)
    try:
        target.flat[np.ravel_multi_index(np.atleast_2d(indices.T), target.shape)] = values
    except (TypeError, ValueError) as error:
        raise InvalidModel(f"{what} has indices that do not fit: {error}") from error
    return _read_only(dense)


def _shape(tensor: TensorProto | SparseTensorProto, what: str) -> tuple[int, ...]:
    try:
        return checked_shape(list(tensor.dims))
    except (ShapeError, LimitExceeded) as error:
        raise InvalidModel(f"{what} has absurd dimensions. {error}") from None


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    if isinstance(array.base, np.ndarray):  # or programs would each copy it
        array.base.flags.writeable = False
    return array


def detached(message: Any) -> Any:
    """A copy with memory of its own: any part of a parsed message keeps the whole alive."""
    return type(message).FromString(message.SerializeToString())
