"""Static memory planning: one offset for each buffer, in as small a pool as can be found.

planner            `plan`: runs the heuristic, then the search if the plan is above the bound
problem            the buffers as arrays
greedy, skyline    the heuristic: a series of passes, and the loop of one pass
refine             splits the problem, and shares the time between the methods below and `greedy`
search, branch     backtracking with restarts, and its loop
merge, sweep       the same search on easier problems: fewer buffers, or a short span of time
native             compiles the two loops with numba
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from devmem.memory.planning.buffer import Buffer, Gap

if TYPE_CHECKING:
    from devmem.memory.planning.check import find_fault
    from devmem.memory.planning.csv_format import read_csv, write_csv
    from devmem.memory.planning.planner import CannotFit, Plan, PlanNotFound, plan

__all__ = [
    "Buffer",
    "CannotFit",
    "Gap",
    "Plan",
    "PlanNotFound",
    "find_fault",
    "plan",
    "read_csv",
    "write_csv",
]

# A saved program has its plan, so `import devmem` does not pay for the planner.
_LAZY = {
    "find_fault": "check",
    **dict.fromkeys(["read_csv", "write_csv"], "csv_format"),
    **dict.fromkeys(["CannotFit", "Plan", "PlanNotFound", "plan"], "planner"),
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
