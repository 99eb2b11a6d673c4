"""Refuses inputs that share memory with one that a kernel writes to."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from devmem.errors import InvalidArgument
from devmem.memory.region import Backing
from devmem.runtime.arithmetic import Values, value_of

if TYPE_CHECKING:
    from devmem.runtime.loaded import LoadedExecutable


def require_unshared(loaded: LoadedExecutable, values: Values, given: Sequence[Backing]) -> None:
    """The caller holds the connection's lock."""
    if not loaded.changed or not loaded.executable.distinct_inputs:
        return
    spans = []
    for number, slot in enumerate(loaded.executable.inputs):
        block, start = given[loaded.given[slot]].place()
        if nbytes := value_of(slot.nbytes, values):
            spans.append((id(block), start, start + nbytes, number))
    # A quick test first, since a model with a cache writes to dozens of inputs.
    if not any(a[0] == b[0] and b[1] < a[2] for a, b in pairwise(sorted(spans))):
        return
    for block_id, start, stop, changed in spans:
        for theirs, at, end, number in spans:
            overlap = theirs == block_id and at < stop and start < end
            if overlap and number != changed and changed in loaded.changed:
                raise InvalidArgument(
                    f"A kernel writes to input {changed}, which shares memory with input "
                    f"{number}. Pass a copy as one of them."
                )
