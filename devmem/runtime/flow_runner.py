"""Runs routines. Only sizes and conditions come to the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from devmem.errors import InvalidState, ShapeError
from devmem.lru import Lru
from devmem.memory.region import Region
from devmem.memory.tensor import Tensor, dense_tensor
from devmem.runtime.arithmetic import Evaluator, Values, first_unmet, value_of
from devmem.runtime.constants import Store
from devmem.runtime.flow import Branch, Flow, Loop, Read, Register, Routine, Segment
from devmem.runtime.growth import with_room
from devmem.runtime.inputs import InputData, Signatures, gather
from devmem.runtime.loaded import LoadedExecutable
from devmem.runtime.matching import Pattern, flattened
from devmem.runtime.pools import Managers, Pools
from devmem.runtime.report import MemoryReport
from devmem.runtime.trees import map_leaves
from devmem.runtime.variants import Variants, call
from devmem.spec import dense_form

if TYPE_CHECKING:
    from devmem.memory.map import MemoryMap

SIZES = np.dtype("int64")
"""The dtype in the signature that stands for sizes."""
_MOST_INSTANCES = 16
_MOST_VARIANTS = 16
_MOST_TRACES = 64
Hints = dict[int, int]
"""The values that a run has read, by their symbols' numbers after those of the signatures."""


class Miss(NamedTuple):
    reason: str
    hints: Hints


class Used(NamedTuple):
    """A segment's latest run."""

    instance: Any
    symbols: tuple[int, ...]
    carried_bytes: int
    result_bytes: int


def sizes_signature(sizes: Sequence[Any]) -> Signatures:
    return ((tuple(sizes), SIZES, True),)


class FlowRunner:
    """It holds what routines have loaded. A subclass compiles what they lack."""

    def __init__(self, store: Store, managers: Managers) -> None:
        self.device, self._store, self._managers = managers.transitions.device, store, managers
        self._flows: WeakKeyDictionary[Flow, tuple[Pattern, list[Evaluator]]] = WeakKeyDictionary()
        self._segments: WeakKeyDictionary[Segment, tuple[Variants, Lru[Any]]] = WeakKeyDictionary()

    def run(
        self, routine: Routine, tensors: list[Any], sizes: Sequence[int], used: dict[Segment, Used]
    ) -> Any:
        """After a condition on data has failed, another flow starts from the beginning."""
        signatures = gather(self.device, tensors)[0] + sizes_signature(sizes)
        miss = Miss("it has no executable with these extents", {})

        def flows() -> Iterator[Flow]:
            yield from [*routine.flows]
            for _ in range(_MOST_TRACES):
                yield self.trace(routine, signatures, miss)

        for flow in flows():
            if (symbols := self._symbols(flow, signatures)) is None:
                continue
            for k in flow.changed:
                tensors[k] = self._on_device(tensors[k])
            originals = {k: copy(tensors[k]) for k in flow.changed}
            outcome = self._run_flow(flow, dict(enumerate(tensors)), symbols, used)
            if type(outcome) is not Miss:
                self.succeeded(routine, flow, signatures)
                return outcome
            miss = max(outcome, miss, key=lambda each: len(each.hints))
            for k, original in originals.items():
                tensors[k].region.copy_from(original.region)
        raise InvalidState(f"The function's sizes do not settle: {miss.reason}.")

    def trace(self, routine: Routine, signatures: Signatures, miss: Miss) -> Flow:
        raise ShapeError(f"The program was not built for these sizes: {miss.reason}.")

    def plan(self, segment: Segment, symbols: Sequence[int], variants: Variants) -> Any:
        """Add a variant for these values, and return its instance."""
        reason = variants.refusal(sizes_signature(symbols))
        raise ShapeError(f"The program was not built for the sizes that it computed: {reason}.")

    def expected(self, routine: Routine) -> dict[Segment, Used]:
        """What a run is likely to use."""
        raise InvalidState("The sizes depend on data, and are not known before a call.")

    def bound(self, routine: Routine, signatures: Signatures) -> FlowInstance:
        return FlowInstance(self, routine, signatures)

    def built(self, routine: Routine, ahead: bool = True) -> Routine:
        """As plain data."""
        return routine

    def ran(self) -> None:
        """A call of the program has ended."""

    def finish(self, flow: Flow) -> None:
        """All of the flow's conditions have held."""

    def succeeded(self, routine: Routine, flow: Flow, signatures: Signatures) -> None:
        """The next run tries this flow first."""
        if routine.flows[:1] != [flow]:
            routine.flows = [flow, *(x for x in routine.flows if x is not flow)]

    def variants(self, segment: Segment) -> tuple[Variants, Lru[Any]]:
        if segment not in self._segments:
            variants = Variants(_MOST_VARIANTS)
            for each in segment.executables:
                loaded = LoadedExecutable(self.device, each, self._store, self._managers)
                variants.add(loaded, kept=True)
            self._segments[segment] = variants, Lru(_MOST_INSTANCES)
        return self._segments[segment]

    def instance(self, segment: Segment, symbols: tuple[int, ...]) -> Any:
        variants, recent = self.variants(segment)
        if not (found := recent.entry(*symbols)):
            known = variants.find(sizes_signature(symbols))
            found.append(known or self.plan(segment, symbols, variants))
        return found[0]

    def _symbols(self, flow: Flow, signatures: Signatures) -> list[int] | None:
        if flow not in self._flows:
            evaluators = [Evaluator(stage.arithmetic) for stage in flow.stages]
            self._flows[flow] = Pattern(flow.signatures), evaluators
        for (shape, dtype, _), (wanted, wanted_dtype, _) in zip(
            signatures, flow.signatures, strict=True
        ):
            if len(shape) != len(wanted) or dtype != wanted_dtype:
                return None
        return self._flows[flow][0].symbols(flattened(signatures))

    def _run_flow(
        self, flow: Flow, registers: dict[int, Any], symbols: list[int], used: dict[Segment, Used]
    ) -> Any:
        first, hints = len(symbols), Hints()
        symbols += [0] * (flow.stages[0].arithmetic.symbols - first)

        def bind(numbers: Sequence[int], found: Sequence[int]) -> None:
            for number, value in zip(numbers, found, strict=True):
                symbols[number] = hints[number - first] = value

        for stage, evaluate in zip(flow.stages, self._flows[flow][1], strict=True):
            if (values := evaluate(symbols)) is None:
                return Miss("a divisor is 0", hints)
            if unmet := first_unmet(stage.arithmetic.conditions, values):
                return Miss(f"its nearest executable requires that {unmet}", hints)
            if segment := stage.segment:
                own = tuple([symbols[k] for k in segment.symbols])
                instance = self.instance(segment, own)
                results = call(instance, [_data(registers[k]) for k in segment.inputs])
                registers.update(zip(segment.outputs, results, strict=True))
                sizes = value_of(stage.carried_bytes, values), value_of(stage.result_bytes, values)
                used[segment] = Used(instance, own, *sizes)
            for transfer in stage.transfers:
                if isinstance(transfer, Read):
                    bind(transfer.symbols, integers(registers[transfer.register]))
                    continue
                results = self._call(transfer, registers, values, used)
                for output, result in zip(transfer.outputs, results, strict=True):
                    if (result.ndim, result.dtype) != (len(output.symbols), output.dtype):
                        return Miss(f"a branch or a loop has given {result}", hints)
                    registers[output.register] = result
                    bind(output.symbols, result.shape)
            for register in stage.dead:
                del registers[register]
        self.finish(flow)
        return map_leaves(_resolver(registers, values), flow.results)

    def _call(
        self, call: Branch | Loop, registers: dict[int, Any], values: Values, used: Any
    ) -> Sequence[Tensor]:
        operands = [registers[k] for k in call.operands]
        sizes = [value_of(n, values) for n in call.sizes]
        if isinstance(call, Branch):
            chosen = call.routines[bool(value_of(call.condition, values))]
            results: list[Tensor] = self.run(chosen, operands, sizes, used)
            return results
        split = call.carried + call.scanned
        carried, others = operands[: call.carried], operands[split:]
        scanned = [self._on_device(x) for x in operands[call.carried : split]]
        stacks = [_Stack(self.device) for _ in call.rows]
        trips = value_of(call.trips, values)
        for trip in range(trips):
            rows = [_row(x, trip) for x in scanned]
            given = self.run(call.routines[0], [*carried, *rows, *others], [trip, *sizes], used)
            carried = given[call.stops :][: call.carried]
            for stack, row in zip(stacks, given[call.stops + call.carried :], strict=True):
                stack.add(row)
            if call.stops and not integers(given[0])[0]:
                break
        if trips > 0:
            return [*carried, *(stack.tensor for stack in stacks if stack.tensor is not None)]
        shapes = ((0, *(value_of(n, values) for n in row)) for row in call.rows)
        dtypes = (x.dtype for x in call.outputs[call.carried :])
        return [
            *(copy(self._on_device(x)) for x in carried),
            *map(self.device.empty, shapes, dtypes),
        ]

    def _on_device(self, x: Any) -> Tensor:
        return x if isinstance(x, Tensor) else self.device.tensor(x)


def _data(x: Any) -> InputData:
    return x.region if isinstance(x, Tensor) else x


def integers(x: Any) -> list[int]:
    """Floats give their bits."""
    array = x.numpy() if isinstance(x, Tensor) else x
    return [*map(int, (array.view(f"i{array.itemsize}") if x.dtype.kind == "f" else array).flat)]


def _resolver(registers: dict[int, Any], values: Any) -> Callable[[Any], Any]:
    return lambda x: registers[x.index] if type(x) is Register else value_of(x, values)


def _row(x: Tensor, number: int) -> Tensor:
    """It counts as unaligned, so that all rows have one signature."""
    shape, nbytes = x.shape[1:], prod(x.shape[1:]) * x.dtype.itemsize
    region = x.region.subregion(number * nbytes, nbytes)
    return Tensor(x.device, shape, x.dtype, region, signature=(shape, x.dtype, False))


class _Stack:
    def __init__(self, device: Any) -> None:
        self._device = device
        self.tensor: Tensor | None = None

    def add(self, row: Tensor) -> None:
        old = self._device.empty((0, *row.shape), row.dtype) if self.tensor is None else self.tensor
        if (old.shape[1:], old.dtype) != (row.shape, row.dtype):
            raise ShapeError(f"A loop's trips give {row} and the shape {old.shape[1:]} to stack.")
        form = dense_form((len(old) + 1, *row.shape), row.dtype)
        memory = with_room(old.region, form.nbytes, "the results of a loop")
        Region(self._device, memory, old.nbytes, row.nbytes).copy_from(row.region)
        self.tensor = dense_tensor(self._device, form, memory)


class FlowInstance:
    """Its figures of memory are those of its latest run."""

    pooled: Pools | None = None
    executables: Sequence[Any] = ()

    def __init__(self, runner: FlowRunner, routine: Routine, signatures: Signatures) -> None:
        self._runner, self._routine, self._signatures = runner, routine, signatures
        self._used: dict[Segment, Used] = {}

    def run(self, inputs: list[InputData], pools: Any = ()) -> Any:
        device, used = self._runner.device, dict[Segment, Used]()
        tensors = [
            Tensor(device, *signature[:2], x, signature=signature) if isinstance(x, Region) else x
            for x, signature in zip(inputs, self._signatures, strict=True)
        ]
        results = self._runner.run(self._routine, tensors, (), used)
        self._used = used
        self._runner.ran()
        return results

    @property
    def used(self) -> dict[Segment, Used]:
        return self._used or self._runner.expected(self._routine)

    @property
    def memory(self) -> MemoryReport:
        """Segments take turns in the pool. What passes between them counts as part of it."""
        device, used = self._runner.device, self.used.values()
        padded, reports = device.allocator.padded, [x.instance.memory for x in used]
        carried = max((x.carried_bytes for x in used), default=0)
        pool = max((x.pool_bytes for x in reports), default=0) + carried
        weights = {id(c): c for x in used for c in x.instance.loaded.constants.values()}
        constants = sum(padded(region.nbytes) for region in weights.values())
        io = sum(padded(prod(shape) * dtype.itemsize) for shape, dtype, _ in self._signatures)
        io += sum(x.result_bytes for x in used)
        total = pool + constants + io + device.limits.staging
        packing = max((x.first_run_bytes - x.total_bytes for x in reports), default=0)
        unshared = sum(x.unshared_bytes for x in reports) + carried
        return MemoryReport(
            pool, unshared, constants, io, device.limits.staging, total, total + packing
        )

    def memory_map(self, title: str) -> MemoryMap:
        """Of the segment with the largest pool."""
        instances = [x.instance for x in self.used.values()]
        if not instances:
            raise InvalidState("The program launches nothing for these inputs.")
        found: MemoryMap = max(instances, key=lambda x: x.memory.pool_bytes).memory_map(title)
        return found
