"""Reads what a file declares of its inputs, its outputs and itself."""

from collections.abc import Container

from onnx import ModelProto, TypeProto, ValueInfoProto

from devmem.errors import Unsupported
from devmem.onnx.interface import Input, Interface, ModelMetadata, NodeArg
from devmem.onnx.tensors import dtype_of, type_name

_NO_VERSION = 2**63 - 1


def containers_of(info: ValueInfoProto) -> tuple[list[str], TypeProto]:
    """Which of "optional" and "sequence" it is, and the type inside those."""
    kinds, inner = list[str](), info.type
    for kind in ("optional", "sequence"):
        if inner.HasField(f"{kind}_type"):
            kinds, inner = [*kinds, kind], getattr(inner, f"{kind}_type").elem_type
    return kinds, inner


def input_of(info: ValueInfoProto) -> Input:
    """For a sequence or an optional, that of its tensors."""
    kinds, inner = containers_of(info)
    if not inner.HasField("tensor_type"):
        raise Unsupported(f"Input {info.name} is not a tensor.")
    tensor = inner.tensor_type
    shape = tuple("?" if size is None else size for size in _sizes(inner))
    dtype = dtype_of(tensor.elem_type, f"Input {info.name}")
    return Input(dtype, shape if tensor.HasField("shape") and "sequence" not in kinds else None)


def interface_of(model: ModelProto, inputs: Container[str], weights: Container[str]) -> Interface:
    graph = model.graph
    metadata = ModelMetadata(
        producer_name=model.producer_name,
        graph_name=graph.name,
        graph_description=graph.doc_string,
        domain=model.domain,
        description=model.doc_string,
        version=model.model_version if model.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
    )
    # Before IR version 4, every weight had to be listed as an input.
    overridable = [x for x in graph.input if x.name in weights and model.ir_version >= 4]
    return Interface(
        [_argument(x) for x in graph.input if x.name in inputs],
        [*map(_argument, graph.output)],
        [*map(_argument, overridable)],
        metadata,
    )


def _argument(info: ValueInfoProto) -> NodeArg:
    return NodeArg(info.name, _type_text(info.type), _sizes(info.type))


def _sizes(kind: TypeProto) -> list[int | str | None]:
    return [
        # Some exporters write -1 for a free size.
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    ]


def _type_text(kind: TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_text(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_text(kind.optional_type.elem_type)})"
    return f"tensor({type_name(kind.tensor_type.elem_type)})"
