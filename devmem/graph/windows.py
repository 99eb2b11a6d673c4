"""Cuts a launch into windows of its grid that each respect the device's limits."""

from typing import NamedTuple

from devmem.driver import Limits
from devmem.errors import LimitExceeded
from devmem.graph.schedule import Launch
from devmem.tensor import Tensor
from devmem_shaders.analysis import Box

_MOST_WINDOWS = 1 << 14


class Window(NamedTuple):
    box: Box
    groups: int
    reach: list[range]
    """For each operand, the bytes that the window may touch, counted from its first element."""


def binding_granule(limits: Limits) -> int:
    """Bindings start and end at multiples of this, so that they hold whole words and vectors."""
    return max(limits.binding_alignment, 32)


def windows_of(launch: Launch) -> list[Window]:
    module, device = launch.build.module, launch.device
    whole = [range(extent) for extent in launch.grid]
    effort, budget = module.analysis.effort(whole, launch.call.words), device.target.loop_budget
    if budget is not None and effort.iterations > budget:
        raise LimitExceeded(
            f"{launch.operator}: the loops of {launch.kernel.name} may run {effort.iterations:,} "
            f"times in one invocation, but {device.id} allows {budget:,}. Give the loops bounds "
            "that follow from the arguments, and split long ones over the grid."
        )
    room = device.limits.max_binding - 2 * binding_granule(device.limits)
    extents = [_extent(tensor) for tensor in launch.operands]
    oversized = any(len(extent) > room for extent in extents)

    def window(box: Box) -> Window:
        reach = reach_of(launch, box) if oversized else extents
        return Window(box, module.grid.groups(box, effort.statements), reach)

    def excess(window: Window) -> int:
        beyond = sum(max(len(reach) - room, 0) for reach in window.reach)
        return beyond + max(window.groups - device.limits.max_groups, 0)

    done: list[Window] = []
    pending = [window(whole)]
    while pending:
        candidate = pending.pop()
        if not excess(candidate):
            done.append(candidate)
            continue
        cuts = [[window(half) for half in halves] for halves in _cuts(candidate.box)]
        if not cuts or len(done) > _MOST_WINDOWS:
            raise LimitExceeded(
                f"{launch.operator}: {launch.kernel.name} may touch "
                f"{max(map(len, candidate.reach)):,} bytes of one tensor at once, but {device.id} "
                f"binds at most {device.limits.max_binding:,}."
            )
        pending += reversed(min(cuts, key=lambda halves: max(map(excess, halves))))
    return done


def reach_of(launch: Launch, box: Box) -> list[range]:
    """For each operand, the bytes that this part of the grid may touch."""
    module = launch.build.module
    footprint = module.analysis.footprint(box, launch.call.words)
    reach = []
    for tensor, buffer in zip(launch.operands, module.buffers, strict=True):
        (first, last), extent, itemsize = footprint[buffer], _extent(tensor), tensor.dtype.itemsize
        start = max(min(first * itemsize, extent.stop - itemsize), extent.start)
        reach.append(range(start, min(max((last + 1) * itemsize, start + itemsize), extent.stop)))
    return reach


def _extent(tensor: Tensor) -> range:
    if tensor.size == 0:
        return range(0)
    steps = [(n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides, strict=True)]
    first, last = sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)
    return range(first * tensor.dtype.itemsize, (last + 1) * tensor.dtype.itemsize)


def _cuts(box: Box) -> list[list[Box]]:
    """Each way to halve the box along one axis."""
    return [
        [
            [*box[:k], half, *box[k + 1 :]]
            for half in (axis[: len(axis) // 2], axis[len(axis) // 2 :])
        ]
        for k, axis in enumerate(box)
        if len(axis) > 1
    ]
