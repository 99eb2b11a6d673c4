"""Smaller forms of a kernel, for a driver that finds it too large.

Each workgroup does the same work with fewer invocations. A smaller form therefore takes the
same dispatches and the same memory, and gives the same bits.
"""

from collections.abc import Callable, Iterator, Sequence

from devmem_shaders.analysis import Analysis, Box
from devmem_shaders.ir import Function
from devmem_shaders.kernel import Kernel
from devmem_shaders.lowering.workgroups import TakeTurns
from devmem_shaders.module import Module

Retrace = Callable[[int], Function]
"""Traces a kernel again, for a workgroup of this size."""
SMALLEST_ELASTIC_GROUP = 32


class ElasticKernel(Kernel):
    """When it is traced for a half, a quarter, ... of its workgroup, it takes a smaller tile."""


class SmallerModule(Module):
    def __init__(self, original: Module, traced: Function, size: int) -> None:
        fits = traced.group_size in (None, size)
        super().__init__(traced if fits else TakeTurns(traced, size).run(), original.target)
        self.grid = original.grid.with_group_size(size)
        self.buffers = [self.traced.buffers[k] for k in self.grid.operands]
        self._one_turn = Analysis(traced)  # loop bounds that outlive a turn would look like data
        self._turns = (traced.group_size or original.grid.group_size) // size
        self._turn_loops = _loops(self.traced) - _loops(traced)

    def iterations(self, box: Box, words: Sequence[int]) -> int:
        """An upper bound on the passes through all loops of one invocation."""
        passes = 1 + self._one_turn.iterations(box, words)
        return 1 + passes * (self._turns + (1 + self._turns) * self._turn_loops)


def smaller_modules(module: Module, retrace: Retrace | None = None) -> Iterator[SmallerModule]:
    """Yield forms with ever smaller workgroups, down to one invocation."""
    traced, size = module.traced, module.grid.group_size
    while size > 1:
        size = max(k for k in range(1, size // 2 + 1) if size % k == 0)
        if retrace and size >= SMALLEST_ELASTIC_GROUP:
            traced = retrace(size)
        yield SmallerModule(module, traced, size)


def _loops(function: Function) -> int:
    return sum(node.op == "loop" for node in function.nodes())
