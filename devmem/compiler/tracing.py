"""Traces a function into a graph of operator calls, which passes rewrite before it is scheduled."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from devmem.errors import InvalidState, LimitExceeded
from devmem.launch.assignment import as_output, assign
from devmem.launch.expression import Expression
from devmem.launch.launch import live_bytes, slot_of
from devmem.launch.layout import Indices, narrowed, view
from devmem.launch.operator import Operator, operator
from devmem.launch.primitives import empty
from devmem.launch.schedule import Picks, Request, Schedule, ScheduleBuilder
from devmem.launch.size_map import SizeMap, sizes_in
from devmem.launch.traits import Halving, ignoring
from devmem.memory.context import Context, NodeName, require_device
from devmem.memory.frozen import frozen
from devmem.memory.region import Region
from devmem.memory.shadow import calling_line, origin
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.runtime.trees import map_tensors, tensors_in
from devmem.spec import Dtype, Shape, Signature, Spec, checked_shape, dense_strides
from devmem_shaders.sizes import example
from devmem_shaders.symbols import Symbols

if TYPE_CHECKING:
    from devmem.memory.device import Device

MAX_NODES = 100_000


@dataclass(eq=False)
class Node:
    operator: Operator[..., Any]
    arguments: dict[str, Any]
    results: Any
    origin: str = ""
    source: str = ""
    stage: int = 0

    @property
    def transfers(self) -> bool:
        return self.operator is transfer

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in(self.arguments)

    @property
    def outputs(self) -> list[Tensor]:
        return tensors_in(self.results)

    @property
    def formula(self) -> Expression | None:
        """What its result is stored through, if the operator has a formula."""
        if name := self.operator.formula:
            return self.arguments[name] or Expression.result(self.results.dtype)
        return None

    def with_formula(self, formula: Expression) -> dict[str, Any]:
        return self.arguments | {self.operator.formula: formula}

    @property
    def halving(self) -> Halving | None:
        rule = self.operator.traits.get("halving")
        return rule(self.arguments) if rule else None


class Graph(Context):
    """Its values are dense tensors, told apart by their slots."""

    def __init__(
        self, device: Device, signatures: Sequence[Signature], symbols: Symbols | None = None
    ) -> None:
        self.device = device
        self.symbols = symbols or Symbols()
        self.signatures = signatures
        self.nodes: list[Node] = []
        self.results: Any = None
        self.transfers = False
        """Whether it reads, branches or loops, so that it must be cut into stages."""
        self.failure: Exception | None = None
        """What ended its trace, if other data might not have."""
        self.choices: dict[Hashable, Any] = {}
        """Those of an earlier schedule whose packed weights this one should use."""
        self.picks: Picks = {}
        self.streams = False
        self._shapes = ScheduleBuilder(device, shapes_only=True)
        self.inputs = [self._shapes.input(signature, "input") for signature in signatures]
        self._values = {slot_of(tensor) for tensor in self.inputs}
        self._captured: dict[int, tuple[Any, Tensor]] = {}

    def trace(self, function: Callable[..., Any]) -> None:
        self.results = self.run(lambda: map_tensors(self._value, function(*self.inputs)))

    def call(
        self, operator: Operator[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if len(self.nodes) >= MAX_NODES:
            raise LimitExceeded(f"A program has at most {MAX_NODES:,} operator calls.")
        bound = inspect.signature(operator.lower).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = map_tensors(self._value, dict(bound.arguments))
        results = self._shapes.run(operator.lower, **arguments)
        varies = operator is uninitialised or any(slot_of(x).varies for x in tensors_in(arguments))
        varies = varies or bool(self.symbols.given and sizes_in((arguments, results)))
        results = map_tensors(lambda result: self._new_value(result, varies), results)
        made_at = origin() if self.device.guarded else ""
        self.nodes.append(
            Node(operator, arguments, results, made_at, self.source or calling_line())
        )
        return results

    def empty(self, device: Device, spec: Spec) -> Tensor:
        require_device(self.device, device)
        return uninitialised(spec.shape, spec.dtype)

    def constant(self, device: Device, array: NDArray[Any]) -> Tensor:
        require_device(self.device, device)
        # The first run uploads it, so it must not change until then.
        tensor = self._shapes.constant(self.device, frozen(array))
        self._values.add(slot_of(tensor))
        return tensor

    def mapped(self, sizes: SizeMap, symbols: Symbols | None = None) -> Graph:
        """A copy to schedule, with other sizes: of these symbols, or plain ones."""
        other = copy(self)
        parts = self.signatures, self.inputs, self.nodes, self.results
        other.signatures, other.inputs, nodes, other.results = sizes(parts)
        other.nodes, other._values = [*map(copy, nodes)], {*sizes([*self._values])}
        other.symbols = symbols or Symbols()
        return other

    def part(self, nodes: list[Node], inputs: list[Tensor], results: Any) -> Graph:
        other = copy(self)
        other.nodes, other.inputs, other.results, other.transfers = nodes, inputs, results, False
        other.signatures = [(x.shape, x.dtype, x.aligned) for x in inputs]
        other._values = {slot_of(x) for node in nodes for x in node.inputs + node.outputs}
        return other

    def uses(self) -> Counter[Slot]:
        """How many nodes read each value. Being a result counts as one more."""
        readers = [{slot_of(x) for x in node.inputs} for node in self.nodes]
        readers.append({slot_of(x) for x in tensors_in(self.results)})
        return Counter(slot for slots in readers for slot in slots)

    def peak_bytes(self) -> int:
        """The most that the inputs and the values that follow from them take at once."""
        steps = [*(node.inputs + node.outputs for node in self.nodes), tensors_in(self.results)]
        made = {slot_of(x): k for k, node in enumerate(self.nodes) for x in node.outputs}
        last = {slot_of(x): k for k, tensors in enumerate(steps) for x in tensors}
        spans = ((made.get(x, 0), k + 1, example(x.nbytes)) for x, k in last.items() if x.varies)
        return max(live_bytes(spans, len(steps)))

    def schedule(self, room: float = inf, granted: frozenset[Request] = frozenset()) -> Schedule:
        builder = ScheduleBuilder(self.device, room=room)
        builder.granted, builder.symbolic = granted, bool(self.symbols.given)
        builder.streams = self.streams
        builder.choices = {} if room < inf else dict(self.choices)
        builder.picks = {} if room < inf else self.picks
        # A joined tensor is a copy, which a later write to one of its parts must not change.
        if self._shapes.placements.wanted and all(node.outputs for node in self.nodes):
            dry = ScheduleBuilder(self.device, shapes_only=True, room=room)
            dry.choices, dry.picks, dry.granted = builder.choices, builder.picks, granted
            dry.run(self._lower, dry, self.inputs)
            builder.placed = dry.placements.resolve(builder.affords)
        in_place = {slot_of(node.results) for node in self.nodes if node.operator is append}
        kept = (slot_of(x) in in_place for x in tensors_in(self.results))

        def body(inputs: list[Tensor]) -> Any:
            results = self._lower(builder, inputs)
            return map_tensors(lambda x: x if next(kept) else as_output(x), results)

        return builder.lower(self.signatures, body)

    def _lower(self, builder: ScheduleBuilder, inputs: list[Tensor]) -> Any:
        lowered = dict(zip(map(slot_of, self.inputs), inputs, strict=True))

        def find(value: Tensor) -> Tensor:
            return lowered.get(slot_of(value), value)  # constants stand for themselves

        for label, node in zip(self._labels(), self.nodes, strict=True):
            builder.label, builder.origin, builder.source = label, node.origin, node.source
            builder.shapes[label] = [
                [x.shape for x in part] for part in (node.inputs, node.outputs)
            ]
            results = node.operator.lower(**map_tensors(find, node.arguments))
            for value, result in zip(node.outputs, tensors_in(results), strict=True):
                lowered[slot_of(value)] = result
                slot_of(result).transition = True
                slot_of(result).varies |= builder.shapes_only and slot_of(value).varies
        builder.label = "result"
        return map_tensors(find, self.results)

    def _labels(self) -> Iterator[str]:
        """One for each node, and the same at all sizes, since choices are kept under them."""
        parts, counts = Counter(node.source for node in self.nodes), Counter[tuple[str, str]]()
        for number, node in enumerate(self.nodes):
            source, name = key = node.source, node.operator.name
            counts[key] += 1
            if not isinstance(source, NodeName):
                yield f"{name} {number}"
            elif parts[source] == 1:
                yield f"{source:s}"
            else:
                yield f"{source}, {name}" + f" {counts[key]}" * (counts[key] > 1)

    def _new_value(self, like: Tensor, varies: bool) -> Tensor:
        slot = Slot(like.nbytes, "temporary", "value", varies=varies)
        self._values.add(slot)
        return Tensor(self.device, like.shape, like.dtype, slot)

    def _value(self, leaf: Tensor | NDArray[Any]) -> Tensor:
        """Arrays and tensors from outside the function become constants."""
        if not isinstance(leaf, Tensor):
            tensor = self.device.tensor(leaf)
            earlier = self._captured.get(id(leaf))
            if earlier and slot_of(earlier[1]).data is slot_of(tensor).data:
                return earlier[1]
            self._captured[id(leaf)] = leaf, tensor
            return tensor
        require_device(self.device, leaf.device)
        if isinstance(leaf.storage, Region):
            if id(leaf) not in self._captured:
                self._captured[id(leaf)] = leaf, self.constant(self.device, leaf.numpy())
            return self._captured[id(leaf)][1]
        if leaf.storage not in self._values:
            raise InvalidState(f"{leaf} belongs to another compiled function.")
        return leaf


@operator(without_sizes=ignoring("shape"))
def uninitialised(shape: Shape, dtype: Dtype) -> Tensor:
    return empty(shape, dtype)


@operator
def transfer() -> None:
    """Stands for a read, a branch or a loop, which no schedule holds."""


@operator
def append(state: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """Lengthen an input's first axis where it lies. A run makes room for that."""
    start = state.shape[0] if parts else 0
    shape = checked_shape((start + sum(x.shape[0] for x in parts), *state.shape[1:]))
    grown = view(state, shape, dense_strides(shape)) if parts else state
    slot_of(state).nbytes = grown.nbytes
    for x in parts:
        assign(narrowed(grown, 0, Indices(start, x.shape[0])), x)
        start += x.shape[0]
    return grown
