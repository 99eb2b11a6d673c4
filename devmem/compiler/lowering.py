"""From a traced graph to schedules, with one program's options."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from devmem.compiler.measuring.tuning import tune
from devmem.compiler.passes.exact_weights import narrow_exact_weights
from devmem.compiler.passes.fusion import fuse
from devmem.compiler.passes.joins import continue_joins
from devmem.compiler.passes.mutation import isolate_kernel_operands
from devmem.compiler.passes.precision import set_precision
from devmem.compiler.shrinking.in_place import write_in_place
from devmem.compiler.shrinking.order import order_for_memory
from devmem.compiler.tracing import Graph
from devmem.launch.schedule import Schedule
from devmem.launch.size_map import SizeMap, at_examples
from devmem.runtime.constants import Store
from devmem.runtime.pools import Managers
from devmem.spec import Dtype
from devmem_shaders.sizes import example, settled


@dataclass
class Lowering:
    managers: Managers
    store: Store
    limit: int | None
    precision: Dtype
    tune: bool
    choices: dict[Hashable, Any] = field(default_factory=dict)
    """Those of the largest inputs so far, whose packed weights others should use."""
    used: Callable[[], None] = lambda: None
    """Called when a program may have gained executables, and holds no lock."""

    def optimise(self, graph: Graph) -> int:
        """Run the passes over operator calls. Return the peak bytes of the graph as written."""
        bound, graph.streams = graph.peak_bytes(), self.managers.streamer is not None
        continue_joins(graph)
        fuse(graph)
        isolate_kernel_operands(graph)
        set_precision(graph, self.precision)
        narrow_exact_weights(graph)
        if self.tune:
            tune(plain := graph.mapped(SizeMap(example)))
            graph.picks = plain.picks
        return bound


def symbolic_schedule(graph: Graph) -> Schedule:
    """In an order that needs little memory. The graph's symbols record no more conditions."""
    schedule = graph.schedule()
    graph.symbols.recording = False
    schedule = schedule.resolved(settled)
    plain = dict(zip(at_examples(schedule.launches), schedule.launches, strict=True))
    ordered = [plain[launch] for launch in order_for_memory([*plain])]
    return replace(schedule, launches=write_in_place(ordered))
