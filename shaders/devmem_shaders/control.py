"""Where an invocation is, and its loops, branches and barriers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from devmem_shaders.builder import current
from devmem_shaders.errors import KernelError
from devmem_shaders.ir import VOID
from devmem_shaders.pitfalls import BlockWatch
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


def loop(start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Value]:
    """Like `range`, but it runs on the device. A Python loop is unrolled instead."""
    if stop is None:
        start, stop = 0, start
    if not isinstance(step, int) or step <= 0:
        raise KernelError(f"A loop's step must be a positive constant, not {step!r}.")
    counter = emit("loop", i32, convert(start, i32), convert(stop, i32), attr=step)
    builder, watch = current(), BlockWatch(sys._getframe(1))
    builder.enter(counter.node)
    yield counter
    builder.leave(counter.node)
    watch.refuse_assignments("loop")


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Run the block only where a scalar condition holds."""
    if condition is True:
        yield
        return
    branch = emit("if", VOID, convert(condition, boolean)).node
    watch = BlockWatch(sys._getframe(2))  # past `contextmanager`
    watch.refuse_jumps()
    current().enter(branch)
    yield
    current().leave(branch)
    watch.refuse_assignments("when")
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
