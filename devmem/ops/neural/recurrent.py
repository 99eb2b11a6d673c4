"""Recurrent layers, with ONNX's weights and order of gates.

One product gives the inputs' share of every gate at every step, and one kernel runs through time.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

import devmem_shaders as kl
from devmem.errors import InvalidArgument, LimitExceeded, OutOfRange, ShapeError
from devmem.launch.assignment import assign
from devmem.launch.expression import Expression
from devmem.launch.layout import (
    bindable_extent,
    broadcast,
    expanded,
    narrowed,
    permuted,
    picked,
    split,
    swapped,
    vector_lanes,
)
from devmem.launch.operator import operator
from devmem.launch.primitives import empty, fault_flag, launch, target
from devmem.memory.tensor import Tensor
from devmem.ops.checks import (
    FLOATS,
    INTEGERS,
    TensorLike,
    axis_of,
    check_shape,
    check_tensor,
    one_of,
    positive,
    ranks_from,
    real,
)
from devmem.ops.general.indexing import gather_elements
from devmem.ops.neural.linear import matrix_product
from devmem_shaders.kernels import recurrent as kernels
from devmem_shaders.kernels.recurrent import (
    ACTIVATIONS,
    HIDDEN,
    INITIAL,
    LENGTH,
    Activation,
    Cell,
    Team,
)
from devmem_shaders.sizes import (
    capped,
    ceil_divide,
    covering_power_of_two,
    even_share,
    pinned,
    same,
    smaller,
    varies,
)

Activations: TypeAlias = Sequence[str | Sequence[Any]] | None
"""Each is a name, or a name and its parameters."""
_GATES = {"rnn": 1, "gru": 3, "lstm": 4}
_DEFAULTS = {"rnn": ("tanh",), "gru": ("sigmoid", "tanh"), "lstm": ("sigmoid", "tanh", "tanh")}
_FORWARD = {"forward": 1, "reverse": 0, "bidirectional": 1}
_MOST_ROWS = 6
_SHARE_BYTES = 256 << 10
"""The weights that are worth a thread of their own."""
_PRODUCTS_IN_A_WORKGROUP = 1 << 30
"""A watchdog cannot cut a workgroup's work, so longer sequences take several launches."""
_LONGEST = 1 << 24
"""A state holds its sequence's length as an f32."""


def rnn(
    x: Tensor,
    w: TensorLike,
    r: TensorLike,
    bias: TensorLike | None = None,
    lengths: TensorLike | None = None,
    hidden: TensorLike | None = None,
    *,
    direction: str = "forward",
    activations: Activations = None,
    clip: float | None = None,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """h = tanh(x w' + h r' + biases) at each step of x (T, N, I). Returns every h, and the last.

    For D directions and H units, w is (D, H, I), r (D, H, H), bias (D, 2H), `lengths` (N) and the
    first `hidden` state (D, N, H). The results are (T, D, N, H) and (D, N, H). With `batch_first`,
    N is the first axis of x, of the states and of the results.
    """
    options = direction, activations, clip, batch_first
    y, last = _layer(Cell("rnn"), x, w, r, bias, lengths, {"hidden": hidden}, None, *options)
    return y, last


def gru(
    x: Tensor,
    w: TensorLike,
    r: TensorLike,
    bias: TensorLike | None = None,
    lengths: TensorLike | None = None,
    hidden: TensorLike | None = None,
    *,
    direction: str = "forward",
    activations: Activations = None,
    clip: float | None = None,
    batch_first: bool = False,
    linear_before_reset: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `rnn`, with the weights of the update, reset and candidate gates one after the other."""
    cell = Cell("gru", resets_first=not linear_before_reset)
    options = direction, activations, clip, batch_first
    y, last = _layer(cell, x, w, r, bias, lengths, {"hidden": hidden}, None, *options)
    return y, last


def lstm(
    x: Tensor,
    w: TensorLike,
    r: TensorLike,
    bias: TensorLike | None = None,
    lengths: TensorLike | None = None,
    hidden: TensorLike | None = None,
    memory: TensorLike | None = None,
    peepholes: TensorLike | None = None,
    *,
    direction: str = "forward",
    activations: Activations = None,
    clip: float | None = None,
    batch_first: bool = False,
    input_forget: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `rnn`, with input, output, forget and candidate gates. The last memory is a third result.

    `peepholes` is (D, 3H). With `input_forget`, the forget gate is 1 minus the input gate.
    """
    cell = Cell("lstm", peepholes=peepholes is not None, couples_gates=bool(input_forget))
    options = direction, activations, clip, batch_first
    states = {"hidden": hidden, "memory": memory}
    y, last, kept = _layer(cell, x, w, r, bias, lengths, states, peepholes, *options)
    return y, last, kept


def _layer(
    cell: Cell,
    x: Tensor,
    w: TensorLike,
    r: TensorLike,
    bias: TensorLike | None,
    lengths: TensorLike | None,
    states: dict[str, TensorLike | None],
    peepholes: TensorLike | None,
    direction: str,
    activations: Activations,
    clip: float | None,
    batch_first: bool,
) -> list[Tensor]:
    name = cell.kind
    check_tensor(f"{name}: x", x, rank=3, dtypes=FLOATS)
    check_tensor(f"{name}: r", r, rank=3)
    one_of(f"{name}: direction", direction, _FORWARD)
    directions, units = 1 + (direction == "bidirectional"), pinned(r.shape[2])
    if not units:
        raise ShapeError(f"{name}: r of shape {r.shape} has no units.")
    batch, gates = x.shape[0 if batch_first else 1], _GATES[name] * units
    state = (batch, directions, units) if batch_first else (directions, batch, units)
    check_tensor(f"{name}: w", w)
    for what, value, shape in (
        ("r", r, (directions, gates, units)),
        ("w", w, (directions, gates, x.shape[2])),
        ("bias", bias, (directions, 2 * gates)),
        ("peepholes", peepholes, (directions, 3 * units)),
        *((what, value, state) for what, value in states.items()),
    ):
        if value is not None:
            check_tensor(f"{name}: {what}", value, dtypes=[x.dtype])
            check_shape(f"{name}: {what}", value, shape)
    if lengths is not None:
        _check_lengths(name, lengths, batch)
    cell = cell if clip is None else cell._replace(clip=positive(f"{name}: clip", clip))
    functions = _activations(name, activations, directions)
    tensors: Any = x, w, r, bias, lengths, tuple(states.values()), peepholes
    return recurrent(*tensors, cell, functions, _FORWARD[direction], bool(batch_first))  # type: ignore[call-arg]


def _check_lengths(name: str, lengths: TensorLike, batch: int) -> None:
    check_tensor(f"{name}: lengths", lengths, dtypes=INTEGERS)
    check_shape(f"{name}: lengths", lengths, (batch,))


def _activations(name: str, given: Activations, directions: int) -> list[tuple[Activation, ...]]:
    """Those of each direction."""
    count, what = len(_DEFAULTS[name]), f"{name}: an activation"
    given = _DEFAULTS[name] if given is None else given
    if not isinstance(given, list | tuple) or len(given) not in (count, count * directions):
        raise InvalidArgument(f"{name} takes {count} activations for a direction, not {given!r}.")
    found = []
    for each in given:
        function, *numbers = each if isinstance(each, list | tuple) and each else [each]
        _, defaults = ACTIVATIONS[one_of(what, function, ACTIVATIONS)]
        if len(numbers) > len(defaults):
            raise InvalidArgument(f"{name}: {function} has {len(defaults)} parameters: {each!r}.")
        parameters = [real(f"{what}'s parameter", number) for number in numbers]
        found.append(Activation(function, (*parameters, *defaults[len(parameters) :])))
    return [tuple(found[:count]), tuple(found[-count:])][:directions]


@operator
def recurrent(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None,
    cell: Cell,
    activations: Sequence[tuple[Activation, ...]],
    forward: int,
    batch_first: bool,
) -> list[Tensor]:
    """All hidden states, and the last of each state that has an `initial` value."""
    directions, width, units = map(pinned, r.shape)
    steps, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    biases = [None if bias is None else picked(split(bias, 1, 2), 1, k) for k in range(2)]
    gates = _input_gates(x, w, biases[0]).reshape(*x.shape[:2], directions, width // units, units)
    gates = permuted(gates, (1, 0, 2, 3, 4)) if batch_first else gates
    packed = _pack(r, biases[1], peepholes)

    def batch_swapped(state: Tensor) -> Tensor:
        return permuted(state, (1, 0, 2)) if batch_first else state

    starts = [None if each is None else batch_swapped(each) for each in initial]
    state = empty((directions, batch, 4, units), "float32")
    _start(state, starts, None if lengths is None else _limited(lengths, steps, cell.kind))
    if lengths is not None and steps > _LONGEST:
        raise LimitExceeded(f"{cell.kind}: with lengths, there are at most {_LONGEST:,} steps.")
    # Exporters join the directions of a sequence next, which this order makes a view.
    order = (2, 0, 1, 3) if batch_first else (0, 2, 1, 3)
    y = empty((steps, directions, batch, units), x.dtype, order)
    team = _team(cell, packed, steps, batch, units)
    if team.share:
        assign(picked(state, 2, INITIAL), picked(state, 2, HIDDEN))
    shares = ceil_divide(packed.shape[1], team.share) if team.share else 1
    spans = _spans(steps, _steps_in_a_launch(team, packed, gates))
    for part in [range(directions)] if len(set(activations)) == 1 else [range(1), range(1, 2)]:
        operands = zip((y, state, gates, packed), (1, 0, 2, 0), strict=True)
        views = [kl.shaped(narrowed(each, axis, part)) for each, axis in operands]
        options = cell, activations[part[0]], team, forward - part[0], lengths is not None
        for span in spans:
            grid = len(part), ceil_divide(batch, team.rows), shares
            launch(kernels.recur, grid, *views, *options, *span, group=team.members)
    results = [permuted(y, (2, 0, 1, 3)) if batch_first else y]
    for row in range(len(initial)):
        last = batch_swapped(picked(state, 2, row))
        results.append(last if x.dtype == last.dtype else empty(last.shape, x.dtype))
        if results[-1] is not last:
            assign(results[-1], last)
    return results


def _input_gates(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    columns, depth = w.shape[0] * w.shape[1], w.shape[2]
    rows = x.reshape(x.shape[0] * x.shape[1], depth)
    bias = None if bias is None else bias.reshape(columns)
    in_f32 = Expression.result(np.dtype("float32"))
    return matrix_product(rows, w.reshape(columns, depth), bias, False, True, in_f32)


def _pack(r: Tensor, bias: Tensor | None, peepholes: Tensor | None) -> Tensor:
    directions, width, units = map(pinned, r.shape)
    gates, lanes = width // units, vector_lanes(units, target().lanes())
    shape = directions, ceil_divide(units, lanes), units + 2, gates, lanes
    # A core reads a block from start to end, and a workgroup's members read one row together.
    packed = empty(shape, r.dtype, None if target().serial else (0, 2, 3, 1, 4))
    extras = [None if x is None else split(x, 1, x.shape[1] // units) for x in (bias, peepholes)]
    launch(
        kernels.pack_recurrence, shape[:4], kl.fixed(packed), swapped(split(r, 1, gates)), *extras
    )
    return packed


def _start(state: Tensor, initial: Sequence[Tensor | None], lengths: Tensor | None) -> None:
    """As in ONNX Runtime, a sequence of length 0 ends with a state of zeros."""
    lengths = None if lengths is None else expanded(lengths, [1])
    for row, given in enumerate(initial):
        start = Expression.number("", 0, state.dtype) if given is None else Expression.of(given)
        if given is not None and lengths is not None:
            start = start.then(_unless_empty, lengths)
        assign(picked(state, 2, row), start)
    if lengths is not None:
        first = narrowed(picked(state, 2, LENGTH), 2, range(1))
        assign(first, Expression.of(lengths).cast(state.dtype))


def _unless_empty(value: kl.Value, length: kl.Value) -> kl.Value:
    return kl.select(length > 0, value, 0.0)


def _limited(lengths: Tensor, steps: int, name: str) -> Tensor:
    """As i32. A length that a sequence cannot have raises `OutOfRange`."""
    out = empty(lengths.shape, "int32")
    problem = f"{name}: a length is negative, or more than the number of steps."
    flag = fault_flag(OutOfRange, problem, tells_value=True)
    launch(kernels.check_lengths, out.shape, out, kl.shaped(lengths), flag, steps)
    return out


def _team(cell: Cell, packed: Tensor, steps: int, batch: int, units: int) -> Team:
    machine, (directions, blocks, _, gates, lanes) = target(), packed.shape
    unrolled = math.gcd(units, 4)
    if machine.serial:
        most = min(_MOST_ROWS, (machine.registers - 4) // gates)
        shares = 1 if cell.resets_first else packed.nbytes // directions // _SHARE_BYTES
        share = ceil_divide(blocks, shares) if shares > 1 and steps < 2 else None
        if batch < 2:  # the usual case, and worth a build that has no idle rows
            return Team(1, None, unrolled, share)
        if varies(batch):
            return Team(min(most, 4), None, 1, share)
        busy = most if share else ceil_divide(batch * directions, machine.units)
        return Team(even_share(batch, min(most, busy)), None, 1, share)
    if 8 * blocks * lanes > machine.group_memory:
        raise LimitExceeded(
            f"{cell.kind}: the workgroup memory of {packed.device.id} holds "
            f"{machine.group_memory // 8:,} units, not {units:,}."
        )
    return Team(1, capped(covering_power_of_two(blocks), max(machine.group_size, 1)), unrolled)


def _steps_in_a_launch(team: Team, packed: Tensor, gates: Tensor) -> int | None:
    """None if there is no limit."""
    _, blocks, terms, _, _ = packed.shape
    limits = []
    if budget := target().loop_budget:
        passes = ceil_divide(blocks, team.members or 1) * (terms // team.unrolled + 3) + 2
        limits.append(budget // (2 * passes + 1) - 1)  # a step has up to two products
    if packed.device.limits.submission_seconds:
        limits.append(_PRODUCTS_IN_A_WORKGROUP * packed.shape[0] // packed.size)
    if 4 * gates.nbytes > 3 * packed.device.limits.max_binding:
        limits.append(bindable_extent(gates, 0))
    return max(min(limits), 1) if limits else None


def _spans(steps: int, most: int | None) -> list[tuple[int, int]]:
    """Where the steps vary, one executable has launches for up to twice as many."""
    if most is None:
        return [(0, steps)]
    count = 1
    while steps > count * most:
        count = 2 * count if varies(steps) else ceil_divide(steps, most)
    return [(k * most, smaller(k * most + most, steps)) for k in range(count)]


def reverse_sequence(
    x: Tensor, lengths: TensorLike, *, time_axis: int = 0, batch_axis: int = 1
) -> Tensor:
    """Reverse the first `lengths[k]` steps of each sequence k, and keep the others."""
    name = "reverse_sequence"
    check_tensor(f"{name}: x", x, rank=ranks_from(2))
    time, batch = axis_of(name, time_axis, x.ndim), axis_of(name, batch_axis, x.ndim)
    if time == batch:
        raise InvalidArgument(f"{name}: axis {time} cannot be both the time and the batch.")
    _check_lengths(name, lengths, x.shape[batch])
    return reverse_steps(x, lengths, time, batch)  # type: ignore[arg-type]


@operator
def reverse_steps(x: Tensor, lengths: Tensor, time: int, batch: int) -> Tensor:
    sources = empty([x.shape[axis] for axis in sorted((time, batch))], "int32")
    table = sources if time < batch else swapped(sources)
    ends = _limited(lengths, x.shape[time], "reverse_sequence")
    launch(kernels.reversed_steps, table.shape, kl.shaped(table), ends)
    others = [axis for axis in range(x.ndim) if axis not in (time, batch)]
    indices = broadcast(expanded(sources, others), x.shape)
    return x if same(x.size, 0) else gather_elements(x, indices, time)
