"""A model as plain data: nodes in running order, and weights as read-only arrays."""

from __future__ import annotations

import graphlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from devmem.errors import DtypeError, InvalidArgument, InvalidModel, Unsupported
from devmem.memory.spill import is_spilled, spilled
from devmem.onnx.declarations import containers_of, input_of, interface_of
from devmem.onnx.external import ExternalData
from devmem.onnx.files import MAIN, ModelFiles
from devmem.onnx.interface import Input, Interface, as_array, check_input
from devmem.onnx.parsing import RawData, parse
from devmem.onnx.tensors import (
    Array,
    UnsupportedType,
    array_of,
    check_inner_type,
    dense_array_of,
    detached,
    dtype_of,
)
from devmem_shaders.sizes import example

NEWEST_OPSET = 29
_MICROSOFT = "com.microsoft"
RUNTIMES_OWN = frozenset(
    """
    Affine Crop DynamicSlice ImageScaler LayerNormalization MeanVarianceNormalization MemcpyFromHost
    MemcpyToHost ParametricSoftplus Scale ScaledTanh SimplifiedLayerNormalization ThresholdedRelu
    """.split()  # noqa: SIM905
)
"""ONNX Runtime adds these to ONNX's domain, in the opsets that lack them."""

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto
Opsets = Mapping[str, int]
_schema = cache(onnx.defs.get_schema)
"""onnx returns a new copy each time, of about 10 KiB."""


@dataclass(eq=False)
class Node:
    proto: NodeProto
    """For onnx's own checks. It lacks the branches of an If, and the data of a Constant."""
    name: str
    """The operator, after its domain unless that is ONNX's own."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    schema: onnx.defs.OpSchema | None

    def __str__(self) -> str:
        return f"{self.name} node {self.proto.name or ','.join(self.outputs)!r}"

    def given(self, values: Iterable[Any]) -> str:
        """Name it with the dtypes and the shapes of its inputs."""
        shaped = (x for x in values if hasattr(x, "shape"))
        types = ", ".join(f"{x.dtype}{[example(n) for n in x.shape]}" for x in shaped)
        return f"{self} of {types}" if types else str(self)

    def __getstate__(self) -> dict[str, Any]:
        schema = self.schema  # onnx cannot pickle it
        return vars(self) | {
            "schema": schema and (schema.name, schema.since_version, schema.domain)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, schema=state["schema"] and _schema(*state["schema"]))

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its branches use of the graph around them."""
        return [*filter(None, self.inputs), *(name for body in self.bodies for name in body.free)]


@dataclass(eq=False)
class Body:
    """The main graph, a branch or a function."""

    nodes: list[Node]
    constants: dict[str, Array]
    inputs: list[str]
    outputs: list[str]
    free: list[str]
    """Names that it uses but does not define."""
    opsets: Opsets

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


@dataclass(eq=False)
class Model:
    graph: Body
    inputs: dict[str, Input]
    functions: dict[tuple[str, str], FunctionProto]
    """By name and overload."""
    interface: Interface
    gaps: set[str]
    """The types that it uses and devmem lacks. With any, it cannot run."""
    containers: dict[str, list[str]]
    """The inputs that are sequences or optionals. `OpenModel` turns them into `parts`."""
    parts: dict[str, tuple[str, ...] | None] = field(default_factory=dict)
    """The inputs that make up each sequence, or None for an empty optional."""

    def function_of(self, node: Node) -> FunctionProto | None:
        return self.functions.get((node.name, node.proto.overload))


def read(source: ModelSource | ModelFiles, constants: Mapping[str, Any] | None = None) -> Model:
    """`constants` gives values to inputs, which then are none, or replaces weights."""
    proto, raw, files = _parsed(source)
    _check_text(proto)
    if not proto.graph.output or not proto.opset_import:
        raise InvalidModel("The model is empty or cut short: it lacks outputs or an opset.")
    version = opsets_of(proto).get("", NEWEST_OPSET)
    if version > NEWEST_OPSET:
        raise Unsupported(f"The model has opset {version}; the newest supported is {NEWEST_OPSET}.")
    gaps, external = set[str](), ExternalData(proto.graph, files) if files else None
    graph = Reader(opsets_of(proto), external, gaps=gaps).graph(proto.graph, raw)
    if graph.free:
        raise InvalidModel(f"The model uses {', '.join(map(repr, graph.free))}, defined nowhere.")
    inputs = _checked_inputs(proto.graph, graph.inputs, gaps)
    if not gaps:
        _pin(graph, inputs, constants or {})
    functions = {
        (_qualified(each.domain, each.name), each.overload): detached(each)
        for each in proto.functions
    }
    interface = interface_of(proto, inputs, graph.constants)
    kinds = {x.name: containers_of(x)[0] for x in proto.graph.input if x.name in inputs}
    _spill_weights(graph)
    return Model(graph, inputs, functions, interface, gaps, {k: x for k, x in kinds.items() if x})


def _spill_weights(graph: Body) -> None:
    """Those that had to be converted, or that the caller gave, wait on disk like the others."""
    bodies = [graph, *(body for node in graph.walk() for body in node.bodies)]
    loose = [
        (x.constants, k) for x in bodies for k in x.constants if not is_spilled(x.constants[k])
    ]
    copies = spilled([constants[name] for constants, name in loose])
    for (constants, name), copy in zip(loose, copies, strict=True):
        constants[name] = copy


def _parsed(source: ModelSource | ModelFiles) -> tuple[ModelProto, RawData, ModelFiles | None]:
    if isinstance(source, ModelProto):
        return source, RawData(), None
    if isinstance(source, bytes | bytearray | memoryview):
        source = ModelFiles(bytes(source))
    elif isinstance(source, str | os.PathLike):
        source = ModelFiles(Path(source))
    elif not isinstance(source, ModelFiles):
        raise DtypeError(f"A model is a path, bytes or a ModelProto, not {type(source).__name__}.")
    name = str(source.main) if isinstance(source.main, Path) else "The model"
    return *parse(source.read([MAIN])[0], name), source


def _checked_inputs(graph: GraphProto, names: Sequence[str], gaps: set[str]) -> dict[str, Input]:
    """Return these inputs. Those that no tensor can hold, and such outputs, go to `gaps`."""
    inputs = {}
    for info in (each for each in graph.input if each.name in names):
        try:
            inputs[info.name] = input_of(info)
        except UnsupportedType as error:
            gaps.add(f"the element type {error.name} of input {info.name}")
        except Unsupported:
            gaps.add(f"an input that is not a tensor ({info.name})")
    for info in graph.output:
        try:
            dtype_of(info.type.tensor_type.elem_type or onnx.TensorProto.FLOAT, info.name)
        except UnsupportedType as error:
            gaps.add(f"the element type {error.name} of output {info.name}")
    return inputs


def _pin(graph: Body, inputs: dict[str, Input], constants: Mapping[str, Any]) -> None:
    if unknown := sorted(constants.keys() - inputs.keys() - graph.constants.keys()):
        raise InvalidArgument(
            f"The model has no input or weight {', '.join(unknown)}. It takes {', '.join(inputs)}."
        )
    for name, value in constants.items():
        old = graph.constants.get(name)
        declared = inputs.pop(name) if old is None else Input(old.dtype, old.shape)
        array = as_array(name, declared.dtype, value)
        if array.ndim == 0 and set(declared.shape or ()) == {1}:
            array = array.reshape(declared.shape)  # type: ignore[arg-type]
        check_input(name, declared, array)
        graph.constants[name] = array
    graph.inputs = list(inputs)


def opsets_of(proto: ModelProto | FunctionProto) -> Opsets:
    return {_domain(opset.domain): opset.version for opset in proto.opset_import}


def _check_text(message: Any) -> None:
    """Protocol buffers give bytes for a string that is not UTF-8. Tensors' data is left unread."""
    is_tensor = isinstance(message, onnx.TensorProto)
    names = ("name", "external_data") if is_tensor else ()
    fields = [(message.DESCRIPTOR.fields_by_name[name], getattr(message, name)) for name in names]
    for each, value in fields or message.ListFields():
        if each.type in (each.TYPE_MESSAGE, each.TYPE_STRING) and each.name != "doc_string":
            for item in [value] if isinstance(value, str | bytes | Message) else value:
                if isinstance(item, bytes):
                    raise InvalidModel(f"The model is damaged: {item[:40]!r} is not UTF-8.")
                if isinstance(item, Message):
                    _check_text(item)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _qualified(domain: str, operator: str) -> str:
    return f"{domain}.{operator}" if _domain(domain) else operator


class Reader:
    def __init__(
        self,
        opsets: Opsets,
        external: ExternalData | None,
        arguments: Iterable[AttributeProto] = (),
        gaps: set[str] | None = None,
    ) -> None:
        """With `gaps`, the element types that devmem lacks are added to it, and not refused."""
        self._opsets = {_MICROSOFT: 1, **opsets}  # ONNX Runtime needs no import of it
        self._external = external
        self._arguments = {argument.name: argument for argument in arguments}
        self._gaps = gaps
        self._unreadable: dict[str, str] = {}
        self._protos = GraphProto().node
        """A message that is part of no other takes 1 KiB more."""

    def graph(self, graph: GraphProto, raw: RawData) -> Body:
        readers = {
            tensor.name: partial(array_of, tensor, self._external, raw.get(position))
            for position, tensor in enumerate(graph.initializer)
        }
        for sparse in graph.sparse_initializer:
            readers[sparse.values.name] = partial(dense_array_of, sparse, self._external)
        constants = {name: self._attempt(name, reader) for name, reader in readers.items()}
        # Old files list their weights among the inputs too.
        inputs = [x.name for x in graph.input if x.name not in constants]
        return self.body(graph.node, constants, inputs, [x.name for x in graph.output])

    def _attempt(self, name: str, reader: Callable[[], Any]) -> Any:
        """A type that devmem lacks matters only if the value called `name` turns out used."""
        try:
            return reader()
        except UnsupportedType as error:
            if self._gaps is None:
                raise
            self._unreadable[name] = f"the element type {error.name}"
            return np.zeros(())

    def body(
        self,
        protos: Iterable[NodeProto],
        constants: dict[str, Array],
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> Body:
        nodes = [self._node(proto) for proto in protos]
        defined = set(constants)
        for name in (*inputs, *(name for node in nodes for name in node.outputs)):
            if name and name in defined:
                raise InvalidModel(f"The model defines {name!r} twice.")
            defined.add(name)
        constants |= {n.outputs[0]: _constant(n) for n in nodes if n.name == "Constant"}
        nodes = _needed(_sorted([node for node in nodes if node.name != "Constant"]), outputs)
        used = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
        if self._gaps is not None:
            self._gaps.update(self._unreadable[name] for name in used if name in self._unreadable)
        free = [name for name in used if name not in defined]
        return Body(nodes, constants, list(inputs), list(outputs), free, self._opsets)

    def _node(self, original: NodeProto) -> Node:
        domain, operator = _domain(original.domain), original.op_type
        is_standard = onnx.defs.has(operator, self._opsets.get("", NEWEST_OPSET))
        if not domain and operator in RUNTIMES_OWN and not is_standard:
            domain = _MICROSOFT
        inputs, outputs = tuple(original.input), tuple(original.output)
        proto = self._protos.add(op_type=operator, domain=domain, input=inputs, output=outputs)
        proto.name, proto.overload = original.name, original.overload
        node = Node(proto, _qualified(domain, proto.op_type), inputs, outputs, {}, None)
        if domain not in self._opsets:
            raise InvalidModel(f"{node} is from a domain that the model does not import.")
        version = min(self._opsets[domain], NEWEST_OPSET)
        if onnx.defs.has(proto.op_type, version, domain):
            node.schema = _schema(proto.op_type, version, domain)
        for attribute in original.attribute:
            given = self._arguments.get(attribute.ref_attr_name, attribute)
            if given.ref_attr_name:
                continue  # an argument that the function's caller left out
            if attribute.name.startswith("__"):
                continue  # a tool's own note, which onnx ignores too
            try:
                reader = partial(self._attribute, given, node)
                node.attributes[attribute.name] = self._attempt("".join(outputs[:1]), reader)
            except ValueError as error:
                raise InvalidModel(f"{node}, attribute {attribute.name}: {error}") from error
            if node.name not in ("Constant", "If", "Loop", "Scan", "SequenceMap"):
                proto.attribute.append(given)
                proto.attribute[-1].name = attribute.name
        node.attributes.pop("consumed_inputs", None)  # before opset 6: a hint to reuse memory
        return node

    def _attribute(self, attribute: AttributeProto, node: Node) -> Any:
        match attribute.type:
            case AttributeProto.INT if node.name == "Cast" and attribute.name == "to":
                check_inner_type(attribute.i, "The result")
            case AttributeProto.SPARSE_TENSOR:
                return dense_array_of(attribute.sparse_tensor, self._external)
            case AttributeProto.TENSOR:
                return array_of(attribute.t, self._external)
            case AttributeProto.GRAPH:
                return self.graph(attribute.g, {})
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
        return helper.get_attribute_value(detached(attribute))


def _constant(node: Node) -> Array:
    if len(node.attributes) != 1 or len(node.outputs) != 1:
        raise InvalidModel(f"{node} must have one attribute and one output.")
    ((kind, value),) = node.attributes.items()
    if kind in ("value", "sparse_value") and isinstance(value, np.ndarray):
        return value
    if kind.startswith(("value_float", "value_int")) and np.asarray(value).dtype.kind in "if":
        return np.array(value, np.float32 if "float" in kind else np.int64)
    raise Unsupported(f"{node} has the attribute {kind}, which devmem cannot hold in a tensor.")


def _sorted(nodes: list[Node]) -> list[Node]:
    """The file's order, if it is a valid one."""
    producers = {name: k for k, node in enumerate(nodes) for name in node.outputs}
    before = {k: [producers[x] for x in n.reads if x in producers] for k, n in enumerate(nodes)}
    if all(earlier < k for k in before for earlier in before[k]):
        return nodes
    try:
        return [nodes[k] for k in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(str(nodes[k]) for k in error.args[1][:8])
        raise InvalidModel(f"The graph has a cycle: {cycle}.") from None


def _needed(nodes: list[Node], outputs: Sequence[str]) -> list[Node]:
    """Without unused nodes, and with unused outputs marked as left out."""
    used, kept = set(outputs), []
    for node in reversed(nodes):
        if used.intersection(node.outputs):
            node.outputs = tuple(name if name in used else "" for name in node.outputs)
            used.update(node.reads)
            kept.append(node)
    return kept[::-1]
