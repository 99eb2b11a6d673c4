"""Traces a model: each node is folded, handed to its rule, or expanded into its function."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import FunctionProto
from onnx.defs import OpSchema

from devmem import ops
from devmem.compiler.tracing import MAX_NODES
from devmem.errors import Error, InvalidModel, LimitExceeded, Unsupported
from devmem.memory.context import NodeName, active
from devmem.onnx import doubles, host, rules  # noqa: F401  (importing the rules registers them)
from devmem.onnx.control import CONTROL_FLOW, TRIPS
from devmem.onnx.lenient import standard_inputs
from devmem.onnx.model import Body, Model, Node, Opsets, Reader, opsets_of
from devmem.onnx.partly_known import with_known_parts
from devmem.onnx.rule import DEVICE, Rule, Value, on_device, on_host, rule_for
from devmem.onnx.rules.sequences import NAMES as ON_SEQUENCES
from devmem.onnx.sequences import NOTHING, Listed, as_result, is_sequence
from devmem.onnx.sizes import fold_sizes, read_for_comparison
from devmem.onnx.tensors import detached

_DEEPEST_CALL = 64
_SUMMED_IN_F32 = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
"""Their functions divide one sum by another, and f16 might hold neither."""


def check_support(model: Model) -> None:
    """Name all the operators and attributes that devmem lacks, at once."""
    bodies = [model.graph, *(_function_body(each, ()) for each in model.functions.values())]
    _require_support(model, (node for body in bodies for node in body.walk()), model.gaps)


def _require_support(model: Model, nodes: Iterable[Node], others: Iterable[str] = ()) -> None:
    if missing := {*others, *(gap for node in nodes for gap in _gaps(model, node))}:
        raise Unsupported(f"devmem does not implement: {', '.join(sorted(missing))}.")


def _gaps(model: Model, node: Node) -> list[str]:
    if node.name in CONTROL_FLOW or model.function_of(node):
        return []
    if rule := rule_for(node):
        return [f"the attribute {name} of {node.name}" for name in rule.unknown_attributes(node)]
    schema: Any = node.schema
    return [] if schema and schema.all_function_opset_versions else [node.name]


def _function_body(function: FunctionProto, arguments: Any, outer: Opsets | None = None) -> Body:
    reader = Reader({**(outer or {}), **opsets_of(function)}, None, arguments)
    body = reader.body(function.node, {}, function.input, function.output)
    # onnx's own functions leave out the outputs that a call does not ask for.
    if free := [name for node in body.nodes for name in node.reads if name in body.free]:
        raise InvalidModel(f"The function {function.name} uses {free[0]!r}, defined nowhere.")
    return body


class Interpreter:
    """One trace of a model."""

    def __init__(self, model: Model, expansions: dict[Hashable, Body]) -> None:
        self._model = model
        self._expansions = expansions
        self._steps = self._depth = 0
        self._callers = ""
        self._trips: Sequence[int] = ()

    def run(self, inputs: Mapping[str, Value]) -> list[Any]:
        values = self._body(self._model.graph, inputs)
        results = [x if isinstance(x, np.ndarray) else as_result(x) for x in values]
        if context := active():
            context.source = ""
        return [x.handle if isinstance(x, Listed) else None if x is NOTHING else x for x in results]

    def subgraph(self, body: Body, outer: Mapping[str, Any]) -> list[Value]:
        """It may be traced again long after the model."""
        inner = copy(self)
        inner._steps, inner._trips = 0, outer[TRIPS]
        return inner._body(body, outer)

    def _body(self, body: Body, outer: Any) -> list[Value]:
        scope = ChainMap(dict[str, Any](body.constants), outer)
        conditions = {node.inputs[:1] for node in body.nodes if node.name == "If"}
        for node in body.nodes:
            inputs = [scope.get(name) for name in node.inputs]
            if not self._depth and (context := active()):
                context.source = NodeName(node)
            try:
                if node.outputs in conditions:
                    inputs = read_for_comparison(node, inputs)
                results = self._node(node, inputs, scope, body.opsets)
            except Error as error:
                if self._depth < 3:
                    error.args = (f"{node.given(inputs)}: {error}",)
                raise
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                # Rules do arithmetic on attributes, and onnx's checks do not cover them all.
                raise InvalidModel(
                    f"{node.given(inputs)} cannot take these inputs or its attributes: {error}"
                ) from error
            for k, name in enumerate(node.outputs):
                if name and (k >= len(results) or results[k] is None):
                    raise Unsupported(f"{node}: devmem does not implement its output {k}.")
                if name:
                    scope[name] = results[k]
        return [scope.get(name) for name in body.outputs]  # type: ignore[misc]

    def _node(
        self, node: Node, inputs: list[Any], scope: Mapping[str, Any], opsets: Opsets
    ) -> Sequence[Any]:
        self._steps += 1
        if self._steps > MAX_NODES:
            raise LimitExceeded(f"The model expands to more than {MAX_NODES:,} nodes.")
        if node.name in CONTROL_FLOW:
            later, scope = copy(self), ChainMap({TRIPS: self._trips}, scope)  # type: ignore[arg-type]
            later._trips = ()
            return CONTROL_FLOW[node.name](later.subgraph, node, inputs, scope)
        if self._model.function_of(node):
            return self._call(node, inputs, opsets)
        _require_inputs(node, inputs)
        if node.name in ON_SEQUENCES or any(x is NOTHING or is_sequence(x) for x in inputs):
            return [self._on_sequences(node, inputs)]
        inputs = standard_inputs(node, inputs)
        # A function passes on the optional inputs that its caller left out.
        node = _without_missing(node, inputs)
        given = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
        types = host.infer(node, given, opsets)
        _require_support(self._model, [node])
        rule = rule_for(node)
        if doubles.involves_doubles(node, given):
            return _in_doubles(rule, node, inputs, opsets)
        if rule:
            if host.foldable(node, given, types):
                return host.fold(rule, node, inputs)
            if (folded := fold_sizes(rule, node, inputs)) is not None:
                return folded
            results = rule.apply(node, inputs, DEVICE, self._callers, self._trips)
            results = results if isinstance(results, tuple | list) else [results]
            return with_known_parts(rule, node, inputs, results)
        host.pin_what_the_schema_fixes(node, given, opsets)
        if node.name in _SUMMED_IN_F32 and inputs[0].dtype == "float16":
            wide = [
                _cast(x, "float32") if x is not None and x.dtype == "float16" else x for x in inputs
            ]
            return [_cast(y, "float16") for y in self._call(node, wide, opsets)]
        return self._call(node, inputs, opsets)

    def _on_sequences(self, node: Node, inputs: list[Any]) -> Any:
        _require_support(self._model, [node])
        if not (rule := rule_for(node)) or node.name not in (*ON_SEQUENCES, "Identity"):
            raise InvalidModel("It takes neither a sequence nor an optional.")
        return rule.apply(node, inputs, DEVICE)

    def _call(self, node: Node, inputs: list[Any], opsets: Opsets) -> list[Value]:
        if self._depth >= _DEEPEST_CALL:
            raise InvalidModel(f"Functions call each other more than {_DEEPEST_CALL} levels deep.")
        tensors = (x if hasattr(x, "shape") else None for x in inputs)
        types = tuple(host.type_of(x).SerializeToString() for x in tensors)
        key = node.proto.SerializeToString(), types
        if key not in self._expansions:
            self._expansions[key] = self._expand(node, types, opsets)
        body = self._expansions[key]
        outer, self._callers = self._callers, f"{self._callers}{','.join(node.outputs)}/"
        self._depth += 1
        try:
            return self._body(body, dict(zip(body.inputs, inputs, strict=False)))
        finally:
            self._depth -= 1
            self._callers = outer

    def _expand(self, node: Node, types: Sequence[bytes], opsets: Opsets) -> Body:
        if function := self._model.function_of(node):
            defaults = list(function.attribute_proto)
        else:
            schema: Any = node.schema
            function = _standard_function(node, types, opsets[node.proto.domain])
            defaults = [x.default_value for x in schema.attributes.values() if x.default_value.name]
        return _function_body(function, [*defaults, *node.proto.attribute], opsets)


def _standard_function(node: Node, types: Sequence[bytes], opset: int) -> FunctionProto:
    schema: Any = node.schema
    versions = sorted(schema.all_function_opset_versions)
    version = max((each for each in versions if each <= opset), default=versions[0])
    try:
        if version in schema.function_opset_versions:
            text = schema.get_function_with_opset_version(version)
        else:
            call = node.proto.SerializeToString()
            text = schema.get_context_dependent_function_with_opset_version(version, call, types)
    except (RuntimeError, ValueError) as error:
        raise InvalidModel(str(error)) from error
    function: FunctionProto = FunctionProto.FromString(text)
    if not function.node:
        raise Unsupported("onnx has no definition of it for these inputs and attributes.")
    return function


def _in_doubles(rule: Rule | None, node: Node, inputs: list[Any], opsets: Opsets) -> Sequence[Any]:
    """Sizes stay symbolic where that is exact, and are pinned elsewhere."""
    if rule and (folded := fold_sizes(rule, node, inputs)) is not None:
        return folded
    arrays = [None if x is None else on_host(x) for x in inputs]
    if rule and node.name in (*host.FOLDED, "Range"):
        return host.fold(rule, node, arrays)
    given = {name: x for name, x in zip(node.inputs, arrays, strict=True) if x is not None}
    return doubles.evaluate(node, given, opsets)


def _cast(value: Value | None, dtype: str) -> Value | None:
    return None if value is None else ops.cast(on_device(value), dtype)


def _require_inputs(node: Node, inputs: list[Any]) -> None:
    """onnx's own check lets an empty name through where the input is not optional."""
    formals = node.schema.inputs if node.schema else []
    for number, value in enumerate(inputs if formals else ()):
        formal = formals[min(number, len(formals) - 1)]
        if value is None and formal.option != OpSchema.FormalParameterOption.Optional:
            raise InvalidModel(f"Its input {number} ({formal.name}) is required, but left out.")


def _without_missing(node: Node, inputs: Sequence[Any]) -> Node:
    names = tuple("" if x is None else name for name, x in zip(node.inputs, inputs, strict=True))
    if names == node.inputs:
        return node
    proto = detached(node.proto)
    proto.input[:] = names
    return replace(node, proto=proto, inputs=names)
