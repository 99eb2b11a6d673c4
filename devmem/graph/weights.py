"""`retain_weights`: a program reads each weight once, however often it is reconfigured."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from devmem.errors import DtypeError, ShapeError


class RetainedWeights:
    """The arrays and tensors that a function uses besides its arguments, in order of use."""

    def __init__(self, *, everything: bool) -> None:
        self.everything = everything
        """Otherwise, only the weights that an operator asks to retain."""
        self._weights: list[tuple[Any, NDArray[Any]]] = []
        """Each original, and a snapshot that cannot change."""

    def snapshot(
        self, number: int, original: Any, read: Callable[[], NDArray[Any]]
    ) -> NDArray[Any]:
        if number == len(self._weights):
            self._weights.append((original, _frozen(read())))
        earlier, snapshot = self._weights[number]
        for kind, old, new in (
            (ShapeError, snapshot.shape, original.shape),
            (DtypeError, snapshot.dtype, original.dtype),
        ):
            if old != new:
                raise kind(
                    f"Weight {number} was {old} and is now {new}, so it cannot be retained. "
                    "Compile again, or without retain_weights."
                )
        if original is not earlier:
            snapshot = _frozen(read())
            self._weights[number] = original, snapshot
        return snapshot


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array
