"""A program whose results feed its next call, and stay on the device in between."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from devmem.errors import DtypeError, InvalidArgument, InvalidState
from devmem.hal.locks import Lock
from devmem.memory.context import active
from devmem.memory.device import Device
from devmem.memory.tensor import Tensor, dense_tensor
from devmem.runtime.arithmetic import picker
from devmem.runtime.inputs import gather
from devmem.runtime.variants import Bare
from devmem.spec import Signature, dense_form, host_array

Pairs = tuple[tuple[int, int], ...]
"""The numbers of inputs, each with that of the result which feeds it."""
SizeNames = Mapping[tuple[int, int], str]
"""The name of each axis of an input that may vary, or "?"."""


class Follows(NamedTuple):
    """An extent that is the same as another input's, as a batch's is."""

    input: int
    axis: int


class Feed(NamedTuple):
    input: int
    result: int
    start: tuple[int | Follows, ...]
    """The shape of the zeros that it starts as."""
    outermost: int
    """The axis that comes first in memory, so that it can grow in place."""


class StatePlan(NamedTuple):
    program: Any
    """One that was compiled for this state, or None if the plain one runs."""
    feeds: tuple[Feed, ...]
    outputs: tuple[str, ...]


class Stateful:
    """Call it with the other inputs. It returns the other results, and keeps a state of its own.

    An input of the state that is passed by name replaces what it held. A call that fails leaves
    the state as it was.
    """

    def __init__(
        self,
        stateless: Any,
        mapping: Mapping[str, str | int],
        state: Mapping[str, Any] | None = None,
    ) -> None:
        program, feeds, outputs = stateless.state_plan(mapping)
        self._stateless, self._mapping = stateless, dict(mapping)
        self.program = program = program or stateless
        self.device: Device = program.device
        names = [*program.inputs]
        self._feeds = {names[feed.input]: feed for feed in feeds}
        self.inputs = {name: x for name, x in program.inputs.items() if name not in self._feeds}
        fed = [feed.result for feed in feeds]
        self._new_state = picker(fed)
        self._others = picker([k for k in range(len(outputs)) if k not in fed])
        self.outputs = [*self._others(outputs)]
        order = [*self.inputs, *self._feeds]
        self._as_arguments = picker([*map(order.index, names)])
        self._held: Bare | None = None
        """A model may have dozens of states, so most calls make no tensors of them."""
        if state:
            self._held = _bare([self._uploaded(name, state[name]) for name in self._feeds])
        self._lock = Lock(before=self.device.connection.building)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not share a state's memory, since each would append to it."""
        return Stateful, (self._stateless, self._mapping, self.state)

    def __deepcopy__(self, memo: Any) -> Stateful:
        return Stateful(self._stateless, self._mapping, self.state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the program that this came from, with what it compiled for states, but no state."""
        self._stateless.save(path)

    def reset(self) -> None:
        """Start from zeros again, and from nothing along an axis that grows."""
        self._lock.call(setattr, self, "_held", None)

    @property
    def state(self) -> dict[str, NDArray[Any]]:
        """A copy on the host, by input. Passing it to a call by name goes back to it."""
        held = self._tensors().items()
        return {name: _moved(x.numpy(), 0, self._feeds[name].outermost) for name, x in held}

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if active():
            raise InvalidState("A state cannot be part of a program. Call the plain program there.")
        given = dict(zip(self.inputs, inputs, strict=False))
        complete = len(inputs) <= len(self.inputs) and given.keys().isdisjoint(named)
        given |= named
        if not complete or given.keys() - self._feeds.keys() != self.inputs.keys():
            raise InvalidArgument(
                f"Besides its state, the program takes {', '.join(self.inputs) or 'nothing'}, but "
                f"got {len(inputs)} inputs by position and {sorted(named) or 'none'} by name."
            )
        return self._lock.call(self._advance, given)

    def _advance(self, given: dict[str, Any]) -> Any:
        held = self._held
        if held is None or len(given) > len(self.inputs):
            held = _bare(self._starting(given))
        signatures, sources = gather(self.device, [given[name] for name in self.inputs])
        signatures += tuple([form.signature for form in held[0]])
        bare = self.program.run_bare(
            (*self._as_arguments(signatures),), self._as_arguments([*sources, *held[1]])
        )
        if bare:
            forms, memories = bare
            rest = self._others(forms), self._others(memories)
            others = (*map(dense_tensor, repeat(self.device), *rest),)
            self._held = self._new_state(forms), self._new_state(memories)
        else:
            state = map(dense_tensor, repeat(self.device), *held)
            results = self.program(*self._as_arguments([*map(given.get, self.inputs), *state]))
            others = (*self._others(flat := listed(results)),)
            self._held = _bare(self._new_state(flat))
            if isinstance(results, dict):
                return dict(zip(self._others([*results]), others, strict=True))
        return others[0] if len(others) == 1 else others or None

    def _tensors(self) -> dict[str, Tensor]:
        tensors = map(dense_tensor, repeat(self.device), *self._held or ((), ()))
        return dict(zip(self._feeds, tensors, strict=False))

    def _starting(self, given: dict[str, Any]) -> list[Tensor]:
        """The state for a call that replaces some of it, or is the first."""
        state = self._tensors()
        for name in self._feeds:
            if name in given or name not in state:
                start = given[name] if name in given else self._zeros(name, given)
                state[name] = self._uploaded(name, start)
        return [*state.values()]

    def _zeros(self, name: str, given: dict[str, Any]) -> NDArray[Any]:
        names = [*self.program.inputs]

        def extent(n: int | Follows) -> int:
            if isinstance(n, int):
                return n
            shape = np.shape(given[names[n.input]])
            return shape[n.axis] if n.axis < len(shape) else 1

        return np.zeros([*map(extent, self._feeds[name].start)], self.program.inputs[name].dtype)

    def _uploaded(self, name: str, value: Any) -> Tensor:
        feed, array = self._feeds[name], host_array(value)
        fits = array.ndim == len(feed.start)  # the program says what is wrong otherwise
        return self.device.tensor(_moved(array, feed.outermost, 0) if fits else array)


def _bare(tensors: Sequence[Tensor]) -> Bare:
    return [dense_form(x.shape, x.dtype) for x in tensors], [x.region for x in tensors]


def _moved(array: NDArray[Any], axis: int, to: int) -> NDArray[Any]:
    return np.moveaxis(array, axis, to) if axis != to else array


def listed(results: Any) -> list[Any]:
    if isinstance(results, dict):
        return [*results.values()]
    return [*results] if isinstance(results, tuple | list) else [results]


def matched(
    mapping: Mapping[str, str | int], inputs: Sequence[str], outputs: Sequence[str]
) -> Pairs:
    """Each `*` in an input's name stands for the same text in the output's."""
    pairs: dict[int, int] = {}
    for pattern, feeding in mapping.items():
        for number, match in matching(pattern, inputs).items():
            output = re.sub(r"\*", _in_turn(match.groups()), str(feeding))
            is_place = isinstance(feeding, int) and -len(outputs) <= feeding < len(outputs)
            if is_place and output not in outputs:
                output = outputs[int(feeding)]
            if output not in outputs:
                raise InvalidArgument(
                    f"No output is named {output!r}, to feed {inputs[number]}. There are "
                    f"{', '.join(outputs)}."
                )
            pairs[number] = outputs.index(output)
    if len({*pairs.values()}) < len(pairs):
        raise InvalidArgument("An output can feed only one input.")
    return tuple(sorted(pairs.items()))


def matching(pattern: str, inputs: Sequence[str]) -> dict[int, re.Match[str]]:
    expression = "(.*)".join(map(re.escape, str(pattern).split("*")))
    found = {k: match for k, name in enumerate(inputs) if (match := re.fullmatch(expression, name))}
    if not found:
        raise InvalidArgument(f"No input matches {pattern!r}. There are {', '.join(inputs)}.")
    return found


def _in_turn(texts: Sequence[str]) -> Callable[[re.Match[str]], str]:
    remaining = iter(texts)
    return lambda _: next(remaining, "*")


def plan_state(
    mapping: Mapping[str, str | int],
    inputs: Mapping[str, Signature],
    results: Any,
    outputs: Sequence[str],
    free: SizeNames,
) -> StatePlan:
    """From the inputs and the results of one call. An axis whose extent changes grows."""
    keys = results if isinstance(results, dict) else getattr(results, "_fields", ())
    results = listed(results)
    outputs = tuple(outputs or map(str, keys or range(len(results))))
    pairs = matched(mapping, [*inputs], outputs)
    shapes, state, feeds = [shape for shape, _, _ in inputs.values()], dict(pairs), []
    others = {axis: name for axis, name in free.items() if axis[0] not in state}
    for number, result in pairs:
        (name, (shape, dtype, _)), new = [*inputs.items()][number], results[result]
        if not isinstance(new, Tensor) or (new.ndim, new.dtype) != (len(shape), dtype):
            raise DtypeError(f"Input {name} is {dtype}{list(shape)}, so {new} cannot feed it.")
        growing = [axis for axis, n in enumerate(shape) if new.shape[axis] != n]
        start: list[int | Follows] = [0 if k in growing else n for k, n in enumerate(shape)]
        for axis, n in enumerate(shape):
            label = free.get((number, axis))
            alike = [x for x in others if shapes[x[0]][x[1]] == n]
            if label and alike and axis not in growing:
                start[axis] = Follows(*min(alike, key=lambda x: (others[x] != label, x)))
        feeds.append(Feed(number, result, tuple(start), growing[0] if growing else 0))
    return StatePlan(None, tuple(feeds), outputs)
