"""What a trace needs to call a branch or a loop's body: their functions, and their sizes."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

from devmem.compiler.operands import filled
from devmem.compiler.tracing import Graph
from devmem.launch.generalising import Axis, Generalised
from devmem.memory.tensor import Tensor
from devmem.ops.general.indexing import stack
from devmem.runtime.arithmetic import Computed, value_of
from devmem.runtime.flow import TRIPS_TOGETHER
from devmem.runtime.inputs import Signatures
from devmem.runtime.trees import map_leaves, tensors_in
from devmem_shaders.polynomials import Polynomial
from devmem_shaders.sizes import example, larger, same, smaller, varies

if TYPE_CHECKING:
    from devmem.memory.device import Device

_MOST_BRIEF_NODES = 24
_MOST_BRIEF_BYTES = 1 << 18
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: a // b,
    "min": smaller,
    "max": larger,
}


@dataclass(frozen=True)
class Unknown:
    """An extent that only a run can tell."""

    guess: int


def guessed(n: int | Unknown) -> int:
    return n.guess if isinstance(n, Unknown) else example(n)


def outside_sizes(
    sizes: Sequence[int],
    general: Generalised,
    signatures: Signatures,
    changing: Container[Axis] = (),
) -> list[Any]:
    """A subroutine's sizes in those of its caller, as far as they follow."""
    inner = general.symbols
    outer = {
        inner.given[value_of(mine, range(len(inner.given)))]: theirs
        for k, (template, signature) in enumerate(zip(general.template, signatures, strict=True))
        for axis, (mine, theirs) in enumerate(zip(template[0], signature[0], strict=True))
        if isinstance(mine, Computed) and varies(theirs) and (k, axis) not in changing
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
        return value(n.polynomial) if known else Unknown(example(n))

    return [*map(extent, sizes)]


def extent_after(extent: int, trips: Any, growth: Any, second: int) -> int | Unknown:
    """A carried extent after the loop. After one trip it is likely to be `second`."""
    if isinstance(growth, Unknown):
        return Unknown(max(example(extent), second))
    if isinstance(trips, Unknown) and not same(growth, 0):
        return Unknown(max(example(extent + trips.guess * growth), 0))
    return extent if same(growth, 0) else larger(extent + trips * growth, 0)


def branch_function(function: Any, arguments: Any) -> Callable[..., Any]:
    def call(device: Device, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        chosen, operands = filled((function, arguments), device, tensors, sizes)
        return chosen(*operands)

    return call


def trip_function(body: Any, carried: int, scanned: int, stops: bool) -> Callable[..., Any]:
    def call(device: Device, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        state, rows = [*tensors[:carried]], [*tensors[carried:][:scanned]]
        function = filled(body, device, tensors[carried + scanned :], sizes[1:])
        going, following, outputs = function(sizes[0], state, rows)
        return [going] * stops, [*following], outputs

    return call


def is_brief(body: Graph) -> bool:
    """Whether starting a trip would take longer than its work."""
    plain = not body.transfers and all(node.outputs for node in body.nodes)
    nbytes = sum(example(x.nbytes) for node in body.nodes for x in node.inputs + node.outputs)
    return plain and 0 < len(body.nodes) <= _MOST_BRIEF_NODES and nbytes <= _MOST_BRIEF_BYTES


def trips_together(trip: Callable[..., Any], carried: int, scanned: int) -> Callable[..., Any]:
    def call(device: Device, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        state, others, outputs = tensors[:carried], tensors[carried + scanned :], []
        for k in range(TRIPS_TOGETHER):
            rows = (x[k] for x in tensors[carried:][:scanned])
            _, state, output = trip(device, [*state, *rows, *others], [sizes[0] + k, *sizes[1:]])
            outputs.append(tensors_in(output))
        return state, [*map(stack, zip(*outputs, strict=True))]

    return call


def outline(results: Any) -> Any:
    """Equal for results that differ only in their extents."""
    return map_leaves(lambda x: (x.ndim, x.dtype) if isinstance(x, Tensor) else x, results)


def carries(graph: Graph, count: int) -> bool:
    return bool(outline(graph.results[1]) == outline(graph.inputs[:count]))


def growing_axes(graph: Graph, count: int) -> set[Axis]:
    pairs = enumerate(zip(graph.inputs[:count], graph.results[1], strict=True))
    return {
        (k, a) for k, (x, y) in pairs for a in range(x.ndim) if not same(x.shape[a], y.shape[a])
    }
