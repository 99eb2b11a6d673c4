"""`If`, `Loop`, `Scan` and `SequenceMap`, whose attributes are graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from devmem import ops
from devmem.compiler.control import FlowGraph
from devmem.errors import InvalidModel, Unsupported
from devmem.memory.context import active
from devmem.memory.tensor import Tensor
from devmem.onnx.model import Body, Node
from devmem.onnx.rule import Deferred, Value, on_device, one_number, require
from devmem.onnx.sequences import NOTHING, Listed, as_result, is_sequence, listed, mapped
from devmem.onnx.sizes import Sizes, array_of
from devmem.ops.checks import axis_of
from devmem.ops.general.control import ENDLESS, goes_on, loop, scanned_length
from devmem_shaders.sizes import depends_on_data

RunBody = Callable[[Body, Mapping[str, Any]], list[Any]]
"""Gives a graph's outputs, from its inputs and the names around it."""
TRIPS = "\0trips"
"""Under this name, a scope has the number of the present trip of each loop around it."""


class _Numbers(NamedTuple):
    """`Sizes`, in a form in which a branch or a loop finds them."""

    numbers: list[int]
    shape: tuple[int, ...]
    dtype: Any
    denominator: int


class _Constant:
    """Hides a weight, which never changes, from the snapshot of a branch or a loop's body."""

    def __init__(self, array: Any) -> None:
        self.array = array


def _packed(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_packed, value)]
    if isinstance(value, Sizes):
        return _Numbers([*value.values.flat], value.shape, value.dtype, value.denominator)
    if isinstance(value, Deferred):
        return value.tensor()
    return _Constant(value) if isinstance(value, np.ndarray) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_unpacked, value)]
    if isinstance(value, _Numbers):
        return array_of(*value)
    return value.array if isinstance(value, _Constant) else value


def _enclosed(run: RunBody, body: Body, scope: Mapping[str, Any]) -> Callable[..., list[Any]]:
    """The graph as a function of its inputs."""
    return partial(_run, run, body, {name: _packed(scope[name]) for name in (*body.free, TRIPS)})


def _run(
    run: RunBody, body: Body, free: dict[str, Any], *inputs: Any, trip: int | None = None
) -> list[Any]:
    if len(inputs) != len(body.inputs):
        raise InvalidModel(f"Its graph takes {len(body.inputs)} inputs, but gets {len(inputs)}.")
    scope = {name: _unpacked(value) for name, value in free.items()}
    _decided()
    scope[TRIPS] += () if trip is None else (trip,)
    return [*map(as_result, run(body, scope | dict(zip(body.inputs, inputs, strict=True))))]


def _decided() -> None:
    if isinstance(graph := active(), FlowGraph):
        graph.decided()


def _graph(node: Node, name: str) -> Body:
    if not isinstance(body := node.attributes.get(name), Body):
        raise InvalidModel(f"It needs a graph as its attribute {name}.")
    return body


def branch(run: RunBody, node: Node, inputs: list[Any], scope: Mapping[str, Any]) -> list[Any]:
    if len(inputs) != 1 or inputs[0] is None:
        raise InvalidModel("It needs one condition.")
    bodies = _graph(node, "then_branch"), _graph(node, "else_branch")
    if not depends_on_data(truth := one_number(inputs[0])):
        _decided()
        return run(bodies[not truth], scope)  # whose shapes and constants stay on the host
    if_true, if_false = (_enclosed(run, body, scope) for body in bodies)
    return ops.cond(truth, if_true, if_false)


class _Emptied(Unsupported):
    """A loop's body has made an optional empty, or a tensor of a sequence."""


def repeat(run: RunBody, node: Node, inputs: list[Any], scope: Mapping[str, Any]) -> list[Any]:
    if len(inputs) < 2:
        raise InvalidModel("It needs a count and a condition, though either may be left out.")
    body, (count, going, *carried) = _graph(node, "body"), inputs
    function, kept, stops = _enclosed(run, body, scope), len(carried), not _is_true(body, scope)
    if len(body.outputs) <= kept:
        raise InvalidModel(
            f"Its graph gives {len(body.outputs)} outputs for {kept} carried values."
        )
    trips = ENDLESS if count is None else one_number(count)
    trips = trips if going is None else trips * one_number(going)
    blocks: list[list[Tensor]] = []
    # Trips are unrolled for as long as an optional is empty, and all of them if it becomes so.
    unrolled = False
    while True:
        if not (unrolled or any(x is NOTHING for x in carried)):
            try:
                carried, stacked = _looped(function, len(blocks), trips, carried, stops)
                blocks += [stacked] if stacked else []
                break
            except _Emptied:
                unrolled = True
        if (trip := len(blocks)) >= trips:
            break
        again, *results = function(array_of([trip], ()), np.array(True), *carried, trip=trip)
        carried = results[:kept]
        blocks.append([x[None] for x in results[kept:]])
        if stops and not goes_on(again, len(blocks)):
            break
    _decided()
    outputs = [x[0] if len(x) == 1 else ops.concat(x) for x in zip(*blocks, strict=True)]
    return [*carried, *(outputs or [np.zeros(0, np.float32)] * (len(body.outputs) - 1 - kept))]


def _looped(
    function: Callable[..., list[Any]], first: int, trips: int, carried: list[Any], stops: bool
) -> tuple[list[Any], list[Tensor]]:
    """The trips from `first` on. Sequences are carried as lists that the run keeps."""
    carried = [listed(x) if is_sequence(x) else on_device(x) for x in carried]
    elements = [x.elements if isinstance(x, Listed) else None for x in carried]

    def values(state: list[Tensor]) -> list[Any]:
        return [Listed(x, each) if each else x for x, each in zip(state, elements, strict=True)]

    def tensors(values: list[Any]) -> list[Tensor]:
        found = []
        for x, each in zip(values, elements, strict=True):
            if x is NOTHING or is_sequence(x) != bool(each):
                raise _Emptied("devmem cannot empty an optional in a branch of a loop.")
            if each:
                each.merge((x := listed(x)).elements)
            found.append(x.handle if each else x)
        return found

    def trip(number: int, state: list[Tensor], rows: list[Tensor]) -> Any:
        counter = array_of([first + number], ()), np.array(True)
        again, *results = function(*counter, *values(state), trip=first + number)
        return again, tensors(results[: len(state)]), results[len(state) :]

    state, stacked = loop(trip, trips - first, tensors(carried), stops=stops)
    return values(state), stacked


def _is_true(body: Body, scope: Mapping[str, Any]) -> bool:
    """Whether its condition always holds, as in a loop that only counts."""
    name, producers = body.outputs[0], {node.outputs[0]: node for node in body.nodes}
    while name in producers and producers[name].name in ("Identity", "Cast"):
        name = producers[name].inputs[0]
    value = scope[name] if name in body.free else body.constants.get(name)
    return name in body.inputs[1:2] or (isinstance(value, np.ndarray) and bool(np.all(value == 1)))


def each_element(
    run: RunBody, node: Node, inputs: list[Any], scope: Mapping[str, Any]
) -> list[Any]:
    if not inputs or any(x is None for x in inputs):
        raise InvalidModel("It needs a sequence, and no input may be left out.")
    body = _graph(node, "body")
    return [*mapped(_enclosed(run, body, scope), inputs, len(body.outputs))]


def scan(run: RunBody, node: Node, inputs: list[Any], scope: Mapping[str, Any]) -> list[Any]:
    function, attributes = _enclosed(run, _graph(node, "body"), scope), node.attributes
    if node.schema is None or node.schema.since_version >= 9:
        return _scan(function, [*map(on_device, inputs)], attributes)
    require(inputs[0] is None, "the lengths of the sequences in a Scan of opset 8")
    batches = [*map(on_device, inputs[1:])]
    attributes = attributes | {"scan_input_directions": attributes.get("directions", ())}

    def one(state: list[Tensor], *items: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return state, _scan(function, items, attributes)

    return [*ops.scan(one, [], *batches)[1]]


def _scan(
    function: Callable[..., list[Any]], inputs: Sequence[Tensor], attributes: Any
) -> list[Any]:
    if not 0 <= (kept := len(inputs) - attributes.get("num_scan_inputs", 0)) < len(inputs):
        raise InvalidModel(f"num_scan_inputs must be from 1 to {len(inputs)}.")

    def layouts(side: str, tensors: Sequence[Tensor]) -> list[tuple[Tensor, list[int], bool]]:
        """Each with its axes, the scanned one first, and whether that runs backwards."""
        axes = attributes.get(f"scan_{side}_axes") or [0] * len(tensors)
        directions = attributes.get(f"scan_{side}_directions") or [0] * len(tensors)
        firsts = (axis_of("Scan", k, x.ndim) for x, k in zip(tensors, axes, strict=True))
        return [
            (x, [first, *(k for k in range(x.ndim) if k != first)], bool(backwards))
            for x, first, backwards in zip(tensors, firsts, directions, strict=True)
        ]

    def trip(number: int, state: list[Tensor], rows: list[Tensor]) -> Any:
        results = function(*state, *rows, trip=number)
        return None, results[:kept], results[kept:]

    given = [
        ops.transpose(x, order)[:: 1 - 2 * back]
        for x, order, back in layouts("input", inputs[kept:])
    ]
    state, stacked = loop(trip, scanned_length(given), inputs[:kept], given)
    outputs = layouts("output", stacked)
    return [*state] + [
        ops.transpose(x[:: 1 - 2 * back], np.argsort(order).tolist()) for x, order, back in outputs
    ]


CONTROL_FLOW: dict[str, Callable[[RunBody, Node, list[Any], Mapping[str, Any]], list[Value]]] = {
    "If": branch,
    "Loop": repeat,
    "Scan": scan,
    "SequenceMap": each_element,
}
