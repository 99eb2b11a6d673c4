"""All that a program has compiled, as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from devmem.runtime.executable import Executable
from devmem.runtime.inputs import Signatures
from devmem.runtime.report import MemoryReport
from devmem.spec import Spec

if TYPE_CHECKING:
    from devmem.runtime.flow import Routine
    from devmem.runtime.state import SizeNames, StatePlan

_MOST_FLOWS = 16


class Content(NamedTuple):
    inputs: dict[str, Spec]
    size_names: SizeNames
    executables: list[Executable]
    routine: Routine | None
    state_plans: dict[Any, StatePlan]
    """The program of each is a `Content` too."""
    attributes: dict[str, Any]
    signatures: Signatures | None = None
    """The shapes that it describes until its first call."""
    memory: MemoryReport | None = None

    def every_executable(self) -> Iterator[Executable]:
        yield from self.executables
        yield from _executables_of(self.routine) if self.routine else ()
        for plan in self.state_plans.values():
            yield from plan.program.every_executable()

    def joined(self, earlier: Content) -> Content:
        """With what another process compiled of the same function. Its executables come first."""
        routine, plans = self.routine or earlier.routine, dict(earlier.state_plans)
        if self.routine and earlier.routine:
            flows = [*self.routine.flows, *earlier.routine.flows]
            routine = replace(
                self.routine, flows=flows[: max(_MOST_FLOWS, len(self.routine.flows))]
            )
        for key, plan in self.state_plans.items():
            known = plans[key].program if key in plans and plans[key].feeds == plan.feeds else None
            plans[key] = plan._replace(program=plan.program.joined(known)) if known else plan
        executables = [*earlier.executables, *self.executables]
        return earlier._replace(executables=executables, routine=routine, state_plans=plans)

    def served(self) -> list[Any]:
        """The signatures that each of its executables and flows takes."""
        flows = self.routine.flows if self.routine else []
        return [*(x.signatures for x in self.executables), *(x.signatures[:-1] for x in flows)]


def _executables_of(routine: Routine) -> Iterator[Executable]:
    for stage in (stage for flow in routine.flows for stage in flow.stages):
        yield from stage.segment.executables if stage.segment else ()
        for transfer in stage.transfers:
            for inner in getattr(transfer, "routines", ()):
                yield from _executables_of(inner)
