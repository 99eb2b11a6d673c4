"""Where an invocation is, and its loops, branches and barriers."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from devmem_shaders.builder import current
from devmem_shaders.errors import KernelError
from devmem_shaders.ir import VOID, Node
from devmem_shaders.pitfalls import BlockWatch, refuse_else, require_for_statement
from devmem_shaders.targets import Target
from devmem_shaders.types import boolean, i32
from devmem_shaders.values import Index, Value, convert, emit


def target() -> Target:
    """The processor that the kernel is being built for."""
    return current().target


def position() -> tuple[Value, ...]:
    """The place in the grid: of this invocation, or of its workgroup if the launch sets one."""
    return tuple(emit("position", i32, attr=axis) for axis in range(current().function.rank))


def index() -> Value:
    """The place in a grid of one axis."""
    if current().function.rank != 1:
        raise KernelError("`index` needs a grid of one axis. Use `position`.")
    return position()[0]


def member() -> Value:
    """This invocation's number in its workgroup."""
    _require_group("member")
    return emit("member", i32)


def barrier() -> None:
    """Wait for the whole workgroup and see its writes to workgroup memory. All must arrive."""
    _require_group("barrier")
    emit("barrier", VOID)


def loop(start: Index, stop: Index | None = None, step: int = 1) -> Iterable[Value]:
    """Like `range`, but it runs on the device. A Python loop is unrolled instead."""
    if stop is None:
        start, stop = 0, start
    if not isinstance(step, int) or step <= 0:
        raise KernelError(f"A loop's step must be a positive constant, not {step!r}.")
    return _Loop(convert(start, i32), convert(stop, i32), step)


class _Loop:
    def __init__(self, start: Value, stop: Value, step: int) -> None:
        self._bounds, self._step = (start, stop), step

    def __iter__(self) -> Iterator[Value]:
        require_for_statement(sys._getframe(1))
        return self._trace()

    def _trace(self) -> Iterator[Value]:
        counter = emit("loop", i32, *self._bounds, attr=self._step)
        builder, watch = current(), BlockWatch("loop", sys._getframe(1))
        builder.enter(counter.node)
        yield counter
        builder.leave(counter.node)
        watch.finish()
        if _breaks(counter.node):
            refuse_else(sys._getframe(1))


def _breaks(block: Node) -> bool:
    return any(x.op == "break" or (x.op == "if" and _breaks(x)) for x in block.body or ())


@contextmanager
def when(condition: Value | bool, *, rare: bool = False) -> Iterator[None]:
    """Run the block only where a scalar condition holds. Estimates of work omit a `rare` block."""
    if condition is True:
        yield
        return
    branch = emit("if", VOID, convert(condition, boolean), attr=rare or None).node
    watch = BlockWatch("when", sys._getframe(1))
    current().enter(branch)
    yield
    current().leave(branch)
    watch.finish()
    if condition is False:
        branch.body = []


def break_if(condition: Value) -> None:
    """Leave the innermost `loop`."""
    if not any(node.op == "loop" for node in current().open):
        raise KernelError("`break_if` needs a `loop` around it.")
    with when(condition):
        emit("break", VOID)


def _require_group(name: str) -> None:
    if current().function.group_size is None:
        raise KernelError(f"`{name}` needs a workgroup. Launch the kernel with `group=`.")
