"""Static memory planning: one offset for each buffer, in as small a pool as can be found."""

from devmem.memory.planning.buffer import Buffer, Gap
from devmem.memory.planning.planner import CannotFit, Plan, PlanNotFound, plan

__all__ = ["Buffer", "CannotFit", "Gap", "Plan", "PlanNotFound", "plan"]
