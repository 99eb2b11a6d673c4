"""Finds the tensors that a model keeps in other files."""

from collections.abc import Iterator
from pathlib import PurePath

from onnx import AttributeProto, GraphProto, TensorProto

from devmem.hal.driver import Bytes
from devmem.onnx.files import ModelFiles


class ExternalData:
    def __init__(self, graph: GraphProto, files: ModelFiles) -> None:
        outside = (x for x in _tensors_in(graph) if x.data_location == TensorProto.EXTERNAL)
        locations = sorted({_fields_of(tensor)["location"] for tensor in outside})
        contents = files.read(locations) if locations else []
        self._contents = dict(zip(locations, contents, strict=True))

    def read(self, tensor: TensorProto, most: int) -> Bytes:
        """Return up to `most` bytes, unless the tensor gives a length."""
        fields = _fields_of(tensor)
        content = self._contents[location := fields["location"]]
        start, length = int(fields.get("offset", 0)), int(fields.get("length", 0))
        if start < 0 or not 0 <= length <= content.size - start:
            raise ValueError(f"{location} does not hold {length:,} bytes at {start:,}.")
        return content[start : start + (length or most)]


def _fields_of(tensor: TensorProto) -> dict[str, str]:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    return fields | {"location": str(PurePath(fields.get("location", "")))}


def _tensors_in(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    sparse = [*graph.sparse_initializer]
    for attribute in (each for node in graph.node for each in node.attribute):
        match attribute.type:
            case AttributeProto.TENSOR:
                yield attribute.t
            case AttributeProto.SPARSE_TENSOR:
                sparse.append(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                yield from _tensors_in(attribute.g)
    yield from (part for each in sparse for part in (each.values, each.indices))
