"""A slot: bytes that a schedule or an executable refers to, and that have no memory yet."""

from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from devmem.memory.faults import Check
from devmem.memory.weight_file import Stored


@dataclass(eq=False)
class Slot:
    nbytes: int
    role: Literal["input", "output", "temporary", "constant", "flag"]
    name: str
    aligned: bool = True
    varies: bool = False
    """Whether its contents can differ between runs."""
    data: NDArray[Any] | None = None
    """A constant's contents, unless launches compute them."""
    transition: bool = False
    """Whether it is an operator's result, rather than its scratch."""
    check: Check | None = None
    """What a flag means."""
    stored: Stored | None = None
    """A constant's contents in a file. They take the place of `data`, and of any launches."""
