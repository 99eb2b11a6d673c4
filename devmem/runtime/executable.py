"""What compiling ends in: kernels' binaries, steps, weights, a plan and arithmetic on sizes.

All of it is plain data. Any integer in it that depends on sizes is a `Computed`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from devmem.memory.slot import Slot
from devmem.runtime.arithmetic import Arithmetic, Values, value_of
from devmem.runtime.kernels import Code
from devmem.spec import Dtype, Shape, Signature


class Operand(NamedTuple):
    slot: Slot
    first: int
    """The byte of the slot at which its element 0 lies."""
    itemsize: int
    written: bool


class Part(NamedTuple):
    """A box of a step's grid that one dispatch covers."""

    groups: int
    """At some sizes there may be none."""
    words: tuple[int, ...]
    """The box, as the kernel takes it."""
    reach: tuple[tuple[int, int], ...]
    """For each operand, the start and the stop of the bytes of its slot that the part may touch."""
    nanoseconds: int = 0
    """An estimate, or 0 if no submission can be too long."""


class Piece(NamedTuple):
    """Some bytes of a constant."""

    slot: Slot
    start: int
    stop: int


class Panel(NamedTuple):
    """Parts of a step that need only these pieces of its large constants."""

    pieces: tuple[Piece, ...]
    parts: tuple[Part, ...]


@dataclass(frozen=True, eq=False)
class Step:
    """One launch of a kernel."""

    kernel: Code
    arguments: tuple[int, ...]
    operands: tuple[Operand, ...]
    parts: tuple[Part, ...]
    operator: str = ""
    panels: tuple[Panel, ...] = ()
    """The same work as `parts`, for when its constants do not fit the device at once."""

    @property
    def slots(self) -> list[Slot]:
        return [operand.slot for operand in self.operands]

    @property
    def written(self) -> list[Slot]:
        return [x.slot for x in self.operands if x.written and x.slot.role != "flag"]

    def at(self, values: Values) -> "Step":
        """With plain integers, and without the parts that are empty."""

        def plain(numbers: Sequence[int]) -> Any:
            return tuple([value_of(number, values) for number in numbers])

        operands = (x._replace(first=value_of(x.first, values)) for x in self.operands)
        parts = (
            Part(groups, plain(x.words), (*map(plain, x.reach),), value_of(x.nanoseconds, values))
            for x in self.parts
            if (groups := value_of(x.groups, values))
        )
        arguments = plain(self.arguments)
        return replace(self, arguments=arguments, operands=(*operands,), parts=(*parts,))


@dataclass(frozen=True)
class Result:
    slot: Slot
    """One that a run allocates, or else an input that holds state."""
    shape: Shape
    dtype: Dtype


class Place(NamedTuple):
    region: int
    """Its number among all the regions of a plan."""
    offset: int


@dataclass(frozen=True)
class PoolPlan:
    lifetimes: dict[Slot, range]
    """The steps during which each temporary is alive."""
    places: dict[Slot, Place]
    sizes: tuple[tuple[int, ...], ...]
    """The regions of one pool, or of one for what operators hand on and one for their scratch."""
    alignments: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Executable:
    inputs: Sequence[Slot]
    signatures: Sequence[Signature]
    """An extent that varies is one of the arithmetic's symbols."""
    results: Any
    """A `Result`, or tuples, lists and dicts of them."""
    steps: Sequence[Step]
    preparation: Sequence[Step]
    """Steps that run once. They pack the weights, which lie in their slots' `data`."""
    plan: PoolPlan | None
    """Without one, each run allocates its temporaries."""
    flags: Slot | None
    """Holds the steps' flags, in the order of `slots("flag")`. The first step clears it."""
    distinct_inputs: bool
    """Whether its work is ordered as if an input that it writes shared no memory with another."""
    unshared_bytes: int = 0
    arithmetic: Arithmetic = field(default_factory=Arithmetic)

    def changed_inputs(self) -> list[int]:
        written = {slot for step in self.steps for slot in step.written}
        return [k for k, slot in enumerate(self.inputs) if slot in written]

    def slots(self, role: str) -> list[Slot]:
        used = (slot for step in self.steps for slot in step.slots if slot.role == role)
        return list(dict.fromkeys(used))
