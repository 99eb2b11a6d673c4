"""A schedule: launches in order, on slots that have sizes but no memory yet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from devmem.errors import Error, InvalidArgument
from devmem.launch.launch import Launch, lifetimes, slot_of
from devmem.launch.placement import Placements
from devmem.launch.size_map import SizeMap, sizes_in
from devmem.memory.context import Context
from devmem.memory.faults import FLAG_BYTES, Check
from devmem.memory.slot import Slot
from devmem.memory.tensor import Tensor
from devmem.runtime.trees import map_tensors
from devmem.spec import Shape, Signature, Spec, checked_shape, dense_strides, shape_text
from devmem_shaders import Kernel
from devmem_shaders.sizes import example, same

if TYPE_CHECKING:
    from devmem.launch.operator import Operator
    from devmem.memory.device import Device

Picks = dict[str, dict[str, str]]
"""By operator and subject, the `repr` of an alternative that tuning has picked."""
Offers = dict[str, list[tuple[str, str]]]
"""By operator, each subject and alternative that it offered besides its default."""
Request = tuple[str, int]
"""Who asks for scratch, and for how many bytes."""


@dataclass
class Schedule:
    inputs: list[Slot]
    signatures: Sequence[Signature]
    results: Any
    """A tree of dense tensors, each the whole of an output slot."""
    launches: list[Launch] = field(default_factory=list)
    preparation: list[Launch] = field(default_factory=list)
    """Launches that compute constants, such as packed weights, once."""
    most_scratch: int = 0
    """The most that one operator spends on speed, and could do without."""
    refused: list[Request] = field(default_factory=list)
    """The scratch that operators had to do without."""
    for_bands: list[Request] = field(default_factory=list)
    """The operators that have a form for narrow bands, each with its operands' bytes."""
    limits: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of symbolic sizes. Its bands are right while no first one exceeds its second."""
    unshared_bytes: int = 0
    """The temporaries' total size, before any pass made them share or shrink."""
    choices: dict[Hashable, Any] = field(default_factory=dict)
    """What operators chose through `sticky_choice`."""
    offers: Offers = field(default_factory=dict)
    shapes: dict[str, list[list[Shape]]] = field(default_factory=dict)
    """Those of each operator's operands, and of its results."""

    def slots(self, role: str) -> list[Slot]:
        used = (slot for launch in self.launches for slot in launch.slots if slot.role == role)
        return list(dict.fromkeys(used))

    def lifetimes(self) -> dict[Slot, range]:
        return lifetimes(self.launches)

    def resolved(self, number: Callable[[int], int]) -> Schedule:
        """With `number` of each symbolic size, and without launches whose grids that empties."""
        mapped = SizeMap(number)(self)
        return replace(mapped, launches=[x for x in mapped.launches if x.varies or x.positions])


class ScheduleBuilder(Context):
    """Runs operators' definitions and collects what they launch."""

    def __init__(self, device: Device, *, shapes_only: bool = False, room: float = inf) -> None:
        self.device = device
        self._room = room
        self._most_scratch = 0
        self._refused: dict[Request, None] = {}
        self.granted: frozenset[Request] = frozenset()
        """Exceptions to the room, and the operators that take their form for narrow bands."""
        self.label = ""
        """The outermost operator being run, which names its slots and launches."""
        self.origin = ""
        """With guards on, the line that called it, to follow its slots' names."""
        self.shapes_only = shapes_only
        self.symbolic = False
        """Whether any size may vary."""
        self.launches: list[Launch] = []
        self.placements = Placements()
        self.placed: dict[Hashable, Tensor] = {}
        """Results whose place in a larger tensor a dry run has found."""
        self.choices: dict[Hashable, Any] = {}
        self.picks: Picks = {}
        self.streams = False
        self.offers: Offers = {}
        self.shapes: dict[str, list[list[Shape]]] = {}
        self._for_bands: dict[Request, Hashable] = {}
        self._results: Counter[str] = Counter()

    def input(self, signature: Signature, name: str) -> Tensor:
        shape, dtype, aligned = signature
        slot = Slot(Spec(shape, dtype).nbytes, "input", name, aligned, varies=True)
        return Tensor(self.device, shape, dtype, slot)

    def empty(self, device: Device, spec: Spec, order: Sequence[int] | None = None) -> Tensor:
        name = f"{self.label} {spec.dtype}{shape_text(spec.shape)}{self.origin}"
        slot = Slot(spec.nbytes, "temporary", name)
        return Tensor(device, spec.shape, spec.dtype, slot, dense_strides(spec.shape, order))

    def result(self, spec: Spec, order: Sequence[int] | None) -> Tensor:
        self._results[self.label] += 1
        key = self.label, self._results[self.label], shape_text(spec.shape), spec.dtype
        tensor = self.placed[key] if key in self.placed else self.empty(self.device, spec, order)
        self.placements.note_result(key, tensor)
        return tensor

    def affords(self, nbytes: int, asker: str = "") -> bool:
        if self._room == inf or nbytes <= int(self._room):
            self._most_scratch = max(self._most_scratch, example(nbytes))
        elif (request := (asker or self.label, example(nbytes))) not in self.granted:
            self._refused[request] = None
            return False
        return True

    def place_in_bands(self, chain: Hashable, nbytes: int) -> int | None:
        request = f"{self.label} in bands", example(nbytes)
        self._for_bands[request] = chain
        if request not in self.granted:
            return None
        return sum(x in self.granted and own == chain for x, own in self._for_bands.items()) - 1

    def constant(self, device: Device, array: NDArray[Any]) -> Tensor:
        slot = Slot(array.nbytes, "constant", f"{self.label} constant", data=array)
        return Tensor(device, checked_shape(array.shape), array.dtype, slot)

    def flag(self, error: type[Error], problem: str, tells_value: bool) -> Tensor:
        check = Check(error, f"{self.source}: {problem}" if self.source else problem, tells_value)
        slot = Slot(FLAG_BYTES, "flag", f"{self.label} flag", aligned=False, check=check)
        return Tensor(self.device, (), np.dtype("uint32"), slot)

    def call(
        self, operator: Operator[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        def as_tensor(leaf: Any) -> Any:
            return self.device.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf

        args, kwargs = map_tensors(as_tensor, (args, kwargs))
        return operator.lower(*args, **kwargs)

    def launch(
        self, kernel: Kernel, grid: Shape, arguments: Sequence[Any], group: int | None
    ) -> Launch | None:
        grid = checked_shape(grid)
        if self.shapes_only or any(same(n, 0) for n in grid):
            return None
        launch = Launch.of(self.device, kernel, grid or (1,), arguments, group, self.label)
        if any(slot.role == "constant" for slot in launch.written):
            raise InvalidArgument(
                f"{kernel.name} writes to a constant of the program. Pass that tensor as an input."
            )
        if self.symbolic and launch.varies:
            for slot in launch.written:
                slot.varies = True
        _spread_variation(launch)
        self.launches.append(launch)
        return launch

    def lower(
        self, signatures: Sequence[Signature], body: Callable[[list[Tensor]], Any]
    ) -> Schedule:
        """The schedule of `body`, which calls operators on the inputs and gives `as_output`s."""
        inputs = [self.input(signature, f"input {k}") for k, signature in enumerate(signatures)]
        self.symbolic |= bool(sizes_in(signatures))
        results = self.run(body, inputs)
        schedule = Schedule([*map(slot_of, inputs)], signatures, results, choices=self.choices)
        schedule.offers, schedule.shapes = self.offers, self.shapes
        while sum(map(_spread_variation, self.launches)):  # a later write can make a slot vary
            pass
        for launch in _needed(self.launches):
            varies = any(slot.varies for slot in launch.slots)
            (schedule.launches if varies else schedule.preparation).append(launch)
        for launch in schedule.preparation:
            for slot in launch.written:
                slot.role = "constant"
        schedule.most_scratch, schedule.refused = self._most_scratch, [*self._refused]
        schedule.for_bands = [*self._for_bands]
        schedule.unshared_bytes = sum(slot.nbytes for slot in schedule.slots("temporary"))
        return schedule


def _spread_variation(launch: Launch) -> bool:
    """Mark what is written from varying data as varying. Return True if a slot changed."""
    unmarked = [slot for slot in launch.written if not slot.varies]
    if not unmarked or not any(slot.varies for slot in launch.slots):
        return False
    for slot in unmarked:
        slot.varies = True
    return True


def _needed(launches: list[Launch]) -> list[Launch]:
    """Without those whose results nothing uses."""
    used: set[Slot] = set()
    kept = []
    for launch in reversed(launches):
        if any(slot in used or slot.role != "temporary" for slot in launch.written):
            used.update(launch.slots)
            kept.append(launch)
    return kept[::-1]
