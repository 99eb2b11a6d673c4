"""Matches a call's inputs against the signatures of an executable."""

from collections.abc import Sequence
from typing import Any

from devmem.runtime.arithmetic import Computed, picker
from devmem.spec import Signature


class Pattern:
    """The ranks and dtypes are known to be right."""

    def __init__(self, signatures: Sequence[Signature]) -> None:
        numbers: list[Any] = flattened(signatures)
        symbols = {n.index: k for k, n in enumerate(numbers) if type(n) is Computed}
        self._free = picker([symbols[index] for index in sorted(symbols)])
        self._fixed = picker([k for k, n in enumerate(numbers) if type(n) is not Computed])
        self._expected = self._fixed(numbers)

    def symbols(self, given: list[int]) -> list[int] | None:
        """Their values, from the `flattened` signatures of a call. None if those do not match."""
        return [*self._free(given)] if self._fixed(given) == self._expected else None


def flattened(signatures: Sequence[Signature]) -> list[int]:
    numbers: list[int] = []
    for shape, _, aligned in signatures:
        numbers += shape
        numbers.append(aligned)
    return numbers
