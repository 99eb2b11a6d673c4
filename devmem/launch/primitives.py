"""What an operator calls: to declare tensors, to ask about the device and to launch kernels."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

from numpy.typing import ArrayLike, DTypeLike

from devmem.errors import Error, InvalidState
from devmem.launch.launch import Launch, slot_of
from devmem.launch.schedule import ScheduleBuilder
from devmem.memory.context import active
from devmem.memory.tensor import Tensor
from devmem.spec import Spec, host_array
from devmem_shaders import Kernel, Target

R = TypeVar("R")


def target() -> Target:
    return _builder().device.target


def affords(nbytes: int) -> bool:
    """Ask to spend scratch on speed. Only a memory limit makes the answer no."""
    return _builder().affords(nbytes)


def place_in_bands(chain: Hashable, nbytes: int) -> int | None:
    """Offer a form that suits narrow bands, for operands of so many bytes.

    Return None if it is not wanted, or else how many operators of this chain took it before.
    """
    return _builder().place_in_bands(chain, nbytes)


def choose(subject: str, default: R, alternatives: Iterable[R]) -> R:
    """`default`, unless tuning has found an alternative faster. Each must give a right result."""
    builder = _builder()
    offered = {repr(each): each for each in alternatives if each != default}
    builder.offers.setdefault(builder.label, []).extend((subject, name) for name in offered)
    return offered.get(builder.picks.get(builder.label, {}).get(subject, ""), default)


def sticky_choice(subject: Hashable, choice: R) -> R:
    """Return what was chosen for larger inputs, if anything, so that packed weights are reused."""
    builder = _builder()
    key = builder.label, subject
    builder.choices[key] = choice = builder.choices.get(key, choice)
    return choice


def empty(shape: Sequence[int], dtype: DTypeLike, order: Sequence[int] | None = None) -> Tensor:
    """A result or a temporary. `order` lists its axes in memory, from slowest to fastest."""
    builder = _builder()
    return builder.empty(builder.device, Spec(shape, dtype), order)


def new_result(
    shape: Sequence[int], dtype: DTypeLike, order: Sequence[int] | None = None
) -> Tensor:
    """Like `empty`, for an operator that can write with any strides and offset.

    In a program it may be given its place in the tensor that it is later joined into.
    """
    return _builder().result(Spec(shape, dtype), order)


def note_part(part: Tensor, whole: Tensor, axis: int, start: int) -> None:
    """Say that `part` is about to be copied into `whole`, a `new_result`, from this index on."""
    _builder().placements.note_part(part, whole, axis, start)


def constant(data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """A table that is uploaded once, and never pooled."""
    builder = _builder()
    return builder.constant(builder.device, host_array(data, dtype))


def fault_flag(error: type[Error], problem: str, *, tells_value: bool = False) -> Tensor:
    """A u32 that a kernel sets if it finds this problem. Whoever reads the results gets `error`."""
    return _builder().flag(error, problem, tells_value)


def is_constant(tensor: Tensor) -> bool:
    """Whether it is the same on every run. Launches that read only such tensors run only once."""
    return not slot_of(tensor).varies


def streams() -> bool:
    """Whether constants may have to pass through the device in pieces, under a `total_limit`."""
    return _builder().streams


def launch(
    kernel: Kernel, grid: Sequence[int], *arguments: Any, group: int | None = None
) -> Launch | None:
    """Run a kernel at each position of `grid`: one invocation, or a workgroup of `group`."""
    return _builder().launch(kernel, tuple(grid), arguments, group)


def _builder() -> ScheduleBuilder:
    context = active()
    if not isinstance(context, ScheduleBuilder):
        raise InvalidState("This works only inside a function marked with @operator.")
    return context
