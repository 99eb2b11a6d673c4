"""Traces reads, branches and loops. Each ends a *stage*: what follows has to wait for the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import TYPE_CHECKING, Any

from devmem.compiler.operands import Operands, filled
from devmem.compiler.snapshot import Snapshot
from devmem.compiler.tracing import Graph, Node, transfer
from devmem.errors import InvalidState, LimitExceeded
from devmem.launch.generalising import UNBOUNDED, Axis, Generalised, generalised
from devmem.launch.launch import slot_of
from devmem.launch.operator import Operator
from devmem.launch.size_map import at_examples, sizes_in
from devmem.memory.context import Body
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.runtime.arithmetic import Computed, value_of
from devmem.runtime.flow_runner import Hints, integers, sizes_signature
from devmem.runtime.inputs import Signatures
from devmem.runtime.trees import map_leaves, map_tensors, tensors_in
from devmem.spec import Signature
from devmem_shaders.polynomials import Polynomial
from devmem_shaders.sizes import depends_on_data, example, larger, same, smaller, varies
from devmem_shaders.symbolic import size_of
from devmem_shaders.symbols import Symbols

if TYPE_CHECKING:
    from devmem.memory.device import Device

_MOST_READ = 4096
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: a // b,
    "min": smaller,
    "max": larger,
}


class Subroutine:
    """A branch or a loop's body. Its last signature holds the sizes that it is given."""

    def __init__(self, function: Callable[..., Any], free: Iterable[Axis]) -> None:
        self._snapshot = Snapshot(function)
        self.free = dict.fromkeys(free, UNBOUNDED)
        self.first: tuple[Generalised, FlowGraph] | None = None
        """Its trace for the sizes at hand, unless that failed."""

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
    """A branch, or a loop if it has `carried`."""

    subroutines: list[Subroutine]
    symbols: list[list[int]]
    """For each result's extents."""
    carried: int | None = None
    scanned: int = 0
    stops: bool = False


class FlowGraph(Graph):
    def __init__(
        self,
        device: Device,
        signatures: Sequence[Signature],
        symbols: Symbols | None = None,
        hints: Hints | None = None,
    ) -> None:
        super().__init__(device, signatures, symbols)
        self._hints = hints or {}
        self._first_read = len(self.symbols.given)
        self._ready: dict[Slot, int] = {}
        """The stage from which each value exists."""
        self._earliest = self._latest = 0
        self._read: dict[Slot, list[int]] = {}

    def trace(self, function: Callable[..., Any]) -> None:
        """An error that rests on a condition on data is kept for a run that meets the condition."""
        try:
            super().trace(function)
        except Exception as error:
            if not any(self.symbols.stage(x.polynomial) for x in self.symbols.conditions):
                raise
            self.failure = error

    def call(self, operator: Operator[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        results = super().call(operator, args, kwargs)
        if self.transfers:
            self._place(self.nodes[-1], in_order=not self.nodes[-1].outputs)
        return results

    def _place(self, node: Node, *, in_order: bool) -> None:
        """As early as its operands allow. Nothing passes a node that may write to its operands."""
        stages = [self._ready.get(slot_of(x), 0) for x in node.inputs]
        stages += [self.symbols.stage(n.polynomial) for n in sizes_in(node.arguments)]
        node.stage = max([self._latest if in_order else self._earliest, *stages])
        after = node.stage + node.transfers
        self._ready |= dict.fromkeys(map(slot_of, node.outputs), after)
        self._latest = max(self._latest, after)
        if in_order:
            self._earliest, self._read = after, {}

    def _transfer(self, what: Any, tensors: list[Tensor], **numbers: Any) -> Node:
        arguments = {"what": what, "tensors": [*map(self._value, tensors)], **numbers}
        self.nodes.append(node := Node(transfer, arguments, [], source=self.source))
        self.transfers = True
        self._place(node, in_order=isinstance(what, Calling))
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

    def branch(
        self, truth: int, if_false: Any, if_true: Any, operands: Sequence[Any]
    ) -> tuple[Any] | None:
        if not depends_on_data(truth):
            return None  # known before the run, so each outcome may as well have its own executable
        given = Operands()
        *functions, arguments = given.taken_from([if_false, if_true, operands])
        signatures = self._signatures(given.tensors, given.sizes)
        subroutines = [self._subroutine(_branch(x, arguments), signatures) for x in functions]
        traced = [x.first for x in subroutines if x.first]
        if not traced or any(
            _outline(x[1].results) != _outline(traced[0][1].results) for x in traced
        ):
            return None
        options = [
            [self._outside(x, trace[0], signatures) for x in tensors_in(trace[1].results)]
            for trace in traced
        ]
        shapes = [[*zip(*each, strict=True)] for each in zip(*options, strict=True)]
        what, like = Calling(subroutines, []), traced[0][1].results
        node = self._transfer(what, given.tensors, selector=truth, sizes=given.sizes)
        return (self._results(node, like, shapes),)

    def loop(
        self,
        body: Body,
        trips: int,
        carried: Sequence[Tensor],
        scanned: Sequence[Tensor],
        stops: bool,
    ) -> tuple[list[Tensor], Any] | None:
        given, count = Operands(), len(carried)
        function = _trip(given.taken_from(body), count, len(scanned), stops)
        rows = tuple((x.shape[1:], x.dtype, False) for x in scanned)
        inner = [*self._signatures(carried, ())[:-1], *rows]
        signatures = (*inner, *self._signatures(given.tensors, [0, *given.sizes]))
        subroutine = self._subroutine(function, signatures, {(len(signatures) - 1, 0)})
        if not subroutine.first or not _carries(subroutine.first[1], count):
            return None
        if growing := _growing(subroutine.first[1], count) - subroutine.free.keys():
            subroutine = self._subroutine(function, signatures, {*subroutine.free, *growing})
        if not subroutine.first:
            return None
        general, graph = subroutine.first
        (_, following, outputs), changing = graph.results, _growing(graph, count)
        shapes: list[Any] = [
            [
                (n, _Unknown(example(m))) if (k, axis) in changing else (n,)
                for axis, (n, m) in enumerate(zip(x.shape, y.shape, strict=True))
            ]
            for k, (x, y) in enumerate(zip(carried, following, strict=True))
        ]
        stacked = [self._outside(x, general, signatures) for x in tensors_in(outputs)]
        length = _Unknown(min(max(example(trips), 2), 7)) if stops else larger(trips, 0)
        shapes += [[(length,), *((n,) for n in row)] for row in stacked]
        what = Calling([subroutine], [], count, len(scanned), stops)
        empty = [[n.guess if isinstance(n, _Unknown) else n for n in row] for row in stacked]
        tensors = [*carried, *scanned, *given.tensors]
        node = self._transfer(what, tensors, selector=trips, sizes=given.sizes, rows=empty)
        state, outputs = self._results(node, (following, outputs), shapes)
        return state, outputs

    def _signatures(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Signatures:
        return (*((x.shape, x.dtype, x.aligned) for x in tensors), *sizes_signature(sizes))

    def _subroutine(
        self, function: Callable[..., Any], signatures: Signatures, free: Any = ()
    ) -> Subroutine:
        axes = ((k, a) for k, x in enumerate(signatures) for a, n in enumerate(x[0]) if varies(n))
        subroutine = Subroutine(function, [*axes, *free])
        conditions = len(self.symbols.conditions)
        try:
            general, graph = subroutine.trace(self.device, at_examples(signatures))
        except Exception:  # it is traced again if a run gets there, with that run's sizes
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

    def _outside(self, x: Tensor, general: Generalised, signatures: Signatures) -> list[Any]:
        """The extents of a subroutine's result in this graph's sizes, as far as they follow."""
        inner = general.symbols
        outer = {
            inner.given[value_of(mine, range(len(inner.given)))]: theirs
            for template, signature in zip(general.template, signatures, strict=True)
            for mine, theirs in zip(template[0], signature[0], strict=True)
            if isinstance(mine, Computed) and varies(theirs)
        }

        def variable(number: int) -> int:
            x = inner.variables[number]
            return _OPERATIONS[x.op](*map(value, x.args)) if x.args else outer[number]

        def value(a: Polynomial) -> int:
            return sum(k * prod(map(variable, monomial)) for monomial, k in a)

        def extent(n: Any) -> Any:
            if not varies(n):
                return example(n)
            known = inner.symbols_of(n.polynomial) <= outer.keys()
            return value(n.polynomial) if known else _Unknown(example(n))

        return [*map(extent, x.shape)]

    def _results(self, node: Node, like: Any, shapes: Sequence[Sequence[Sequence[Any]]]) -> Any:
        """`shapes` has the candidates for each extent. Where they agree, that is a condition."""
        name, stage = f"an extent that {self.source or 'a branch or a loop'} gives", node.stage + 1
        for x, candidates in zip(tensors_in(like), shapes, strict=True):
            found = []
            for options in candidates:
                guess = max(n.guess if isinstance(n, _Unknown) else example(n) for n in options)
                found.append(self._symbol(name, guess, stage, 0))
                agree = not any(isinstance(n, _Unknown) or not same(n, options[0]) for n in options)
                _ = agree and example(found[-1][1]) == guess and found[-1][1] == options[0]
            node.arguments["what"].symbols.append([number for number, _ in found])
            shape = tuple(size_of(self.symbols, n.polynomial) for _, n in found)  # type: ignore[attr-defined]
            node.results.append(
                self._new_value(Tensor(self.device, shape, x.dtype, slot_of(x)), True)
            )
        self._ready |= dict.fromkeys(map(slot_of, node.results), stage)
        remaining = iter(node.results)
        return map_tensors(lambda _: next(remaining), like)


@dataclass(frozen=True)
class _Unknown:
    guess: int


def _branch(function: Any, arguments: Any) -> Callable[..., Any]:
    def call(device: Device, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        chosen, operands = filled((function, arguments), device, tensors, sizes)
        return chosen(*operands)

    return call


def _trip(body: Any, carried: int, scanned: int, stops: bool) -> Callable[..., Any]:
    def call(device: Device, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        state, rows = [*tensors[:carried]], [*tensors[carried:][:scanned]]
        function = filled(body, device, tensors[carried + scanned :], sizes[1:])
        going, following, outputs = function(sizes[0], state, rows)
        return [going] * stops, following, outputs

    return call


def _outline(results: Any) -> Any:
    """Equal for results that differ only in their extents."""
    return map_leaves(lambda x: (x.ndim, x.dtype) if isinstance(x, Tensor) else x, results)


def _carries(graph: Graph, count: int) -> bool:
    return bool(_outline(graph.results[1]) == _outline(graph.inputs[:count]))


def _growing(graph: Graph, count: int) -> set[Axis]:
    pairs = enumerate(zip(graph.inputs[:count], graph.results[1], strict=True))
    return {
        (k, a) for k, (x, y) in pairs for a in range(x.ndim) if not same(x.shape[a], y.shape[a])
    }
