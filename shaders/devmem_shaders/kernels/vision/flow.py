"""Lucas-Kanade tracking, one level of a pyramid at a time.

Each point has a row of state, so that a level needs only four tensors: where the point was, two
places for its estimate, which levels read and write in turn, and whether the level found it.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import add
from typing import NamedTuple, TypeAlias

import devmem_shaders as kl
from devmem_shaders.kernels.borders import Border, outside

ORIGIN, ESTIMATES, FOUND, STATE = 0, 2, 6, 8
_SUBTEAM = 8
TEAM = _SUBTEAM * _SUBTEAM
"""The members that share a point, unless the target is serial."""
_NOWHERE = -1e30
_GRADIENT_SCALE = 2.0**-20
_LEAST_DETERMINANT = 2.0**-23
_CANCELLED = 0.01

_Taps: TypeAlias = Callable[[kl.Value, kl.Value], list[kl.Value]]
"""For a row and an element of the window, the four pixels around it, row by row."""


class Criteria(NamedTuple):
    iterations: kl.Value
    least_step: kl.Value
    """Squared. Below 0, no step is too short."""
    min_eigenvalue: kl.Value


class _Plane(NamedTuple):
    """An image, or one of the derivatives that lie side by side in a matrix."""

    matrix: kl.Buffer
    left: kl.Index
    width: kl.Index
    """In elements."""
    channels: int
    border: Border

    def locate_row(self, y: kl.Value) -> tuple[kl.Value, kl.Value]:
        """Where to read, and whether that stands for a place outside."""
        return self.border.locate(y, self.matrix.shape[0]), outside(y, self.matrix.shape[0])

    def locate_element(self, x: kl.Value) -> tuple[kl.Value, kl.Value]:
        pixel = self.border.locate(x // self.channels, self.width // self.channels)
        return pixel * self.channels + x % self.channels, outside(x, self.width)

    def read(self, y: kl.Value, x: kl.Value, is_outside: kl.Value, lanes: int = 1) -> kl.Value:
        pixels = self.matrix.load((y, self.left + x), lanes).cast(kl.i32)
        return self.border.filled(pixels, is_outside).cast(kl.f32)


class _SerialTeam:
    """One invocation sweeps the window in vectors, from a copy of the pixels under it."""

    def __init__(self, window: int, channels: int) -> None:
        self.window, self.channels, self.lanes = window, channels, kl.target().lanes()
        self.is_first = True
        self._vectors = kl.ceil_divide(window * channels, self.lanes)
        self.pieces = window * self._vectors
        self._pitch = (self._vectors + 3) * self.lanes  # with room for overhanging vectors
        self._tile = kl.private_array(kl.f32, window + 1, self._pitch)
        self._rows = kl.private_array(kl.i32, window + 1)
        for k in kl.loop(0, (window + 1) * self._pitch, self.lanes):
            self._tile.store(k, kl.constant(0.0, kl.f32.with_lanes(self.lanes)))

    def sweep(self) -> Iterator[tuple[kl.Value, kl.Value, kl.Value, kl.Value]]:
        """Each piece's number, row and first element, and which of its lanes are in the window."""
        for row in kl.loop(self.window):
            for k in range(self._vectors):
                x = kl.constant(k * self.lanes, kl.i32)
                inside = kl.lane_numbers(self.lanes) + x < self.window * self.channels
                yield row * self._vectors + k, row, x, inside

    def taps(self, plane: _Plane, top: kl.Value, left: kl.Value, moved: kl.Value | bool) -> _Taps:
        with kl.when(moved):
            self._copy(plane, top, left * self.channels)
        return lambda y, x: [
            self._tile.load((y + dy, x + (self.lanes + dx)), self.lanes)
            for dy in (0, 1)
            for dx in (0, self.channels)
        ]

    def _copy(self, plane: _Plane, top: kl.Value, left: kl.Value) -> None:
        lanes, length, height = self.lanes, (self.window + 1) * self.channels, plane.matrix.shape[0]
        start = kl.maximum(left, 0)
        stop = kl.select(plane.width < lanes, start, kl.minimum(left + length, plane.width))
        for y in kl.loop(self.window + 1):
            row, beyond = plane.locate_row(top + y)
            self._rows[y] = row
            with kl.when(start < stop):
                for k in range(0, length, lanes):
                    x = kl.minimum(start + k, plane.width - lanes)
                    with kl.when(x - left < length):
                        self._tile.store((y, x - left + lanes), plane.read(row, x, beyond, lanes))
        for n in kl.loop(kl.minimum(length - (stop - start), length)):  # what no vector covered
            x = left + kl.select(left + n < start, n, n + stop - start)
            element, beyond = plane.locate_element(x)
            for y in kl.loop(self.window + 1):
                value = plane.read(self._rows[y], element, beyond | outside(top + y, height))
                self._tile[y, x - left + lanes] = value

    def totals(self, parts: Sequence[kl.Value]) -> list[kl.Value]:
        return [kl.fold_lanes(add, part) for part in parts]


class _GroupTeam:
    """A workgroup's members share the window's elements, and add up in workgroup memory."""

    def __init__(self, window: int, channels: int) -> None:
        self.window, self.channels, self.lanes = window, channels, 1
        self.is_first = kl.member() == 0
        self.pieces = kl.ceil_divide(window * window * channels, TEAM)
        self._members = kl.group_array(kl.f32, 3, TEAM)
        self._subteams = kl.group_array(kl.f32, 3, _SUBTEAM)

    def sweep(self) -> Iterator[tuple[kl.Value, kl.Value, kl.Value, kl.Value]]:
        length = self.window * self.channels
        for piece in kl.loop(self.pieces):
            element = piece * TEAM + kl.member()
            yield piece, element // length, element % length, element < self.window * length

    def taps(self, plane: _Plane, top: kl.Value, left: kl.Value, moved: kl.Value | bool) -> _Taps:
        def around(y: kl.Value, x: kl.Value) -> list[kl.Value]:
            rows = [plane.locate_row(top + y + dy) for dy in (0, 1)]
            columns = [plane.locate_element((left + dx) * self.channels + x) for dx in (0, 1)]
            return [plane.read(i, j, a | b) for i, a in rows for j, b in columns]

        return around

    def totals(self, parts: Sequence[kl.Value]) -> list[kl.Value]:
        """Every member gets the same bits, so all of them go on to take the same branches."""
        me = kl.member()
        for k, part in enumerate(parts):
            self._members[k, me] = part
        kl.barrier()
        with kl.when(me < len(parts) * _SUBTEAM):
            self._subteams[me] = kl.fold_lanes(add, self._members.load(me * _SUBTEAM, _SUBTEAM))
        kl.barrier()
        return [
            kl.fold_lanes(add, self._subteams.load((k, 0), _SUBTEAM)) for k in range(len(parts))
        ]


class _Corner:
    """The top left of the window around a point."""

    def __init__(self, x: kl.Value, y: kl.Value, window: int, size: Sequence[kl.Index]) -> None:
        exact = [y - float(window // 2), x - float(window // 2)]
        whole = [kl.floor(each).cast(kl.i32) for each in exact]
        self.top, self.left = (
            kl.clamp(k, -window, n - 1) for k, n in zip(whole, size, strict=True)
        )
        self.is_valid = (self.top == whole[0]) & (self.left == whole[1]) & ~kl.isnan(x + y)
        down, across = (each - kl.floor(each) for each in exact)
        self._weights = [a * b for a in (1.0 - down, down) for b in (1.0 - across, across)]

    def blend(self, taps: list[kl.Value]) -> kl.Value:
        total = taps[0] * self._weights[0]
        for tap, weight in zip(taps[1:], self._weights[1:], strict=True):
            total = kl.fma(tap, weight, total)
        return total


@kl.Kernel
def start_tracks(
    points: kl.Buffer,
    guesses: kl.Buffer,
    state: kl.Buffer,
    size: tuple[kl.Value, kl.Value],
    levels: kl.Int,
) -> None:
    """Points outside the image go where no level can find them."""
    point = kl.index()
    x, y = points[point, 0], points[point, 1]
    height, width = (side.cast(kl.f32) for side in size)
    inside = (x >= 0.0) & (x < width) & (y >= 0.0) & (y < height) & ~kl.isnan(x + y)
    for axis, place in enumerate((x, y)):
        state[point, ORIGIN + axis] = kl.select(inside, place, _NOWHERE)
        state[point, _estimate(levels) + axis] = guesses[point, axis] * kl.power_of_two(-levels)


@kl.Kernel
def track(
    old: kl.Buffer,
    new: kl.Buffer,
    gradients: kl.Buffer,
    state: kl.Buffer,
    level: kl.Int,
    criteria: Criteria,
    border: Border,
    window: int,
    channels: int,
) -> None:
    """Each position refines one point. A row of `gradients` has those along x, then along y."""
    point, (height, width) = kl.index(), old.shape
    size = height, width // channels
    team = (_SerialTeam if kl.target().serial else _GroupTeam)(window, channels)
    zero = kl.constant(0.0, kl.f32.with_lanes(team.lanes))
    origin_x, origin_y = (state[point, ORIGIN + k] * kl.power_of_two(-level) for k in range(2))
    origin = _Corner(origin_x, origin_y, window, size)

    blank = Border(border.mirror, kl.constant(0, kl.i32))
    planes = [_Plane(gradients, left, width, channels, blank) for left in (0, width)]
    planes.append(_Plane(old, 0, width, channels, border))
    patch = kl.private_array(kl.f32, len(planes), team.pieces, team.lanes)
    for k, plane in enumerate(planes):
        taps = team.taps(plane, origin.top, origin.left, True)
        for piece, row, element, inside in team.sweep():
            patch.store((k, piece, 0), kl.select(inside, origin.blend(taps(row, element)), 0.0))

    moments = [kl.variable(zero) for _ in range(3)]
    for piece in kl.loop(team.pieces):
        gx, gy = (patch.load((k, piece, 0), team.lanes) for k in range(2))
        for moment, a, b in zip(moments, (gx, gx, gy), (gx, gy, gy), strict=True):
            moment.set(kl.fma(a, b, moment))
    xx, xy, yy = (total * _GRADIENT_SCALE for total in team.totals(moments))
    determinant = xx * yy - xy * xy
    eigenvalue = (xx + yy - kl.sqrt((xx - yy) * (xx - yy) + 4.0 * xy * xy)) / (2.0 * window**2)
    is_textured = (eigenvalue >= criteria.min_eigenvalue) & (determinant >= _LEAST_DETERMINANT)
    gain = 32 * _GRADIENT_SCALE / determinant

    x, y = (kl.variable(2.0 * state[point, _estimate(level + 1) + k]) for k in range(2))
    found = kl.variable(origin.is_valid & is_textured & _Corner(x, y, window, size).is_valid)
    going = kl.variable(found)
    last_dx, last_dy = kl.variable(0.0), kl.variable(0.0)
    last_top, last_left = kl.variable(0), kl.variable(0)
    for step in kl.loop(criteria.iterations):
        if kl.target().serial:  # a loop with barriers cannot be left, so a team idles instead
            kl.break_if(~going)
        with kl.when(going):
            corner = _Corner(x, y, window, size)
            moved = (step == 0) | (corner.top != last_top) | (corner.left != last_left)
            taps = team.taps(planes[2]._replace(matrix=new), corner.top, corner.left, moved)
            sums = kl.variable(zero), kl.variable(zero)
            for piece, row, element, _ in team.sweep():
                *slopes, before = (patch.load((k, piece, 0), team.lanes) for k in range(3))
                change = corner.blend(taps(row, element)) - before
                for total, slope in zip(sums, slopes, strict=True):
                    total.set(kl.fma(change, slope, total))
            bx, by = team.totals(sums)
            dx, dy = (xy * by - yy * bx) * gain, (xy * bx - xx * by) * gain
            is_short = dx * dx + dy * dy <= criteria.least_step
            cancels = (abs(dx + last_dx) < _CANCELLED) & (abs(dy + last_dy) < _CANCELLED)
            cancels &= (step > 0) & ~is_short
            x += kl.select(cancels, 0.5 * dx, dx)
            y += kl.select(cancels, 0.5 * dy, dy)
            found.set(_Corner(x, y, window, size).is_valid)
            going.set(found & ~is_short & ~cancels)
            last_dx.set(dx)
            last_dy.set(dy)
            last_top.set(corner.top)
            last_left.set(corner.left)
    with kl.when(team.is_first):
        state.store((point, _estimate(level)), kl.join([x, y]))
        state[point, FOUND] = found.cast(kl.f32)


@kl.Kernel
def finish_tracks(state: kl.Buffer, points: kl.Buffer, status: kl.Buffer) -> None:
    point = kl.index()
    points.store((point, 0), state.load((point, ESTIMATES), 2))
    status[point] = (state[point, FOUND] != 0.0).cast(kl.u8)


def _estimate(level: kl.Value) -> kl.Value:
    return ESTIMATES + 2 * (level & 1)
