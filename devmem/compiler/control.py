"""Traces reads, branches and loops. Each ends a *stage*: what follows has to wait for the host."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

from devmem.compiler.bodies import (
    Unknown,
    branch_function,
    carries,
    extent_after,
    growing_axes,
    guessed,
    is_brief,
    outline,
    outside_sizes,
    trip_function,
    trips_together,
)
from devmem.compiler.operands import Operands
from devmem.compiler.snapshot import Snapshot
from devmem.compiler.tracing import Graph, Node, transfer
from devmem.errors import InvalidState, LimitExceeded
from devmem.launch.generalising import UNBOUNDED, Axis, Generalised, generalised
from devmem.launch.launch import slot_of
from devmem.launch.operator import Operator
from devmem.launch.size_map import at_examples, sizes_in
from devmem.memory.context import Body, NodeName
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.runtime.flow import LIST, SIZES, TRIPS_TOGETHER, sizes_signature
from devmem.runtime.flow_runner import Hints, integers
from devmem.runtime.inputs import Signatures
from devmem.runtime.trees import map_tensors, tensors_in
from devmem.spec import Dtype, Signature
from devmem_shaders.sizes import at_most, depends_on_data, example, larger, same, varies
from devmem_shaders.symbolic import size_of
from devmem_shaders.symbols import Condition, Symbols

if TYPE_CHECKING:
    from devmem.memory.device import Device

_log = logging.getLogger("devmem")
_MOST_READ = 4096
_LIKELY_TRIPS = 7


class Subroutine:
    """A branch or a loop's body. Its last signature holds the sizes that it is given."""

    def __init__(self, function: Callable[..., Any], free: Iterable[Axis]) -> None:
        self._snapshot = Snapshot(function)
        self.free = dict.fromkeys(free, UNBOUNDED)
        self.first: tuple[Generalised, FlowGraph] | None = None
        """Its trace for the sizes at hand, unless that failed."""
        self.expected: Any = None
        """The results that its caller was traced with."""

    def fits(self, graph: Graph) -> bool:
        """Whether a later trace has results of that structure. A run checks the tensors."""
        found, expected = (map_tensors(lambda _: Tensor, x) for x in (graph.results, self.expected))
        return not sizes_in(found) and bool(found == expected)

    def trace(
        self, device: Device, signatures: Signatures, hints: Hints | None = None
    ) -> tuple[Generalised, FlowGraph]:
        general = generalised(signatures, self.free, Symbols(), any_size=True)
        *tensors, (sizes, _, _) = general.signatures
        graph, function = (
            FlowGraph(device, tensors, general.symbols, hints),
            self._snapshot.restored(),
        )
        graph.trace(lambda *inputs: function(device, inputs, sizes))
        return general, graph


class Reading:
    def __init__(self) -> None:
        self.symbols: list[int] = []


@dataclass(eq=False, repr=False)
class Calling:
    """A branch, a loop if it has `carried`, or a list step if it has an `operation`."""

    number: int
    subroutines: list[Subroutine]
    symbols: list[list[int]]
    """For each result's extents."""
    carried: int | None = None
    scanned: int = 0
    stops: bool = False
    operation: str = ""


class FlowGraph(Graph):
    def __init__(
        self,
        device: Device,
        signatures: Sequence[Signature],
        symbols: Symbols | None = None,
        hints: Hints | None = None,
    ) -> None:
        tensors = [(shape, SIZES if dtype == LIST else dtype, x) for shape, dtype, x in signatures]
        super().__init__(device, tensors, symbols)
        for x, (_, dtype, _) in zip(self.inputs, signatures, strict=True):
            x.dtype = dtype  # a list passes as a tensor, though no operator takes it
        self._hints = hints or {}
        self._first_read = len(self.symbols.given)
        self._ready: dict[Slot, int] = {}
        """The stage from which each value exists."""
        self._earliest = self._latest = 0
        self._read: dict[Slot, list[int]] = {}
        self._computed: dict[tuple[Any, Slot], Any] = {}
        self._calls = 0
        self._unrolled_from: list[int] = []
        """How many symbols there were before each first trip that is being unrolled."""
        self._guessed_rank = False
        self._awaited: set[Condition] = set()

    def trace(self, function: Callable[..., Any]) -> None:
        """An error that rests on a condition on data is kept for a run that meets the condition."""
        try:
            super().trace(function)
        except Exception as error:
            stages = (self.symbols.stage(x.polynomial) for x in self.symbols.conditions)
            if not (self._guessed_rank or any(stages)):
                raise
            self.failure = error

    def call(self, operator: Operator[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        results = super().call(operator, args, kwargs)
        if self.transfers:
            self._place(self.nodes[-1], in_order=not self.nodes[-1].outputs)
        return results

    def decided(self) -> None:
        """What follows may be valid only under the conditions so far, so it waits for them."""
        fresh = self.symbols.conditions.keys() - self._awaited
        self._earliest = max(self._earliest, self.symbols.stage(*(x.polynomial for x in fresh)))
        self._awaited |= fresh

    def _place(self, node: Node, *, in_order: bool) -> None:
        """As early as its operands allow. Nothing passes a node that may write to its operands."""
        if not isinstance(self.source, NodeName):  # a model says where it decides
            self.decided()
        stages = [self._ready.get(slot_of(x), 0) for x in node.inputs]
        stages += [self.symbols.stage(n.polynomial) for n in sizes_in(node.arguments)]
        node.stage = max([self._latest if in_order else self._earliest, *stages])
        after = node.stage + node.transfers
        self._ready |= dict.fromkeys(map(slot_of, node.outputs), after)
        self._latest = max(self._latest, after)
        if in_order:
            self._earliest, self._read, self._computed = after, {}, {}

    def _transfer(self, what: Any, tensors: list[Tensor], **numbers: Any) -> Node:
        arguments = {"what": what, "tensors": [*map(self._value, tensors)], **numbers}
        self.nodes.append(node := Node(transfer, arguments, [], source=self.source))
        self.transfers = True
        self._place(node, in_order=bool(getattr(what, "subroutines", None)))
        return node

    def _symbol(self, name: str, guess: int, stage: int, low: float) -> tuple[int, int]:
        """Its number and its size."""
        number = len(self.symbols.given)
        value = self._hints.get(number - self._first_read, guess)
        symbol = self.symbols.symbol(name, value if value >= low else guess, low, stage)
        return number, size_of(self.symbols, symbol)

    def read(self, x: Tensor, guess: int) -> list[int]:
        if (data := slot_of(x := self._value(x)).data) is not None:
            return integers(data)
        if slot_of(x) in self._read:
            return self._read[slot_of(x)]
        if x.size > _MOST_READ:
            raise LimitExceeded(
                f"At most {_MOST_READ:,} sizes can be read at once, not {x.size:,}."
            )
        node = self._transfer(reading := Reading(), [x])
        name = f"the size read by {self.source or f'call {len(self.nodes)}'}"
        found = [self._symbol(name, guess, node.stage + 1, -inf) for _ in range(x.size)]
        reading.symbols.extend(number for number, _ in found)
        return self._read.setdefault(slot_of(x), [size for _, size in found])

    def once(self, function: Callable[[Tensor], Any], x: Tensor) -> Any:
        if (key := (function, slot_of(x := self._value(x)))) not in self._computed:
            self._computed[key] = function(x)
        return self._computed[key]

    def branch(
        self, truth: int, if_false: Any, if_true: Any, operands: Sequence[Any]
    ) -> tuple[Any] | None:
        number = self._next_call()
        if not depends_on_data(truth) or ~number in self._hints:
            return None  # each outcome gets its own flow
        given = Operands()
        *functions, arguments = given.taken_from([if_false, if_true, operands])
        signatures = self._signatures(given.tensors, given.sizes)
        subroutines = [
            self._subroutine(branch_function(x, arguments), signatures) for x in functions
        ]
        traced = [x.first for x in subroutines if x.first]
        if not traced or any(
            outline(x[1].results) != outline(traced[0][1].results) for x in traced
        ):
            return None
        options = [
            [outside_sizes(x.shape, trace[0], signatures) for x in tensors_in(trace[1].results)]
            for trace in traced
        ]
        shapes = [[*zip(*each, strict=True)] for each in zip(*options, strict=True)]
        what, like = Calling(number, subroutines, []), traced[0][1].results
        for subroutine in subroutines:
            subroutine.expected = like
        node = self._transfer(what, given.tensors, selector=truth, sizes=given.sizes)
        return (self._results(node, like, shapes),)

    def loop(
        self,
        body: Body,
        trips: int,
        carried: Sequence[Tensor],
        scanned: Sequence[Tensor],
        stops: bool,
        again: bool = False,
    ) -> tuple[list[Tensor], Any] | None:
        """The sizes that an unrolled trip has read are better guesses for the others."""
        first = self._unrolled_from.pop() if again else len(self.symbols.given)
        hints = dict(enumerate(self.symbols.examples[first:]))
        found = self._loop(body, trips, carried, scanned, stops, hints)
        if not (found or again) and example(trips) > 0:
            self._unrolled_from.append(first)
        return found

    def _loop(
        self,
        body: Body,
        trips: int,
        carried: Sequence[Tensor],
        scanned: Sequence[Tensor],
        stops: bool,
        hints: Hints,
    ) -> tuple[list[Tensor], Any] | None:
        if ~(number := self._next_call()) in self._hints:
            return None
        given, count = Operands(), len(carried)
        function = trip_function(given.taken_from(body), count, len(scanned), stops)
        rows = tuple((x.shape[1:], x.dtype, False) for x in scanned)
        inner = [*self._signatures(carried, ())[:-1], *rows]
        signatures = (*inner, *self._signatures(given.tensors, [0, *given.sizes]))
        lists = ((k, 0) for k, x in enumerate(carried) if x.dtype == LIST)
        trip_number = len(signatures) - 1, 0
        subroutine = self._subroutine(function, signatures, {trip_number, *lists}, hints)
        if not subroutine.first or not carries(subroutine.first[1], count):
            return None
        if growing := growing_axes(subroutine.first[1], count) - subroutine.free.keys():
            subroutine = self._subroutine(function, signatures, {*subroutine.free, *growing}, hints)
        if not subroutine.first:
            return None
        general, graph = subroutine.first
        subroutine.expected = graph.results
        (_, following, outputs), changing = graph.results, growing_axes(graph, count)
        outside = partial(outside_sizes, general=general, signatures=signatures, changing=changing)
        made: Any = larger(trips, 0)
        made = Unknown(min(max(example(made), 2), _LIKELY_TRIPS)) if stops else made
        shapes: list[Any] = [
            [
                (extent_after(n, made, outside([new - old])[0], example(new)),)
                for n, old, new in zip(x.shape, before.shape, after.shape, strict=True)
            ]
            for x, before, after in zip(carried, graph.inputs, following, strict=False)
        ]
        stacked = [outside(x.shape) for x in tensors_in(outputs)]
        shapes += [[(made,), *((n,) for n in row)] for row in stacked]
        subroutines = [subroutine]
        if not (stops or changing or at_most(trips, TRIPS_TOGETHER - 1)) and is_brief(graph):
            many = [((TRIPS_TOGETHER, *shape), dtype, True) for shape, dtype, _ in rows]
            longer = (*signatures[:count], *many, *signatures[len(inner) :])
            together = trips_together(function, count, len(scanned))
            if (second := self._subroutine(together, longer, [trip_number])).first:
                second.expected = second.first[1].results
                subroutines.append(second)
        what = Calling(number, subroutines, [], count, len(scanned), stops)
        empty = [[n.guess if isinstance(n, Unknown) else n for n in row] for row in stacked]
        tensors = [*carried, *scanned, *given.tensors]
        node = self._transfer(what, tensors, selector=trips, sizes=given.sizes, rows=empty)
        state, outputs = self._results(node, (following, outputs), shapes)
        return state, outputs

    def list_step(
        self, operation: str, sizes: list[int], tensors: list[Tensor], dtype: Dtype, shape: Any
    ) -> Tensor:
        """One of `lists.OPERATIONS`. A run corrects the `shape`, also in its rank."""
        what = Calling(self._next_call(), [], [], operation=operation)
        if (rank := self._hints.get(~what.number, len(shape))) != len(shape) and dtype != LIST:
            shape = [Unknown(1)] * rank
        self._guessed_rank |= dtype != LIST
        node = self._transfer(what, tensors, sizes=sizes)
        like = Tensor(self.device, (), dtype, Slot(0, "temporary", "value"))
        result: Tensor = self._results(node, like, [[(n,) for n in shape]])
        return result

    def _next_call(self) -> int:
        self._calls += 1
        return self._calls

    def _signatures(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Signatures:
        return (*((x.shape, x.dtype, x.aligned) for x in tensors), *sizes_signature(sizes))

    def _subroutine(
        self,
        function: Callable[..., Any],
        signatures: Signatures,
        free: Any = (),
        hints: Hints | None = None,
    ) -> Subroutine:
        axes = ((k, a) for k, x in enumerate(signatures) for a, n in enumerate(x[0]) if varies(n))
        subroutine = Subroutine(function, [*axes, *free])
        conditions = len(self.symbols.conditions)
        try:
            general, graph = subroutine.trace(self.device, at_examples(signatures), hints)
        except Exception:  # it is traced again if a run gets there, with that run's sizes
            _log.debug("A branch or a loop's body fails at its first sizes.", exc_info=True)
            return subroutine
        strays = (n for n in sizes_in(graph.nodes) if n.symbols is not graph.symbols)
        if len(self.symbols.conditions) != conditions or next(strays, None) is not None:
            raise InvalidState(
                "A branch or a loop's body uses a size through an object or a global. Pass it as "
                "an operand, or use it as a variable of the enclosing function."
            )
        if not graph.failure and not sizes_in(map_tensors(lambda _: None, graph.results)):
            subroutine.first = general, graph
        return subroutine

    def _results(self, node: Node, like: Any, shapes: Sequence[Sequence[Sequence[Any]]]) -> Any:
        """`shapes` has the candidates for each extent. Where they agree, that is a condition."""
        name, stage = f"an extent that {self.source or 'a branch or a loop'} gives", node.stage + 1
        for x, candidates in zip(tensors_in(like), shapes, strict=True):
            found = []
            for options in candidates:
                guess = max(map(guessed, options))
                found.append(self._symbol(name, guess, stage, 0))
                agree = not any(isinstance(n, Unknown) or not same(n, options[0]) for n in options)
                _ = agree and example(found[-1][1]) == guess and found[-1][1] == options[0]
            node.arguments["what"].symbols.append([number for number, _ in found])
            shape = tuple(size_of(self.symbols, n.polynomial) for _, n in found)  # type: ignore[attr-defined]
            node.results.append(
                self._new_value(Tensor(self.device, shape, x.dtype, slot_of(x)), True)
            )
        self._ready |= dict.fromkeys(map(slot_of, node.results), stage)
        remaining = iter(node.results)
        return map_tensors(lambda _: next(remaining), like)
