"""Matches a call's inputs against the signatures of an executable."""

from collections.abc import Sequence

from devmem.runtime.arithmetic import Computed
from devmem.spec import Signature


class Pattern:
    """The ranks and dtypes are known to be right."""

    def __init__(self, signatures: Sequence[Signature]) -> None:
        numbers: list[object] = [*flattened(signatures)]
        symbols = {n.index: k for k, n in enumerate(numbers) if type(n) is Computed}
        self._free = [symbols[index] for index in sorted(symbols)]
        self._fixed = [k for k, n in enumerate(numbers) if type(n) is not Computed]
        self._expected = [numbers[k] for k in self._fixed]

    def symbols(self, given: list[int]) -> list[int] | None:
        """Their values, from the `flattened` signatures of a call. None if those do not match."""
        if [*map(given.__getitem__, self._fixed)] != self._expected:
            return None
        return [*map(given.__getitem__, self._free)]


def flattened(signatures: Sequence[Signature]) -> list[int]:
    numbers: list[int] = []
    for shape, _, aligned in signatures:
        numbers += shape
        numbers.append(aligned)
    return numbers
