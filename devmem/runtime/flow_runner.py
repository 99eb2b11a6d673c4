"""Runs routines. Only sizes and conditions come to the host."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from copy import copy
from itertools import chain, repeat
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from numpy import ndarray

from devmem.errors import InvalidState, LimitTooSmall, ShapeError
from devmem.lru import Lru
from devmem.memory.region import Region
from devmem.memory.tensor import Tensor
from devmem.runtime import lists
from devmem.runtime.arithmetic import Evaluator, Values, first_unmet, value_of
from devmem.runtime.constants import Store
from devmem.runtime.flow import (
    TRIPS_TOGETHER,
    Branch,
    Call,
    Flow,
    ListStep,
    Loop,
    Read,
    Routine,
    Segment,
    sizes_signature,
)
from devmem.runtime.flow_memory import Budget, Usage, Used
from devmem.runtime.flow_paths import Paths, Recorder, collector, run_segment
from devmem.runtime.inputs import InputData, Signatures
from devmem.runtime.lists import Stack, TensorList, held_bytes
from devmem.runtime.loaded import LoadedExecutable
from devmem.runtime.matching import Pattern, flattened
from devmem.runtime.pools import Managers, Pools
from devmem.runtime.report import MemoryReport
from devmem.runtime.trees import map_leaves
from devmem.runtime.variants import Variants

if TYPE_CHECKING:
    from devmem.memory.map import MemoryMap

_MOST_INSTANCES = 16
_MOST_VARIANTS = 16
_MOST_TRACES = 64
_TRIPS_AHEAD = 8
"""At most twice as many are queued, so that an interrupt soon leaves the device idle."""
Hints = dict[int, int]
"""The values that a run has read, by their symbols' numbers after those of the signatures.

Under `~number` is the rank that a call has given, where the trace expected another result.
"""


class Miss(NamedTuple):
    reason: str
    hints: Hints

    def described(self) -> str:
        read = [value for number, value in self.hints.items() if number >= 0]
        return self.reason + (f" (the run has read {reprlib.repr(read)})" if read else "")


_NO_FLOW = Miss("it has no executable with these extents", {})


class LoadedSegment:
    def __init__(self) -> None:
        self.variants = Variants(_MOST_VARIANTS)
        self.recent: Lru[Used] = Lru(_MOST_INSTANCES)
        self.tight = False
        """Whether it has failed to leave room for the budget's reserve."""


class _LoadedFlow:
    def __init__(self, flow: Flow, segments: list[LoadedSegment | None]) -> None:
        evaluators = (Evaluator(stage.arithmetic) for stage in flow.stages)
        self.stages = [*zip(flow.stages, evaluators, segments, strict=True)]
        self.unread = [0] * flow.stages[0].arithmetic.symbols
        self.collect = collector(flow.results)
        self.has_run = False
        self._kinds = _kinds(flow.signatures[:-1])
        self._pattern = Pattern(flow.signatures[:-1])
        self._latest: tuple[Any, list[int] | None] = None, None

    def symbols(self, signatures: Signatures) -> list[int] | None:
        """Those of the tensors. The sizes follow them."""
        known, found = self._latest
        if signatures != known:
            fits = _kinds(signatures) == self._kinds
            found = self._pattern.symbols(flattened(signatures)) if fits else None
            self._latest = signatures, found
        return found


class FlowRunner:
    """It holds what routines have loaded. A subclass compiles what they lack."""

    def __init__(self, store: Store, managers: Managers) -> None:
        self.device, self._store, self._managers = managers.transitions.device, store, managers
        self.budget = Budget(managers)
        self._flows: WeakKeyDictionary[Flow, _LoadedFlow] = WeakKeyDictionary()
        self._segments: WeakKeyDictionary[Segment, LoadedSegment] = WeakKeyDictionary()

    def run(
        self, routine: Routine, tensors: list[Any], sizes: list[int], usage: Usage, held: int = 0
    ) -> Any:
        """After a condition on data has failed, another flow starts from the beginning.

        `held` is what the registers of its callers take. An `unexpected` flow gives None.
        """
        signatures = (*map(_signature, tensors),)
        flows, miss = routine.flows, _NO_FLOW
        for known in chain(flows, repeat(None, _MOST_TRACES)):
            flow = known or self.trace(routine, signatures + sizes_signature(sizes), miss)
            loaded = self._flows.get(flow) or self._load(flow)
            if (symbols := loaded.symbols(signatures)) is None:
                continue
            originals = self._before_writes(flow, tensors, usage) if flow.changed else ()
            outcome = self._run_flow(flow, loaded, tensors, symbols + sizes, usage, held)
            if type(outcome) is Miss:
                # A run that stops early must not lose what an earlier one read later.
                miss = Miss(outcome.reason, miss.hints | outcome.hints)
            else:
                if not loaded.has_run or flow is not flows[0]:
                    self.succeeded(routine, flow, signatures + sizes_signature(sizes))
                    loaded.has_run = True
                if not flow.unexpected:
                    return outcome
            for x, original in originals:
                x.region.copy_from(original.region)
            if type(outcome) is not Miss:
                return None
        raise InvalidState(f"The function's sizes do not settle: {miss.reason}.")

    def trace(self, routine: Routine, signatures: Signatures, miss: Miss) -> Flow:
        raise ShapeError(f"The program was not built for these sizes: {miss.described()}.")

    def plan(self, segment: Segment, symbols: Sequence[int], room: float) -> Any:
        """Add a variant for these values, whose pool takes at most `room`. Return its instance."""
        variants, signature = self.loaded(segment).variants, sizes_signature(symbols)
        if found := variants.find(signature):
            raise LimitTooSmall(int(room), found.memory.pool_bytes)
        reason = variants.refusal(signature)
        raise ShapeError(f"The program was not built for the sizes that it computed: {reason}.")

    def expected(self, routine: Routine) -> Usage:
        """What a run is likely to use."""
        raise InvalidState("The sizes depend on data, and are not known before a call.")

    def bound(self, routine: Routine, signatures: Signatures) -> FlowInstance:
        return FlowInstance(self, routine, signatures)

    def built(self, routine: Routine, ahead: bool = True) -> Routine:
        """As plain data."""
        return routine

    def ran(self) -> None:
        """A call of the program has ended."""

    def succeeded(self, routine: Routine, flow: Flow, signatures: Signatures) -> None:
        """All of the flow's conditions have held. The next run tries it first."""
        routine.flows = [flow, *(x for x in routine.flows if x is not flow)][:_MOST_TRACES]

    def loaded(self, segment: Segment) -> LoadedSegment:
        if (found := self._segments.get(segment)) is None:
            found = LoadedSegment()
            for each in segment.executables:
                executable = LoadedExecutable(self.device, each, self._store, self._managers)
                found.variants.add(executable, kept=True)
            found = self._segments.setdefault(segment, found)
        return found

    def admit(
        self, segment: Segment, loaded: LoadedSegment, symbols: list[int], usage: Usage, held: int
    ) -> Any:
        """The segment's instance for the flow's symbols, once there is room for it."""
        own, budget = (*map(symbols.__getitem__, segment.symbols),), self.budget
        entry, spare = loaded.recent.entry(*own), 0
        if budget.limit < inf:
            usage.stop_recording()
            spare = max(held + usage.listed_bytes(), 0 if loaded.tight else budget.reserve)
        if not entry or entry[0].pool_bytes + spare > budget.limit:
            room, signature = budget.limit - spare, sizes_signature(own)
            try:
                found = loaded.variants.find(signature, room) or self.plan(segment, own, room)
            except LimitTooSmall as error:
                if spare == held + usage.listed_bytes():
                    raise LimitTooSmall(int(budget.limit), error.smallest + spare) from None
                loaded.tight = True
                return self.admit(segment, loaded, symbols, usage, held)
            entry[:] = [Used(found, own, found.pooled.pool_bytes if found.pooled else 0, room)]
        used = entry[0]
        usage.hold(held, used.pool_bytes)
        if usage.segments.setdefault(segment, used).pool_bytes < used.pool_bytes:
            usage.segments[segment] = used
        return used.instance

    def _load(self, flow: Flow) -> _LoadedFlow:
        self.budget.limit = inf if flow.limit is None else flow.limit
        segments = [self.loaded(x.segment) if x.segment else None for x in flow.stages]
        return self._flows.setdefault(flow, _LoadedFlow(flow, segments))

    def _before_writes(
        self, flow: Flow, tensors: list[Any], usage: Usage
    ) -> list[tuple[Tensor, Tensor]]:
        """The inputs that kernels write to, with copies if the run may have to start again."""
        usage.stop_recording()
        for k in flow.changed:
            tensors[k] = self.device.tensor(x) if type(x := tensors[k]) is ndarray else x
        restarts = len(flow.stages) > 1 or flow.unexpected
        return [(tensors[k], copy(tensors[k])) for k in flow.changed] if restarts else []

    def _run_flow(
        self,
        flow: Flow,
        loaded: _LoadedFlow,
        tensors: list[Any],
        symbols: list[int],
        usage: Usage,
        outer: int,
    ) -> Any:
        registers, first, hints = dict(enumerate(tensors)), len(symbols), Hints()
        symbols += loaded.unread[first:]
        values: Any = ()
        for (arithmetic, segment, transfers, dead, carried), evaluate, present in loaded.stages:
            if (values := evaluate(symbols)) is None:
                return Miss("a divisor is 0", hints)
            if arithmetic.conditions and (unmet := first_unmet(arithmetic.conditions, values)):
                return Miss(f"its nearest executable requires that {unmet}", hints)
            held = outer + value_of(carried, values)
            if segment and present:
                instance = self.admit(segment, present, symbols, usage, held)
                if self._managers.streamer:
                    waiting = (x for k, x in registers.items() if k not in segment.inputs)
                    instance.beside = outer + usage.listed_bytes() + sum(map(held_bytes, waiting))
                    usage.stop_recording()
                made = run_segment(instance, registers, segment.inputs)
                if usage.recorder:
                    operands = map(registers.__getitem__, segment.inputs)
                    usage.recorder.note_segment(instance, operands, made)
                registers.update(zip(segment.outputs, made, strict=True))
                del made
            else:
                usage.hold(held)
            for each in transfers:
                if isinstance(each, Read):
                    if usage.recorder:
                        usage.recorder.note_read(registers[each.register])
                    read = integers(registers[each.register])
                    for k, number in enumerate(each.symbols):
                        symbols[number] = hints[number - first] = read[k]
                    continue
                for number, value in self._call(each, registers, values, usage, held):
                    if number < 0:
                        return Miss(
                            "a call has given another kind of result", hints | {number: value}
                        )
                    symbols[number] = hints[number - first] = value
            for register in dead:
                del registers[register]
        usage.result_bytes = value_of(flow.result_bytes, values)
        return loaded.collect(registers, values)

    def _call(
        self, call: Call, registers: dict[int, Any], values: Values, usage: Usage, held: int
    ) -> list[tuple[int, int]]:
        """Fill its outputs' registers, and give the numbers and the values of their symbols."""
        operands = [*map(registers.__getitem__, call.operands)]
        sizes = [*map(value_of, call.sizes, repeat(values))]
        if isinstance(call, Branch):
            chosen = call.routines[bool(value_of(call.condition, values))]
            results = self.run(chosen, operands, sizes, usage, held)
        elif isinstance(call, ListStep):
            usage.stop_recording()
            results = [lists.OPERATIONS[call.operation](usage, *sizes, *map(self._plain, operands))]
        else:
            usage.stop_recording()
            results = self._loop(call, operands, sizes, values, usage, held)
        if results is None:
            return [(~call.number, 0)]
        found: list[tuple[int, int]] = []
        for (register, dtype, symbols), x in zip(call.outputs, results, strict=True):
            if len(x.shape) != len(symbols) or x.dtype != dtype:
                return [(~call.number, len(x.shape))]
            registers[register] = plain = self._plain(x)
            if plain is not x:
                usage.stop_recording()
            found += zip(symbols, x.shape, strict=True)
        return found

    def _loop(
        self,
        loop: Loop,
        operands: list[Any],
        sizes: list[int],
        values: Values,
        usage: Usage,
        outer: int,
    ) -> list[Any] | None:
        device, split, stops = self.device, loop.carried + loop.scanned, loop.stops
        carried, trips, held = operands[: loop.carried], value_of(loop.trips, values), outer
        if trips <= 0:
            shapes = ((0, *(value_of(n, values) for n in row)) for row in loop.rows)
            dtypes = (x.dtype for x in loop.outputs[loop.carried :])
            return [*carried, *map(device.empty, shapes, dtypes)]
        written = {k for flow in loop.routines[0].flows for k in flow.changed}
        scanned = [
            copy(self._plain(operands[k])) if k in written else self._plain(operands[k])
            for k in range(loop.carried, split)
        ]
        others = [device.tensor(x) if type(x) is ndarray else x for x in operands[split:]]
        stacks, queued = [Stack(device, None if stops else trips) for _ in loop.rows], None
        trip, together = 0, len(loop.routines) > 1 and not self._managers.streamer
        while trip < trips:
            together = together and trips - trip >= TRIPS_TOGETHER
            given = [*carried, *[_rows(x, trip, together) for x in scanned], *others]
            try:
                results = self.run(loop.routines[together], given, [trip, *sizes], usage, held)
            except ShapeError:
                if not together:
                    raise
                results = None
            if results is None:
                if not together:
                    return None
                together = False  # a saved program may serve these sizes with single trips only
                continue
            carried, trip = results, trip + (TRIPS_TOGETHER if together else 1)
            del given, results
            held = outer + sum(map(held_bytes, carried))
            if stacks:
                held += sum([x.nbytes for x in stacks])
                for stack in reversed(stacks):
                    held = stack.add(self._plain(carried.pop()), together, usage, held)
            if stops and not integers(carried.pop(0))[0]:
                break
            usage.trips += 1
            if not stops and not usage.trips % _TRIPS_AHEAD:
                earlier, queued = queued, device.queues.current.record()
                (earlier or queued).wait()
        return [*carried, *(stack.tensor() for stack in stacks)]

    def _plain(self, x: Any) -> Any:
        """On the device, and aligned."""
        if type(x) is ndarray:
            return self.device.tensor(x)
        return x if (x.signature or x.note_signature())[2] else copy(x)


def _owned(x: Any, taken: set[int], usage: Usage) -> Any:
    """A program's result shares nothing with the tensors whose ids are `taken`."""
    if type(x) is TensorList:
        return [_owned(each, taken, usage) for each in x.tensors]
    if type(x) is Tensor:
        if id(x) in taken:
            usage.stop_recording()
            x = copy(x)
        taken.add(id(x))
    return x


def _kinds(signatures: Signatures) -> list[Any]:
    return [(len(shape), dtype) for shape, dtype, _ in signatures]


def _signature(x: Any) -> Any:
    return (x.shape, x.dtype, True) if type(x) is ndarray else x.signature or x.note_signature()


def integers(x: Any) -> list[int]:
    """Floats give their bits."""
    array = x.numpy() if isinstance(x, Tensor) else x
    if array.dtype.kind == "f":
        array = array.view(f"i{array.itemsize}")
    return [*map(int, array.ravel().tolist())]


def _rows(x: Tensor, first: int, together: bool) -> Tensor:
    """A single row counts as unaligned, so that all have one signature."""
    shape, nbytes = x.shape[1:], x.nbytes // x.shape[0]
    shape, count = ((TRIPS_TOGETHER, *shape), TRIPS_TOGETHER) if together else (shape, 1)
    region = Region(x.device, x.region, first * nbytes, count * nbytes)
    strides = x.strides[not together :]
    return Tensor(x.device, shape, x.dtype, region, strides, 0, (shape, x.dtype, together))


class FlowInstance:
    """Its figures of memory are those of its latest run."""

    pooled: Pools | None = None
    executables: Sequence[Any] = ()

    def __init__(self, runner: FlowRunner, routine: Routine, signatures: Signatures) -> None:
        self._runner, self._routine, self._signatures = runner, routine, signatures
        self._usage: Usage | None = None
        self._paths = Paths()

    def run(self, inputs: list[InputData], pools: Any = ()) -> Any:
        runner, paths = self._runner, self._paths
        outcomes = paths.outcomes(inputs)
        if outcomes and (path := outcomes[-1]):
            self._usage = path.usage
            return path.run(inputs)
        tensors = [  # each a new object, though one may be given twice
            x.view() if type(x) is ndarray else Tensor(runner.device, *each[:2], x, signature=each)  # type: ignore[arg-type]
            for x, each in zip(inputs, self._signatures, strict=True)
        ]
        usage = Usage(runner.budget, Recorder(tensors) if len(outcomes) == 1 else None)
        results = runner.run(self._routine, tensors, [], usage)
        self._usage, taken = usage, {*map(id, tensors)}
        runner.ran()
        leaves = results if type(results) is tuple else (results,)
        distinct = len(taken.union(map(id, leaves))) == len(taken) + len(leaves)
        if not distinct or {*map(type, leaves)} != {Tensor}:
            results = map_leaves(lambda x: _owned(x, taken, usage), results)
        recorder, usage.recorder = usage.recorder, None  # the usage outlives the inputs
        if recorder and not recorder.deciding <= paths.deciding:
            self._paths = Paths(paths.deciding | recorder.deciding)
        elif recorder or not outcomes:
            outcomes.append(recorder.path(results, usage) if recorder else None)
        return results

    @property
    def usage(self) -> Usage:
        return self._usage or self._runner.expected(self._routine)

    @property
    def memory(self) -> MemoryReport:
        return self.usage.report(self._runner.device, self._signatures)

    def memory_map(self, title: str) -> MemoryMap:
        """Of the segment with the largest pool."""
        if not (used := self.usage.segments.values()):
            raise InvalidState("The program launches nothing for these inputs.")
        found: MemoryMap = max(used, key=lambda x: x.pool_bytes).instance.memory_map(title)
        return found
