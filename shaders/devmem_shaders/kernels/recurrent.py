"""Recurrent layers. One position takes a few sequences in one direction through many time steps.

    gates    (steps, batch, directions, gates, units): the inputs' share of each gate
    packed   (directions, blocks, units + 2, gates, lanes): the weights, the bias, the peepholes
    state    (directions, batch, 4, units): see `HIDDEN` and the rows after it
    y        (steps, directions, batch, units)

A block is one vector of units. Its part of `state` is only ever written by one invocation.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import devmem_shaders as kl
from devmem_shaders.kernels.extents import extents, remaining
from devmem_shaders.kernels.flags import flag_bad_index
from devmem_shaders.kernels.functions import FUNCTIONS

HIDDEN, MEMORY, LENGTH, INITIAL = range(4)
"""The rows of a state. A GRU keeps its update gate in `MEMORY`, and `LENGTH` is one number.

Positions that share a step's blocks read `INITIAL`, since the others overwrite `HIDDEN`.
"""
ACTIVATIONS: dict[str, tuple[Callable[..., kl.Value], tuple[float, ...]]] = {
    **{name: (FUNCTIONS[name], ()) for name in ("relu", "tanh", "sigmoid", "softsign", "softplus")},
    "affine": (kl.fma, (1.0, 0.0)),
    "leaky_relu": (FUNCTIONS["leaky_relu"], (0.01,)),
    "thresholded_relu": (lambda x, alpha: kl.select(x > alpha, x, 0.0), (1.0,)),
    "scaled_tanh": (lambda x, alpha, beta: alpha * kl.tanh(beta * x), (1.0, 1.0)),
    "hard_sigmoid": (FUNCTIONS["hard_sigmoid"], (0.2, 0.5)),
    "elu": (FUNCTIONS["elu"], (1.0,)),
}
"""Each with the defaults of its parameters."""
_CHAINS = 8
"""Independent sums that keep a core's multipliers busy."""


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...]

    def __call__(self, x: kl.Value, clip: float = math.inf) -> kl.Value:
        x = x if clip == math.inf else kl.clamp(x, -clip, clip)
        return ACTIVATIONS[self.name][0](x, *self.parameters)


class Cell(NamedTuple):
    kind: Literal["rnn", "gru", "lstm"]
    clip: float = math.inf
    peepholes: bool = False
    couples_gates: bool = False
    resets_first: bool = False
    """A GRU resets its state before the product, and so takes two products in each step."""


class Team(NamedTuple):
    """How a position does its work."""

    rows: int
    """Sequences."""
    members: int | None
    unrolled: int
    """Terms in one pass through a sum's loop. They divide the units."""
    share: int | None = None
    """Its blocks, if there is only one step, so that no position waits for another."""


@kl.Kernel
def pack_recurrence(
    packed: kl.Buffer, weights: kl.Buffer, bias: kl.Buffer | None, peepholes: kl.Buffer | None
) -> None:
    """`weights` is (directions, gates, units, units), and the others (directions, gates, units)."""
    direction, block, row, gate = kl.position()
    units, lanes = weights.shape[-1], extents(packed)[-1]
    first = block * lanes
    value = kl.variable(0.0, kl.f32.with_lanes(lanes))
    with kl.when(row < units):
        value.set(weights.load((direction, gate, row, first), lanes, count=units - first))
    for place, extra in enumerate((bias, peepholes)):
        if extra is not None:
            with kl.when((row == units + place) & (gate < extra.shape[1])):
                value.set(extra.load((direction, gate, first), lanes, count=units - first))
    packed.store((direction, block, row, gate, 0), value)


@kl.Kernel
def check_lengths(out: kl.Buffer, lengths: kl.Buffer, flag: kl.Buffer, steps: kl.Int) -> None:
    """Copy the lengths, limited to 0 to `steps`. Any other sets the flag."""
    given = kl.saturate(lengths[kl.index()], kl.i32)
    out[kl.index()] = length = kl.clamp(given, 0, steps)
    flag_bad_index(flag, given, kl.select(given == length, steps + 1, 0))


@kl.Kernel
def reversed_steps(out: kl.Buffer, lengths: kl.Buffer) -> None:
    step, sequence = kl.position()
    last = lengths[sequence] - 1
    out[step, sequence] = kl.select(step <= last, last - step, step)


class _Block(NamedTuple):
    """One vector of units of one sequence, at one time."""

    state: kl.Buffer
    gates: kl.Buffer
    time: kl.Value
    direction: kl.Value
    sequence: kl.Value
    first: kl.Value
    lanes: int

    @property
    def used(self) -> kl.Value | None:
        return remaining(extents(self.state)[-1], self.first, self.lanes)

    def gate(self, number: int) -> kl.Value:
        place = self.time, self.sequence, self.direction, number, self.first
        return self.gates.load(place, self.lanes, count=self.used)

    def load(self, row: int) -> kl.Value:
        place = self.direction, self.sequence, row, self.first
        return self.state.load(place, self.lanes, count=self.used)

    def store(self, row: int, value: kl.Value) -> None:
        self.state.store((self.direction, self.sequence, row, self.first), value, count=self.used)


def _lstm(
    cell: Cell,
    activations: Sequence[Activation],
    sums: Sequence[kl.Value],
    memory: kl.Value,
    peephole: Callable[[int], kl.Value],
) -> tuple[kl.Value, kl.Value]:
    """The next hidden state and memory. The gates are input, output, forget and candidate."""
    of_gates, of_candidate, of_memory = activations

    def gate(number: int, seen: kl.Value) -> kl.Value:
        total = kl.fma(peephole(number), seen, sums[number]) if cell.peepholes else sums[number]
        return of_gates(total, cell.clip)

    admitted = gate(0, memory)
    kept = 1.0 - admitted if cell.couples_gates else gate(2, memory)
    memory = kl.fma(kept, memory, admitted * of_candidate(sums[3], cell.clip))
    return gate(1, memory) * of_memory(memory), memory


@kl.Kernel
def recur(
    y: kl.Buffer,
    state: kl.Buffer,
    gates: kl.Buffer,
    packed: kl.Buffer,
    cell: Cell,
    activations: tuple[Activation, ...],
    team: Team,
    forward: int,
    ragged: bool,
    start: kl.Int,
    stop: kl.Int,
) -> None:
    """Steps `start` to `stop`. The first `forward` directions go forward, and the others back."""
    direction, tile, part = kl.position()
    _, blocks, _, gate_count, lanes = extents(packed)
    length, batch, units = gates.shape[0], gates.shape[1], extents(state)[-1]
    sequences = [tile * team.rows + row for row in range(team.rows)]
    array = kl.group_array if team.members else kl.private_array
    # Each step reads one half, and writes the other.
    shared = array(kl.f32, 2, team.rows, blocks * lanes)

    def own_blocks(share: int | None = None) -> Iterator[kl.Value]:
        first = part * share if share else kl.member() if team.members else 0
        end = kl.minimum(part * share + share, blocks) if share else blocks
        for block in kl.loop(first, end, team.members or 1):  # noqa: UP028
            yield block
        if team.members:
            kl.barrier()

    def weights(block: kl.Value, row: kl.Index, gate: int) -> kl.Value:
        return packed.load((direction, block, row, gate, 0), lanes)

    def products(block: kl.Value, half: kl.Index, numbers: range) -> list[list[kl.Value]]:
        """For each row, these gates' products with a half of `shared`, plus their biases."""
        ways = min(team.unrolled, max(_CHAINS // (team.rows * len(numbers)), 1))
        biases = [weights(block, units, gate) for gate in numbers]
        zero = kl.constant(0, biases[0].type)
        sums = [
            [[kl.variable(zero if way else bias) for way in range(ways)] for bias in biases]
            for _ in sequences
        ]
        for unit in kl.loop(0, units, team.unrolled):
            for k in range(team.unrolled):
                factors = [weights(block, unit + k, gate) for gate in numbers]
                for row, totals in enumerate(sums):
                    value = shared[half, row, unit + k]
                    for total, factor in zip(totals, factors, strict=True):
                        total[k % ways].set(kl.fma(value, factor, total[k % ways]))
        return [[sum(total[1:], total[0].get()) for total in totals] for totals in sums]

    def rows(
        time: kl.Value, block: kl.Value, sums: list[list[kl.Value]]
    ) -> Iterator[tuple[int, _Block, list[kl.Value]]]:
        for row, sequence in enumerate(sequences):
            with kl.when(sequence < batch if row else True):
                at = _Block(state, gates, time, direction, sequence, block * lanes, lanes)
                yield row, at, sums[row]

    def advance(at: _Block, row: int, half: kl.Index, *values: kl.Value) -> None:
        """Store a new hidden state, and perhaps a memory, unless the sequence has ended."""
        result = values[0]
        if ragged:
            running = at.time < state[direction, at.sequence, LENGTH, 0].cast(kl.i32)
            result = kl.select(running, result, 0.0)
            values = tuple(kl.select(running, x, at.load(k)) for k, x in enumerate(values))
        for k, value in enumerate(values):
            at.store(k, value)
        shared.store((half, row, at.first), values[HIDDEN])
        y.store((at.time, direction, at.sequence, at.first), result, count=at.used)

    def blend(at: _Block, update: kl.Value, candidate: kl.Value) -> kl.Value:
        fresh = activations[1](at.gate(2) + candidate, cell.clip)
        return kl.fma(update, at.load(HIDDEN), (1.0 - update) * fresh)

    def step_of_block(time: kl.Value, block: kl.Value, half: kl.Index) -> None:
        numbers = range(2 if cell.resets_first else gate_count)
        for row, at, sums in rows(time, block, products(block, half, numbers)):
            totals = [total + at.gate(k) for k, total in enumerate(sums)]
            if cell.kind == "lstm":
                results = _lstm(
                    cell,
                    activations,
                    totals,
                    at.load(MEMORY),
                    lambda gate: weights(block, units + 1, gate),
                )
                advance(at, row, 1 - half, *results)
            elif cell.kind == "rnn":
                advance(at, row, 1 - half, activations[0](totals[0], cell.clip))
            else:
                update, reset = (activations[0](total, cell.clip) for total in totals[:2])
                if cell.resets_first:
                    at.store(MEMORY, update)
                    shared.store((1, row, at.first), reset * at.load(HIDDEN))
                else:
                    advance(at, row, 1 - half, blend(at, update, reset * sums[2]))

    for block in own_blocks():
        for row, sequence in enumerate(sequences):
            at = _Block(state, gates, start, direction, sequence, block * lanes, lanes)
            at = at._replace(sequence=kl.minimum(sequence, batch - 1))
            hidden = at.load(INITIAL if team.share else HIDDEN)
            for half in range(2):
                shared.store((half, row, at.first), hidden)
    for step in kl.loop(start, stop):
        time = kl.select(direction < forward, step, length - 1 - step)
        for block in own_blocks(team.share):
            # Going to and fro, a step starts with the weights that are still in the cache.
            block = block if team.members else kl.select(step & 1 == 0, block, blocks - 1 - block)
            step_of_block(time, block, 0 if cell.resets_first else step & 1)
        if cell.resets_first:
            for block in own_blocks():
                for row, at, (total,) in rows(time, block, products(block, 1, range(2, 3))):
                    advance(at, row, 0, blend(at, at.load(MEMORY), total))
