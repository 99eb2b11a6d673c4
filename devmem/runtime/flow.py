"""Programs whose sizes or steps depend on data: executables, with reads and calls between them.

Like an executable, all of it is plain data. Tensors pass between its parts in numbered registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from devmem.runtime.arithmetic import Arithmetic
from devmem.runtime.executable import Executable
from devmem.spec import Dtype, Signature

SIZES = np.dtype("int64")
"""The dtype in the signature that stands for sizes."""
LIST = np.dtype(object)
"""The dtype of a list of tensors. Its one extent is its length."""
TRIPS_TOGETHER = 16
"""The trips of a loop's second routine. A multiple of 4, so that its rows stay aligned."""


def sizes_signature(sizes: Sequence[Any]) -> tuple[Signature, ...]:
    return ((tuple(sizes), SIZES, True),)


@dataclass(frozen=True)
class Register:
    index: int


@dataclass(eq=False)
class Segment:
    """Steps that need nothing from the host in between."""

    executables: list[Executable]
    """Each takes the values of `symbols` as the shape of its one signature."""
    symbols: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Read(NamedTuple):
    """The integers of a tensor become the values of symbols."""

    register: int
    symbols: tuple[int, ...]


class Output(NamedTuple):
    register: int
    dtype: Dtype
    symbols: tuple[int, ...]
    """They take its extents."""


class Branch(NamedTuple):
    routines: tuple[Routine, ...]
    """For false, and for true."""
    condition: int
    operands: tuple[int, ...]
    sizes: tuple[int, ...]
    outputs: tuple[Output, ...]
    number: int
    """Its place among the branches, loops and list steps of the trace."""


class Loop(NamedTuple):
    """Its body gets the carried tensors, a row of each scanned one, and the other operands.

    It gives whether to go on, if it `stops`, the carried tensors, and what to stack.
    """

    routines: tuple[Routine, ...]
    """The body, and perhaps `TRIPS_TOGETHER` of it in a row, with that many rows of each kind."""
    trips: int
    operands: tuple[int, ...]
    sizes: tuple[int, ...]
    """The body gets the number of the trip before these."""
    outputs: tuple[Output, ...]
    number: int
    carried: int
    scanned: int
    stops: bool
    rows: tuple[tuple[int, ...], ...]
    """The shapes of what is stacked, for a loop without trips."""


class ListStep(NamedTuple):
    """It makes, changes or reads a list of tensors."""

    operation: str
    operands: tuple[int, ...]
    sizes: tuple[int, ...]
    outputs: tuple[Output, ...]
    number: int


Call = Branch | Loop | ListStep


class Stage(NamedTuple):
    arithmetic: Arithmetic
    """Of all symbols. It has the conditions on those that the stage before has given values."""
    segment: Segment | None
    transfers: tuple[Read | Call, ...]
    dead: tuple[int, ...]
    """The registers that no later stage uses."""
    carried_bytes: int
    """What the temporaries in registers take."""


@dataclass(eq=False)
class Flow:
    """One trace. Its first symbols are those of its signatures, the last of which holds sizes."""

    signatures: tuple[Signature, ...]
    stages: tuple[Stage, ...]
    results: Any
    """Trees of registers, and of numbers of the last stage."""
    changed: tuple[int, ...]
    """The inputs that its kernels may write to."""
    result_bytes: int
    """A number of the last stage."""
    limit: int | None
    """The program's `memory_limit`."""
    unexpected: bool
    """It gives or writes what its caller was not traced for, so the caller must unroll it."""


@dataclass(eq=False)
class Routine:
    """A function, a branch or a loop's body. A run takes the flow whose conditions all hold."""

    flows: list[Flow]
