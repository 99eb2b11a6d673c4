"""Cuts a launch into parts of its grid that each respect the device's limits."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from devmem.errors import LimitExceeded
from devmem.launch.launch import Launch
from devmem.runtime.dispatches import binding_granule
from devmem.runtime.executable import Operand, Part, Step
from devmem_shaders.analysis import Box
from devmem_shaders.sizes import even_share, same

_MOST_PARTS = 1 << 14


class GridPart(NamedTuple):
    box: Box
    groups: int
    reach: list[range]
    """For each operand, the bytes of its slot that the part may touch."""


def parts_of(launch: Launch, position_seconds: float = 0.0) -> tuple[Part, ...]:
    grid = launch.build.module.grid
    return tuple(
        Part(
            groups,
            (*grid.box_words([axis.start for axis in box], [*map(len, box)], groups),),
            tuple((x.start, x.stop) for x in reach),
            launch.nanoseconds(prod(map(len, box)), position_seconds),
        )
        for part in _within_limits(launch)
        for box, groups, reach in _within_submission(launch, part, position_seconds)
    )


def step_of(launch: Launch, parts: tuple[Part, ...]) -> Step:
    """For a launch whose kernel is built."""
    code, module = launch.build.code, launch.build.module
    assert code is not None
    if launch.build.smaller and not launch.varies:  # which was not known when the parts were cut
        require_short_loops(launch)
    operands = tuple(
        Operand(slot, 0 if same(x.size, 0) else x.offset * x.dtype.itemsize, x.dtype.itemsize, out)
        for x, slot, out in zip(launch.operands, launch.slots, module.writes, strict=True)
    )
    arguments = tuple(launch.words[k] for k in module.grid.arguments)
    return Step(code, arguments, operands, parts, launch.operator)


def _groups(launch: Launch, box: Box) -> int:
    positions = prod(map(len, box))
    return launch.build.module.grid.groups(positions, positions * launch.effort.statements)


def require_short_loops(launch: Launch) -> None:
    device, smaller = launch.device, launch.build.smaller
    if (budget := device.target.loop_budget) is None:
        return
    iterations = launch.effort.iterations
    if smaller:
        iterations = smaller.iterations(launch.box, launch.words)
    if iterations > budget:
        raise LimitExceeded(
            f"{launch.operator}: the loops of {launch.kernel.name} may run {iterations:,} "
            f"times in one invocation, but {device.id} allows {budget:,}. Give the loops bounds "
            "that follow from the arguments, and split long ones over the grid."
        )


def _within_limits(launch: Launch) -> list[GridPart]:
    require_short_loops(launch)
    device = launch.device
    room = device.limits.max_binding - 2 * binding_granule(device.limits)
    extents = launch.extents()
    oversized = any(len(extent) > room for extent in extents)

    def measured(boxes: list[Box]) -> list[GridPart]:
        reaches = [extents] * len(boxes)
        if oversized:
            by_box = launch.reach(boxes).transpose(2, 0, 1).tolist()
            reaches = [[range(*ends) for ends in operands] for operands in by_box]
        groups = [_groups(launch, box) for box in boxes]
        return list(map(GridPart, boxes, groups, reaches))

    def excess(part: GridPart) -> int:
        beyond = sum(max(len(reach) - room, 0) for reach in part.reach)
        return beyond + max(part.groups - device.limits.max_groups, 0)

    done: list[GridPart] = []
    pending = measured([launch.box])
    while pending:
        candidate = pending.pop()
        if not excess(candidate):
            done.append(candidate)
            continue
        boxes = _halves(candidate.box)
        if not boxes or len(done) > _MOST_PARTS:
            raise LimitExceeded(
                f"{launch.operator}: {launch.kernel.name} may touch "
                f"{max(map(len, candidate.reach)):,} bytes of one tensor at once, but {device.id} "
                f"binds at most {device.limits.max_binding:,}."
            )
        halves = measured(boxes)
        cuts = zip(halves[1::2], halves[0::2], strict=True)
        pending += min(cuts, key=lambda cut: max(map(excess, cut)))
    return done


def _within_submission(launch: Launch, part: GridPart, position_seconds: float) -> list[GridPart]:
    """Cut the part until each fits a submission, but no further than one workgroup."""
    limit, grid = launch.device.limits.submission_seconds, launch.build.module.grid
    if not limit or prod(map(len, part.box)) * position_seconds <= limit:
        return [part]
    most = max(int(limit / position_seconds), 1 if grid.explicit else grid.group_size)
    return [GridPart(box, _groups(launch, box), part.reach) for box in _boxes(part.box, most)]


def _boxes(box: Box, most: int) -> Iterator[Box]:
    """Boxes of at most so many positions, in the grid's order."""
    outer, *inner = box
    row = prod(map(len, inner))
    step = even_share(len(outer), max(most // row, 1))
    for start in range(0, len(outer), step):
        for rest in [inner] if row <= most else _boxes(inner, most):
            yield [outer[start : start + step], *rest]


def _halves(box: Box) -> list[Box]:
    """Both halves of the box, for each axis along which it can be cut."""
    return [
        [*box[:k], half, *box[k + 1 :]]
        for k, axis in enumerate(box)
        if len(axis) > 1
        for half in (axis[: len(axis) // 2], axis[len(axis) // 2 :])
    ]
