"""Parses a model's file without its weights, of which protocol buffers would make two copies."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

from devmem.errors import InvalidModel
from devmem.hal.driver import Bytes
from devmem.memory.spill import unload

RawData = dict[int, Bytes]
"""The `raw_data` that was left out of the main graph's initialisers, by their positions."""

_VARINT, _DELIMITED = 0, 2
_WORTH_FINDING = 4096
_FEW_FIELDS, _MANY_FIELDS = 64, 1 << 18


def parse(content: Bytes, name: str) -> tuple[ModelProto, RawData]:
    model, raw = ModelProto(), RawData()
    try:
        for graph in _merge_except(ModelProto.GRAPH_FIELD_NUMBER, model, content, _FEW_FIELDS):
            _merge_graph(model.graph, graph, raw)
    except DecodeError as error:
        raise InvalidModel(f"{name} is truncated, damaged or not an ONNX file.") from error
    return model, raw


def _merge_graph(graph: GraphProto, content: Bytes, raw: RawData) -> None:
    for part in _merge_except(GraphProto.INITIALIZER_FIELD_NUMBER, graph, content, _MANY_FIELDS):
        tensor = graph.initializer.add()
        for data in _merge_except(TensorProto.RAW_DATA_FIELD_NUMBER, tensor, part, _FEW_FIELDS):
            tensor.ClearField("raw_data")  # of a field that occurs twice, the last one counts
            raw[len(graph.initializer) - 1] = data
        if tensor.HasField("raw_data"):
            raw.pop(len(graph.initializer) - 1, None)


def _merge_except(number: int, message: Message, array: Bytes, most: int) -> Iterator[Bytes]:
    """Parse into `message`, but hand out the large fields of this number, each in its turn.

    Whatever follows `most` fields, or anything unusual, is left to the library to judge.
    """
    content, merged, at = array.data, 0, 0
    for _ in range(most):
        tag, after_tag = _varint(content, at)
        size, start = _varint(content, after_tag)
        stop = start + size if tag & 7 == _DELIMITED else start
        if tag & 7 not in (_VARINT, _DELIMITED) or stop > len(content):
            break
        if tag == number << 3 | _DELIMITED and size >= _WORTH_FINDING:
            message.MergeFromString(content[merged:at])
            yield array[start:stop]
            merged = stop
        at = stop
    message.MergeFromString(content[merged:])
    unload(array)


def _varint(content: memoryview, at: int) -> tuple[int, int]:
    """The number and where it ends, which is past the content if it is cut short or too long."""
    number = 0
    for k, byte in enumerate(content[at : at + 5]):
        number |= (byte & 0x7F) << 7 * k
        if byte < 0x80:
            return number, at + k + 1
    return 0, len(content) + 1
