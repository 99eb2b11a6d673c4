"""`@devmem.kernel`: a user's own kernel, launched like an operator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devmem.compiler.snapshot import Snapshot
from devmem.errors import DtypeError, InvalidArgument, KernelError, OutOfRange
from devmem.launch.assignment import assign, dense
from devmem.launch.launch import Launch, slot_of
from devmem.launch.library import specialise
from devmem.launch.operator import operator
from devmem.launch.primitives import launch
from devmem.memory.context import active
from devmem.memory.region import Region
from devmem.memory.tensor import Tensor
from devmem.runtime.trees import map_tensors, tensors_in
from devmem.spec import Shape, checked_shape
from devmem_shaders import Kernel
from devmem_shaders.ir import Function
from devmem_shaders.kernel import Alias


class UserKernel(Kernel):
    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self._signature = inspect.signature(function)
        self._latest: _Version | None = None
        functools.update_wrapper(self, function)

    def __reduce__(self) -> tuple[Any, ...]:
        return UserKernel, (self.function,)

    def __call__(
        self, *args: Any, grid: int | Sequence[int], group: int | None = None, **kwargs: Any
    ) -> None:
        """Run it at each position of `grid`: one invocation, or a workgroup of `group`."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise KernelError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        if bound.kwargs:
            raise KernelError(f"{self.name}: a kernel cannot have keyword-only parameters.")
        if any(isinstance(leaf, np.ndarray) for leaf in tensors_in(bound.args)):
            raise DtypeError(
                f"{self.name} takes tensors, since writes to an array would be lost. "
                "Make one with `device.tensor(array)`."
            )
        if group is not None and (not isinstance(group, int) or group < 1):
            raise InvalidArgument(f"A workgroup's size is a positive integer, not {group!r}.")
        version, grid, arguments = self._version(), checked_shape(grid), bound.args
        if not active():  # an eager schedule cannot tell which of its inputs are the same
            arguments = _with_aliases(version, grid, arguments, group)
        launch_in_place(version, grid, arguments, group)

    def _version(self) -> Kernel:
        latest = self._latest
        if latest is None or latest.function is not self.function or latest.snapshot.changed():
            latest = self._latest = _Version(self.function)
        return latest


class _Version(Kernel):
    """A kernel with its globals and closure as they were at one call. Its builds all see those."""

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self.snapshot = Snapshot(function)

    def trace(self, *arguments: Any, **options: Any) -> Function:
        function = self.snapshot.restored()
        traced = Kernel(function).trace(*arguments, **options)
        if function is self.function:  # its own side effects are no reason to build it again
            self.snapshot = Snapshot(function)
        return traced


@operator
def launch_in_place(
    kernel: Kernel, grid: Shape, arguments: tuple[Any, ...], group: int | None
) -> None:
    """The one operator that changes its operands."""
    # A user's kernel may index flat, so it sees dense tensors whatever layout a program chose.
    copies = {id(tensor): (tensor, dense(tensor)) for tensor in tensors_in(arguments)}
    operands = map_tensors(lambda x: copies[id(x)][1], arguments)
    made = launch(kernel, grid, *_with_aliases(kernel, grid, operands, group), group=group)
    if made:
        _refuse_overruns(made)
    for original, seen in copies.values():
        if seen is not original and made and slot_of(seen) in made.written:
            assign(original, seen)


def _with_aliases(kernel: Kernel, grid: Shape, arguments: Any, group: int | None) -> Any:
    """Compilers for GPUs assume that a write through one binding is not read through another."""
    tensors = tensors_in(arguments)
    each = [*map(_elements, tensors)]  # a set would pin their sizes
    if sum(map(each.count, each)) == len(each):
        return arguments
    # Guards find more races between separate bindings, so those stay where they are safe.
    device = tensors[0].device
    apart = specialise(device, kernel, kernel.bind(arguments), len(grid) or 1, group)
    if not apart.module.analysis.rereads:
        return arguments
    seen: list[object] = []

    def once(x: Tensor) -> Tensor | Alias:
        if (elements := _elements(x)) in seen:
            return Alias(seen.index(elements), x.shape, x.strides)
        seen.append(elements)
        return x

    return map_tensors(once, arguments)


def _elements(x: Tensor) -> object:
    """Equal for a dense tensor and its reshapes."""
    place = x.storage.locate() if isinstance(x.storage, Region) else (x.storage, x.offset)
    return place, x.size, x.dtype, type(x)


def _refuse_overruns(made: Launch) -> None:
    """Catch a grid that does not fit its tensors, at its first and its last position."""
    module = made.build.module
    if not all(axis.stop for axis in made.box):
        return
    tensors = dict(zip(module.buffers, made.operands, strict=True))
    for position in zip(*[(x.start, x.stop - 1) for x in made.box], strict=True):
        for buffer, element in module.analysis.certain_accesses(position, made.words):
            if not 0 <= element < tensors[buffer].size:
                raise OutOfRange(
                    f"{made.kernel.name}: at position {position} of its grid, it touches element "
                    f"{element:,} of a tensor of shape {tensors[buffer].shape}. Launch a smaller "
                    "grid, or guard the access with `when` or `count`."
                )


def kernel(function: Callable[..., None]) -> UserKernel:
    """Make a function in the kernel language callable on any device, eagerly and in programs."""
    if not inspect.isfunction(function):
        raise KernelError(f"@devmem.kernel marks a Python function, not {function!r}.")
    return UserKernel(function)
