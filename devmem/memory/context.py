"""Where operator calls go when they do not run at once: into a graph, or into a schedule."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import NDArray

from devmem.errors import DeviceMismatch, InvalidState

if TYPE_CHECKING:
    from devmem.memory.device import Device
    from devmem.memory.tensor import Tensor
    from devmem.spec import Spec

R = TypeVar("R")
Body = Callable[[int, list["Tensor"], list["Tensor"]], tuple[Any, list["Tensor"], Any]]
"""From a trip's number, the carried tensors and rows: whether to go on, the former, and outputs."""

_active: ContextVar[Context | None] = ContextVar("devmem context", default=None)
active = _active.get


class NodeName(str):
    """A `source` that also names its operators in profiles and memory maps."""


class Context(ABC):
    device: Device
    source = ""
    """What errors call the operators that come next. Without it, they give the caller's line."""

    @abstractmethod
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def empty(self, device: Device, spec: Spec) -> Tensor: ...

    @abstractmethod
    def constant(self, device: Device, array: NDArray[Any]) -> Tensor: ...

    def read(self, x: Tensor, guess: int) -> list[int]:
        """Sizes for the integers in x."""
        raise InvalidState("An operator cannot read a tensor. A function around it can.")

    def once(self, function: Callable[[Tensor], R], x: Tensor) -> R:
        """`function(x)`, or what it gave before if x cannot have changed since."""
        return function(x)

    def branch(self, truth: int, if_false: Any, if_true: Any, operands: Any) -> tuple[Any] | None:
        """The results, in a tuple. None leaves the choice to Python, as a condition."""
        return None

    def loop(
        self,
        body: Body,
        trips: int,
        carried: Sequence[Tensor],
        scanned: Sequence[Tensor],
        stops: bool,
        again: bool = False,
    ) -> tuple[list[Tensor], Any] | None:
        """The carried tensors, and the stacked outputs. None leaves it to Python to unroll.

        After one trip, Python asks `again` for the others.
        """
        return None

    def run(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        """Call a function whose operators come here. No exception can leave this context active."""
        variables = copy_context()
        variables.run(_active.set, self)
        return variables.run(function, *args, **kwargs)


def require_device(expected: Device, found: Device) -> None:
    if found is not expected:
        other = "another instance of it" if found.id == expected.id else found.id
        raise DeviceMismatch(
            f"One call has tensors on {expected.id} and on {other}. "
            "Move one with `device.tensor(tensor.numpy())`."
        )
