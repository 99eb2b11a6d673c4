"""A program's function, which gives the same operators and constants however late it is traced."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from devmem.compiler.control import FlowGraph
from devmem.compiler.snapshot import Snapshot
from devmem.compiler.tracing import Graph
from devmem.errors import Error, InvalidState
from devmem.launch.launch import slot_of
from devmem.launch.size_map import SizeMap, at_examples
from devmem.memory.frozen import digest
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.runtime.flow_runner import Hints
from devmem.runtime.trees import map_tensors
from devmem.spec import Signature
from devmem_shaders.sizes import example
from devmem_shaders.symbols import Symbols

if TYPE_CHECKING:
    from devmem.memory.device import Device

REFUSALS = ValueError, IndexError, ArithmeticError, AssertionError
"""How a function refuses a shape. A `ShapeError` is one of them."""


class FirstTrace(NamedTuple):
    signatures: Sequence[Signature]
    target: str
    """A function may ask about its device, so only traces for equal targets must agree."""
    digest: bytes


class FixedFunction:
    """Later traces see the values of the first. What a snapshot cannot hold, such as a file or a
    random generator, is caught by tracing the first shapes again, and comparing.
    """

    def __init__(self, function: Callable[..., Any], first: FirstTrace | None = None) -> None:
        self._function = function
        self._snapshot: Snapshot | None = None
        self.first = first

    def trace(
        self,
        device: Device,
        signatures: Sequence[Signature],
        symbols: Symbols | None = None,
        hints: Hints | None = None,
    ) -> Graph:
        symbolic = bool(symbols and symbols.given)
        if symbolic and self._snapshot is None:
            with suppress(Error, *REFUSALS):  # the symbolic trace says more about it
                self.trace(device, at_examples(signatures))
        function = self.restored()
        graph = _traced(function, device, signatures, symbols, hints)
        self._require_unchanged(function, device, None if symbolic or hints else graph)
        if symbolic and self._snapshot and self._snapshot.asks_for_types:
            plain = _traced(function, device, at_examples(signatures), None, hints)
            if _digest(graph) != _digest(plain):
                raise InvalidState("The function asks for `type(size)`, which only an int passes.")
        if self._snapshot is None:
            self._snapshot = Snapshot(function)
            if not self._snapshot.empty:
                self.first = FirstTrace(signatures, repr(device.target), _digest(graph))
        return graph

    def inline(self, device: Device, inputs: Sequence[Tensor]) -> Any:
        """Add its operators to the graph that is being traced."""
        function = self.restored()
        results = function(*inputs)
        self._require_unchanged(function, device, None)
        return results

    def restored(self, *, by_value: bool = False) -> Callable[..., Any]:
        return self._snapshot.restored(by_value=by_value) if self._snapshot else self._function

    def _require_unchanged(
        self, function: Callable[..., Any], device: Device, latest: Graph | None
    ) -> None:
        if self.first is None or self.first.target != repr(device.target):
            return
        if latest is None or [*latest.signatures] != [*self.first.signatures]:
            latest = _traced(function, device, self.first.signatures)
        if _digest(latest) != self.first.digest:
            raise InvalidState(
                "The function no longer computes what it did when it was compiled. It depends on "
                "something that a program cannot keep, such as a file, random numbers or its own "
                "earlier calls. Make those values outside it, and compile it again."
            )


def _traced(
    function: Callable[..., Any],
    device: Device,
    signatures: Sequence[Signature],
    symbols: Symbols | None = None,
    hints: Hints | None = None,
) -> Graph:
    graph = FlowGraph(device, signatures, symbols, hints)
    graph.trace(function)
    return graph


def _digest(graph: Graph) -> bytes:
    graph = graph.mapped(SizeMap(example)) if graph.symbols.given else graph
    numbers: dict[Slot, int] = {slot_of(x): k for k, x in enumerate(graph.inputs)}

    def describe(x: Tensor) -> str:
        slot = slot_of(x)
        name = numbers.setdefault(slot, len(numbers)) if slot.data is None else digest(slot.data)
        return f"{name!r} {x.dtype} {x.shape}"

    calls = [(node.operator.name, node.arguments, node.results) for node in graph.nodes]
    text = repr(map_tensors(describe, (calls, graph.results)))
    # A size stays an integer where a plain int becomes a float.
    return hashlib.sha256(re.sub(r" at 0x\w+|\.0\b", "", text).encode()).digest()
