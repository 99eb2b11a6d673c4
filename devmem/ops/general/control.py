"""Sizes that depend on data, branches and loops. Eagerly they read, and Python does the rest."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any, TypeVar, cast

import numpy as np

from devmem.errors import DtypeError, OutOfRange, ShapeError
from devmem.memory.context import Body, active
from devmem.memory.tensor import Tensor
from devmem.ops.checks import check_tensor, integer
from devmem.ops.general.indexing import concat, pad, stack
from devmem.runtime.inputs import on_device
from devmem.runtime.trees import map_tensors, tensors_in
from devmem_shaders.sizes import example, highest, varies

R = TypeVar("R")
ENDLESS = 1 << 62
_GUESS = 7
"""Until a run has read a count, it is taken to be several."""


def item(x: Tensor, *, most: int | None = None) -> int:
    """The one integer or truth value in x. It must be from 0 to `most`, if that is given.

    In a program it is a symbolic size, and a run waits for it.
    """
    check_tensor("item: x", x)
    if x.size != 1:
        raise ShapeError(f"item: x must hold one element, and not have the shape {x.shape}.")
    most = (
        1 if x.dtype.kind == "b" else most if most is None else integer("item: most", most, least=0)
    )
    (number,) = items(x, _GUESS if most is None else min(example(most), _GUESS))
    if most is not None:
        if not 0 <= number <= most:
            raise OutOfRange(f"item: {number} is not from 0 to {most}.")
        _ = highest(most) == inf or number <= int(highest(most))  # which proofs can use
    return number


def items(x: Tensor, guess: int = _GUESS) -> list[int]:
    if x.dtype.kind not in "iub":
        raise DtypeError(f"A size or a condition is an integer or a bool, not {x.dtype}.")
    context = active()
    return context.read(x, guess) if context else [*map(int, np.asarray(x).flat)]


def _as_bool(condition: Any) -> Tensor:
    """On the device, or else in an array."""
    if not isinstance(condition, int | np.generic):
        check_tensor("A condition", condition)
        if condition.size != 1:
            raise ShapeError(f"A condition holds one element, not the shape {condition.shape}.")
    if not isinstance(condition, Tensor):
        return cast(Tensor, np.array(bool(condition)))
    return condition if condition.dtype.kind == "b" else condition != 0


def _truth(condition: Tensor | int) -> int:
    return item(_as_bool(condition))


def _check_functions(name: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise DtypeError(f"{name} needs a function, not {type(function).__name__}.")


def goes_on(condition: Tensor | int, trips: int) -> int:
    """For an unrolled loop. Each trace guesses up to twice the trips that a run has made."""
    return items(_as_bool(condition), int(trips.bit_count() > 1))[0]


def cond(
    condition: Tensor | int, if_true: Callable[..., R], if_false: Callable[..., R], *operands: Any
) -> R:
    """Call one of two functions on the operands. A program holds both, and runs one."""
    _check_functions("cond", if_true, if_false)
    truth, context = condition if isinstance(condition, int) else _truth(condition), active()
    if context and varies(truth) and (found := context.branch(truth, if_false, if_true, operands)):
        result: R = found[0]
        return result
    return (if_true if truth else if_false)(*operands)


def while_loop(
    condition: Callable[..., Tensor], body: Callable[..., Any], *state: Tensor
) -> tuple[Tensor, ...]:
    """Replace the tensors by `body` of them, for as long as `condition` of them holds."""
    _check_functions("while_loop", condition, body)
    for x in state:
        check_tensor("while_loop: the state", x)

    def trip(_: int, carried: list[Tensor], rows: list[Tensor]) -> Any:
        following = tensors_in(body(*carried))
        return _as_bool(condition(*following)), following, []

    trips = _truth(condition(*state)) * ENDLESS
    return tuple(loop(trip, trips, state, stops=True)[0])


def scan(step: Callable[..., tuple[Any, Any]], state: Any, *sequences: Tensor) -> tuple[Any, Any]:
    """For each index of the sequences' first axis, `state, output = step(state, *rows)`.

    Returns the last state, and the outputs stacked. Each may be a tuple, list or dict of tensors.
    """
    _check_functions("scan", step)

    def trip(_: int, carried: list[Tensor], rows: list[Tensor]) -> Any:
        following, output = step(_like(state, carried), *rows)
        return None, tensors_in(following), output

    carried, outputs = loop(trip, scanned_length(sequences), tensors_in(state), sequences)
    return _like(state, carried), outputs


def scanned_length(sequences: Sequence[Tensor]) -> int:
    for x in sequences:
        check_tensor("scan: each sequence", x)
    if not sequences or any(x.ndim == 0 or x.shape[0] != sequences[0].shape[0] for x in sequences):
        raise ShapeError(f"scan needs sequences of one length, not {[x.shape for x in sequences]}.")
    return sequences[0].shape[0]


def loop(
    body: Body,
    trips: int,
    carried: Sequence[Tensor],
    scanned: Sequence[Tensor] = (),
    *,
    stops: bool = False,
) -> tuple[list[Tensor], Any]:
    """The carried tensors after at most so many trips, and the tree of the stacked outputs."""
    context = active()
    if context:
        carried, scanned = ([on_device(context.device, x) for x in xs] for xs in (carried, scanned))
    if context and (found := context.loop(body, trips, carried, scanned, stops)):
        return found
    state, blocks, trip = [*carried], [], 0
    while trip < trips:
        going, following, output = body(trip, state, [x[trip] for x in scanned])
        if len(following) != len(state):
            raise ShapeError(f"A loop takes {len(state)} tensors, but gives {len(following)}.")
        state, trip = following, trip + 1
        blocks.append(tensors_in(output))
        if context and trip == 1:  # its sizes may suit the body, though guesses did not
            left = (trips - 1) * (_truth(going) if stops else 1)
            rest = partial(_after_first, body), left, state, [x[1:] for x in scanned], stops
            if found := context.loop(*rest, again=True):
                pairs = zip(blocks[0], tensors_in(found[1]), strict=True)
                return found[0], _like(output, [concat([x[None], rows]) for x, rows in pairs])
        if stops and not goes_on(going, trip):
            break
    if blocks:
        return state, _like(output, [*map(stack, zip(*blocks, strict=True))])
    if not scanned:
        return state, []
    rows = [(x[:1] if x.shape[0] else _zeros(x))[0] for x in scanned]  # only for outputs' shapes
    return state, map_tensors(lambda x: x[None][:0], body(0, state, rows)[2])


def _after_first(body: Body, trip: int, carried: list[Tensor], rows: list[Tensor]) -> Any:
    return body(trip + 1, carried, rows)


def _zeros(empty: Tensor) -> Tensor:
    return pad(empty, [(1, 0), *[(0, 0)] * (empty.ndim - 1)])


def _like(tree: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)
