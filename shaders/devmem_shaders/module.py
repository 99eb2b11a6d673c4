"""A traced kernel, checked against a target and ready for a renderer."""

from devmem_shaders.analysis import Analysis
from devmem_shaders.cached import cached_property
from devmem_shaders.errors import KernelError
from devmem_shaders.ir import Function, ancestors, breaks_out
from devmem_shaders.lowering.edge_cases import DefineEdgeCases
from devmem_shaders.lowering.grid import GridMapping, MapGrid
from devmem_shaders.lowering.workgroups import TakeTurns, has_barrier
from devmem_shaders.targets import Target

MAX_WORDS = 32
"""Run-time words of one launch: the 128 bytes of push constants that Vulkan guarantees."""
MAX_EMULATED_GROUP = 1024
MAX_PRIVATE_BYTES = 256 << 10
MAX_STACK_BYTES = 2 << 20
"""An emulated workgroup keeps the arrays of all its members on one thread's stack."""


class _Lower(MapGrid, DefineEdgeCases):
    """Both passes at once, which works because they replace different statements."""


class Module:
    """One build of a kernel, and the facts that its launches need."""

    def __init__(self, traced: Function, target: Target) -> None:
        self.traced = traced
        self.target = target
        self._check_workgroup()
        emulated = traced.group_size is not None and target.group_size == 1
        self._placed = TakeTurns(traced, None).run() if emulated else traced
        self._require(_bytes_in(self._placed, "private"), MAX_STACK_BYTES, "bytes of arrays in all")
        self.grid = GridMapping(self._placed, target)
        self.analysis = Analysis(traced)
        self.buffers = [traced.buffers[k] for k in self.grid.operands]
        written = traced.written()
        self.writes = tuple(buffer in written for buffer in self.buffers)
        words = len(self.grid.arguments) + len(self.buffers) + 2 * traced.rank + self.grid.serial
        self._require(words, MAX_WORDS, "words of run-time arguments")
        self._require(len(self.buffers), target.bindings, "tensors")

    @cached_property
    def function(self) -> Function:
        """The kernel in terms of a workgroup's number, its members, buffers and words."""
        return _Lower(self._placed, self.grid).run()

    def forget_function(self) -> None:
        """It is large, and is lowered again if it is needed again."""
        vars(self).pop("function", None)

    def _check_workgroup(self) -> None:
        traced, target = self.traced, self.target
        largest = target.group_size if target.group_size > 1 else MAX_EMULATED_GROUP
        self._require(traced.group_size or 1, largest, "invocations in a workgroup")
        for space, limit in (("group", target.group_memory), ("private", MAX_PRIVATE_BYTES)):
            self._require(_bytes_in(traced, space), limit, f"bytes of {space} arrays")
        for node in traced.nodes():
            if node.op == "loop" and breaks_out(node) and has_barrier(node):
                raise KernelError(f"{traced.name} has `break_if` and `barrier` in the same loop.")
            around_barrier = node.body is not None and has_barrier(node)
            if around_barrier and any(n.op == "member" for n in ancestors([*node.args])):
                raise KernelError(
                    f"{traced.name} has a `barrier` in a `when` or `loop` that depends on "
                    "`member`, but every member must arrive."
                )

    def _require(self, amount: int, limit: int, what: str) -> None:
        if amount > limit:
            raise KernelError(
                f"{self.traced.name} uses {amount:,} {what}, but the device allows {limit:,}."
            )


def _bytes_in(function: Function, space: str) -> int:
    return sum(array.size * max(array.element.nbytes, 4) for array in function.arrays(space))
